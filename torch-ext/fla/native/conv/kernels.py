"""Triton kernels of the causal convolution, and their launchers.

    z_t = bias + Σ_j weight[:, j] · x_{t − (W − 1 − j) · dilation}        y_t = activation(z_t)

A thread owns a few channels and walks along time, with the last SPAN = (W − 1) · dilation inputs in registers. So each
input is loaded once, and the weight's gradient needs no sum across threads.

x, y, dy, dx: [B, D, T], channels contiguous. weight: [D, W]. bias: [D]. history: [B, D, SPAN], the inputs before token
0, which belong to its sequence. seq_idx: [B, T]; a sequence starts wherever it changes.
"""

# Tuples grow in unrolled loops, and a test of one optional pointer stands for others.
# mypy: disable-error-code="assignment, misc, operator, var-annotated"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activations import activate
from ..hardware import Hardware
from ..launch import launch
from ..overlap import follow_previous_kernel, launch_options, overlaps
from ..tensors import dense, empty_channels_last
from . import sequences
from .transpose import channels_last

_PADDING, _INVALID = tl.constexpr(sequences.PADDING), tl.constexpr(sequences.INVALID)


@triton.jit
def _load_filter(
    weight: tl.tensor, bias: tl.tensor | None, o_d: tl.tensor, m_d: tl.tensor, W: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    taps = ()
    for j in tl.static_range(W):
        taps = taps + (tl.load(weight + o_d * W + j, m_d, 0).to(tl.float32),)
    if bias is not None:
        b_bias = tl.load(bias + o_d, m_d, 0).to(tl.float32)
    else:
        b_bias = tl.zeros_like(taps[0])
    return taps, b_bias


@triton.jit
def _load_rows(
    p_rows: tl.tensor, stride: tl.tensor, first: tl.tensor, stop: tl.tensor, m_d: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """Several tokens before any store, so that their loads are in flight together; and the pointers after them."""
    rows = ()
    for i in tl.static_range(ROWS):
        rows = rows + (tl.load(p_rows, m_d & (first + i < stop), 0),)
        p_rows += stride
    return rows, p_rows


@triton.jit
def _load_ages(
    seq_idx: tl.tensor | None, row: tl.tensor, first: tl.tensor, T: tl.tensor, age: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """How many tokens of its own sequence precede each of ROWS tokens, given `age` for the token before them.

    It is -1 on padding, and -2 if the sequences' bounds were not valid."""
    ages = ()
    if seq_idx is not None:
        p_ids = seq_idx + row * T
        previous = tl.load(p_ids + tl.minimum(tl.maximum(first - 1, 0), T - 1))
    for i in tl.static_range(ROWS):
        if seq_idx is not None:
            current = tl.load(p_ids + tl.minimum(tl.maximum(first + i, 0), T - 1))
            age = tl.where(current == previous, age + 1, 0)
            age = tl.where(current == _PADDING, -1, tl.where(current == _INVALID, -2, age))
            previous = current
        ages = ages + (age,)
    return ages


@triton.jit
def _load_past(
    p_x: tl.tensor,
    stride_t: tl.tensor,
    history: tl.tensor | None,
    seq_idx: tl.tensor | None,
    row: tl.tensor,
    start: tl.tensor,
    T: tl.tensor,
    D: tl.tensor,
    o_d: tl.tensor,
    m_d: tl.tensor,
    SPAN: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """The SPAN inputs before token `start` at `p_x`, oldest first, and the age of the last of them."""
    past = ()
    for i in tl.static_range(SPAN):
        t = start - SPAN + i
        b_x = tl.load(p_x - (SPAN - i) * tl.cast(stride_t, tl.int64), m_d & (t >= 0), 0).to(tl.float32)
        if history is not None:
            b_x += tl.load(history + (row * D + o_d) * SPAN + SPAN + t, m_d & (t < 0), 0).to(tl.float32)
        past = past + (b_x,)
    return past, _load_ages(seq_idx, row, start - SPAN, T, tl.full((), SPAN, tl.int32), SPAN)[SPAN - 1]


@triton.jit
def _within_sequence(b_term: tl.tensor, age: tl.tensor, seq_idx: tl.tensor | None, DISTANCE: tl.constexpr) -> tl.tensor:
    """A term that links a token to the one DISTANCE before it, or 0 if a sequence starts between them."""
    if seq_idx is not None:
        b_term = tl.where(age >= DISTANCE, b_term, 0.0)
    return b_term


@triton.jit
def _in_a_sequence(b_result: tl.tensor, age: tl.tensor, seq_idx: tl.tensor | None) -> tl.tensor:
    """A token's result, or 0 on padding, or NaN after bounds that were not valid."""
    if seq_idx is not None:
        b_result = tl.where(age >= 0, b_result, tl.where(age == -1, 0.0, float("nan")))
    return b_result


@triton.jit
def _convolve(
    window: tl.tuple,
    taps: tl.tuple,
    b_bias: tl.tensor,
    age: tl.tensor,
    seq_idx: tl.tensor | None,
    W: tl.constexpr,
    DILATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """z of the last token of `window`, and the input under each tap."""
    b_z, inputs = b_bias, ()
    for j in tl.static_range(W):
        inputs = inputs + (_within_sequence(window[j * DILATION], age, seq_idx, (W - 1 - j) * DILATION),)
        b_z = tl.fma(taps[j], inputs[j], b_z)
    return b_z, inputs


@triton.jit
def _locate(T: tl.tensor, D: tl.tensor, tile_tokens: tl.tensor, BD: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's tile (counted over the batch), batch row, first token and channels."""
    blocks, tiles = tl.cdiv(D, BD), tl.cdiv(T, tile_tokens)
    tile = tl.program_id(0) // blocks
    o_d = tl.program_id(0) % blocks * BD + tl.arange(0, BD)
    return tile.to(tl.int64), (tile // tiles).to(tl.int64), tile % tiles * tile_tokens, o_d


@triton.jit
def _channels_of(x: tl.tensor, strides: tl.tuple, row: tl.tensor, t: tl.tensor, o_d: tl.tensor) -> tl.tensor:
    return x + row * strides[0] + t.to(tl.int64) * strides[2] + o_d


@triton.jit(do_not_specialize=["T", "tile_tokens"])
def conv_forward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    history: tl.tensor | None,
    seq_idx: tl.tensor | None,
    y: tl.tensor,
    x_strides: tl.tuple,
    T: tl.tensor,
    D: tl.tensor,
    tile_tokens: tl.tensor,
    W: tl.constexpr,
    DILATION: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BD: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program for each `tile_tokens` tokens of BD channels."""
    SPAN: tl.constexpr = (W - 1) * DILATION
    _, row, start, o_d = _locate(T, D, tile_tokens, BD)
    m_d = o_d < D
    stop = tl.minimum(start + tile_tokens, T)
    p_x, p_y = _channels_of(x, x_strides, row, start, o_d), y + (row * T + start) * D + o_d
    taps, b_bias = _load_filter(weight, bias, o_d, m_d, W)
    past, age = _load_past(p_x, x_strides[2], history, seq_idx, row, start, T, D, o_d, m_d, SPAN)

    for first in range(start, stop, ROWS):
        rows, p_x = _load_rows(p_x, x_strides[2], first, stop, m_d, ROWS)
        ages = _load_ages(seq_idx, row, first, T, age, ROWS)
        for i in tl.static_range(ROWS):
            window = past + (rows[i].to(tl.float32),)
            b_z = _convolve(window, taps, b_bias, ages[i], seq_idx, W, DILATION)[0]
            tl.store(p_y, _in_a_sequence(activate(b_z, ACTIVATION)[0], ages[i], seq_idx), m_d & (first + i < stop))
            p_y += D
            past = window[1:]
        age = ages[ROWS - 1]


@triton.jit(do_not_specialize=["T", "tile_tokens"])
def conv_backward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    history: tl.tensor | None,
    seq_idx: tl.tensor | None,
    dy: tl.tensor,
    dx: tl.tensor,
    dhistory: tl.tensor | None,
    partials: tl.tensor,
    x_strides: tl.tuple,
    dy_strides: tl.tuple,
    T: tl.tensor,
    D: tl.tensor,
    tile_tokens: tl.tensor,
    W: tl.constexpr,
    DILATION: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BD: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Recomputes z, and spreads dz_t = dy_t · activation'(z_t) over the inputs under its taps.

    A token's dx is complete SPAN tokens later, so a program reads that far past its tile. partials: [tiles, W + 1, D],
    each tile's share of the gradients of the taps and the bias. They are summed afterwards: atomics would not repeat.
    """
    SPAN: tl.constexpr = (W - 1) * DILATION
    tile, row, start, o_d = _locate(T, D, tile_tokens, BD)
    m_d = o_d < D
    stop = tl.minimum(start + tile_tokens, T)
    reach = tl.minimum(stop + SPAN, T)
    p_x, p_dy = _channels_of(x, x_strides, row, start, o_d), _channels_of(dy, dy_strides, row, start, o_d)
    p_dx = dx + (row * T + start - SPAN) * D + o_d
    taps, b_bias = _load_filter(weight, bias, o_d, m_d, W)
    past, age = _load_past(p_x, x_strides[2], history, seq_idx, row, start, T, D, o_d, m_d, SPAN)
    b_zero = tl.zeros((BD,), tl.float32)
    b_dbias, dtaps, pending = b_zero, (), ()
    for _ in tl.static_range(W):
        dtaps = dtaps + (b_zero,)
    for _ in tl.static_range(SPAN):
        pending = pending + (b_zero,)

    for first in range(start, stop + SPAN, ROWS):
        x_rows, p_x = _load_rows(p_x, x_strides[2], first, reach, m_d, ROWS)
        dy_rows, p_dy = _load_rows(p_dy, dy_strides[2], first, reach, m_d, ROWS)
        ages = _load_ages(seq_idx, row, first, T, age, ROWS)
        for i in tl.static_range(ROWS):
            window = past + (x_rows[i].to(tl.float32),)
            b_z, inputs = _convolve(window, taps, b_bias, ages[i], seq_idx, W, DILATION)
            b_dz = _in_a_sequence(dy_rows[i].to(tl.float32) * activate(b_z, ACTIVATION)[1], ages[i], seq_idx)

            b_own = tl.where(first + i < stop, b_dz, 0.0)
            b_dbias += b_own
            summed = ()
            for j in tl.static_range(W):
                summed = summed + (tl.fma(b_own, inputs[j], dtaps[j]),)

            dwindow = ()
            for j in tl.static_range(SPAN):
                b_dx = pending[j]
                if j % DILATION == 0:
                    b_dx = tl.fma(taps[j // DILATION], _within_sequence(b_dz, ages[i], seq_idx, SPAN - j), b_dx)
                dwindow = dwindow + (b_dx,)
            t = first + i - SPAN
            tl.store(p_dx, dwindow[0], m_d & (t >= start) & (t < stop))
            p_dx += D
            if history is not None:
                tl.store(dhistory + (row * SPAN + SPAN + t) * D + o_d, dwindow[0], m_d & (t < 0) & (start == 0))
            past, dtaps, pending = window[1:], summed, dwindow[1:] + (taps[W - 1] * b_dz,)
        age = ages[ROWS - 1]

    p_partials = partials + tile * (W + 1) * D + o_d
    for j in tl.static_range(W):
        tl.store(p_partials + j * D, dtaps[j], m_d)
    tl.store(p_partials + W * D, b_dbias, m_d)


@triton.jit
def _columns(b_tile: tl.tensor, o_l: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """A thread loads its channel's row at once, so picking a column costs nothing. Shifted loads are far slower."""
    columns = ()
    for j in tl.static_range(COUNT):
        columns = columns + (tl.sum(tl.where(o_l == j, b_tile.to(tl.float32), 0.0), 1),)
    return columns


@triton.jit(do_not_specialize=["T"])
def conv_update_kernel(
    x: tl.tensor,
    state: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    y: tl.tensor,
    x_strides: tl.tuple,
    state_strides: tl.tuple,
    T: tl.tensor,
    D: tl.tensor,
    L: tl.constexpr,
    W: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BD: tl.constexpr,
    BL: tl.constexpr,
    DENSE_STATE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Decoding: a few tokens after `state` [B, D, L], the last L inputs, which moves on in place. Any strides."""
    blocks = tl.cdiv(D, BD)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    o_d, o_l = tl.program_id(0) % blocks * BD + tl.arange(0, BD), tl.arange(0, BL)[None, :]
    m_d = o_d < D
    m_state = m_d[:, None] & (o_l < L)
    p_x, p_y = x + row * x_strides[0] + o_d.to(tl.int64) * x_strides[1], y + row * T * D + o_d
    if DENSE_STATE:  # strides known at compile time make a channel's row one access
        o_state = o_d[:, None] * L + o_l
    else:
        o_state = o_d[:, None].to(tl.int64) * state_strides[1] + o_l.to(tl.int64) * state_strides[2]
    p_state = state + row * state_strides[0] + o_state
    follow_previous_kernel(OVERLAP)
    b_state, b_x = tl.load(p_state, m_state, 0).to(tl.float32), tl.load(p_x, m_d & (T > 0), 0)
    taps = _columns(tl.load(weight + o_d[:, None] * W + o_l, m_d[:, None] & (o_l < W), 0), o_l, W)
    past = _columns(b_state, o_l, L)

    for t in range(T):
        window = past + (b_x.to(tl.float32),)
        p_x += x_strides[2]
        b_x = tl.load(p_x, m_d & (t + 1 < T), 0)
        b_z = tl.zeros((BD,), tl.float32)
        if bias is not None:
            b_z = tl.load(bias + o_d, m_d, 0).to(tl.float32)
        for j in tl.static_range(W):
            b_z = tl.fma(taps[j], window[L + 1 - W + j], b_z)
        tl.store(p_y, activate(b_z, ACTIVATION)[0], m_d)
        p_y += D
        past = window[1:]

    for j in tl.static_range(L):
        b_state = tl.where(o_l == j, past[j][:, None], b_state)
    tl.debug_barrier()  # in some layouts, the thread that stores a column is not the only one that read it
    tl.store(p_state, b_state, m_state)


class Tiling(NamedTuple):
    warps: int
    thread_channels: int
    rows: int  # tokens loaded at once
    most_tokens: int  # in a tile


FORWARD = Tiling(warps=2, thread_channels=4, rows=8, most_tokens=32)
BACKWARD = Tiling(warps=2, thread_channels=4, rows=4, most_tokens=256)
UPDATE_CHANNELS = 512  # four for each thread


def _plan(
    hardware: Hardware, tiling: Tiling, x: Tensor, width: int, dilation: int, activation: str
) -> tuple[int, int, int, dict[str, object]]:
    """Tiles in the batch, programs for each tile, tokens in a tile, and the kernel's constants."""
    batch, channels, tokens = x.shape
    lanes = 64 if hardware.kind == "rocm" else 32
    long_window = (width - 1) * dilation > 4  # it would not fit in registers with as many channels
    block = tiling.warps * lanes * (2 if long_window else tiling.thread_channels)
    blocks = -(-channels // block)
    tile_tokens = tiling.most_tokens
    while tile_tokens > 16 and batch * tokens * blocks < 4 * hardware.processors * tile_tokens:
        tile_tokens //= 2
    constants = {"W": width, "DILATION": dilation, "ACTIVATION": activation, "BD": block, "ROWS": tiling.rows}
    return batch * -(-tokens // tile_tokens), blocks, tile_tokens, {**constants, "num_warps": tiling.warps}


def forward(
    hardware: Hardware,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    seq_idx: Tensor | None,
    activation: str,
    dilation: int,
) -> Tensor:
    x, y = channels_last(x), empty_channels_last(x)
    tiles, blocks, tile_tokens, constants = _plan(hardware, FORWARD, x, weight.shape[1], dilation, activation)
    tensors = x, *dense(weight, bias, history, seq_idx), y
    sizes = x.stride(), x.shape[2], x.shape[1], tile_tokens
    launch(conv_forward_kernel, x.device, (tiles * blocks,), *tensors, *sizes, **constants)
    return y


def backward(
    hardware: Hardware,
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    seq_idx: Tensor | None,
    activation: str,
    dilation: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """dx; the taps' and the bias's gradients as [W + 1, D]; and the history's as [B, SPAN or 0, D]."""
    x, dy, dx = channels_last(x), channels_last(dy), empty_channels_last(x)
    batch, channels, tokens = x.shape
    tiles, blocks, tile_tokens, constants = _plan(hardware, BACKWARD, x, weight.shape[1], dilation, activation)
    partials = x.new_empty(tiles, weight.shape[1] + 1, channels, dtype=torch.float32)
    dhistory = partials.new_zeros(batch, 0 if history is None else history.shape[2], channels)
    tensors = x, *dense(weight, bias, history, seq_idx), dy, dx, None if history is None else dhistory, partials
    sizes = x.stride(), dy.stride(), tokens, channels, tile_tokens
    launch(conv_backward_kernel, x.device, (tiles * blocks,), *tensors, *sizes, **constants)
    return dx, partials.sum(0), dhistory


def update(
    hardware: Hardware, x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str
) -> Tensor:
    batch, channels, tokens = x.shape
    length, width = state.shape[2], weight.shape[1]
    y = empty_channels_last(x)
    launch(
        conv_update_kernel,
        x.device,
        (batch * -(-channels // UPDATE_CHANNELS),),
        x,
        state,
        *dense(weight, bias),
        y,
        x.stride(),
        state.stride(),
        tokens,
        channels,
        L=length,
        W=width,
        ACTIVATION=activation,
        BD=UPDATE_CHANNELS,
        BL=1 << (max(length, width) - 1).bit_length(),
        DENSE_STATE=state.stride()[1:] == (length, 1),
        OVERLAP=overlaps(hardware),
        **launch_options(overlaps(hardware)),
    )
    return y
