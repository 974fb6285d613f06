"""Upstream's four delta-rule ops. Ours have the same parameters."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from ...delta_rule import api
from ...delta_rule.call import Inputs, Options, Variant
from ...delta_rule.ops import CHUNKED, RECURRENT
from ...runtime import hardware
from ...runtime.routing import Call
from . import context
from .stand_in import Adapter, Arguments, constant_in_graphs, original_runs_on, parameters_of


@functools.lru_cache(maxsize=256)
def _triton_refusal(card: hardware.Hardware, dtype: torch.dtype, K: int, V: int, is_chunked: bool) -> str | None:
    keys, values = (torch.empty(1, 1, 1, size, dtype=dtype, device="meta") for size in (K, V))
    call = Call(Inputs(keys, keys, values, keys, keys), Options("", Variant.KDA), card)
    (route,) = (route for route in (CHUNKED if is_chunked else RECURRENT).routes if route.name == "triton")
    return route.unsupported(call)


@constant_in_graphs
def _no_kernels(device: torch.device, dtype: torch.dtype, K: int, V: int, is_chunked: bool) -> str | None:
    """Without this our op would go to the vendored copy of upstream, which tunes itself all over again."""
    return _triton_refusal(hardware.describe(device), dtype, K, V, is_chunked) if original_runs_on(device) else None


def adapter(name: str) -> Adapter:
    op, is_chunked = getattr(api, name), name.startswith("chunk")
    flags = [key for key, each in inspect.signature(op).parameters.items() if isinstance(each.default, bool)]
    tensors = ("q", "k", "v") if name == "fused_recurrent_gated_delta_rule" else ("q", "k", "v", "g", "beta")

    def unsupported(arguments: Arguments) -> str | None:
        for key in tensors:
            if not isinstance(arguments[key], Tensor):
                return f"needs a tensor for {key}"
        q, v = arguments["q"], arguments["v"]
        if q.ndim != 4 or v.ndim != 4:
            return "needs q and v of [batch, tokens, heads, channels]"
        if reason := context.unsupported(arguments.get("cp_context")):
            return reason
        return _no_kernels(q.device, q.dtype, int(q.shape[3]), int(v.shape[3]), is_chunked)

    def run(**arguments: Any) -> Any:
        for key in flags:
            if key in arguments:
                arguments[key] = bool(arguments[key])  # Upstream's layers pass on a `use_cache` of None.
        if not is_chunked:
            return getattr(api, name)(**arguments)
        o, *states = getattr(api, name)(**arguments | {"cp_context": context.ours(arguments.get("cp_context"))})
        return o.to(arguments["q"].dtype), *states

    return Adapter(run, parameters_of(op) - {"backend"}, unsupported)
