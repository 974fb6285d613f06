"""The sequential half: scanning each segment, and summarising what it does to a state."""

import triton
import triton.language as tl

from ....device.dependent_launch import wait_for_previous_kernel
from ..common.places import CHUNK, Segment, find_segment, part_of
from ..common.pool import is_long, leg_chunks, leg_row, legs_of, starting_row
from ..common.states import state_tile, summary_entries
from ..common.steps import halves, map_gain
from .walk import walk_backward, walk_forward, walk_map


@triton.jit(do_not_specialize=["n_tokens", "span", "has_start", "has_end"])
def scan(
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
    HEADS: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    V_FIRST: tl.constexpr,
    REVERSE: tl.constexpr,
    GAIN: tl.constexpr,
    JOINS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Grid: one program for each segment, value head and BV rows of the state.

    Q, K, V and O are by token; in reverse, V is dO and O is dV. States and Errors are as in `walk_forward`. Start and
    End have a state for each sequence, and SegmentStarts for each segment of a split one. Whether they are used is
    decided at run time, so that neither an initial state nor the time split costs a compilation. With `pool`, Start
    and End are that pool. A reverse scan that JOINS the replay runs beside it, and waits for it only at its own end.
    GAIN is the plan's `output_gain`.
    """
    wait_for_previous_kernel(OVERLAP and not JOINS)
    BLOCKS: tl.constexpr = HEADS.padded_value_size // BV
    index, row = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BV
    hv = index % HEADS.HV
    sequence, at, first_chunk, place = find_segment(Segments, index // HEADS.HV, n_tokens, span)
    if place < 0:
        return
    segment = Segment(at, first_chunk, tl.minimum(tl.cdiv(at.left, CHUNK), span), hv, row)
    is_split = (place > 0) | (at.left > span * CHUNK)
    if pool is not None:
        if not is_long(pool.handover, sequence, True):
            return
        if is_split:
            p_split, m_split = state_tile(SegmentStarts, index, row, BV, V_FIRST, HEADS)
            s = tl.load(p_split, m_split, 0.0)
        else:
            source, has_row = starting_row(Start, pool, sequence)
            p_start, m_start = state_tile(source, hv, row, BV, V_FIRST, HEADS)
            s = tl.load(p_start, m_start & has_row, 0.0).to(tl.float32)
        legs = legs_of(pool, sequence, at, place, span)
        for leg in tl.range(legs.first, 2, disable_licm=True):
            first, end = leg_chunks(legs, leg, segment.chunks)
            part = part_of(segment, first, end)
            s = walk_forward(
                s, part, Q, K, V, Mixers, Inverses, Scales, Tiles, O, None, None, HEADS, STAGES, V_FIRST, GAIN
            )
            target, writes = leg_row(End, legs, leg)
            if writes:
                p_end, m_end = state_tile(target, hv, row, BV, V_FIRST, HEADS)
                tl.store(p_end, s, m_end)
    else:
        own = sequence * HEADS.HV + hv
        source, source_index = tl.where(is_split, SegmentStarts, Start), tl.where(is_split, index, own)
        p_state, m_state = state_tile(tl.multiple_of(source, 16), source_index, row, BV, V_FIRST, HEADS)
        s = tl.load(p_state, m_state & (is_split | (has_start != 0)), 0.0)
        if REVERSE:
            s = walk_backward(s, segment, Q, K, V, Mixers, Inverses, Scales, Tiles, O, States, HEADS, STAGES)
            ends = place == 0
        else:
            s = walk_forward(
                s, segment, Q, K, V, Mixers, Inverses, Scales, Tiles, O, States, Errors, HEADS, STAGES, V_FIRST, GAIN
            )
            ends = at.left <= span * CHUNK
        if ends & (has_end != 0):
            p_state, m_state = state_tile(End, own, row, BV, V_FIRST, HEADS)
            tl.store(p_state, s, m_state)
    wait_for_previous_kernel(JOINS)


@triton.jit(do_not_specialize=["n_tokens", "span", "ends_from"])
def summarise(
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
    HEADS: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Grid: one program for each segment, value head and [BV, BV] block of C; see `chain.py` for Offsets and Maps.

    Q, K and V are by token. Without Maps, V is dO, and a program finds BV rows of D^T. The segment at which a walk
    would end is left out, unless its place is `ends_from` or later.
    """
    BK: tl.constexpr = HEADS.padded_key_size
    ACROSS: tl.constexpr = HEADS.padded_value_size // BV
    BLOCKS: tl.constexpr = ACROSS if Maps is None else ACROSS * (BK // BV)
    index, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    _, at, first_chunk, place = find_segment(Segments, index // HEADS.HV, n_tokens, span)
    ends = place == 0 if Maps is None else at.left <= span * CHUNK
    if (place < 0) | (ends & (place < ends_from)):
        return
    segment = Segment(at, first_chunk, tl.minimum(tl.cdiv(at.left, CHUNK), span), index % HEADS.HV, block % ACROSS * BV)
    o_value, o_key = segment.row + tl.arange(0, BV), tl.arange(0, BK)[None, :]
    if Maps is None:
        d = tl.zeros((BV, BK), tl.float32)
        d = walk_backward(d, segment, Q, K, V, Mixers, Inverses, Scales, Tiles, None, None, HEADS, STAGES)
        tl.store(summary_entries(Offsets, index, o_value[:, None], o_key, HEADS.padded_value_size, HEADS), d)
    else:
        o_row = block // ACROSS * BV + tl.arange(0, BV)[:, None]
        GAIN: tl.constexpr = map_gain(Mixers.dtype.element_ty)
        m, c = walk_map(tl.where(o_row == o_key, GAIN, 0.0), segment, K, V, Inverses, Scales, Tiles, HEADS, STAGES)
        m, c = m * (1 / GAIN), c * (1 / GAIN)
        tl.store(summary_entries(Offsets, index, o_value[None, :], o_row, HEADS.padded_value_size, HEADS), c)
        if block % ACROSS == 0:
            p_map = Maps + tl.cast(index, tl.int64) * (2 * BK * BK) + (o_row * BK + o_key)
            high, low = halves(m, Maps.dtype.element_ty)
            tl.store(p_map, high)
            tl.store(p_map + BK * BK, low)
