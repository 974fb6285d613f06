"""A whole model on tokens that are divided among ranks: its attention, and the checks of its inputs."""

import copy
import functools
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...attention import attend_across_ranks
from ...context import CPContext
from ...runtime.checks import Checks
from . import packing
from .subclasses import own_forward

_IMPLEMENTATION = f"{__name__}.attention"
_NOT_SUPPORTED = ("softcap", "s_aux", "position_bias", "head_mask")  # Keywords that would change the scores.


def _attention_functions() -> Any:
    return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS


def has_own_attention(config: Any) -> bool:
    """Whether the user has registered an attention function, such as a ring attention, that takes the context."""
    function = _attention_functions().get(config._attn_implementation)
    return function is not None and "cp_context" in inspect.signature(function).parameters


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *, cp_context: CPContext, **kwargs: Any
) -> tuple[Tensor, None]:
    """One of transformers' attention functions. The context takes the mask's place."""
    if given := [name for name in _NOT_SUPPORTED if kwargs.get(name) is not None]:
        raise ValueError(f"cp_context does not reach {type(module).__name__}, whose attention has {given[0]}")
    scale, window = kwargs.get("scaling") or query.shape[3] ** -0.5, kwargs.get("sliding_window")
    # Under autocast they may differ in dtype.
    key, value = (tensor.to(query.dtype) for tensor in (key, value))
    output = attend_across_ranks(query[0], key[0], value[0], cp_context, scale, window, kwargs.get("dropout", 0.0))
    return output.transpose(0, 1)[None].contiguous(), None


def _with_our_attention(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The module names its attention function in a configuration that it shares, so for this call it gets a copy."""
    config = module.config
    if has_own_attention(config):
        return own_forward(module, *args, **kwargs)
    if not re.search("sdpa|eager|flash|flex", name := config._attn_implementation or "eager"):
        raise ValueError(f"cp_context does not reach the attention function {name!r}, which has no such parameter")
    _attention_functions()[_IMPLEMENTATION] = _attention
    module.config = copy.copy(config)
    module.config._attn_implementation_internal = _IMPLEMENTATION
    try:
        return own_forward(module, *args, **kwargs)
    finally:
        module.config = config


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def attention_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """An attention module's own `forward`, across the ranks if there is a context."""
    if kwargs.get("cp_context") is None:
        return own_forward(module, *args, **kwargs)
    return _uncompiled(_with_our_attention)(module, *args, **kwargs)


@dataclass(frozen=True)
class Attention:
    """For a module that calls one of transformers' attention functions."""

    def forward(self, original: type[nn.Module]) -> Callable[..., Any]:
        @functools.wraps(original.forward)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return attention_forward(module, *args, **kwargs)

        return forward


@dataclass(frozen=True)
class Head:
    """For a model that computes a loss. It would shift the labels, and average over them, within one rank."""

    def forward(self, original: type[nn.Module]) -> Callable[..., Any]:
        place = list(inspect.signature(original.forward).parameters).index("labels") - 1

        @functools.wraps(original.forward)
        def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("cp_context") is not None and kwargs.get("shift_labels") is None:
                if (args[place] if len(args) > place else kwargs.get("labels")) is not None:
                    raise ValueError("with cp_context, labels need shift_labels: use the context's model_inputs")
            return own_forward(model, *args, **kwargs)

        return forward


def _problem(context: CPContext, call: dict[str, Any], tokens: Tensor, has_cache: bool) -> str | None:
    expected = context.position_ids.to(tokens.device)
    mask, positions, bounds = call.get("attention_mask"), call.get("position_ids"), packing.bounds_in(call)
    if tokens.shape != expected.shape:
        return f"the input must be this rank's tokens, {list(expected.shape)}, got {list(tokens.shape)}"
    if has_cache:
        return "a cache cannot be used"
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2 and mask.all()):
        return "attention_mask may hide nothing: make the padding a sequence of its own"
    if positions is not None and (positions.shape[-2:] != expected.shape or (positions != expected).any()):
        return "position_ids must be the context's, which count from each sequence's start on whichever rank that is"
    if bounds is not None and set(bounds.tolist()) != set(context.global_cu_seqlens):
        return "cu_seq_lens_q must be the bounds that the context was built from"
    if call.get("seq_idx") is not None:
        return "seq_idx cannot be used: the context has the packing"
    return None


def _agreed(call: dict[str, Any], tokens: Tensor, has_cache: bool) -> dict[str, Any]:
    context = call["cp_context"]
    if not isinstance(context, CPContext):
        Checks("a model").refuse("cp_context", "come from build_cp_context", type(context).__name__)
    shared = {
        "cu_seqlens": hash(context.global_cu_seqlens),
        "layout": context.layout,
        "gradient mode": torch.is_grad_enabled(),
    }
    everyone: list[Any] = [None] * context.world_size
    dist.all_gather_object(everyone, (shared, _problem(context, call, tokens, has_cache)), group=context.group)
    for rank, (theirs, problem) in enumerate(everyone):
        if differences := [name for name in shared if theirs[name] != everyone[0][0][name]]:
            raise ValueError(f"with cp_context, every rank needs the same {differences[0]}, but 0 and {rank} differ")
        if problem:
            raise ValueError(f"with cp_context, on rank {rank}: {problem}")
    # Given a mask for each query, transformers builds none. This one takes no memory, and nothing reads it.
    mask = tokens.new_ones((), dtype=torch.bool).expand(1, 1, tokens.shape[1], tokens.shape[1])
    return call | {"attention_mask": mask, "position_ids": context.position_ids.to(tokens.device)}


def agreed_inputs(call: dict[str, Any], tokens: Tensor, has_cache: bool) -> dict[str, Any]:
    """A backbone's arguments with the right positions. The ranks compare theirs first, so all raise or none."""
    return _uncompiled(_agreed)(call, tokens, has_cache)  # type: ignore[no-any-return]
