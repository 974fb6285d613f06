"""Which route takes a call. Every function here is pure, so routing is tested without the hardware."""

import torch

from ..hardware import Hardware, gluon_unsupported, triton_unsupported
from ..routing import choose
from .call import FP8_DTYPES, Call
from .tiling import triton_shared_bytes, triton_tiling


def triton_route_unsupported(call: Call, hardware: Hardware) -> str | None:
    dtype = torch.float32 if call.q.dtype in FP8_DTYPES else call.q.dtype  # FP8 is widened, so it runs anywhere
    reason = triton_unsupported(hardware, dtype)
    if reason or call.q.shape[0] == 0:
        return reason
    needed = triton_shared_bytes(call, triton_tiling(call, hardware), hardware)
    if needed > hardware.shared_bytes:
        return f"needs {needed} bytes of shared memory for {call.q.shape[2]} channels, got {hardware.shared_bytes}"
    return None


def _gfx950_unsupported(call: Call) -> str | None:
    heads, (_, page_size, kv_heads, _) = call.q.shape[1], call.latent.shape
    if heads > 16:
        return f"needs at most 16 query heads, got {heads}"
    if kv_heads != 1:
        return f"needs one KV head, got {kv_heads}"
    for name, tensor in ("q", call.q), ("kv_buffer", call.latent), ("out", call.out):
        if tensor.dtype != torch.bfloat16:
            return f"needs a bfloat16 {name}, got {tensor.dtype}"
    if page_size != 1:
        return f"needs page size 1, got {page_size}"
    if call.q_descale is not None or call.kv_descale is not None:
        return "takes no q_descale or kv_descale"
    for name in "q", "out", "cu_seqlens_q", "seqused_k", "block_tables":
        if not getattr(call, name).is_contiguous():
            return f"needs a contiguous {name}"
    if (call.latent.stride(0), call.rope.stride(0)) not in ((576, 576), (512, 64)):
        return "needs a contiguous kv_buffer"
    return None


def _sm90_unsupported(call: Call) -> str | None:
    if call.q.dtype == torch.float32:
        return "needs q in bfloat16, float16 or FP8, got torch.float32"
    return None


def gluon_route_unsupported(call: Call, hardware: Hardware) -> str | None:
    if hardware.arch not in ("sm90", "gfx950"):
        return f"needs an sm90 or gfx950 GPU, got {hardware.arch or hardware.kind}"
    if reason := gluon_unsupported(hardware):
        return reason
    if (call.latent.shape[3], call.rope.shape[3]) != (512, 64):
        return f"needs 512 + 64 channels, got {call.latent.shape[3]} + {call.rope.shape[3]}"
    reason = _gfx950_unsupported(call) if hardware.arch == "gfx950" else _sm90_unsupported(call)
    if not reason and not call.cache_is_aligned:
        return "needs a kv_buffer aligned to 16 bytes, with contiguous channels and other strides divisible by 16"
    return reason


def choose_route(backend: str, call: Call, hardware: Hardware) -> str:
    routes = {
        "gluon": lambda call: gluon_route_unsupported(call, hardware),
        "triton": lambda call: triton_route_unsupported(call, hardware),
        "torch": lambda _: None,
    }
    return choose("mla_decode_fwd", backend, routes, call)
