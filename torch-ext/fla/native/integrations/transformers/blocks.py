"""Running a whole linear-attention block: the model's own projections, and our ops for all between them.

A call that needs more than that, such as a draft that may be taken back, runs the model's code with our smaller layers.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...conv import api as conv_api
from ...delta_rule import api as delta_rule
from ...norm import api as norm_api
from ...runtime import compat
from ...step import api as steps
from . import keywords, packing
from .checked_blocks import LAYOUTS, Layout, Projected, lower_bound_of
from .subclasses import is_wrapped, own_forward

_GDN_OPTIONS, _KDA_OPTIONS = (
    keywords.keywords_of(delta_rule.chunk_gated_delta_rule),
    keywords.keywords_of(delta_rule.chunk_kda) - {"safe_gate"},  # With the gate in the kernel, it means something else.
)
_NOT_WITH_A_CACHE = frozenset([*packing.DESCRIPTIONS, *_GDN_OPTIONS, *_KDA_OPTIONS])


def _can_be_skipped(module: nn.Module, forward: Any, weight: str, x: Tensor) -> bool:
    """Whether we may use a part's weights without calling it. accelerate's usual hook only moves tensors."""
    only_aligns = type(module.__dict__.get("_hf_hook")).__name__ == "AlignDevicesHook"
    has_own = "forward" in module.__dict__ and not only_aligns
    is_plain = type(module).forward is forward and not (has_own or compat.has_hooks(module))
    return is_plain and getattr(module, weight).device == x.device


def _cache_layer(cache: Any, block: Any, kwargs: dict[str, Any]) -> Any:
    """The block's part of the cache, or None if we may not write it in place."""
    if type(cache).__module__ != "transformers.cache_utils" or cache.offloading or block.layer_idx >= len(cache.layers):
        return None
    layer = cache.layers[block.layer_idx]
    if type(layer).__module__ != "transformers.cache_utils" or getattr(layer, "record_past", True):
        return None
    if layer.has_previous_state[0] and (torch.is_grad_enabled() or layer.recurrent_states[0] is None):
        return None
    return None if any(kwargs[name] is not None for name in kwargs if name in _NOT_WITH_A_CACHE) else layer


def _count(layer: Any, tokens: int) -> None:
    if tokens and hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.add_(tokens)


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 2)


def _gate_options(gate: Any, layout: Layout) -> dict[str, Any]:
    if layout.per_channel:
        return {"A_log": gate.A_log, "dt_bias": gate.dt_bias, "lower_bound": lower_bound_of(gate)}
    return {"A_log": gate.A_log, "dt_bias": gate.dt_bias, "allow_neg_eigval": vars(gate).get("allow_neg_eigval", False)}


def _convolved(block: Any, qkv: tuple[Tensor, ...], per_channel: bool, kwargs: dict[str, Any]) -> list[Tensor]:
    """q, k and v by head. Projections that come apart stay so, unless each would need an exchange between ranks."""
    conv, parts = block.conv1d, (_joined(qkv),) if kwargs.get("cp_context") is not None else qkv
    widths = [part.shape[2] for part in parts]
    weights, options = conv.weight.squeeze(1).split(widths), keywords.for_convolution(kwargs, parts[0].mT, conv.weight)
    biases = [None] * len(parts) if conv.bias is None else conv.bias.split(widths)
    found = [
        conv_api.causal_conv1d_fn(x.mT, w, b, "silu", **options).mT
        for x, w, b in zip(parts, weights, biases, strict=True)
    ]
    if len(found) == 1:
        sizes = [block.qkv_dim] * 3 if per_channel else [block.key_dim, block.key_dim, block.value_dim]
        found = list(found[0].split(sizes, 2))
    heads = [block.head_dim] * 3 if per_channel else [block.head_k_dim, block.head_k_dim, block.head_v_dim]
    return [tensor.unflatten(2, (-1, size)) for tensor, size in zip(found, heads, strict=True)]


def _from_the_start(block: Any, layout: Layout, x: Projected, gate: Any, layer: Any, kwargs: dict[str, Any]) -> Tensor:
    """Training, or a first prompt. Returns the recurrence's output, [B, T, HV, V]."""
    per_channel = layout.per_channel
    q, k, v = _convolved(block, x.qkv, per_channel, kwargs)
    o, state = keywords.run_delta_rule(
        delta_rule.chunk_kda if per_channel else delta_rule.chunk_gated_delta_rule,
        _KDA_OPTIONS if per_channel else _GDN_OPTIONS,
        (q, k, v, x.g.reshape(k.shape) if per_channel else x.g, x.beta),
        kwargs,
        initial_state=None,
        output_final_state=layer is not None,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        **_gate_options(gate, layout),
    )
    if layer is not None:
        last = _joined(tuple(part[:, -block.conv_kernel_size :] for part in x.qkv))
        layer.update_conv_state(last.mT, conv_kernel_size=block.conv_kernel_size)
        layer.update_recurrent_state(state)
        _count(layer, o.shape[1] - last.shape[1])
    return o


@dataclass(frozen=True)
class WholeBlock:
    """For a block that `checked_blocks.py` knows."""

    family: str
    norm: type[nn.Module]  # The layer that the block's gated norm must still be running.

    def forward(self, original: type[nn.Module]) -> Callable[..., Any]:
        layout, norm_forward, own = LAYOUTS[self.family], self.norm.forward, inspect.unwrap(original.forward)
        without_padding, cache_name = own.__globals__["apply_mask_to_padding_states"], own.__code__.co_varnames[2]
        gate_forward = None
        if layout.per_channel:
            (gate_forward,) = (kind.forward for name, kind in own.__globals__.items() if name.endswith("ForgetGate"))

        @functools.wraps(original.forward)
        def forward(
            block: Any, /, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **kwargs: Any
        ) -> Any:
            x, cache = hidden_states, kwargs.pop("cache_params", cache)
            conv, norm, gate = block.conv1d, getattr(block, layout.norm), block.forget_gate if gate_forward else block
            layer = None if cache is None else _cache_layer(cache, block, kwargs)
            if (
                (cache is not None and layer is None)
                or is_wrapped(block)
                or conv.weight.device != x.device
                or not _can_be_skipped(norm, norm_forward, "weight", x)
                or (gate_forward and not _can_be_skipped(gate, gate_forward, "A_log", x))
            ):
                return own_forward(block, x, **{cache_name: cache}, attention_mask=attention_mask, **kwargs)
            projected = layout.project(block, x if attention_mask is None else without_padding(x, attention_mask))
            if layer is not None and layer.has_previous_state[0]:
                y = (steps.kda_step if layout.per_channel else steps.gated_delta_net_step)(
                    _joined(projected.qkv),
                    *projected[1:],
                    layer.conv_states[0],
                    layer.recurrent_states[0],
                    conv.weight,
                    norm.weight,
                    conv_bias=conv.bias,
                    norm_activation=norm.activation,
                    eps=norm.variance_epsilon,
                    **_gate_options(gate, layout),
                )
                _count(layer, x.shape[1])
            else:
                o = _from_the_start(block, layout, projected, gate, layer, kwargs)
                z = projected.z.reshape(o.shape)
                y = norm_api.rms_norm_gated(
                    o, z, norm.weight, None, norm.activation, eps=norm.variance_epsilon
                ).flatten(2)
            return getattr(block, layout.output)(y)

        return forward
