"""MLA decode's routes."""

import torch

from ..runtime import hardware
from ..runtime.op import Op, lazily
from ..runtime.routing import Route, takes_anything
from . import torch_route
from .call import FP8_DTYPES, Attention, Inputs, MlaCall, Options, attention_of, check, empty_results
from .tiling import triton_shared_bytes, triton_tiling


def _triton_unsupported(call: MlaCall) -> str | None:
    work, card = attention_of(call), call.hardware
    dtype = torch.float32 if work.q.dtype in FP8_DTYPES else work.q.dtype  # FP8 is widened, so it runs anywhere
    reason = hardware.triton_unsupported(card, dtype)
    if reason or work.q.shape[0] == 0:
        return reason
    needed = triton_shared_bytes(work, triton_tiling(work, card), card)
    if needed > card.shared_bytes:
        return f"needs {needed} bytes of shared memory for {work.q.shape[2]} channels, got {card.shared_bytes}"
    return None


def _gfx950_unsupported(work: Attention) -> str | None:
    heads, (_, page_size, kv_heads, _) = work.q.shape[1], work.latent.shape
    if heads > 16:
        return f"needs at most 16 query heads, got {heads}"
    if kv_heads != 1:
        return f"needs one KV head, got {kv_heads}"
    for name, tensor in ("q", work.q), ("kv_buffer", work.latent), ("out", work.out):
        if tensor.dtype != torch.bfloat16:
            return f"needs a bfloat16 {name}, got {tensor.dtype}"
    if page_size != 1:
        return f"needs page size 1, got {page_size}"
    if work.q_descale is not None or work.kv_descale is not None:
        return "takes no q_descale or kv_descale"
    for name in "q", "out", "cu_seqlens_q", "seqused_k", "block_tables":
        if not getattr(work, name).is_contiguous():
            return f"needs a contiguous {name}"
    if (work.latent.stride(0), work.rope.stride(0)) not in ((576, 576), (512, 64)):
        return "needs a contiguous kv_buffer"
    return None


def _nvidia_unsupported(work: Attention, card: hardware.Hardware) -> str | None:
    if work.q.dtype == torch.float32:
        return "needs q in bfloat16, float16 or FP8, got torch.float32"
    if card.has_mma_sync and work.latent.itemsize == 1:
        return f"needs a kv_buffer of 16 bits on {card.arch}, got {work.latent.dtype}"
    return None


def _gluon_unsupported(call: MlaCall) -> str | None:
    work, card = attention_of(call), call.hardware
    if card.arch not in ("sm90", "gfx950") and not card.has_mma_sync:
        return f"needs gfx950 or an NVIDIA card other than a Blackwell server, got {card.arch or card.kind}"
    if reason := hardware.gluon_unsupported(card):
        return reason
    if (work.latent.shape[3], work.rope.shape[3]) != (512, 64):
        return f"needs 512 + 64 channels, got {work.latent.shape[3]} + {work.rope.shape[3]}"
    reason = _gfx950_unsupported(work) if card.arch == "gfx950" else _nvidia_unsupported(work, card)
    if not reason and not work.cache_is_aligned:
        return "needs a kv_buffer aligned to 16 bytes, with contiguous channels and other strides divisible by 16"
    return reason


def _is_trivial(call: MlaCall) -> bool:
    """The kernels take a query and a page for granted."""
    inputs = call.inputs
    return any(size == 0 for size in (*inputs.q.shape[:2], *inputs.kv_buffer.shape[:2], inputs.block_tables.shape[1]))


DECODE = Op(
    "mla_decode_fwd",
    Inputs,
    Options,
    check,
    routes=(
        Route("gluon", _gluon_unsupported, lazily(__package__, ".launchers", "decode")),
        Route("triton", _triton_unsupported, lazily(__package__, ".launchers", "decode")),
        Route("torch", takes_anything, torch_route.decode),
    ),
    empty_results=empty_results,
    result_count=2,
    writes=("out",),
    is_trivial=_is_trivial,
)
