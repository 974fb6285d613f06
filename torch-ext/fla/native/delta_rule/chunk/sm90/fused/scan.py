"""The fused kernel's scanning partition. Each of its warps holds 16 rows of the state."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from .....device.hopper import of_product
from .....device.operands import joined, left_and_right, rounded, side_by_side, to_float32
from .....device.ordering import keep_order
from ...common.places import CHUNK, chunk_at
from ...common.pool import leg_chunks, leg_row
from ...common.states import State, state_entries
from ...common.steps import headroom
from ..copies import HEAD, matrix
from .layouts import HALF, TILE, entries, from_memory, to_memory
from .shared import finish, meet, stage_of, wait_for_stage
from .tile import (
    as_small,
    keys_of,
    load_decay,
    load_operands,
    nearly_cancels,
    remainder,
    start_reading,
    start_writing,
    times,
)


@gluon.jit
def _load_state(state, row, ROWS: gl.constexpr, V_FIRST: gl.constexpr, HEADS: gl.constexpr):
    s = ()
    for half in gl.static_range(2):
        o_value, o_key = entries(row, half, ROWS)
        p_state, m_state = state_entries(state.states, state.place, o_value, o_key, V_FIRST, HEADS)
        s += (from_memory(gl.load(p_state, m_state, 0.0).to(gl.float32)),)
    return s


@gluon.jit
def _store_state(state, row, s, V_FIRST: gl.constexpr, HEADS: gl.constexpr):
    ROWS: gl.constexpr = s[0].shape[0]
    for half in gl.static_range(2):
        o_value, o_key = entries(row, half, ROWS)
        p_state, m_state = state_entries(state.states, state.place, o_value, o_key, V_FIRST, HEADS)
        gl.store(p_state, to_memory(s[half]), m_state)


@gluon.jit
def _store_block(States, record, row, s_low, HEADS: gl.constexpr):
    ROWS: gl.constexpr = s_low[0].shape[0]
    p_block = States + (record.to(gl.int64) * HEADS.padded_value_size + row) * HEAD
    for half in gl.static_range(2):
        o_value, o_key = entries(0, half, ROWS)
        is_stored = (row + o_value < HEADS.padded_value_size) | (HEADS.padded_value_size % ROWS == 0)
        gl.store(p_block + (o_value * HEAD + o_key), to_memory(s_low[half]), is_stored)


@gluon.jit
def _forward(read, given, REPLAY: gl.constexpr, GAIN: gl.constexpr):
    """From what the keys and queries `read` of the state: what the tile writes, and its outputs or its errors."""
    DTYPE: gl.constexpr = given.v.dtype
    SHRINK: gl.constexpr = headroom(DTYPE, REPLAY)
    v = to_float32(given.v) * (1 / SHRINK)
    x = warpgroup_mma_wait(0, (read,))
    if not REPLAY:
        x, o = left_and_right(x)
    x = rounded(v + as_small(x) * given.minus_k_scale, DTYPE)
    z = times(x, given.high, times(x, given.low))
    result = z if REPLAY else times(x, given.mixer, as_small(o) * given.q_scale) * (SHRINK / GAIN)
    return z * given.tail_scale, rounded(result, DTYPE)


@gluon.jit
def _backward(read, given):
    """What the keys and the queries add to the state's gradient, and the values' gradient."""
    DTYPE: gl.constexpr = given.v.dtype
    by_queries, dv = rounded(to_float32(given.v) * given.q_scale, DTYPE), times(given.v, given.mixer)
    dz = rounded(as_small(warpgroup_mma_wait(0, (read,))) * given.tail_scale, DTYPE)
    dv = times(dz, given.high, times(dz, given.low, dv))
    return dv * given.minus_k_scale, by_queries, rounded(dv, DTYPE)


@gluon.jit
def walk(
    s,
    first,
    end,
    States,
    prepared,
    values,
    segment,
    REVERSE: gl.constexpr,
    HAS_RESULTS: gl.constexpr,
    HEADS: gl.constexpr,
    GAIN: gl.constexpr,
):
    """Through the steps first:end. A load from shared memory waits for every `wgmma` before it, so a tile's are made
    at the end of the tile before. KDA has no registers for that, and waits for its preparation anyway."""
    DTYPE: gl.constexpr = values.v.dtype
    REPLAY: gl.constexpr = States is not None and not REVERSE
    SHRINK: gl.constexpr = headroom(DTYPE, REVERSE or REPLAY)
    EARLY: gl.constexpr = not HEADS.per_channel
    s = s[0] * (1 / SHRINK), s[1] * (1 / SHRINK)
    for step in tl.range(first, end, disable_licm=True):
        meet(values)
        wait_for_stage(values, step)
        results = ()
        if EARLY:
            decay = load_decay(prepared, step, 3 * REVERSE, HEADS)
            given = load_operands(prepared, values, step, 3 * REVERSE, REVERSE)
        for n in gl.static_range(4):
            needs_remainder = nearly_cancels(prepared, step, 3 - n if REVERSE else n)
            s_low = rounded(s[0], DTYPE), rounded(s[1], DTYPE)
            if n == 0 and States is not None:
                _store_block(States, chunk_at(segment, step, REVERSE, HEADS)[1], segment.row, s_low, HEADS)
            if REVERSE:
                read = start_reading(s_low, keys_of(prepared.writers, step, 3 - n, TILE))
            else:
                read = start_reading(s_low, keys_of(prepared.readers, step, n, TILE if REPLAY else 2 * TILE))
            keep_order()
            if not EARLY:
                decay = load_decay(prepared, step, 3 - n if REVERSE else n, HEADS)
            s = s[0] * decay[0], s[1] * decay[1]
            if not EARLY:
                given = load_operands(prepared, values, step, 3 - n if REVERSE else n, REVERSE)
            keep_order()
            if REVERSE:
                written, by_queries, result = _backward(read, given)
                both = side_by_side(rounded(written, DTYPE), by_queries)
                s = start_writing(s, both, keys_of(prepared.readers, step, 3 - n, 2 * TILE))
            else:
                written, result = _forward(read, given, REPLAY, GAIN)
                s = start_writing(s, rounded(written, DTYPE), keys_of(prepared.writers, step, n, TILE))
            results = (result,) + results if REVERSE else results + (result,)
            if n < 3:
                if EARLY:
                    decay = load_decay(prepared, step, 2 - n if REVERSE else n + 1, HEADS)
                    given = load_operands(prepared, values, step, 2 - n if REVERSE else n + 1, REVERSE)
            elif HAS_RESULTS:
                target = stage_of(values.results, step)
                target = target.reshape([target.shape[1], CHUNK]) if REPLAY else matrix(target).permute((1, 0))
                target.store(as_small(joined(results)))
            keep_order()
            s = warpgroup_mma_wait(0, s)
            s = s[0], s[1]
            if needs_remainder:
                keys = keys_of(prepared.readers if REVERSE else prepared.writers, step, 3 - n if REVERSE else n, TILE)
                s = warpgroup_mma_wait(0, start_writing(s, rounded(remainder(written, DTYPE), DTYPE), keys))
                s = s[0], s[1]
    return s[0] * SHRINK, s[1] * SHRINK


@gluon.jit
def scan_segment(
    States,
    states,
    legs,
    prepared,
    values,
    segment,
    REVERSE: gl.constexpr,
    V_FIRST: gl.constexpr,
    HEADS: gl.constexpr,
    GAIN: gl.constexpr,
):
    """A lead passes its state `onward`, and the other segments of a split sequence start from `resumed`. In a pool
    there are `legs`. Only a backward has States."""
    resumed, start, onward, end = states
    ROWS: gl.constexpr = values.v.shape[-1]
    zeros = gl.zeros([ROWS, HALF], gl.float32, of_product(ROWS, HALF))
    s = zeros, zeros
    if resumed.is_used:
        s = _load_state(resumed, segment.row, ROWS, V_FIRST, HEADS)
    elif start.is_used:  # Under a mask instead, the offsets would be kept for the end.
        s = _load_state(start, segment.row, ROWS, V_FIRST, HEADS)
    if len(legs) == 0:
        s = walk(s, 0, segment.chunks, States, prepared, values, segment, REVERSE, True, HEADS, GAIN)
        finish(values)
        if onward.is_used:
            end = onward
        if end.is_used:
            _store_state(end, segment.row, s, V_FIRST, HEADS)
    else:
        for leg in tl.range(legs.first, 2, disable_licm=True):
            first, last = leg_chunks(legs, leg, segment.chunks)
            s = walk(s, first, last, States, prepared, values, segment, REVERSE, True, HEADS, GAIN)
            target, writes = leg_row(end.states, legs, leg)
            if writes:
                _store_state(State(target, segment.hv, writes), segment.row, s, V_FIRST, HEADS)
        finish(values)
        if onward.is_used:
            _store_state(onward, segment.row, s, V_FIRST, HEADS)
