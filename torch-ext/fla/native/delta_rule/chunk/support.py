"""Which calls the chunked kernels take."""

import torch

from ...hardware import Hardware, gluon_unsupported, triton_unsupported
from ..call import Inputs, Options


def unsupported(x: Inputs, options: Options, hardware: Hardware) -> str | None:
    if reason := triton_unsupported(hardware, x.q.dtype):
        return reason
    if options.return_intermediate_states and options.chunk_size != 64:
        return f"returns intermediate states only for chunk_size 64, got {options.chunk_size}"
    if x.q.dtype == torch.float32 and 100 <= hardware.capability < 120:
        return f"needs bfloat16 or float16 on {hardware.arch}, whose tensor memory cannot hold the float32 products"
    most_keys = _most_key_channels(x.q.dtype, hardware)
    if x.q.shape[3] > most_keys:
        return f"needs a key size of at most {most_keys} for {x.q.dtype} on this device, got {x.q.shape[3]}"
    if x.v.shape[3] > 256:
        return f"needs a value size of at most 256, got {x.v.shape[3]}"
    return None


def sm90_unsupported(x: Inputs, options: Options, hardware: Hardware) -> str | None:
    """Why none of Hopper's own kernels can take part in this call."""
    if hardware.arch != "sm90":
        return f"needs sm90, got {hardware.arch or hardware.kind}"
    (H, K), (HV, V) = x.k.shape[2:], x.v.shape[2:]
    if x.q.dtype != torch.bfloat16 or x.g.dtype == torch.float64:
        return f"needs bfloat16 and a gate of at most 32 bits, got {x.q.dtype} and {x.g.dtype}"
    if not all(64 < size <= 128 and size % 8 == 0 for size in (K, V)):
        return f"needs K and V to be multiples of 8 from 72 to 128, got K={K} and V={V}"
    if x.g.ndim == 4 and HV != H and not options.l2norm:
        return f"needs use_qk_l2norm_in_kernel=True for KDA with grouped value heads, got HV={HV} and H={H}"
    return gluon_unsupported(hardware) or unsupported(x, options, hardware)


def _most_key_channels(dtype: torch.dtype, hardware: Hardware) -> int:
    """A program holds whole keys, so shared memory bounds their size, and on Blackwell tensor memory too."""
    roomy = hardware.kind == "interpreter" or (hardware.capability == 90 and dtype != torch.float32)
    return 256 if roomy else 128
