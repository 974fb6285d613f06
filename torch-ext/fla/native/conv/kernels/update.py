"""The convolution's decode step, and its states."""

import triton
import triton.language as tl

from ...device.activations import activate
from ...device.bounds import bounds_are_valid
from ...device.dependent_launch import wait_for_previous_kernel
from ...device.pool import fill_outside, fill_tokens, visit_of


@triton.jit
def _dense_rows(first, D: tl.constexpr, BD: tl.constexpr, L: tl.constexpr, BL: tl.constexpr):
    """The offsets and the mask of BD channels' rows. As one run, a thread gets as many channels of it as of x."""
    if L == BL:
        offsets = first * L + tl.arange(0, BD * L)
        mask = offsets < D * L
    else:
        o_d, o_l = first + tl.arange(0, BD)[:, None], tl.arange(0, BL)[None, :]
        offsets, mask = o_d * L + o_l, (o_d < D) & (o_l < L)
    return offsets, mask


@triton.jit
def _columns(b_rows, BD: tl.constexpr, COUNT: tl.constexpr):
    """A thread loads its channel's row at once, so picking a column costs nothing. Shifted loads are far slower."""
    columns, b_rows = (), b_rows.reshape(BD, b_rows.numel // BD).to(tl.float32)
    for j in tl.static_range(COUNT):
        columns += (tl.sum(tl.where(tl.arange(0, b_rows.shape[1])[None, :] == j, b_rows, -0.0), 1),)
    return columns


@triton.jit
def _load_state(p_row, exists, skipped, strides, channels, dense, L: tl.constexpr):
    """Its columns, after `skipped` columns of zeros. `dense` is from `_dense_rows`, or empty if the strides count."""
    o_d, m_d = channels
    if len(dense):
        past = _columns(tl.load(p_row + dense[0], dense[1] & exists, 0), o_d.shape[0], L)
    else:
        past, p_row = (), p_row + o_d.to(tl.int64) * strides[1]
        for j in tl.static_range(L):
            p_column = p_row + tl.cast(j - skipped, tl.int64) * strides[2]
            past += (tl.load(p_column, m_d & exists & (j >= skipped), 0).to(tl.float32),)
    return past


@triton.jit
def _store_state(p_row, exists, skipped, strides, channels, dense, past):
    """Without its first `skipped` columns, and then zeros."""
    o_d, m_d = channels
    tl.debug_barrier()  # in some layouts, the thread that stores a column is not the only one that read it
    if len(dense):
        b_state = tl.zeros((o_d.shape[0], dense[0].numel // o_d.shape[0]), tl.float32)
        for j in tl.static_range(len(past)):
            b_state = tl.where(tl.arange(0, b_state.shape[1])[None, :] == j, past[j][:, None], b_state)
        tl.store(p_row + dense[0], b_state.reshape(dense[0].shape), dense[1] & exists)
    else:
        p_row += o_d.to(tl.int64) * strides[1]
        for j in tl.static_range(len(past)):
            column = tl.where(j >= skipped, j - skipped, j - skipped + len(past)).to(tl.int64)
            tl.store(p_row + column * strides[2], tl.where(j >= skipped, past[j], 0.0), m_d & exists)


@triton.jit
def _inputs_before(p_x, stride, end, m_d, L: tl.constexpr):
    past = ()
    for j in tl.static_range(L):
        past += (tl.load(p_x + tl.cast(end - L + j, tl.int64) * stride, m_d, 0).to(tl.float32),)
    return past


@triton.jit(do_not_specialize=["T", "sequences", "pool_rows"])
def conv_update_kernel(
    x: tl.tensor,
    state: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    cu_seqlens: tl.tensor | None,
    num_accepted_tokens: tl.tensor | None,
    rows: tl.tuple,
    y: tl.tensor,
    x_strides: tl.tuple,
    state_strides: tl.tuple,
    T: tl.tensor,
    sequences: tl.tensor,
    pool_rows: tl.tensor,
    D: tl.constexpr,
    L: tl.constexpr,
    W: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BD: tl.constexpr,
    BL: tl.constexpr,
    ONE_TOKEN: tl.constexpr,
    DENSE_STATE: tl.constexpr,
    IS_CONVOLVED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: one program for each sequence and BD channels.

    x and y are [B, D, T]. A row of `state` [pool_rows, D, L] has a sequence's last L inputs, and `rows` says which it
    reads and writes. With `num_accepted_tokens`, a row starts with the W - 2 inputs before the last call's tokens, and
    then has those, as far as they fit. If y IS_CONVOLVED already, as from zero states, only the first tokens are done.
    """
    BLOCKS: tl.constexpr = (D + BD - 1) // BD
    sequence, first = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BD
    o_d = first + tl.arange(0, BD)
    m_d, dense = o_d < D, _dense_rows(first, D, BD, L, BL) if DENSE_STATE else ()
    wait_for_previous_kernel(OVERLAP)
    if cu_seqlens is None:
        batch, start, length = sequence, 0, 1 if ONE_TOKEN else T
    else:
        batch, start = 0, tl.load(cu_seqlens + sequence).to(tl.int64)
        length = tl.load(cu_seqlens + sequence + 1) - start
    visit = visit_of(rows, sequence, length, pool_rows)
    runs, is_faulty, rejected, spare = visit.runs, visit.is_faulty, 0, 0
    if num_accepted_tokens is not None:
        ROOM: tl.constexpr = L - W + 2
        kept = tl.where(visit.read >= 0, tl.load(num_accepted_tokens + sequence), ROOM)
        is_faulty = is_faulty | (runs & ((kept < 1) | (kept > ROOM)))
        runs, rejected, spare = runs & ~is_faulty, ROOM - kept, tl.maximum(ROOM - length, 0)
    if cu_seqlens is not None:
        is_valid = bounds_are_valid(cu_seqlens, sequences, T, 128)
        fill_outside(y + o_d, D, m_d, cu_seqlens, sequence, sequences, T, is_valid)
        if not is_valid:
            return
    p_x = x + batch * x_strides[0] + o_d.to(tl.int64) * x_strides[1] + start * x_strides[2]
    p_y = y + (batch * T + start) * D + o_d
    if not runs:
        fill_tokens(p_y, D, length, is_faulty, m_d)
        return
    o_taps, m_taps = _dense_rows(first, D, BD, W, BL)
    b_x, b_taps = tl.load(p_x, m_d, 0), tl.load(weight + o_taps, m_taps, 0)
    past = _load_state(
        state + visit.read * state_strides[0], visit.read >= 0, rejected, state_strides, (o_d, m_d), dense, L
    )
    taps = _columns(b_taps, BD, W)

    if rows.checkpoint_indices is not None:
        if visit.checkpoint >= 0:
            saved = past
            if visit.offset > 0:
                saved = _inputs_before(p_x, x_strides[2], visit.offset, m_d, L)
            _store_state(state + visit.checkpoint * state_strides[0], True, 0, state_strides, (o_d, m_d), dense, saved)

    steps, p_next = tl.minimum(length, L) if IS_CONVOLVED else length, p_x
    for t in range(steps):
        window = past + (b_x.to(tl.float32),)
        p_next += x_strides[2]
        b_x = tl.load(p_next, m_d & (t + 1 < steps), 0)
        b_z = tl.zeros((BD,), tl.float32)
        if bias is not None:
            b_z = tl.load(bias + o_d, m_d, 0).to(tl.float32)
        for j in tl.static_range(W):
            b_z = tl.fma(taps[j], window[L + 1 - W + j], b_z)
        tl.store(p_y, activate(b_z, ACTIVATION)[0], m_d)
        p_y += D
        past = window[1:]
    if IS_CONVOLVED:
        if length > L:
            past = _inputs_before(p_x, x_strides[2], length, m_d, L)

    _store_state(
        state + visit.write * state_strides[0], visit.write >= 0, spare, state_strides, (o_d, m_d), dense, past
    )
