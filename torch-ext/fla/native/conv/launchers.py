"""Tiles and launches for the convolution's kernels."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.arithmetic import cdiv, next_power_of_2
from ..runtime.eager import dense
from ..runtime.launch import dependent_launch, launch
from ..runtime.pool import delivered, is_ready_for_output
from ..runtime.routing import Call
from ..runtime.tracing import untraced
from .call import ConvCall, Inputs, UpdateCall, empty_channels_last, span_of
from .kernels.convolution import conv_backward_kernel, conv_forward_kernel
from .kernels.numbering import NUMBERING_BLOCK, number_tokens
from .kernels.transpose import conv_transpose_kernel
from .kernels.update import conv_update_kernel


class Tiling(NamedTuple):
    warps: int
    thread_channels: int
    rows: int  # Tokens that are loaded at once.
    most_tokens: int  # In a tile.


FORWARD = Tiling(warps=2, thread_channels=4, rows=8, most_tokens=32)
BACKWARD = Tiling(warps=2, thread_channels=4, rows=4, most_tokens=256)
UPDATE_CHANNELS, UPDATE_WARPS = 256, 4  # A thread then has 16 bytes of a usual state.
TRANSPOSE_BLOCK = 64


def _plan(call: ConvCall, tiling: Tiling) -> tuple[int, int, int, dict[str, object]]:
    """Tiles in the batch, programs for each tile, tokens in a tile, and the kernel's constants."""
    (batch, channels, tokens), card = call.inputs.x.shape, call.hardware
    lanes = 64 if card.kind == "rocm" else 32
    long_window = span_of(call.inputs, call.options) > 4  # It would not fit in registers with as many channels.
    block = tiling.warps * lanes * (2 if long_window or card.is_rdna else tiling.thread_channels)
    blocks, tile_tokens = cdiv(channels, block), tiling.most_tokens
    while tile_tokens > 16 and batch * tokens * blocks < 4 * card.sm_count * tile_tokens:
        tile_tokens //= 2
    constants = {**_filter_constants(call), "DILATION": call.options.dilation, "BD": block, "ROWS": tiling.rows}
    return batch * cdiv(tokens, tile_tokens), blocks, tile_tokens, {**constants, "num_warps": tiling.warps}


def _filter_constants(call: ConvCall | UpdateCall) -> dict[str, Any]:
    return {"W": call.inputs.weight.shape[1], "ACTIVATION": "silu" if call.options.activation else "none"}


def _channels_last(x: Tensor) -> Tensor:
    """`x` [B, D, T] itself if its channels are contiguous, or else such a copy."""
    stride_b, stride_d, stride_t = x.stride()
    if stride_d == 1:
        return x
    y, (batch, channels, tokens) = empty_channels_last(x), x.shape
    if stride_t != 1:
        return y.copy_(x)
    grid = (batch * cdiv(channels, TRANSPOSE_BLOCK) * cdiv(tokens, TRANSPOSE_BLOCK),)
    launch(conv_transpose_kernel, x.device, grid, x, y, stride_b, stride_d, tokens, channels, BLOCK=TRANSPOSE_BLOCK)
    return y


def number_sequences(cu_seqlens: Tensor, tokens: int) -> Tensor:
    seq_idx, grid = cu_seqlens.new_empty((1, tokens), dtype=torch.int32), (cdiv(tokens, NUMBERING_BLOCK.value),)
    launch(number_tokens, seq_idx.device, grid, cu_seqlens.contiguous(), seq_idx, cu_seqlens.shape[0] - 1, tokens)
    return seq_idx


def _operands(call: ConvCall, numbered: Tensor | None = None) -> list[Tensor | None]:
    """The weight, the bias, the history and `seq_idx`, all contiguous."""
    x, weight, bias, history, cu_seqlens, seq_idx = call.inputs
    if history is not None and history.shape[2] != (span := span_of(call.inputs, call.options)):
        history = history[:, :, -int(span) :]
    operands = list(map(dense, (weight, bias, history, seq_idx)))
    if cu_seqlens is not None:
        operands[3] = number_sequences(cu_seqlens, x.shape[2]) if numbered is None else numbered
    return operands


def _convolve(call: ConvCall, y: Tensor) -> Tensor | None:
    """Returns `seq_idx`."""
    operands, x = _operands(call), _channels_last(call.inputs.x)
    tiles, blocks, tile_tokens, constants = _plan(call, FORWARD)
    sizes = x.stride(), x.shape[2], x.shape[1], tile_tokens
    launch(conv_forward_kernel, x.device, (tiles * blocks,), x, *operands, y, *sizes, **constants)
    return operands[3]


def forward_saving(call: ConvCall) -> tuple[tuple[Tensor], tuple[Tensor | None]]:
    seq_idx = _convolve(call, y := empty_channels_last(call.inputs.x))
    return (y,), (None if call.inputs.cu_seqlens is None else seq_idx,)


def forward(call: ConvCall) -> tuple[Tensor]:
    return forward_saving(call)[0]


def backward(call: ConvCall, d_y: Tensor, numbered: Tensor | None = None) -> tuple[Tensor | None, ...]:
    inputs, operands = call.inputs, _operands(call, numbered)
    x, d_y, d_x = _channels_last(inputs.x), _channels_last(d_y), empty_channels_last(inputs.x)
    (batch, channels, tokens), span = x.shape, span_of(inputs, call.options)
    tiles, blocks, tile_tokens, constants = _plan(call, BACKWARD)
    partials = x.new_empty((tiles, inputs.weight.shape[1] + 1, channels), dtype=torch.float32)
    d_history = None if inputs.state is None else partials.new_zeros((batch, span, channels))
    sizes = x.stride(), d_y.stride(), tokens, channels, tile_tokens
    launch(
        conv_backward_kernel,
        x.device,
        (tiles * blocks,),
        x,
        *operands,
        d_y,
        d_x,
        d_history,
        partials,
        *sizes,
        **constants,
    )
    totals, d_state = partials.sum(0), None
    d_weight = totals[:-1].mT.to(inputs.weight.dtype, memory_format=torch.contiguous_format, copy=True)
    if inputs.state is not None and d_history is not None:
        d_state = untraced(F.pad, d_history.mT, (inputs.state.shape[2] - span, 0))
    return d_x, d_weight, None if inputs.bias is None else totals[-1].to(inputs.bias.dtype), d_state, None, None


def update_into(call: UpdateCall, y: Tensor, is_convolved: bool = False) -> None:
    """`y` is dense as [B, T, D]. If it `is_convolved`, it lacks only what the states add."""
    inputs, state = call.inputs, call.inputs.state
    (_, channels, tokens), length = inputs.x.shape, int(state.shape[2])
    launch(
        conv_update_kernel,
        y.device,
        (inputs.sequences * cdiv(channels, UPDATE_CHANNELS),),
        inputs.x,
        state,
        *map(dense, (inputs.weight, inputs.bias, inputs.cu_seqlens, inputs.num_accepted_tokens)),
        inputs.rows.dense(),
        y,
        inputs.x.stride(),
        state.stride(),
        tokens,
        inputs.sequences,
        state.shape[0],
        D=channels,
        L=length,
        BD=UPDATE_CHANNELS,
        BL=next_power_of_2(max(length, int(inputs.weight.shape[1]))),
        ONE_TOKEN=inputs.cu_seqlens is None and tokens == 1,
        DENSE_STATE=inputs.num_accepted_tokens is None and state.stride()[1:] == (length, 1),
        IS_CONVOLVED=is_convolved,
        num_warps=UPDATE_WARPS,
        **_filter_constants(call),
        **dependent_launch(call.hardware),
    )


def update(call: UpdateCall) -> tuple[Tensor | None]:
    inputs, out, is_long = call.inputs, call.inputs.out, call.inputs.may_be_long
    y = out if out is not None and is_ready_for_output(out.mT, inputs.x) else empty_channels_last(inputs.x)
    if is_long:
        from_zero = Inputs(inputs.x, inputs.weight, inputs.bias, None, inputs.cu_seqlens)
        _convolve(Call(from_zero, call.options, call.hardware), y)
    update_into(call, y, is_long)
    return delivered(y, out)
