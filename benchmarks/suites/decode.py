"""One decode step of GDN and KDA, with a float32 state."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import fla_bundle
import torch
from harness.cases import Case, Request, Trial, in_layers
from harness.delta_rule import Shape, make_inputs, worst_error
from support.reference import recurrence
from torch import Tensor

OPS = {
    "decode": "Decode step in a CUDA graph",
    "decode-pool": "Decode step on a pool of states, in a CUDA graph (upstream with a gather and a scatter)",
    "decode-host": "Decode step, host time of an eager call",
}
GDN, KDA = Shape(False, 64, 1, 16, 32), Shape(True, 64, 1, 64, 64)


def _recurrent(module: Any, shape: Shape) -> Any:
    return module.fused_recurrent_kda if shape.kda else module.fused_recurrent_gated_delta_rule


def _states(shape: Shape, rows: int, v_first: bool, device: torch.device) -> Tensor:
    sizes = (shape.value_size, shape.key_size) if v_first else (shape.key_size, shape.value_size)
    return torch.randn(rows, shape.value_heads, *sizes, device=device)


def _step(request: Request, shape: Shape, v_first: bool = False, from_zero: bool = False) -> Trial:
    x: dict[str, Any] = make_inputs(shape, 0.1, request.device)
    state = _states(shape, shape.batch, v_first, request.device)
    if not from_zero:
        x["initial_state"] = state
    moved = sum(tensor.nbytes for tensor in x.values()) + x["v"].nbytes + state.nbytes
    x.update(use_qk_l2norm_in_kernel=not shape.normalised, state_v_first=v_first)
    modules = {"ours": fla_bundle, **({"upstream": fla_bundle.ops} if request.device.type == "cuda" else {})}
    contenders: dict[str, Any] = {
        name: functools.partial(_recurrent(module, shape), **x, output_final_state=True)
        for name, module in modules.items()
    }
    return Trial(contenders, lambda result: worst_error(result, recurrence(**x)), moved)


def _host(request: Request, shape: Shape) -> Trial:
    return replace(_step(request, shape), floor_bytes=None)


def _pool(request: Request, shape: Shape) -> Trial:
    x: dict[str, Any] = make_inputs(shape, 0.1, request.device)
    original = _states(shape, 2 * shape.batch, False, request.device)
    moved = sum(tensor.nbytes for tensor in x.values()) + x["v"].nbytes + original.nbytes
    pool, rows = original.clone(), torch.randperm(len(original), device=request.device)[: shape.batch]
    x["use_qk_l2norm_in_kernel"] = not shape.normalised
    update = fla_bundle.kda_update if shape.kda else fla_bundle.gated_delta_rule_update

    def upstream() -> Tensor:
        step = _recurrent(fla_bundle.ops, shape)
        o, final = step(**x, initial_state=pool.index_select(0, rows), output_final_state=True)
        pool.index_copy_(0, rows, final)
        return o

    def error(o: Tensor) -> float:
        expected, final = recurrence(**x, initial_state=original[rows])
        return worst_error((o, pool), (expected, original.index_copy(0, rows, final.float())))

    contenders: dict[str, Any] = {"ours": functools.partial(update, **x, state=pool, state_indices=rows)}
    if request.device.type == "cuda":
        contenders["upstream"] = upstream
    return Trial(contenders, error, moved, reset=lambda: pool.copy_(original))


def _label(shape: Shape) -> str:
    return f"{'KDA' if shape.kda else 'GDN'} {shape}"


def cases(request: Request) -> Iterator[Case]:
    def layers(make: Callable[..., Trial], *args: Any) -> Callable[[], Trial]:
        return lambda: in_layers(lambda: make(request, *args))

    for standard in (GDN, KDA):
        shape = standard.asked(replace(request, length=None))
        others = [] if request.custom else [replace(shape, batch=1), replace(shape, batch=8), replace(shape, length=4)]
        for each in (shape, *others):
            yield Case("decode", _label(each), layers(_step, each), clock="graph", headline=each == standard)
        yield Case("decode", _label(shape) + ", V first", layers(_step, shape, True), clock="graph")
        if not request.custom:
            prompt = replace(shape, length=4)
            trial = layers(functools.partial(_step, from_zero=True), prompt)
            yield Case("decode", _label(prompt) + ", no initial state", trial, clock="graph")
        yield Case("decode-pool", _label(shape), layers(_pool, shape), clock="graph")
        single = replace(shape, batch=request.batch or 1)
        host = functools.partial(_host, request, single)
        yield Case("decode-host", _label(single), host, clock="host", headline=not request.custom)
