"""The vendored ops behind our contract. This is the only module of ours that imports them."""

import functools
import importlib
import importlib.util
import inspect
import sys
from typing import Any

import torch

from ..runtime import compat
from . import torch_route
from .call import MOST_RECURRENT_TOKENS, DeltaCall, Inputs, Result, Variant, sequence_count

DEVICES = ("cuda", "rocm", "xpu")
MAX_KEY_SIZE = 256
MAX_GRID_AXIS = 65535
_FAMILIES = {Variant.GDN: "gated_delta_rule", Variant.KDA: "kda"}


def unsupported(call: DeltaCall, is_chunked: bool = False) -> str | None:
    card = call.hardware
    if card.kind not in DEVICES:
        return f"needs an NVIDIA, AMD or Intel GPU, got {'cpu' if card.kind == 'interpreter' else card.kind}"
    if card.triton is None:
        return "needs Triton, which is not installed"
    if call.inputs.q.dtype == torch.float64:
        return "needs bfloat16, float16 or float32, got torch.float64"
    if unknown := sorted(_keywords(call, is_chunked).keys() - _keywords_read_by(_function(call, is_chunked))):
        return f"needs a later vendored version for {', '.join(unknown)}"
    return None


def chunked_unsupported(call: DeltaCall) -> str | None:
    x = call.inputs
    if reason := unsupported(call, is_chunked=True):
        return reason
    if x.k.shape[3] > MAX_KEY_SIZE:
        return f"needs K of at most {MAX_KEY_SIZE}, got {x.k.shape[3]}"
    if (heads := sequence_count(x) * x.v.shape[2]) > MAX_GRID_AXIS:
        return f"needs N × HV of at most {MAX_GRID_AXIS}, got {heads}"
    if call.needs_grad and call.options.variant is Variant.KDA and call.hardware.kind == "xpu":
        return "has no backward for KDA on an Intel GPU"
    if call.needs_grad and call.options.variant is Variant.GDN and call.hardware.arch == "sm90" and _refuses_hopper():
        return "needs Triton 3.7.1 or later, or tilelang, for GDN's backward on Hopper"
    return None


def _family(variant: Variant) -> Any:
    return importlib.import_module(f"...ops.{_FAMILIES[variant]}", __package__)


def _refuses_hopper() -> bool:
    """In older versions, which a sync may vendor, GDN's backward has a kernel that raises there with some Tritons."""
    prefix = f"{_family(Variant.GDN).__name__}."
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(prefix)]
    if not any("chunk_bwd_dqkwg" in vars(module) for module in modules) or importlib.util.find_spec("tilelang"):
        return False
    return (3, 4) <= compat.triton_release() < (3, 7, 1)


def _function(call: DeltaCall, is_chunked: bool) -> Any:
    variant = call.options.variant
    return getattr(_family(variant), f"{'chunk' if is_chunked else 'fused_recurrent'}_{_FAMILIES[variant]}")


@functools.cache
def _keywords_read_by(function: Any) -> set[Any]:
    """Its parameters, and the keys that it looks up in its `**kwargs`. It ignores any other keyword without a word."""
    return {*inspect.signature(function).parameters, *inspect.unwrap(function).__code__.co_consts}


def _keywords(call: DeltaCall, is_chunked: bool) -> dict[str, Any]:
    """Those that are not at their defaults. A sync may vendor a version that lacks some."""
    x, options = call.inputs, call.options
    keywords = {
        "A_log": x.A_log,
        "dt_bias": x.dt_bias,
        "scale": options.scale,
        "output_final_state": options.output_final_state,
        "use_qk_l2norm_in_kernel": options.l2norm,
        "use_gate_in_kernel": options.gate_activation,
        "use_beta_sigmoid_in_kernel": options.beta_sigmoid,
        "allow_neg_eigval": options.allow_neg_eigval,
        "state_v_first": options.state_v_first,
        "lower_bound": options.lower_bound,
        "safe_gate": options.safe_gate,
        "return_intermediate_states": options.return_intermediate_states,
        "chunk_size": options.chunk_size if is_chunked and options.chunk_size != 64 else None,
    }
    return {name: value for name, value in keywords.items() if value is not None and value is not False}


def _run(call: DeltaCall, x: Inputs, is_chunked: bool) -> Result:
    tensors = {name: getattr(x, name) for name in ("q", "k", "v", "g", "beta", "cu_seqlens")}
    tensors["initial_state"] = None if x.initial_state is None else x.initial_state.float()
    with torch.set_grad_enabled(torch.is_grad_enabled() and not call.options.return_intermediate_states):
        return Result(*_function(call, is_chunked)(**tensors, **_keywords(call, is_chunked)))


def _forward(call: DeltaCall, is_chunked: bool) -> Result:
    if call.inputs.cu_seqlens is None:
        return _run(call, call.inputs, is_chunked)
    # Upstream caches what it derives from cu_seqlens by the tensor's identity; `covered` makes a new tensor.
    x, bounds = torch_route.covered(call)
    if bounds[0] == bounds[-1]:
        return torch_route.forward(call)
    return torch_route.padded(call, _run(call, x, is_chunked), bounds)


chunked = functools.partial(_forward, is_chunked=True)
recurrent = functools.partial(_forward, is_chunked=False)


def for_any_length(call: DeltaCall) -> Result:
    is_long = call.inputs.q.shape[1] > MOST_RECURRENT_TOKENS
    return _forward(call, is_chunked=is_long and not chunked_unsupported(call))
