"""`mla_decode_fwd`: its custom op, and the public function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..eager import is_plain_eager, needs_grad
from ..hardware import describe
from ..replay import empty, replayed, view_of
from ..routing import check_backend
from . import torch_path
from .call import FP8_DTYPES, Call
from .checks import cache_parts, check_numbers, check_rest
from .routes import choose_route
from .splits import check_splits


def _decode(call: Call, backend: str) -> None:
    hardware = describe(call.q.device)
    route = choose_route(backend, call, hardware)
    if call.out.numel() == 0:
        return
    if route == "torch" or call.capacity == 0 or call.latent.shape[0] == 0:  # The kernels take a page for granted.
        with torch.autocast(call.q.device.type, enabled=False):
            torch_path.decode(call)
    else:
        from . import launcher  # imports Triton

        launcher.decode(route, call, hardware)


def _new_empty(like: Tensor, *shape: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def _checked(
    tensors: Sequence[Any], paired: bool, sizes: tuple[int, int], numbers: tuple[Any, ...], new: Callable[..., Tensor]
) -> Call:
    q, out, cu_seqlens_q, seqused_k, block_tables, q_descale, kv_descale, *cache = tensors
    latent, rope = cache_parts(q, cache if paired else cache[0], *sizes)
    tokens, heads, _ = q.shape
    if out is None:
        out = new(q, tokens, heads, sizes[0], dtype=torch.bfloat16 if q.dtype in FP8_DTYPES else q.dtype)
    lse = new(q, tokens, heads, dtype=torch.float32)
    call = Call(q, latent, rope, out, lse, cu_seqlens_q, seqused_k, block_tables, q_descale, kv_descale, *numbers)
    check_rest(call)
    return call


def _check_and_decode(tensors: Sequence[Any], settings: tuple[Any, Any, Any], backend: str) -> tuple[Tensor, Tensor]:
    """The checks take longer than a short call runs, so they are left out of its replays too."""
    call = _checked(tensors, *settings, empty)
    for part in call.latent, call.rope:
        if all(part is not tensor for tensor in tensors):
            view_of(tensors[-1], part)
    _decode(call, backend)
    return call.out, call.lse


def _decode_checked(tensors: Sequence[Any], numbers: tuple[Any, ...], backend: str) -> tuple[()]:
    _decode(Call(*tensors, *numbers), backend)
    return ()


@torch.library.custom_op(add_op_namespace_prefix("mla_decode_fwd"), mutates_args=("out", "lse"))
def _decode_op(
    q: Tensor,
    latent: Tensor,
    rope: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    block_tables: Tensor,
    q_descale: Tensor | None,
    kv_descale: Tensor | None,
    scale: float,
    causal: bool,
    splits: int | None,
    clears: bool,
    backend: str,
) -> None:
    tensors = q, latent, rope, out, lse, cu_seqlens_q, seqused_k, block_tables, q_descale, kv_descale
    replayed(_decode_checked, tensors, (scale, causal, splits, clears), backend)


_decode_op.register_fake(lambda *_: None)


def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor | tuple[Tensor, Tensor],
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    max_seqlen_kv: int,
    block_tables: Tensor,
    softmax_scale: float,
    kv_lora_rank: int = 512,
    qk_rope_head_dim: int = 64,
    causal: bool = True,
    q_descale: Tensor | None = None,
    kv_descale: Tensor | None = None,
    *,
    num_kv_splits: int | None = None,
    return_lse: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from a few new tokens of each sequence to its paged latent cache. Inference only.

    Args:
        q: `[tokens, heads, kv_lora_rank + qk_rope_head_dim]`, the sequences' query tokens one after another.
        kv_buffer: `[pages, page_size, kv_heads, kv_lora_rank + qk_rope_head_dim]`, or those two parts as a pair of
            tensors. A slot is a key, and its first `kv_lora_rank` channels are the value. It has q's dtype, or FP8.
        out: `[tokens, heads, kv_lora_rank]` to write into, or None for a new tensor of q's dtype (bfloat16 for FP8).
        cu_seqlens_q: `[sequences + 1]`; sequence b has the query tokens `cu_seqlens_q[b]:cu_seqlens_q[b + 1]`.
        seqused_k: `[sequences]`, each context's length, its query tokens included.
        max_seqlen_kv: the longest context. Nothing depends on it, so a CUDA graph stays right when lengths outgrow it.
        block_tables: `[sequences, pages per sequence]`; key t of sequence b is in page
            `block_tables[b, t // page_size]`.
        softmax_scale: multiplies the scores.
        causal: query i of a sequence's n sees keys 0 to `length - n + i`; if False, all of them.
        q_descale, kv_descale: one float32 each on q's device, by which the stored values are multiplied.
        num_kv_splits: cut every context into this many pieces, 1 to 256. None balances the batch on the device.
        return_lse: also return the scores' log-sum-exp: natural log, float32, `[tokens, heads]`.
        backend: "auto", "gluon", "triton" or "torch".

    Returns:
        `out`, or `(out, lse)`. A query that sees no key gets zeros and an LSE of -inf. A length or a used table entry
        that is out of range gives its sequence NaN, and such a `cu_seqlens_q` gives all of them NaN.
    """
    check_splits(num_kv_splits)
    check_backend("mla_decode_fwd", backend)
    check_numbers(max_seqlen_kv, kv_lora_rank, qk_rope_head_dim, softmax_scale, causal)
    paired = isinstance(kv_buffer, (tuple, list))
    cache = kv_buffer if paired else (kv_buffer,)
    tensors = q, out, cu_seqlens_q, seqused_k, block_tables, q_descale, kv_descale, *cache
    settings = paired, (kv_lora_rank, qk_rope_head_dim), (softmax_scale, causal, num_kv_splits, out is None)
    if is_plain_eager(*tensors) and q is not None and not needs_grad(*tensors):
        found: Any = replayed(_check_and_decode, tensors, settings, backend)
        out, lse = found[0] if out is None else out, found[1]
    else:
        call = _checked(tensors, *settings, _new_empty)
        _decode_op(*call, backend)
        out, lse = call.out, call.lse
    return (out, lse) if return_lse else out
