"""The norm's Triton route as custom ops with autograd. Plain eager calls go round the ops."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..eager import is_plain_eager, needs_grad
from ..hardware import describe


@functools.cache
def _kernels() -> ModuleType:
    from . import kernels

    return kernels


def _forward(x: Tensor, g: Tensor, weight: Tensor, bias: Tensor | None, activation: str, eps: float) -> Tensor:
    return _kernels().forward(x, g, weight, bias, activation, eps)


def _backward(
    dy: Tensor, x: Tensor, g: Tensor, weight: Tensor, bias: Tensor | None, activation: str, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    return _kernels().backward(describe(x.device), dy, x, g, weight, bias, activation, eps)


forward_op = torch.library.custom_op(add_op_namespace_prefix("rms_norm_gated"), _forward, mutates_args=())
backward_op = torch.library.custom_op(add_op_namespace_prefix("rms_norm_gated_backward"), _backward, mutates_args=())


@forward_op.register_fake
def _fake_output(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@backward_op.register_fake
def _fake_gradients(
    dy: Tensor, x: Tensor, g: Tensor, weight: Tensor, bias: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    daffine = x.new_empty(1 if bias is None else 2, x.shape[1], dtype=torch.float32)
    return x.new_empty(x.shape), g.new_empty(g.shape), daffine


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    _, _, weight, bias = saved = ctx.saved_tensors
    run = _backward if is_plain_eager(dy, *saved) else backward_op
    dx, dg, daffine = run(dy, *saved, *ctx.options)
    return dx, dg, daffine[0].to(weight.dtype), None if bias is None else daffine[1].to(bias.dtype), None, None


forward_op.register_autograd(_gradients, setup_context=_save)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs)
        return _forward(*inputs)

    backward: Any = staticmethod(torch.autograd.function.once_differentiable(_gradients))


def normalise(*inputs: Any) -> Tensor:
    """Takes x and g as [N, D], then the weight, bias, activation and eps."""
    if not is_plain_eager(*inputs[:4]):
        return forward_op(*inputs)
    return _Norm.apply(*inputs) if needs_grad(*inputs[:4]) else _forward(*inputs)
