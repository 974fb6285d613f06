"""Tiles and launches for the gated norm's kernels."""

import torch
from torch import Tensor

from ..runtime.arithmetic import cdiv, next_power_of_2
from ..runtime.eager import dense
from ..runtime.launch import launch
from .call import Inputs, NormCall
from .kernels import norm_backward_kernel, norm_forward_kernel

FORWARD_TILE, BACKWARD_TILE = 2048, 1024  # elements
BACKWARD_PROGRAMS = 8  # for each SM


def _plan(call: NormCall, tile: int) -> tuple[int, int, dict[str, object]]:
    """The number of rows, the number of tiles, and the kernel's constants."""
    channels = int(call.inputs.x.shape[-1])
    rows, block = call.inputs.x.numel() // channels, next_power_of_2(channels)
    tile_rows = max(1, tile // block)
    constants = {"D": channels, "ACTIVATION": call.options.activation, "BN": tile_rows, "BD": block}
    return rows, cdiv(rows, tile_rows), {**constants, "num_warps": 4 if block <= 2048 else 8}


def _as_rows(x: Tensor) -> tuple[Tensor, int]:
    """`x` with contiguous channels and one stride between its rows, and that stride."""
    if x.is_contiguous():
        return x, x.shape[-1]
    rows = x.reshape(-1, x.shape[-1])
    return (rows, rows.stride(0)) if rows.stride(1) == 1 else (rows.contiguous(), x.shape[-1])


def _affine(inputs: Inputs) -> tuple[Tensor, Tensor | None]:
    return inputs.weight.contiguous(), dense(inputs.bias)


def forward(call: NormCall) -> tuple[Tensor]:
    (x, x_stride), (g, g_stride) = _as_rows(call.inputs.x), _as_rows(call.inputs.g)
    y, (rows, tiles, constants) = x.new_empty(call.inputs.x.shape), _plan(call, FORWARD_TILE)
    numbers = x_stride, g_stride, rows, call.options.eps
    launch(norm_forward_kernel, x.device, (tiles,), x, g, *_affine(call.inputs), y, *numbers, **constants)
    return (y,)


def backward(call: NormCall, d_y: Tensor) -> tuple[Tensor | None, ...]:
    inputs, shape = call.inputs, call.inputs.x.shape
    (x, x_stride), (g, g_stride), (d_y, d_y_stride) = map(_as_rows, (inputs.x, inputs.g, d_y))
    d_x, d_g, (rows, tiles, constants) = x.new_empty(shape), g.new_empty(shape), _plan(call, BACKWARD_TILE)
    programs = min(tiles, BACKWARD_PROGRAMS * call.hardware.sm_count)
    partials = x.new_empty((programs, 1 if inputs.bias is None else 2, shape[-1]), dtype=torch.float32)
    tensors = x, g, *_affine(inputs), d_y, d_x, d_g, partials
    numbers = x_stride, g_stride, d_y_stride, rows, call.options.eps
    launch(norm_backward_kernel, x.device, (programs,), *tensors, *numbers, **constants)
    totals = partials.sum(0)
    d_weight = totals[0].to(inputs.weight.dtype)
    return d_x, d_g, d_weight, None if inputs.bias is None else totals[1].to(inputs.bias.dtype, copy=True)
