"""From the keywords that transformers hands down to every layer, to the ones that our ops take."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor


def _bounds(kwargs: dict[str, Any]) -> Tensor | None:
    bounds = kwargs.get("cu_seqlens")
    return kwargs.get("cu_seq_lens_q") if bounds is None else bounds


def keywords_of(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters) - {"q", "k", "v", "g", "beta"}


def for_delta_rule(
    known: frozenset[str], kwargs: dict[str, Any], initial_state: Tensor | None, output_final_state: bool, l2norm: bool
) -> dict[str, Any]:
    """The `known` keywords, with the packing spelt as the ops spell it. The rest are meant for other layers."""
    options = {name: value for name, value in kwargs.items() if name in known}
    if kwargs.get("cp_context") is None:
        options["cu_seqlens"] = _bounds(kwargs)
        if options["cu_seqlens"] is None and kwargs.get("seq_idx") is not None:
            raise ValueError("seq_idx alone cannot keep the delta rule's sequences apart: also pass cu_seq_lens_q")
    elif "cp_context" not in known or initial_state is not None or output_final_state:
        raise ValueError("cp_context cannot be used with a cache: call the model with use_cache=False")
    else:  # the context has this rank's bounds; any others are the whole batch's, for full attention
        options["cu_seqlens"] = None
    options["initial_state"] = initial_state
    options["output_final_state"] = output_final_state
    options["use_qk_l2norm_in_kernel"] = l2norm
    return options


def for_convolution(kwargs: dict[str, Any], x: Tensor, weight: Tensor) -> dict[str, Any]:
    """One description of the packing, out of the several that may come."""
    if kwargs.get("cp_context") is not None:
        return {"cp_context": kwargs["cp_context"]}
    bounds = _bounds(kwargs)
    if bounds is None:
        return {"seq_idx": kwargs.get("seq_idx")}
    if x.shape[-1] <= weight.shape[-1]:  # a cache pads a batch of fewer tokens than taps on the left
        bounds = bounds + (x.shape[-1] - bounds[-1])
    return {"cu_seqlens": bounds}
