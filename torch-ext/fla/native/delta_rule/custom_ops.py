"""The `torch.library` ops that stand for a call in a traced graph.

The route is chosen inside the op, when it runs, so every route compiles without a graph break. An op's arguments
are the fields of `Inputs` and `Options` laid flat, and a result that is absent is a tensor with no elements.
"""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..hardware import describe
from . import routes
from .call import Call, Inputs, Options, Pool, Result, chunk_capacity, sequence_count, state_shape

_SCHEMA_TYPES = {float: "float", float | None: "float?", bool: "bool", int: "int"}
_OPTIONS = {field.name: _SCHEMA_TYPES[field.type] for field in fields(Options)}  # type: ignore[index]
_OPTION_NAMES = tuple(_OPTIONS)
_INPUTS = len(Inputs._fields)
_CALL = ", ".join(
    [
        *(f"Tensor{'?' if name in Inputs._field_defaults else ''} {name}" for name in Inputs._fields),
        *(f"{kind} {name}" for name, kind in _OPTIONS.items()),
        "bool recurrent, str op, str backend",
    ]
)
_POOL_CALL = _CALL.replace("Tensor? initial_state", "Tensor(a!) initial_state")


def flatten(op: str, x: Inputs, options: Options, recurrent: bool, backend: str) -> tuple[Any, ...]:
    return *x, *[getattr(options, name) for name in _OPTION_NAMES], recurrent, op, backend


def _unflatten(args: Sequence[Any]) -> tuple[Inputs, Options]:
    return Inputs(*args[:_INPUTS]), Options(*args[_INPUTS:-3])


def _routed(args: Sequence[Any]) -> tuple[str, Call]:
    (x, options), (recurrent, op, backend) = _unflatten(args), args[-3:]
    call = Call(op, x, options, describe(x.q.device), recurrent)
    return routes.pick(call, backend), call


def _filled(tensors: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if tensor is None else tensor for tensor in tensors)


@torch.library.custom_op(
    add_op_namespace_prefix("delta_rule"), mutates_args=(), schema=f"({_CALL}) -> (Tensor, Tensor, Tensor)"
)
def forward_op(*args: Any) -> tuple[Tensor, ...]:
    return _filled(routes.forward(*_routed(args)), args[0])


@forward_op.register_fake
def _forward_shapes(*args: Any) -> tuple[Tensor, ...]:
    x, options = _unflatten(args)
    shape, final, states = state_shape(x, options), None, None
    if options.output_final_state:
        final = x.v.new_empty(sequence_count(x), *shape, dtype=torch.promote_types(x.v.dtype, torch.float32))
    if options.return_intermediate_states:
        states = x.k.new_empty(x.q.shape[0], chunk_capacity(x, options), *shape)
    return _filled((x.v.new_empty(x.v.shape), final, states), x.q)


@torch.library.custom_op(
    add_op_namespace_prefix("delta_rule_backward"),
    mutates_args=(),
    schema=f"(Tensor d_o, Tensor? d_final, {_CALL}) -> ({', '.join(['Tensor'] * _INPUTS)})",
)
def backward_op(d_o: Tensor, d_final: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    return _filled(routes.backward(*_routed(args), d_o, d_final), d_o)


@backward_op.register_fake
def _backward_shapes(d_o: Tensor, d_final: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    return _filled([x.new_empty(x.shape) if _differentiable(x) else None for x in args[:_INPUTS]], d_o)


def _differentiable(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point()


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:_INPUTS])
    ctx.scalars = (*inputs[_INPUTS:-3], False, *inputs[-2:])  # gradients always come from the chunked form
    ctx.mark_non_differentiable(output[2])


def _backward(ctx: Any, d_o: Tensor, d_final: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x = ctx.saved_tensors
    has_final = Options(*ctx.scalars[:-3]).output_final_state
    gradients = backward_op(d_o, d_final if has_final else None, *x, *ctx.scalars)
    wanted = [gradient if _differentiable(tensor) else None for tensor, gradient in zip(x, gradients, strict=True)]
    return *wanted, *[None] * len(ctx.scalars)


forward_op.register_autograd(_backward, setup_context=_save)


@torch.library.custom_op(
    add_op_namespace_prefix("delta_rule_update"),
    mutates_args=("initial_state",),
    schema=f"(Tensor? state_indices, Tensor? token_state_indices, {_POOL_CALL}) -> Tensor",
)
def update_op(state_indices: Tensor | None, token_state_indices: Tensor | None, *args: Any) -> Tensor:
    return routes.update(*_routed(args), Pool(state_indices, token_state_indices))


@update_op.register_fake
def _update_shape(state_indices: Tensor | None, token_state_indices: Tensor | None, *args: Any) -> Tensor:
    v = Inputs(*args[:_INPUTS]).v
    return v.new_empty(v.shape)


def forward(op: str, x: Inputs, options: Options, recurrent: bool, backend: str) -> Result:
    o, final, states = forward_op(*flatten(op, x, options, recurrent, backend))
    return Result(
        o, final if options.output_final_state else None, states if options.return_intermediate_states else None
    )


def update(op: str, x: Inputs, options: Options, pool: Pool, backend: str) -> Tensor:
    return update_op(*pool, *flatten(op, x, options, True, backend))  # type: ignore[no-any-return]
