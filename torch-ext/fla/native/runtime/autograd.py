"""Gradients for every op: the one autograd function, and running a route's backward."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import compat
from .eager import Tensors, is_float, is_plain_eager, without_autocast
from .replay import run_kernels
from .routing import Call, Route


def gradients(route: Route, call: Call[Any, Any], d_results: Tensors, saved: Tensors = ()) -> Any:
    """The gradient of each input. A route that has no backward of its own runs again under autograd."""
    if route.backward is not None:
        if route.has_kernels:
            return run_kernels(route.backward, call, *d_results, *saved)
        return route.backward(call, *d_results, *saved)
    with compat.autograd_enabled(), without_autocast(call.inputs[0].device):
        leaves = {name: x.detach().requires_grad_() for name, x in call.inputs._asdict().items() if is_float(x)}
        results = route.forward(dataclasses.replace(call, inputs=call.inputs._replace(**leaves)))
        outputs, slopes = zip(
            *[pair for pair in zip(results, d_results, strict=True) if pair[1] is not None], strict=True
        )
        found = dict(
            zip(leaves, torch.autograd.grad(outputs, [*leaves.values()], slopes, materialize_grads=True), strict=True)
        )
    return call.inputs._make(map(found.get, call.inputs._fields))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, call: Call[Any, Any], traced_backward: Any, *inputs: Tensor | None) -> Any:
        function = route.forward_saving or route.forward
        returned = run_kernels(function, call) if route.has_kernels else function(call)
        results, saved = returned if route.forward_saving else (returned, ())
        ctx.save_for_backward(*inputs, *saved)
        ctx.set_materialize_grads(False)
        ctx.kept = route, traced_backward, type(call.inputs), call.options, call.hardware, call.route
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_results: Tensor | None) -> Any:
        (route, traced_backward, kind, options, card, name), tensors = ctx.kept, ctx.saved_tensors
        inputs, saved = tensors[: len(kind._fields)], tensors[len(kind._fields) :]
        if all(slope is None for slope in d_results):
            return (None,) * (3 + len(inputs))
        if traced_backward is not None and not is_plain_eager((*d_results, *tensors)):
            return None, None, None, *traced_backward(inputs, options, d_results)
        return None, None, None, *gradients(route, Call(kind(*inputs), options, card, True, name), d_results, saved)


def differentiable(route: Route, call: Call[Any, Any], traced_backward: Callable[..., Tensors] | None = None) -> Any:
    """The route's results, with its own backward. If a tracer meets that, it gets `traced_backward` instead."""
    return _Differentiable.apply(route, call, traced_backward, *call.inputs)
