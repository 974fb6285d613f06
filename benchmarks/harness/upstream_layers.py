"""Upstream's kernels in the form of transformers' hooks: the baseline for our layers."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import fla_bundle
from support import pins
from torch import Tensor

# From a short sweep on an H100, not a full tuning: check a close result with --autotune.
pins.PINS["convolution and norm"] = {
    "causal_conv1d_fwd_kernel": {"BD": 32, "num_warps": 4},
    "causal_conv1d_bwd_kernel": {"BD": 64, "num_warps": 4},
    "causal_conv1d_update_kernel": {"BD": 256, "num_warps": 4},
    "layer_norm_gated_fwd_kernel": {"BT": 32, "num_warps": 4},
    "layer_norm_gated_bwd_kernel": {"BT": 32, "num_warps": 4},
}


def _delta_rule(op: Callable[..., Any]) -> Callable[..., Any]:
    """A whole model hands down keywords that are for other layers, and upstream refuses those."""
    known = set(inspect.signature(op).parameters)

    def forward(self: Any, q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Any:
        return op(q, k, v, **{name: value for name, value in kwargs.items() if name in known})

    return forward


@functools.cache
def upstream() -> dict[str, Callable[..., Any]]:
    """A `forward` for each hook, by its name; and the norm as a plain function."""
    conv = importlib.import_module("fla_bundle.modules.causal_conv1d")
    norm = importlib.import_module("fla_bundle.modules.norm.fused_norm_gate").rms_norm_gated

    def convolve(self: Any, x: Tensor, weight: Tensor, bias: Any, activation: str, **kwargs: Any) -> Any:
        bounds = kwargs.get("cu_seq_lens_q")
        return conv.causal_conv1d(x.mT, weight, bias, activation=activation, cu_seqlens=bounds)[0].mT

    def update(self: Any, x: Tensor, state: Tensor, weight: Tensor, bias: Any, activation: str) -> Any:
        return conv.causal_conv1d_update(x.mT, state, None, weight, bias, activation)[0].mT

    def normalise(self: Any, x: Tensor, gate: Tensor) -> Any:
        return norm(x, gate, self.weight, None, self.activation, eps=self.variance_epsilon)

    delta_rules = "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule", "chunk_kda", "fused_recurrent_kda"
    return {
        **{name: _delta_rule(getattr(fla_bundle.ops, name)) for name in delta_rules},
        "causal_conv1d_fn": convolve,
        "causal_conv1d_update": update,
        "RMSNormGated": normalise,
        "rms_norm_gated": norm,
    }
