"""The twins of the portable `scan` and `summarise`, with their arguments. No tensor comes as a descriptor."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....device.mma_sync import accumulator
from ..common.places import CHUNK, Segment, adjacent, find_segment, part_of
from ..common.pool import is_long, leg_chunks, leg_row, legs_of, starting_row
from ..common.states import state_entries, summary_entries
from ..common.steps import halves, map_gain
from .ring import Sources
from .walk import walk_backward, walk_forward, walk_map


@gluon.jit
def _rows_and_columns(ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    LAYOUT: gl.constexpr = accumulator(ROWS // 16)
    row, column = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return row[:, None], column[None, :]


@gluon.jit
def _load_state(States, index, row, BV: gl.constexpr, V_FIRST: gl.constexpr, HEADS: gl.constexpr):
    o_row, o_key = _rows_and_columns(BV, HEADS.padded_key_size)
    p_state, m_state = state_entries(States, index, row + adjacent(o_row), o_key, V_FIRST, HEADS)
    return gl.load(p_state, m_state, 0.0).to(gl.float32)


@gluon.jit
def _store_state(States, index, row, s, V_FIRST: gl.constexpr, HEADS: gl.constexpr):
    o_row, o_key = _rows_and_columns(s.shape[0], HEADS.padded_key_size)
    p_state, m_state = state_entries(States, index, row + adjacent(o_row), o_key, V_FIRST, HEADS)
    gl.store(p_state, s, m_state)


@gluon.jit(do_not_specialize=["n_tokens", "span", "has_start", "has_end"])
def scan_sm80(
    Q,
    K,
    V,
    Mixers,
    Inverses,
    Scales,
    Tiles,
    O,
    States,
    Errors,
    Start,
    SegmentStarts,
    End,
    pool,
    Segments,
    n_tokens,
    span,
    has_start,
    has_end,
    HEADS: gl.constexpr,
    BV: gl.constexpr,
    STAGES: gl.constexpr,
    V_FIRST: gl.constexpr,
    REVERSE: gl.constexpr,
    GAIN: gl.constexpr,
):
    """Grid: one program for each segment, value head and BV rows of the state, with a warp for each 16 of those."""
    BLOCKS: gl.constexpr = HEADS.padded_value_size // BV
    index, row = gl.program_id(0) // BLOCKS, gl.program_id(0) % BLOCKS * BV
    sequence, at, first_chunk, place = find_segment(Segments, index // HEADS.HV, n_tokens, span)
    if place < 0:
        return
    segment = Segment(at, first_chunk, gl.minimum(gl.cdiv(at.left, CHUNK), span), index % HEADS.HV, row)
    own, is_split = sequence * HEADS.HV + segment.hv, (place > 0) | (at.left > span * CHUNK)
    s = gl.full([BV, HEADS.padded_key_size], 0, gl.float32, accumulator(BV // 16))
    if pool is not None:
        if not is_long(pool.handover, sequence, True):
            return
        Start, has_start = starting_row(Start, pool, sequence)
        own = segment.hv
    if is_split:
        s = _load_state(SegmentStarts, index, row, BV, V_FIRST, HEADS)
    elif has_start != 0:  # Under a mask instead, the offsets would be kept for the end.
        s = _load_state(Start, own, row, BV, V_FIRST, HEADS)
    if pool is not None:
        legs = legs_of(pool, sequence, at, place, span)
        for leg in tl.range(legs.first, 2, disable_licm=True):
            first, end = leg_chunks(legs, leg, segment.chunks)
            part = part_of(segment, first, end)
            s = walk_forward(
                s, part, Sources(Q, K, V, Mixers, Inverses, Scales, Tiles, False, True), O, None, None, HEADS, GAIN
            )
            target, writes = leg_row(End, legs, leg)
            if writes:
                _store_state(target, own, row, s, V_FIRST, HEADS)
    else:
        if REVERSE:
            s = walk_backward(
                s, segment, Sources(Q, K, V, Mixers, Inverses, Scales, Tiles, True, True), O, States, HEADS
            )
        else:
            s = walk_forward(
                s,
                segment,
                Sources(Q, K, V, Mixers, Inverses, Scales, Tiles, False, O is not None),
                O,
                States,
                Errors,
                HEADS,
                GAIN,
            )
        if (place == 0 if REVERSE else at.left <= span * CHUNK) & (has_end != 0):
            _store_state(End, own, row, s, V_FIRST, HEADS)


@gluon.jit(do_not_specialize=["n_tokens", "span", "ends_from"])
def summarise_sm80(
    Q,
    K,
    V,
    Mixers,
    Inverses,
    Scales,
    Tiles,
    Offsets,
    Maps,
    Segments,
    n_tokens,
    span,
    ends_from,
    HEADS: gl.constexpr,
    BV: gl.constexpr,
    STAGES: gl.constexpr,
):
    """Grid: one program for each segment, value head and [BV, BV] block of C, or without Maps BV rows of D^T."""
    BK: gl.constexpr = HEADS.padded_key_size
    ACROSS: gl.constexpr = HEADS.padded_value_size // BV
    BLOCKS: gl.constexpr = ACROSS if Maps is None else ACROSS * (BK // BV)
    index, block = gl.program_id(0) // BLOCKS, gl.program_id(0) % BLOCKS
    _, at, first_chunk, place = find_segment(Segments, index // HEADS.HV, n_tokens, span)
    ends = place == 0 if Maps is None else at.left <= span * CHUNK
    if (place < 0) | (ends & (place < ends_from)):
        return
    segment = Segment(at, first_chunk, gl.minimum(gl.cdiv(at.left, CHUNK), span), index % HEADS.HV, block % ACROSS * BV)
    o_row, o_key = _rows_and_columns(BV, BK)
    if Maps is None:
        d = gl.full([BV, BK], 0, gl.float32, accumulator(BV // 16))
        d = walk_backward(d, segment, Sources(Q, K, V, Mixers, Inverses, Scales, Tiles, True, True), None, None, HEADS)
        gl.store(
            summary_entries(Offsets, index, segment.row + adjacent(o_row), o_key, HEADS.padded_value_size, HEADS), d
        )
    else:
        o_row += block // ACROSS * BV
        GAIN: gl.constexpr = map_gain(Mixers.dtype.element_ty)
        m, c = walk_map(
            (o_row == o_key).to(gl.float32) * GAIN,
            segment,
            Sources(Q, K, V, Mixers, Inverses, Scales, Tiles, True, False),
            HEADS,
        )
        m, c = m * (1 / GAIN), c * (1 / GAIN)
        o_value = segment.row + _rows_and_columns(BV, BV)[1]
        gl.store(summary_entries(Offsets, index, o_value, o_row, HEADS.padded_value_size, HEADS), c)
        if block % ACROSS == 0:
            p_map = Maps + gl.cast(index, gl.int64) * (2 * BK * BK) + (o_row * BK + o_key)
            high, low = halves(m, Maps.dtype.element_ty)
            gl.store(p_map, high)
            gl.store(p_map + BK * BK, low)
