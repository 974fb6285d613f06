"""Triton kernels of the causal convolution.

    z_t = bias + Σ_j weight[:, j] · x_{t − (W − 1 − j) · dilation}        y_t = activation(z_t)

A thread owns a few channels and walks along time, with the last SPAN = (W − 1) · dilation inputs in registers. So each
input is loaded once, and the weight's gradient needs no sum across threads.

x, y, dy, dx: [B, D, T], channels contiguous. weight: [D, W]. bias: [D]. history: [B, D, SPAN], the inputs before token
0, which belong to its sequence. seq_idx: [B, T]; a sequence starts wherever it changes.
"""

import triton
import triton.language as tl

from ...device.activations import activate
from ..call import INVALID, PADDING

_PADDING, _INVALID = tl.constexpr(PADDING), tl.constexpr(INVALID)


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
    """The grid is the forward's. It recomputes z, and spreads dz_t = dy_t · activation'(z_t)
    over the inputs under its taps.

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
