"""`mla_decode_fwd`: its custom op, and the public function."""

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..eager import is_plain_eager
from ..hardware import describe
from . import torch_path
from .call import FP8_DTYPES, Call
from .checks import cache_parts, check_integer, check_rest
from .routes import choose_route
from .splits import check_splits


def _decode(call: Call, backend: str) -> None:
    hardware = describe(call.q.device)
    route = choose_route(backend, call, hardware)
    if call.out.numel() == 0:
        return
    if route == "torch":
        with torch.autocast(call.q.device.type, enabled=False):
            torch_path.decode(call)
    elif call.capacity == 0 or call.latent.shape[0] == 0:  # the kernels take a first page for granted
        call.out.zero_()
        call.lse.fill_(-torch.inf)
    else:
        from . import launcher  # imports Triton

        launcher.decode(route, call, hardware)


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
    backend: str,
) -> None:
    tensors = q, latent, rope, out, lse, cu_seqlens_q, seqused_k, block_tables, q_descale, kv_descale
    _decode(Call(*tensors, scale, causal, splits), backend)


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
        `out`, or `(out, lse)`. A query that sees no key gets zeros and an LSE of -inf.
    """
    check_splits(num_kv_splits)
    check_integer("max_seqlen_kv", max_seqlen_kv, 0)
    latent, rope = cache_parts(q, kv_buffer, kv_lora_rank, qk_rope_head_dim)
    tokens, heads, _ = q.shape
    if out is None:
        out = q.new_empty((tokens, heads, kv_lora_rank), dtype=torch.bfloat16 if q.dtype in FP8_DTYPES else q.dtype)
    lse = q.new_empty((tokens, heads), dtype=torch.float32)
    tensors = q, latent, rope, out, lse, cu_seqlens_q, seqused_k, block_tables, q_descale, kv_descale
    call = Call(*tensors, softmax_scale, causal, num_kv_splits)
    check_rest(call)
    if is_plain_eager(*tensors):
        _decode(call, backend)
    else:
        _decode_op(*call, backend)
    return (out, lse) if return_lse else out
