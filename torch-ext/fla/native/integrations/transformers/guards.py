"""What runs before a switched model's own `forward`: a packed batch is kept apart in every layer, or refused."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import context_parallel, packing
from .hooked_functions import shared_functions
from .latent_attention import MOST_TOKENS, UNBIASED_MASK
from .subclasses import is_switched, own_forward

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "ple_input_ids", "seq_idx")
_NO_CACHE = (
    "a packed batch cannot use a cache, which holds one sequence for each row: pass none, and under torch.compile "
    "also use_cache=False"
)
_TRACED_MASK = "under torch.compile, a packed batch with an attention_mask must also have seq_idx or cu_seq_lens_q"


def _cannot_pack(obstacle: str) -> str:
    return f"this batch is packed, but its sequences would mix in {obstacle}. Give each sequence a row of its own"


def _cannot_shard(layer: str) -> str:
    return f"cp_context does not reach {layer}, which would see only this rank's tokens"


def _cache_in(call: dict[str, Any]) -> Any:
    caches = [call[name] for name in _CACHE_NAMES if call.get(name) is not None]
    return caches[0] if caches else None


@dataclass(frozen=True)
class Block:
    """For a block that calls our functions. No hub kernel for the whole block may take its place."""

    obstacle: str | None = None  # names the block, if it also mixes tokens in a way that we cannot restart

    def forward(self, original: type[nn.Module]) -> Callable[..., Any]:
        obstacle = self.obstacle

        @functools.wraps(original.forward)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if obstacle and kwargs.get("cp_context") is not None:
                raise ValueError(_cannot_shard(obstacle))
            if obstacle and (kwargs.get("seq_idx") is not None or packing.bounds_in(kwargs) is not None):
                raise ValueError(_cannot_pack(obstacle))
            return own_forward(module, *args, **kwargs)

        return forward


@dataclass(frozen=True)
class Backbone:
    """For the stack of decoder layers, which is the last module to see the positions and the mask together."""

    obstacle: str | None  # names a layer in which packed sequences would mix
    attention: str | None  # names a layer that calls one of transformers' attention functions, and is not switched
    unshardable: str | None  # names a layer that mixes tokens in any other way that `cp_context` does not reach
    is_recurrent: bool  # it has a convolution or a delta rule, and not only attention
    has_latent_decode: bool
    needs_one_row: bool  # its sparse attention takes packed sequences only in a batch of 1
    shared_hooks: tuple[str, ...]  # the switched functions that it shares with other models

    def forward(self, original: type[nn.Module]) -> Callable[..., Any]:
        names = tuple(inspect.signature(original.forward).parameters)[1:]

        @functools.wraps(original.forward)
        def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            call = {names[position]: value for position, value in enumerate(args)} | kwargs
            tokens = call.get("input_ids")
            if tokens is None and call.get("inputs_embeds") is not None:
                tokens = call["inputs_embeds"][..., 0]
            if tokens is None or tokens.ndim != 2:
                return own_forward(model, **call)
            call = self._prepared(model, call, tokens)
            if self.needs_one_row and tokens.shape[0] > 1 and call.get("cu_seq_lens_q") is not None:
                return _in_rows(own_forward(model, **_in_one_row(call)), tokens)
            return own_forward(model, **call)

        return forward

    def _prepared(self, model: Any, call: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
        mask = call.get("attention_mask")
        is_prepared_mask = mask is not None and getattr(mask, "ndim", None) != 2
        if self.has_latent_decode and not is_prepared_mask and model.config._attn_implementation == "eager":
            call = call | {UNBIASED_MASK: True}
        if call.get("cp_context") is not None:
            return self._sharded(model, call, tokens)
        cache = _cache_in(call)
        if tokens.shape[1] <= 1 or (not self.is_recurrent and type(cache).__name__ == "PagedAttentionCache"):
            return call  # A decode step has nothing to keep apart, and continuous batching does it by itself.
        # Beside a mask for each query, positions also fall in a tree of drafts, and attention needs no help.
        reads_positions = not is_prepared_mask or (cache is None and self.is_recurrent)
        return self._kept_apart(model, call, tokens, call.get("position_ids") if reads_positions else None)

    def _sharded(self, model: Any, call: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
        if layer := self.obstacle or self.unshardable:
            raise ValueError(_cannot_shard(layer))
        self._check_shared_functions(model)
        if context_parallel.has_own_attention(model.config):
            return call | {"use_cache": False}
        if self.attention:
            remedy = "Call the linear-attention blocks alone, or register an attention function that takes cp_context"
            raise ValueError(f"{_cannot_shard(self.attention)}. {remedy}")
        return context_parallel.agreed_inputs(call, tokens, _cache_in(call) is not None) | {"use_cache": False}

    def _kept_apart(self, model: Any, call: dict[str, Any], tokens: Tensor, positions: Tensor | None) -> dict[str, Any]:
        """`call` with one description of its packing in every form that a layer reads, or with none if it has none."""
        bounds, seq_idx, mask = packing.bounds_in(call), call.get("seq_idx"), call.get("attention_mask")
        is_declared = bounds is not None or seq_idx is not None
        if not is_declared and positions is None:
            return call
        is_traced, has_cache = packing.is_traced(tokens), _cache_in(call) is not None
        is_draft = has_cache and tokens.shape[1] <= MOST_TOKENS and not tokens.is_cpu
        may_wait = not is_traced and not is_draft
        real = packing.real_tokens(mask, tokens.shape[1])
        real = None if real is None else real.to(tokens.device).expand(tokens.shape)

        starts = by_bounds = torch.zeros_like(tokens, dtype=torch.bool)
        if bounds is not None:
            starts = by_bounds = packing.starts_from_bounds(bounds, tokens, real, may_wait)
        if seq_idx is not None:
            if seq_idx.shape != tokens.shape:
                raise ValueError(f"seq_idx must be [batch, tokens] = {list(tokens.shape)}, got {list(seq_idx.shape)}")
            starts = starts | packing.changes_of(seq_idx.to(tokens.device))
        if positions is not None:
            starts = starts | packing.starts_from_positions(positions.to(tokens.device), real)
        # Two real tokens of one row in different sequences make a batch packed.
        is_packed = (starts if real is None else starts & real & (real.cumsum(1) > 1)).any()

        plain = {name: value for name, value in call.items() if name not in packing.DESCRIPTIONS}
        refusal = _cannot_pack(self.obstacle) if self.obstacle else _NO_CACHE if has_cache else None
        if refusal is None and is_traced and not is_declared:
            refusal = _why_a_graph_cannot_pack(model, call)
        if refusal:
            packing.require(~is_packed, refusal, may_wait)
            return plain
        if may_wait and not is_packed:
            return plain

        self._check_shared_functions(model)
        if real is not None:
            starts = packing.with_padding_apart(starts, real, may_wait)
        if is_traced and bounds is not None:  # Their length is known, which keeps the graph's shapes static.
            message = "cu_seq_lens_q lacks a start that position_ids, seq_idx or attention_mask has"
            packing.require((starts == by_bounds).all(), message, may_wait)
            bounds, longest = bounds.to(tokens.device, torch.int32), call.get("max_length_q") or tokens.shape[1]
        else:
            bounds = packing.bounds_from_starts(starts)
            longest = tokens.shape[1] if is_traced else int(bounds.diff().max())
        seq_idx = torch.nn.functional.pad(starts[:, 1:], (1, 0), value=True).flatten().cumsum(0).view(starts.shape) - 1
        return plain | {
            "attention_mask": packing.mask_within_sequences(mask, seq_idx),
            "position_ids": packing.restarting_positions(call.get("position_ids"), starts),
            "seq_idx": seq_idx.int(),
            "cu_seq_lens_q": bounds,
            "cu_seq_lens_k": bounds,
            "max_length_q": longest,
            "max_length_k": longest,
            "use_cache": False,  # With a cache, transformers' attention masks ignore the packing.
        }

    def _check_shared_functions(self, model: nn.Module) -> None:
        if self.shared_hooks and not torch.compiler.is_compiling():
            functions = shared_functions(model)
            if not all(is_switched(functions[hook]) for hook in self.shared_hooks):
                raise RuntimeError(
                    "this release of `kernels` shares functions among models, and another model's undo() has put "
                    "transformers' back: call kernelize again"
                )


@dataclass(frozen=True)
class UpstreamBackbone:
    """For a stack of flash-linear-attention's layers. They read `cu_seqlens`, and no other sign of packing."""

    title: str

    def forward(self, original: type[nn.Module]) -> Callable[..., Any]:
        obstacle = f"{self.title}, whose layers keep them apart only if they get cu_seqlens"
        refusing = Backbone(obstacle, None, self.title, True, False, False, ()).forward(original)

        @functools.wraps(original.forward)
        def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            is_understood = kwargs.get("cu_seqlens") is not None and kwargs.get("cp_context") is None
            return (own_forward if is_understood else refusing)(model, *args, **kwargs)

        return forward


def _why_a_graph_cannot_pack(model: Any, call: dict[str, Any]) -> str | None:
    """A graph cannot ask whether positions restart. It treats every batch as packed, unless that would lose something
    that a plain batch needs."""
    if call.get("attention_mask") is not None:
        return _TRACED_MASK
    if not torch.compiler.is_compiling():
        return "in a CUDA graph, a packed batch must have cu_seq_lens_q"
    use_cache = call.get("use_cache")
    if use_cache is None:
        use_cache = model.config.use_cache and not (model.training or torch.is_grad_enabled())
    return _NO_CACHE if use_cache else None


def _in_one_row(call: dict[str, Any]) -> dict[str, Any]:
    joined = {name: call[name].flatten(0, 1)[None] for name in _TOKEN_INPUTS if call.get(name) is not None}
    return call | joined | {"position_ids": call["position_ids"].flatten(-2).unsqueeze(-2)}


def _in_rows(output: Any, like: Tensor) -> Any:
    """The backbone's output with its hidden states cut back into the rows of `like`."""

    def cut(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(cut(each) for each in value)
        is_joined = isinstance(value, Tensor) and value.shape[:2] == (1, like.numel())
        return value[0].unflatten(0, like.shape) if is_joined else value

    if isinstance(output, tuple):
        return cut(output)
    for name in "last_hidden_state", "hidden_states":
        if name in output:
            output[name] = cut(output[name])
    return output
