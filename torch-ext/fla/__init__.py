"""Linear attention kernels. `fla.X` is ours; `fla.ops.X` and `fla.modules.X` are flash-linear-attention's."""

from . import layers
from .native.context import build_cp_context
from .native.conv.api import causal_conv1d_fn, causal_conv1d_update
from .native.delta_rule.api import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
    gated_delta_rule_update,
    kda_update,
)
from .native.integrations.transformers.kernelize import kernelize
from .native.integrations.upstream.patch import patch_fla
from .native.mla.api import mla_decode_fwd
from .native.norm.api import rms_norm_gated
from .native.self_test import self_test
from .native.step.api import gated_delta_net_step, kda_step
from .native.vendored import attribute as __getattr__  # noqa: F401

__all__ = [
    "__version__",
    "build_cp_context",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "gated_delta_net_step",
    "gated_delta_rule_update",
    "kda_step",
    "kda_update",
    "kernelize",
    "layers",
    "mla_decode_fwd",
    "modules",
    "ops",
    "patch_fla",
    "rms_norm_gated",
    "self_test",
]
