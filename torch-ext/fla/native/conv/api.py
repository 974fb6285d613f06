"""`causal_conv1d_fn` and `causal_conv1d_update`: their checks and routes."""

import operator

import torch
from torch import Tensor

from ..delta_rule.cp_context import CPContext
from ..eager import needs_grad
from ..portable import runs_triton
from ..tensors import check_floating
from . import context_parallel, ops, torch_path
from .sequences import number_sequences

MOST_SPAN = 9  # earlier inputs that the kernels hold in registers
MOST_UPDATE_TOKENS = 16  # the decode kernel takes them one by one
MOST_UPDATE_STATE = 16
_ACTIVATIONS = {None: "none", "silu": "silu", "swish": "silu"}


def _check_filter(op: str, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
    if x.ndim != 3:
        raise ValueError(f"{op}: x must be [batch, channels, tokens], got {list(x.shape)}")
    channels = x.shape[1]
    if weight.ndim != 2 or weight.shape[0] != channels or weight.shape[1] == 0:
        raise ValueError(
            f"{op}: weight must be [{channels}, width] for x of [batch, channels, tokens] = {list(x.shape)}, "
            f"got {list(weight.shape)}"
        )
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"{op}: bias must be [{channels}], got {list(bias.shape)}")
    if activation not in _ACTIVATIONS:
        raise ValueError(f"{op}: activation must be None, 'silu' or 'swish', got {activation!r}")


def _check_state(op: str, name: str, state: Tensor, x: Tensor, span: int) -> None:
    if state.ndim != 3 or state.shape[:2] != x.shape[:2] or state.shape[2] < span:
        raise ValueError(f"{op}: {name} must be [{x.shape[0]}, {x.shape[1]}, {span} or more], got {list(state.shape)}")


def _check_index(op: str, name: str, index: Tensor, x: Tensor) -> None:
    if not isinstance(index, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(index).__name__}")
    if index.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{op}: {name} must be int32 or int64, got {index.dtype}")
    if index.device != x.device:
        raise ValueError(f"{op}: {name} must be on {x.device} like x, got {index.device}")


def _check_bounds(op: str, cu_seqlens: Tensor, x: Tensor) -> None:
    _check_index(op, "cu_seqlens", cu_seqlens, x)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"{op}: cu_seqlens must be [sequences + 1], got {list(cu_seqlens.shape)}")
    if x.shape[0] != 1:
        raise ValueError(f"{op}: packed sequences need x with a batch of 1, got {x.shape[0]}")


def too_wide(span: int) -> str | None:
    return None if 1 <= span <= MOST_SPAN else f"needs (width - 1) * dilation from 1 to {MOST_SPAN}, got {span}"


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    dilation: int = 1,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cp_context: CPContext | None = None,
    backend: str = "auto",
) -> Tensor:
    """A causal depthwise convolution along the tokens, then an activation, computed in float32.

    Args:
        x: `[batch, channels, tokens]`; fastest as the transpose of a `[batch, tokens, channels]` projection.
        weight: `[channels, width]`. The last tap lies on the current token.
        bias: `[channels]`.
        activation: None, or "silu" ("swish" is the same).
        dilation: tokens from one tap to the next.
        initial_state: `[batch, channels, (width - 1) * dilation or more]`, the inputs before the first token.
        cu_seqlens: `[sequences + 1]`, the bounds of the sequences that are packed in a batch of 1. Tokens outside
            them are padding, with zero outputs and gradients.
        seq_idx: `[batch, tokens]`, another way to pack: a sequence starts wherever it changes.
        cp_context: from `build_cp_context`; `x` then holds this rank's tokens.
        backend: "auto", "triton" or "torch".

    At most one of `initial_state`, `cu_seqlens`, `seq_idx` and `cp_context` may be given.

    Returns:
        A tensor of x's shape and dtype, whose transpose `[batch, tokens, channels]` is contiguous.
    """
    op = "causal_conv1d_fn"
    check_floating(op, x=x, weight=weight, bias=bias, initial_state=initial_state)
    _check_filter(op, x, weight, bias, activation)
    if not isinstance(dilation, int) or isinstance(dilation, bool) or dilation < 1:
        raise ValueError(f"{op}: dilation must be an integer of at least 1, got {dilation!r}")
    starts = {"initial_state": initial_state, "cu_seqlens": cu_seqlens, "seq_idx": seq_idx, "cp_context": cp_context}
    given = [name for name, value in starts.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{op}: {' and '.join(given)} each say what precedes a token; give only one")
    span = operator.index((weight.shape[1] - 1) * dilation)
    with_triton = runs_triton(op, backend, x.device, x.dtype, too_wide(span))
    convolve = ops.convolve if with_triton else torch_path.convolve

    history = None
    if initial_state is not None:
        _check_state(op, "initial_state", initial_state, x, span)
        history = initial_state[:, :, initial_state.shape[2] - span :]
    elif cu_seqlens is not None:
        _check_bounds(op, cu_seqlens, x)
        seq_idx = number_sequences(op, cu_seqlens, x.shape[2], with_triton)
    elif seq_idx is not None:
        _check_index(op, "seq_idx", seq_idx, x)
        if seq_idx.shape != (x.shape[0], x.shape[2]):
            raise ValueError(f"{op}: seq_idx must be [{x.shape[0]}, {x.shape[2]}], got {list(seq_idx.shape)}")
    elif cp_context is not None:
        context_parallel.check(op, cp_context, x)
        _check_bounds(op, cp_context.cu_seqlens, x)
        if cp_context.cu_seqlens.shape[0] > 2:
            seq_idx = number_sequences(op, cp_context.cu_seqlens, x.shape[2], with_triton)
        if span > 0:
            parts = len(cp_context.parts)
            rows = x.mT.reshape(parts, -1, x.shape[1]).mT
            history = context_parallel.fetch_history(rows, span, cp_context)
            seq_idx = None if seq_idx is None else seq_idx.view(parts, -1)
            y = convolve(rows, weight, bias, history, seq_idx, _ACTIVATIONS[activation], dilation)
            return y.mT.reshape(1, -1, x.shape[1]).mT
    return convolve(x, weight, bias, history, seq_idx, _ACTIVATIONS[activation], dilation)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Continue `causal_conv1d_fn` from `conv_state`, and move that on in place.

    Args:
        x: `[batch, channels, tokens]`, or `[batch, channels]` for one token.
        conv_state: `[batch, channels, width - 1 or more]`, the latest inputs, oldest first.
        weight, bias, activation, backend: as for `causal_conv1d_fn`.

    Returns:
        A tensor of x's shape and dtype.
    """
    op = "causal_conv1d_update"
    check_floating(op, x=x, conv_state=conv_state, weight=weight, bias=bias)
    if x.ndim == 2:
        return causal_conv1d_update(x[:, :, None], conv_state, weight, bias, activation, backend=backend)[:, :, 0]
    _check_filter(op, x, weight, bias, activation)
    span = operator.index(weight.shape[1] - 1)
    _check_state(op, "conv_state", conv_state, x, span)
    tokens, length = x.shape[2], conv_state.shape[2]
    strides = conv_state.stride()
    if 0 in strides and any(size > 1 and stride == 0 for size, stride in zip(conv_state.shape, strides, strict=True)):
        raise ValueError(f"{op}: conv_state is written in place, so it cannot be expanded; got strides {strides}")
    if (
        runs_triton(op, backend, x.device, x.dtype, too_wide(span))
        and tokens <= MOST_UPDATE_TOKENS
        and length <= MOST_UPDATE_STATE
        and not needs_grad(x, conv_state, weight, bias)
    ):
        return ops.update(x, conv_state, weight, bias, _ACTIVATIONS[activation])
    before = conv_state.clone()
    y = causal_conv1d_fn(x, weight, bias, activation, initial_state=before, backend=backend)
    conv_state.copy_(torch.cat([before[:, :, tokens:], x[:, :, max(0, tokens - length) :].to(before.dtype)], 2))
    return y
