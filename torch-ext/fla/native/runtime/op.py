"""The one way to define an op: its eager path, its autograd, and the custom ops that stand for it in a traced graph.

An op's inputs are a named tuple of tensors, of which the first is never None. Its options are a named tuple of plain
values. Its results are a tuple, with None for those that were not asked for.
"""

import dataclasses
import enum
import importlib
import os
import typing
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from . import hardware
from .autograd import differentiable, gradients
from .eager import Tensors, is_float, is_plain_eager, needs_grad
from .replay import replay
from .routing import Call, Route, choose
from .tracing import trace_of, untraced

_SCHEMA_TYPES = {
    str: "str",
    str | None: "str?",
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
}


def lazily(package: str | None, module: str, name: str) -> Callable[..., Any]:
    """A function of a module that imports Triton, and so must wait until a kernel runs."""
    return lambda *args: getattr(importlib.import_module(module, package), name)(*args)


def empty_like(name: str, tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


@dataclasses.dataclass(eq=False)
class Op:
    name: str
    inputs_type: Any
    options_type: Any
    # It takes the inputs, the options and whether gradients are needed. It returns the first two as the routes want
    # them, in which form it must accept them again.
    check: Callable[[Any, Any, bool], tuple[Any, Any]]
    routes: Sequence[Route]  # The fastest first, and the torch route last.
    empty_results: Callable[[Any, Any], Tensors]  # From the checked inputs and options, with every route's strides.
    result_count: int = 1
    writes: tuple[str, ...] = ()  # The inputs that it changes in place.
    check_values: Callable[[Any], None] = lambda call: None  # These checks read tensors, so they wait until it runs.
    is_trivial: Callable[[Any], bool] = lambda call: False  # A call with nothing to compute takes the torch route.
    empty_gradient: Callable[[str, Tensor], Tensor] = empty_like  # From an input's name and tensor.
    # A check may tell 1 from True or 1.0, which are equal in a replay's key. So the key also has these types.
    option_types: Callable[[Any], object] = lambda options: tuple(map(type, options))
    with_gradients: "Op | None" = None  # It takes the calls that need gradients, if this op has none.
    # Whether a tracer may see through that route with these inputs, where it is sure to be taken.
    inlines_torch_route: Callable[[Any], bool] = lambda inputs: False

    def __post_init__(self) -> None:
        self.is_differentiable = any(route.backward for route in self.routes)
        self._annotations = tuple(typing.get_type_hints(self.options_type).values())
        self._register()

    def __call__(self, inputs: Any, options: Any) -> Any:
        wants_gradients = needs_grad(*inputs)
        if wants_gradients and self.with_gradients:
            return self.with_gradients(inputs, options)
        if is_plain_eager(inputs):
            return replay(self._run, inputs, options, wants_gradients, self.option_types(options))
        inputs, options = self.check(inputs, options, wants_gradients)
        if self.inlines_torch_route(inputs) and _takes_torch_route(inputs[0].device, options.backend):
            return self.routes[-1].forward(Call(inputs, options, _UNKNOWN_HARDWARE))
        return _with_none(self.custom_op(*inputs, *flatten(options)))

    def route(self, inputs: Any, options: Any, needs_grad: bool) -> tuple[Route, Call[Any, Any]]:
        inputs, options = self.check(inputs, options, needs_grad)
        call = Call(inputs, options, hardware.describe(inputs[0].device), needs_grad and self.is_differentiable)
        self.check_values(call)
        route = choose(self.routes, call)
        route = self.routes[-1] if self.is_trivial(call) else route
        return route, dataclasses.replace(call, route=route.name)

    def _run(self, inputs: Any, options: Any, needs_grad: bool, option_types: Hashable = None) -> Any:
        route, call = self.route(inputs, options, needs_grad)
        if not route.has_kernels:
            results = _untraced_call(route.forward, call)
        elif call.needs_grad:
            results = _untraced_call(lambda call: differentiable(route, call, self._traced_backward), call)
        else:
            results = route.forward(call)
        if written := [tensor for name in self.writes if (tensor := getattr(inputs, name)) is not None]:
            untraced(torch.autograd.graph.increment_version, written)
            if trace := trace_of(written):
                trace.seal()
        return results

    def _register(self) -> None:
        """The route is chosen inside the custom ops, when they run, so every route compiles without a graph break."""
        fields = self.inputs_type._fields
        tensors = [f"Tensor({name}!)? {name}" if name in self.writes else f"Tensor? {name}" for name in fields]
        kinds = [_SCHEMA_TYPES.get(kind, "str") for kind in self._annotations]
        call = ", ".join([*tensors, *map("{} {}".format, kinds, self.options_type._fields)])
        self.custom_op = torch.library.custom_op(
            add_op_namespace_prefix(self.name),
            lambda *args: _without_none(replay(self._run, *self._unflatten(args), False), args[0]),
            mutates_args=self.writes,
            schema=f"({call}) -> {_returns(self.result_count)}",
        )
        self.custom_op.register_fake(lambda *args: _without_none(self.empty_results(*self._unflatten(args)), args[0]))
        if self.is_differentiable:
            slopes = ", ".join(f"Tensor? d_result{n}" for n in range(self.result_count))
            self.backward_op = torch.library.custom_op(
                add_op_namespace_prefix(f"{self.name}_backward"),
                self._gradients,
                mutates_args=(),
                schema=f"({call}, {slopes}) -> {_returns(len(fields))}",
            )
            self.backward_op.register_fake(lambda *args: _without_none(self._empty_gradients(args), args[0]))
            self.custom_op.register_autograd(self._backward, setup_context=self._save)

    def _unflatten(self, args: Sequence[Any]) -> tuple[Any, Any]:
        count = len(self.inputs_type._fields)
        given = zip(self._annotations, args[count:], strict=False)
        options = [value if kind in _SCHEMA_TYPES else kind(value) for kind, value in given]
        return self.inputs_type(*args[:count]), self.options_type(*options)

    def _empty_gradients(self, args: Sequence[Any]) -> Tensors:
        named = zip(self.inputs_type._fields, args, strict=False)
        return [self.empty_gradient(name, tensor) if is_float(tensor) else None for name, tensor in named]

    def _gradients(self, *args: Any) -> Any:
        found = gradients(*self.route(*self._unflatten(args), True), args[-self.result_count :])
        return _without_none(list(map(_laid_out, found, self._empty_gradients(args))), args[0])

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        count = len(self.inputs_type._fields)
        ctx.save_for_backward(*inputs[:count])
        ctx.flat_options = inputs[count:]

    def _backward(self, ctx: Any, *d_results: Tensor | None) -> Tensors:
        slopes = [slope if is_float(slope) else None for slope in d_results]
        return (*self._traced_backward(ctx.saved_tensors, ctx.flat_options, slopes), *[None] * len(ctx.flat_options))

    def _traced_backward(self, inputs: Tensors, options: Sequence[Any], d_results: Tensors) -> Tensors:
        return _with_none(self.backward_op(*inputs, *flatten(options), *d_results))


def flatten(options: Sequence[Any]) -> list[Any]:
    """As a custom op takes them."""
    return [option.value if isinstance(option, enum.Enum) else option for option in options]


_UNKNOWN_HARDWARE = hardware.Hardware("traced")


def _takes_torch_route(device: torch.device, backend: str) -> bool:
    has_kernels = device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    return backend == "torch" or (backend == "auto" and not has_kernels)


def _returns(count: int) -> str:
    return "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"


def _without_none(tensors: Tensors, like: Tensor) -> Any:
    """A custom op's results. It cannot return None, so an empty tensor of booleans stands for that."""
    filled = tuple(like.new_empty(0, dtype=torch.bool) if tensor is None else tensor for tensor in tensors)
    return filled[0] if len(filled) == 1 else filled


def _with_none(returned: Any) -> Tensors:
    tensors = [returned] if isinstance(returned, Tensor) else returned
    return tuple(None if tensor.dtype == torch.bool else tensor for tensor in tensors)


def _laid_out(gradient: Tensor | None, like: Tensor | None) -> Tensor | None:
    """With the dtype and strides that the fake op has promised."""
    if like is None or gradient is None:
        return None if like is None else like.zero_()
    is_alike = (gradient.dtype, gradient.stride(), gradient.storage_offset()) == (like.dtype, like.stride(), 0)
    return gradient if is_alike else like.copy_(gradient)


def _untraced_call(function: Callable[[Call[Any, Any]], Any], call: Call[Any, Any]) -> Any:
    rest = call.options, call.hardware, call.needs_grad, call.route
    return untraced(lambda inputs: function(Call(inputs, *rest)), call.inputs)
