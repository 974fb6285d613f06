"""The public MLA decode."""

from torch import Tensor

from ..runtime.checks import Checks
from .call import Inputs, Options
from .ops import DECODE

_CHECKS = Checks("mla_decode_fwd")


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
    q_scales: None = None,
    out_scale: Tensor | None = None,
    shuffled_kv_cache: bool = False,
    skip_reduce: bool = False,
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
            It may be FP8 with four exponent bits, and is then clamped to that type's range.
        cu_seqlens_q: `[sequences + 1]`; sequence b has the query tokens `cu_seqlens_q[b]:cu_seqlens_q[b + 1]`.
        seqused_k: `[sequences]`, each context's length, its query tokens included.
        max_seqlen_kv: the longest context. Nothing depends on it, so a CUDA graph stays right when lengths outgrow it.
        block_tables: `[sequences, pages per sequence]`; key t of sequence b is in page
            `block_tables[b, t // page_size]`.
        softmax_scale: multiplies the scores.
        causal: query i of a sequence's n sees keys 0 to `length - n + i`; if False, all of them.
        q_descale, kv_descale: one float32 each on q's device, by which the stored values are multiplied.
        out_scale: one float32, by which the result is divided before it is stored.
        q_scales, shuffled_kv_cache, skip_reduce: aiter's, taken only at these defaults.
        num_kv_splits: cut every context into this many pieces, 1 to 256. None balances the batch on the device.
        return_lse: also return the scores' log-sum-exp: natural log, float32, `[tokens, heads]`.
        backend: "auto", "gluon", "triton" or "torch".

    Returns:
        `out`, or `(out, lse)`. A query that sees no key gets zeros and an LSE of -inf. A length or a used table entry
        that is out of range gives its sequence NaN, and such a `cu_seqlens_q` gives all of them NaN.
    """
    _CHECKS.integer("max_seqlen_kv", max_seqlen_kv, 0)
    if q_scales is not None:
        _CHECKS.fail("q_scales is not supported: give q with one q_descale for all of it")
    if shuffled_kv_cache:
        _CHECKS.fail(
            "shuffled_kv_cache=True is not supported: give kv_buffer as [pages, page_size, kv_heads, channels]"
        )
    if skip_reduce:
        _CHECKS.fail("skip_reduce=True is not supported: return_lse=True gives what is needed to merge results")
    rope = None
    if isinstance(kv_buffer, (tuple, list)):
        if len(kv_buffer) != 2 or kv_buffer[1] is None:
            _CHECKS.refuse("kv_buffer", "be a tensor or a pair (latent, rope)", f"{len(kv_buffer)} items")
        kv_buffer, rope = kv_buffer
    inputs = Inputs(q, kv_buffer, rope, out, cu_seqlens_q, seqused_k, block_tables, q_descale, kv_descale, out_scale)
    new, lse = DECODE(inputs, Options(softmax_scale, kv_lora_rank, qk_rope_head_dim, causal, num_kv_splits, backend))
    result = new if out is None else out
    return (result, lse) if return_lse else result
