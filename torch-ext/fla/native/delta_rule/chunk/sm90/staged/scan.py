"""Hopper's twin of the portable `scan`, with its arguments."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .....device.dependent_launch import wait_for_previous_kernel
from .....device.hopper import of_product
from ...common.places import CHUNK, Segment, find_segment
from ...common.pool import is_long, leg_chunks, leg_row, legs_of, starting_row
from ...common.states import State, state_entries
from ..copies import HEAD
from . import feeding
from .walk import walk_backward, walk_forward

_FEEDING_REGISTERS = gl.constexpr(40)  # for each thread; the walk's get the rest of `maxnreg`'s


@gluon.jit
def _rows_and_columns(row, ROWS: gl.constexpr):
    STATE: gl.constexpr = of_product(16 * gl.num_warps(), HEAD)
    o_row, o_column = gl.arange(0, ROWS, gl.SliceLayout(1, STATE)), gl.arange(0, HEAD, gl.SliceLayout(0, STATE))
    return row + o_row[:, None], o_column[None, :]


@gluon.jit
def _load_state(state, row, BV: gl.constexpr, V_FIRST: gl.constexpr, HEADS: gl.constexpr):
    o_value, o_key = _rows_and_columns(row, BV)
    p_state, m_state = state_entries(state.states, state.place, o_value, o_key, V_FIRST, HEADS)
    return gl.load(p_state, m_state, 0.0).to(gl.float32)


@gluon.jit
def _store_state(state, row, s, V_FIRST: gl.constexpr, HEADS: gl.constexpr):
    if state.is_used:
        o_value, o_key = _rows_and_columns(row, s.shape[0])
        p_state, m_state = state_entries(state.states, state.place, o_value, o_key, V_FIRST, HEADS)
        gl.store(p_state, s, m_state)


@gluon.jit
def _scan(
    ring,
    segment,
    resumed,
    start,
    end,
    legs,
    REVERSE: gl.constexpr,
    REPLAY: gl.constexpr,
    V_FIRST: gl.constexpr,
    HEADS: gl.constexpr,
    GAIN: gl.constexpr,
):
    """A segment of a split sequence starts from `resumed`. In a pool there are `legs`."""
    BV: gl.constexpr = ring.v.shape[-1]
    s = gl.zeros([BV, HEAD], gl.float32, of_product(16 * gl.num_warps(), HEAD))
    if resumed.is_used:
        s = _load_state(resumed, segment.row, BV, V_FIRST, HEADS)
    elif start.is_used:  # under a mask instead, the offsets would be kept for the end
        s = _load_state(start, segment.row, BV, V_FIRST, HEADS)
    feeding.wait_until_filled(ring)
    if len(legs) == 0:
        chunks = segment.chunks
        s = walk_backward(s, ring, chunks, HEADS) if REVERSE else walk_forward(s, ring, 0, chunks, REPLAY, HEADS, GAIN)
        _store_state(end, segment.row, s, V_FIRST, HEADS)
    else:
        for leg in tl.range(legs.first, 2, disable_licm=True):
            first, last = leg_chunks(legs, leg, segment.chunks)
            s = walk_forward(s, ring, first, last, False, HEADS, GAIN)
            target, writes = leg_row(end.states, legs, leg)
            _store_state(State(target, segment.hv, writes), segment.row, s, V_FIRST, HEADS)


@gluon.jit(do_not_specialize=["n_tokens", "span", "has_start", "has_end"])
def scan_sm90(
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
    JOINS: gl.constexpr,
):
    """Grid: one program for each segment, value head and BV rows of the state, with a warp for each 16 of those.

    The arguments are those of the portable `scan`, with a descriptor for each tensor by token, and for Tiles, States
    and Errors. `feeding.py` has the barriers between the walk and the four warps that feed it.
    """
    wait_for_previous_kernel(not JOINS)
    BLOCKS: gl.constexpr = HEADS.padded_value_size // BV
    index, row = gl.program_id(0) // BLOCKS, gl.program_id(0) % BLOCKS * BV
    hv = index % HEADS.HV
    sequence, at, first_chunk, place = find_segment(Segments, index // HEADS.HV, n_tokens, span)
    if place < 0:
        return
    segment, work = (
        Segment(at, first_chunk, gl.minimum(gl.cdiv(at.left, CHUNK), span), hv, row),
        (Mixers, Inverses, Scales, Tiles),
    )
    own = sequence * HEADS.HV + hv
    start, resumed = (
        State(Start, own, has_start != 0),
        State(SegmentStarts, index, (place > 0) | (at.left > span * CHUNK)),
    )
    if pool is not None:
        if not is_long(pool.handover, sequence, True):
            return
        source, has_row = starting_row(Start, pool, sequence)
        start = State(source, hv, has_row)
    legs = () if pool is None else legs_of(pool, sequence, at, place, span)
    ring = feeding.new_ring(Q, K, V, Tiles, O, States, Errors, STAGES)
    end = State(End, own, (place == 0 if REVERSE else at.left <= span * CHUNK) & (has_end != 0))
    REPLAY: gl.constexpr = Errors is not None
    gl.warp_specialize(
        [
            (_scan, (ring, segment, resumed, start, end, legs, REVERSE, REPLAY, V_FIRST, HEADS, GAIN)),
            (feeding.feed, (ring, segment, Q, K, V, work, O, States, Errors, REVERSE, HEADS)),
        ],
        [4],
        [_FEEDING_REGISTERS],
    )
    wait_for_previous_kernel(JOINS)
