"""Which calls the chunked kernels take."""

import torch

from ...hardware import Hardware, gluon_unsupported, triton_unsupported
from ..call import Inputs, Options


def unsupported(x: Inputs, options: Options, hardware: Hardware) -> str | None:
    if reason := triton_unsupported(hardware, x.q.dtype):
        return reason
    if options.return_intermediate_states and options.chunk_size != 64:
        return f"returns intermediate states only for chunk_size 64, got {options.chunk_size}"
    most_keys = _most_key_channels(x.q.dtype, hardware)
    if x.q.shape[3] > most_keys:
        return f"needs a key size of at most {most_keys} for {x.q.dtype} on this device, got {x.q.shape[3]}"
    if x.v.shape[3] > 256:
        return f"needs a value size of at most 256, got {x.v.shape[3]}"
    return None


def sm90_unsupported(x: Inputs, options: Options, hardware: Hardware) -> str | None:
    if hardware.arch != "sm90":
        return f"needs sm90, got {hardware.arch or hardware.kind}"
    if reason := gluon_unsupported(hardware):
        return reason
    if x.g.ndim == 4:
        return "needs one gate for each head"
    if x.q.dtype not in (torch.bfloat16, torch.float16):
        return f"needs bfloat16 or float16, got {x.q.dtype}"
    if (x.k.shape[3], x.v.shape[3]) != (128, 128):
        return f"needs K = V = 128, got K={x.k.shape[3]} and V={x.v.shape[3]}"
    if not options.l2norm:
        return "needs use_qk_l2norm_in_kernel=True"
    if x.cu_seqlens is not None or options.return_intermediate_states:
        return "takes neither cu_seqlens nor return_intermediate_states"
    for name, tensor in ("q", x.q), ("k", x.k), ("v", x.v):
        steps = [stride for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False) if size > 1]
        if (
            tensor.stride(3) != 1
            or 0 in steps
            or any(n % 8 for n in (tensor.storage_offset(), tensor.stride(1), *steps))
        ):
            return f"needs the heads of {name} contiguous and 16-byte aligned, got strides {tensor.stride()}"
    return None


def _most_key_channels(dtype: torch.dtype, hardware: Hardware) -> int:
    """A program holds whole keys, so shared memory bounds their size, and on Blackwell tensor memory too."""
    roomy = hardware.kind == "interpreter" or (hardware.capability == 90 and dtype != torch.float32)
    return 256 if roomy else 128
