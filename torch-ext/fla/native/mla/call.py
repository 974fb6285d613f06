"""MLA decode's arguments, and their checks. None of those reads a tensor's values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.checks import INDICES, Checks
from ..runtime.routing import Call
from .splits import MAX_SPLITS

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
OUT_DTYPES = FLOAT_DTYPES + FP8_DTYPES[:2]


class Inputs(NamedTuple):
    q: Tensor  # [tokens, heads, latent + rope]
    kv_buffer: Tensor  # [pages, page_size, kv_heads, latent + rope], or the latent part alone
    rope_buffer: Tensor | None  # The RoPE part, if the cache came as a pair.
    out: Tensor | None  # [tokens, heads, latent]
    cu_seqlens_q: Tensor  # [sequences + 1]
    seqused_k: Tensor  # [sequences]
    block_tables: Tensor  # [sequences, pages per sequence]
    q_descale: Tensor | None  # One float32.
    kv_descale: Tensor | None  # One float32.
    out_scale: Tensor | None = None  # One float32.


class Options(NamedTuple):
    scale: float
    latent_size: int
    rope_size: int
    causal: bool
    splits: int | None
    backend: str
    function: str = "mla_decode_fwd"


MlaCall = Call[Inputs, Options]


class Attention(NamedTuple):
    """A call as the routes work on it, with the cache in two parts and the results allocated."""

    q: Tensor
    latent: Tensor  # [pages, page_size, kv_heads, latent]: the value, and the first part of the key
    rope: Tensor  # [pages, page_size, kv_heads, rope]: the rest of the key
    out: Tensor
    lse: Tensor  # [tokens, heads], contiguous float32
    cu_seqlens_q: Tensor
    seqused_k: Tensor
    block_tables: Tensor
    q_descale: Tensor | None
    kv_descale: Tensor | None
    out_scale: Tensor | None
    scale: float
    causal: bool
    splits: int | None
    clears: bool  # `out` is ours, so its rows that belong to no sequence must be written too.

    @property
    def results(self) -> tuple[Tensor | None, Tensor]:
        return self.out if self.clears else None, self.lse

    @property
    def group(self) -> int:
        """The query heads that share one KV head."""
        return self.q.shape[1] // self.latent.shape[2]

    @property
    def capacity(self) -> int:
        """The longest context that the block table can describe."""
        return min(self.block_tables.shape[1] * self.latent.shape[1], 1 << 30)

    @property
    def cache_is_aligned(self) -> bool:
        """Whether Triton can prove that copies of 16 bytes are aligned, as asynchronous ones must be."""
        for part in self.latent, self.rope:
            page, slot, head, channel = part.stride()
            if channel != 1 or (part.data_ptr() | page | slot | head) % 16:
                return False
        return True


def empty_results(inputs: Inputs, options: Options) -> tuple[Tensor | None, Tensor]:
    """A new output unless the caller gave one, and the LSE."""
    q, (tokens, heads, _) = inputs.q, inputs.q.shape
    dtype = torch.bfloat16 if q.dtype in FP8_DTYPES else q.dtype
    out = q.new_empty((tokens, heads, options.latent_size), dtype=dtype) if inputs.out is None else None
    return out, q.new_empty((tokens, heads), dtype=torch.float32)


def attention_of(call: MlaCall) -> Attention:
    (q, latent, rope, given, *indices_and_descales), options = call.inputs, call.options
    if rope is None:
        latent, rope = latent.split_with_sizes((options.latent_size, options.rope_size), 3)
    new, lse = empty_results(call.inputs, options)
    fields: list[Any] = [q, latent, rope, new if given is None else given, lse, *indices_and_descales]
    return Attention._make([*fields, options.scale, options.causal, options.splits, given is None])


def _check_options(checks: Checks, options: Options) -> None:
    splits = options.splits
    if splits is not None and (type(splits) is not int or not 1 <= splits <= MAX_SPLITS):
        checks.refuse("num_kv_splits", f"be None or an integer from 1 to {MAX_SPLITS}", repr(splits))
    checks.integer("kv_lora_rank", options.latent_size, 1)
    checks.integer("qk_rope_head_dim", options.rope_size, 0)
    checks.number("softmax_scale", options.scale)
    if not isinstance(options.causal, bool):
        checks.refuse("causal", "be True or False", repr(options.causal))


def _check_query_and_cache(checks: Checks, inputs: Inputs, options: Options) -> None:
    latent, rope, pages = options.latent_size, options.rope_size, ("pages", "page_size", "kv_heads")
    q = checks.tensor("q", inputs.q, FLOAT_DTYPES + FP8_DTYPES, ("tokens", "heads", latent + rope))
    dtypes = FP8_DTYPES if q.dtype in FP8_DTYPES else (q.dtype, *FP8_DTYPES)
    if inputs.rope_buffer is None:
        cache = checks.tensor("kv_buffer", inputs.kv_buffer, dtypes, (*pages, latent + rope))
    else:
        cache = checks.tensor("kv_buffer[0]", inputs.kv_buffer, dtypes, (*pages, latent))
        checks.tensor("kv_buffer[1]", inputs.rope_buffer, (cache.dtype,), (*cache.shape[:3], rope))
    if cache.shape[2] == 0 or q.shape[1] % cache.shape[2]:
        checks.refuse("q", f"have a multiple of kv_buffer's {cache.shape[2]} heads", q.shape[1])


def check(inputs: Inputs, options: Options, needs_grad: bool) -> tuple[Inputs, Options]:
    checks = Checks(options.function)
    _check_options(checks, options)
    _check_query_and_cache(checks, inputs, options)
    q, cache, rope, out, cu_seqlens_q, seqused_k, block_tables, *scales = inputs
    if out is not None:
        checks.writable("out", checks.tensor("out", out, OUT_DTYPES, (*q.shape[:2], options.latent_size)))
    sequences = checks.tensor("seqused_k", seqused_k, INDICES, ("sequences",)).shape[0]
    checks.tensor("cu_seqlens_q", cu_seqlens_q, INDICES, (sequences + 1,))
    checks.tensor("block_tables", block_tables, INDICES, (sequences, "pages per sequence"))
    if sequences == 0 and q.shape[0]:
        checks.refuse("seqused_k", f"name a sequence for q's {q.shape[0]} tokens", "none")
    for name, scale in zip(Inputs._fields[-3:], scales, strict=True):
        if scale is not None:
            checks.tensor(name, scale, (torch.float32,), (1,) * getattr(scale, "ndim", 0))
    if needs_grad:
        for name, tensor in ("q", q), ("kv_buffer", cache), ("kv_buffer", rope), ("out", out):
            if tensor is not None and tensor.requires_grad:
                remedy = f"call it under torch.no_grad() or detach {name}"
                checks.fail(f"{name} requires grad, but this op has no backward pass; {remedy}")
        scales = [None if scale is None else scale.detach() for scale in scales]
    return Inputs(q, cache, rope, out, cu_seqlens_q, seqused_k, block_tables, *scales), options
