"""From the keywords that transformers hands down to every layer, to calls of our ops."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime.eager import needs_grad
from . import packing


def keywords_of(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters) - {"q", "k", "v", "g", "beta"}


def _delta_rule_bounds(kwargs: dict[str, Any], tokens: int) -> Tensor | None:
    bounds, seq_idx = packing.bounds_in(kwargs), kwargs.get("seq_idx")
    if bounds is None and seq_idx is not None and tokens > 1:  # A whole model has worked the bounds out already.
        return packing.bounds_from_starts(packing.changes_of(seq_idx))
    return bounds


def run_delta_rule(
    op: Callable[..., Any], known: frozenset[str], tensors: tuple[Tensor, ...], kwargs: dict[str, Any], **given: Any
) -> tuple[Tensor, Tensor | None]:
    """Call `op` on q, k, v, g and beta, with `given` and the `known` ones of `kwargs`. Others are not for us."""
    options = {name: value for name, value in kwargs.items() if name in known} | given
    state, shape = options["initial_state"], tensors[2].shape
    if kwargs.get("cp_context") is None:
        options["cu_seqlens"] = _delta_rule_bounds(kwargs, shape[1])
    elif "cp_context" not in known or state is not None or options["output_final_state"]:
        raise ValueError("cp_context cannot be used with a cache: call the model with use_cache=False")
    else:  # The context has this rank's bounds; any others are the whole batch's, for full attention.
        options["cu_seqlens"] = None
    if state is not None and needs_grad(state, *tensors):
        options["initial_state"] = state.clone()  # The cache overwrites its own before the backward pass reads it.
    is_in_rows = options["cu_seqlens"] is not None and shape[0] > 1
    q, k, v, g, beta = (tensor.flatten(0, 1)[None] for tensor in tensors) if is_in_rows else tensors
    result = op(q, k, v, g=g, beta=beta, **options)
    return (result[0].view(shape), *result[1:]) if is_in_rows else result  # type: ignore[no-any-return]


def for_convolution(kwargs: dict[str, Any], x: Tensor, weight: Tensor) -> dict[str, Any]:
    """One description of the packing, out of the several that may come.

    A cache puts its earlier inputs, or zeros, before the tokens. They count as the first sequence's.
    """
    if kwargs.get("cp_context") is not None:
        return {"cp_context": kwargs["cp_context"]}
    (batch, _, tokens), seq_idx, bounds = x.shape, kwargs.get("seq_idx"), packing.bounds_in(kwargs)
    if seq_idx is not None:
        earlier = tokens - seq_idx.shape[1]
        return {"seq_idx": torch.cat([seq_idx[:, :1].expand(-1, earlier), seq_idx], 1) if earlier > 0 else seq_idx}
    if bounds is None:
        return {}
    if tokens <= weight.shape[-1] and batch == 1:
        bounds = bounds + (tokens - bounds[-1])
    marks = bounds.new_zeros(batch * tokens + 1).index_fill(0, bounds[:-1].long().clamp(0, batch * tokens), 1)
    return {"seq_idx": marks[:-1].view(batch, tokens).cumsum(1)}
