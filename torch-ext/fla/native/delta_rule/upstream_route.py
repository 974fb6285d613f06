"""The vendored ops behind our contract. This is the only module of ours that imports them."""

import functools
import importlib
import importlib.util
import sys
from typing import Any

import torch

from ..runtime import compat
from . import torch_route
from .call import DeltaCall, Inputs, Result, Variant, sequence_count

DEVICES = ("cuda", "rocm", "xpu")
MAX_KEY_SIZE = 256
MAX_GRID_AXIS = 65535
_FAMILIES = {Variant.GDN: "gated_delta_rule", Variant.KDA: "kda"}


def unsupported(call: DeltaCall) -> str | None:
    card = call.hardware
    if card.kind not in DEVICES:
        return f"needs an NVIDIA, AMD or Intel GPU, got {'cpu' if card.kind == 'interpreter' else card.kind}"
    if card.triton is None:
        return "needs Triton, which is not installed"
    if call.inputs.q.dtype == torch.float64:
        return "needs bfloat16, float16 or float32, got torch.float64"
    return None


def chunked_unsupported(call: DeltaCall) -> str | None:
    x = call.inputs
    if reason := unsupported(call):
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


def _run(call: DeltaCall, x: Inputs, is_chunked: bool) -> Result:
    options = call.options
    keywords: dict[str, Any] = {
        **{name: getattr(x, name) for name in ("q", "k", "v", "g", "beta", "A_log", "dt_bias", "cu_seqlens")},
        "initial_state": None if x.initial_state is None else x.initial_state.float(),
        "scale": options.scale,
        "output_final_state": options.output_final_state,
        "use_qk_l2norm_in_kernel": options.l2norm,
        "use_gate_in_kernel": options.gate_activation,
        "use_beta_sigmoid_in_kernel": options.beta_sigmoid,
        "allow_neg_eigval": options.allow_neg_eigval,
        "state_v_first": options.state_v_first,
    }
    if options.variant is Variant.KDA:
        keywords["lower_bound"] = options.lower_bound
    if is_chunked:
        keywords.update(chunk_size=options.chunk_size, return_intermediate_states=options.return_intermediate_states)
        if options.variant is Variant.KDA:
            keywords["safe_gate"] = options.safe_gate
    with torch.set_grad_enabled(torch.is_grad_enabled() and not options.return_intermediate_states):
        name = f"{'chunk' if is_chunked else 'fused_recurrent'}_{_FAMILIES[options.variant]}"
        return Result(*getattr(_family(options.variant), name)(**keywords))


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
