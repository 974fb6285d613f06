"""Linear attention kernels. `fla.X` is ours; `fla.ops.X` and `fla.modules.X` are flash-linear-attention's."""

from .native.mla.api import mla_decode_fwd

__all__ = [
    "mla_decode_fwd",
]
