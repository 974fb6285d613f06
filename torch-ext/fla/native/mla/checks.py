"""Argument checks, made before routing so that every route refuses the same things. None reads a tensor's values."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..eager import needs_grad
from .call import FLOAT_DTYPES, FP8_DTYPES, Call

_INPUT_DTYPES = FLOAT_DTYPES + FP8_DTYPES
_INDEX_DTYPES = (torch.int32, torch.int64)


def refuse(name: str, expected: str, got: Any) -> NoReturn:
    raise ValueError(f"mla_decode_fwd: {name} must {expected}, got {got}")


def check_tensor(
    name: str,
    tensor: Any,
    shape: tuple[int | str, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None,
) -> None:
    """A string in `shape` names a dimension of any size."""
    if not isinstance(tensor, Tensor):
        refuse(name, "be a tensor", type(tensor).__name__)
    fits = tensor.dim() == len(shape)
    for got, expected in zip(tensor.shape, shape, strict=False):
        fits = fits and (isinstance(expected, str) or got == expected)
    if not fits:
        refuse(name, f"have shape [{', '.join(map(str, shape))}]", list(tensor.shape))
    if tensor.dtype not in dtypes:
        refuse(name, f"have dtype {' or '.join(map(str, dict.fromkeys(dtypes)))}", tensor.dtype)
    if device is not None and tensor.device != device:
        refuse(name, f"be on q's device, {device}", tensor.device)


def _check_integer(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)) or value < least:
        refuse(name, f"be an integer of at least {least}", repr(value))


def check_numbers(longest: Any, latent_size: Any, rope_size: Any, scale: Any, causal: Any) -> None:
    _check_integer("max_seqlen_kv", longest, 0)
    _check_integer("kv_lora_rank", latent_size, 1)
    _check_integer("qk_rope_head_dim", rope_size, 0)
    if isinstance(scale, bool) or not isinstance(scale, (int, float, torch.SymFloat)):
        refuse("softmax_scale", "be a number", type(scale).__name__)
    if not isinstance(causal, bool):
        refuse("causal", "be True or False", repr(causal))


def cache_parts(q: Tensor, kv_buffer: Any, latent_size: int, rope_size: int) -> tuple[Tensor, Tensor]:
    """Check the query and the cache, and return the cache's latent and RoPE parts."""
    check_tensor("q", q, ("tokens", "heads", latent_size + rope_size), _INPUT_DTYPES, None)
    dtypes = FP8_DTYPES if q.dtype in FP8_DTYPES else (q.dtype, *FP8_DTYPES)
    pages = ("pages", "page_size", "kv_heads")
    if isinstance(kv_buffer, (tuple, list)):
        if len(kv_buffer) != 2:
            refuse("kv_buffer", "be a tensor or a pair (latent, rope)", f"{len(kv_buffer)} items")
        latent, rope = kv_buffer
        check_tensor("kv_buffer[0]", latent, (*pages, latent_size), dtypes, q.device)
        check_tensor("kv_buffer[1]", rope, (*latent.shape[:3], rope_size), (latent.dtype,), q.device)
    else:
        check_tensor("kv_buffer", kv_buffer, (*pages, latent_size + rope_size), dtypes, q.device)
        latent, rope = kv_buffer.split_with_sizes((latent_size, rope_size), 3)
    heads, kv_heads = q.shape[1], latent.shape[2]
    if kv_heads == 0 or heads % kv_heads:
        refuse("q", f"have a multiple of kv_buffer's {kv_heads} heads", heads)
    return latent, rope


def check_rest(call: Call) -> None:
    """Check the tensors that `cache_parts` has not."""
    device = call.q.device
    check_tensor("out", call.out, (*call.q.shape[:2], call.latent.shape[3]), FLOAT_DTYPES, device)
    for size, stride in zip(call.out.shape, call.out.stride(), strict=True):
        if stride == 0 and size > 1:
            refuse("out", "not be an expanded view", f"strides {call.out.stride()}")
    check_tensor("seqused_k", call.seqused_k, ("sequences",), _INDEX_DTYPES, device)
    sequences = call.seqused_k.shape[0]
    check_tensor("cu_seqlens_q", call.cu_seqlens_q, (sequences + 1,), _INDEX_DTYPES, device)
    check_tensor("block_tables", call.block_tables, (sequences, "pages per sequence"), _INDEX_DTYPES, device)
    if sequences == 0 and call.q.shape[0]:
        refuse("seqused_k", f"name a sequence for q's {call.q.shape[0]} tokens", "none")
    for name, descale in ("q_descale", call.q_descale), ("kv_descale", call.kv_descale):
        if descale is not None:
            check_tensor(name, descale, (1,) * getattr(descale, "ndim", 0), (torch.float32,), device)
    for name, tensor in ("q", call.q), ("kv_buffer", call.latent), ("kv_buffer", call.rope), ("out", call.out):
        if needs_grad(tensor):
            raise ValueError(
                f"mla_decode_fwd: {name} requires grad, but this op has no backward pass; "
                f"call it under torch.no_grad() or detach {name}"
            )
