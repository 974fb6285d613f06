"""The convolution's Triton route as custom ops with autograd. Plain eager calls go round the ops."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..eager import is_plain_eager, needs_grad
from ..hardware import describe
from ..tensors import empty_channels_last


@functools.cache
def _kernels() -> ModuleType:
    from . import kernels

    return kernels


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    seq_idx: Tensor | None,
    activation: str,
    dilation: int,
) -> Tensor:
    return _kernels().forward(describe(x.device), x, weight, bias, history, seq_idx, activation, dilation)


def _backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    seq_idx: Tensor | None,
    activation: str,
    dilation: int,
) -> tuple[Tensor, Tensor, Tensor]:
    return _kernels().backward(describe(x.device), dy, x, weight, bias, history, seq_idx, activation, dilation)


def _update(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return _kernels().update(describe(x.device), x, state, weight, bias, activation)


forward_op = torch.library.custom_op(add_op_namespace_prefix("causal_conv1d"), _forward, mutates_args=())
backward_op = torch.library.custom_op(add_op_namespace_prefix("causal_conv1d_backward"), _backward, mutates_args=())
update_op = torch.library.custom_op(add_op_namespace_prefix("causal_conv1d_update"), _update, mutates_args=("state",))


@forward_op.register_fake
@update_op.register_fake
def _fake_output(x: Tensor, *_: Any) -> Tensor:
    return empty_channels_last(x)


@backward_op.register_fake
def _fake_gradients(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    dfilter = x.new_empty(weight.shape[1] + 1, x.shape[1], dtype=torch.float32)
    dhistory = dfilter.new_empty(x.shape[0], 0 if history is None else history.shape[2], x.shape[1])
    return empty_channels_last(x), dfilter, dhistory


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    _, weight, bias, history, _ = saved = ctx.saved_tensors
    run = _backward if is_plain_eager(dy, *saved) else backward_op
    dx, dfilter, dhistory = run(dy, *saved, *ctx.options)
    dweight = dfilter[:-1].mT.to(weight.dtype, memory_format=torch.contiguous_format)
    dbias = None if bias is None else dfilter[-1].to(bias.dtype)
    return dx, dweight, dbias, None if history is None else dhistory.mT.to(history.dtype), None, None, None


forward_op.register_autograd(_gradients, setup_context=_save)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs)
        return _forward(*inputs)

    backward: Any = staticmethod(torch.autograd.function.once_differentiable(_gradients))


def convolve(*inputs: Any) -> Tensor:
    """Takes the arguments of `torch_path.convolve`."""
    if not is_plain_eager(*inputs[:5]):
        return forward_op(*inputs)
    return _Convolution.apply(*inputs) if needs_grad(*inputs[:4]) else _forward(*inputs)


def update(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    if not is_plain_eager(x, state, weight, bias):
        return update_op(x, state, weight, bias, activation)
    torch.autograd.graph.increment_version(state)
    return _update(x, state, weight, bias, activation)
