"""The fused kernel's scanning partitions. Each holds some rows of the state as [values, keys], in two halves.

The products over the keys use `wgmma`. Those with T and W are so small that `mma.sync` ends them sooner.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .....device.hopper import product
from .....device.mma_sync import accumulator
from .....device.operands import as_left_operand, joined, keep_order, left_and_right, rounded, side_by_side, to_float32
from ...common.places import chunk_at
from ...common.pool import leg_chunks, leg_row
from ...common.states import state_entries
from ...common.steps import headroom
from ..copies import HEAD, matrix
from .layouts import HALF, TILE, as_in_memory, from_memory, of_product, to_memory
from .shared import half_of, meet, stage_of, wait_for_stage


@gluon.jit
def _entries(row, half: gl.constexpr, ROWS: gl.constexpr):
    """The values and keys of one half of the state."""
    o_value = gl.arange(0, ROWS, gl.SliceLayout(1, as_in_memory(ROWS)))
    return row + o_value[:, None], HALF * half + gl.arange(0, HALF, gl.SliceLayout(0, as_in_memory(ROWS)))[None, :]


@gluon.jit
def _load_state(States, index, row, ROWS: gl.constexpr, V_FIRST: gl.constexpr, HEADS: gl.constexpr):
    s = ()
    for half in gl.static_range(2):
        o_value, o_key = _entries(row, half, ROWS)
        p_state, m_state = state_entries(States, index, o_value, o_key, V_FIRST, HEADS)
        s += (from_memory(gl.load(p_state, m_state, 0.0).to(gl.float32)),)
    return s


@gluon.jit
def _store_state(States, index, row, s, V_FIRST: gl.constexpr, HEADS: gl.constexpr):
    ROWS: gl.constexpr = s[0].shape[0]
    for half in gl.static_range(2):
        o_value, o_key = _entries(row, half, ROWS)
        p_state, m_state = state_entries(States, index, o_value, o_key, V_FIRST, HEADS)
        gl.store(p_state, to_memory(s[half]), m_state)


@gluon.jit
def _store_block(States, record, row, s_low, HEADS: gl.constexpr):
    ROWS: gl.constexpr = s_low[0].shape[0]
    p_block = States + (record.to(gl.int64) * HEADS.padded_value_size + row) * HEAD
    for half in gl.static_range(2):
        o_value, o_key = _entries(0, half, ROWS)
        gl.store(p_block + (o_value * HEAD + o_key), to_memory(s_low[half]))


@gluon.jit
def _keys(ring, step, tile: gl.constexpr, ROWS: gl.constexpr):
    """Both halves of the tile's keys, and with 32 ROWS of its queries."""
    FIRST: gl.constexpr = ring.shape[1] // 4 * tile
    return half_of(ring, step, 0).slice(FIRST, ROWS), half_of(ring, step, 1).slice(FIRST, ROWS)


@gluon.jit
def _start_reading(s_low, keys):
    LAYOUT: gl.constexpr = of_product(s_low[0].shape[0], keys[0].shape[0])
    read = product(as_left_operand(s_low[0], LAYOUT), keys[0].permute((1, 0)), LAYOUT, True)
    return warpgroup_mma(as_left_operand(s_low[1], LAYOUT), keys[1].permute((1, 0)), read, is_async=True)


@gluon.jit
def _start_writing(s, written, keys):
    written = as_left_operand(written, of_product(written.shape[0], HALF))
    return warpgroup_mma(written, keys[0], s[0], is_async=True), warpgroup_mma(written, keys[1], s[1], is_async=True)


@gluon.jit
def _load_decay(prepared, step, tile: gl.constexpr, HEADS: gl.constexpr):
    """For each half of the state."""
    ROWS: gl.constexpr = 16 * gl.num_warps()
    halves = ()
    if HEADS.per_channel:
        for half in gl.static_range(2):
            decay = half_of(prepared.decay, step, half).slice(HALF * tile, HALF)
            decay = decay.load(gl.SliceLayout(0, as_in_memory(ROWS)))
            halves += (from_memory(decay[None, :].broadcast_to([ROWS, HALF])),)
    else:
        decay = stage_of(prepared.decay, step).slice(TILE * tile, 1)
        decay = decay.load(gl.SliceLayout(0, of_product(ROWS, HALF)))[None, :]
        halves = decay, decay
    return halves


class _Operands(NamedTuple):
    """What a tile's small steps take from shared memory."""

    v: Any
    high: Any
    low: Any
    mixer: Any
    minus_k_scale: Any
    q_scale: Any
    tail_scale: Any


@gluon.jit
def _by_token(vectors, step, tile: gl.constexpr):
    row = stage_of(vectors, step).slice(TILE * tile, TILE)
    return row.load(gl.SliceLayout(0, accumulator(gl.num_warps())))[None, :]


@gluon.jit
def _triangle(ring, step, number: gl.constexpr, REVERSE: gl.constexpr):
    triangle = stage_of(ring, step).slice(TILE * number, TILE)
    return (triangle if REVERSE else triangle.permute((1, 0))).load(
        gl.DotOperandLayout(1, accumulator(gl.num_warps()), 2)
    )


@gluon.jit
def _load_operands(prepared, values, step, tile: gl.constexpr, REVERSE: gl.constexpr):
    v = matrix(stage_of(values.v, step)).slice(TILE * tile, TILE)
    return _Operands(
        v.permute((1, 0)).load(accumulator(gl.num_warps())),
        _triangle(prepared.high, step, tile, REVERSE),
        _triangle(prepared.low, step, tile, REVERSE),
        _triangle(prepared.high, step, 4 + tile, REVERSE),
        _by_token(prepared.minus_k_scale, step, tile),
        _by_token(prepared.q_scale, step, tile),
        _by_token(prepared.tail_scale, step, tile),
    )


@gluon.jit
def _as_small(x):
    return gl.convert_layout(x, accumulator(gl.num_warps()), assert_trivial=True)


@gluon.jit
def _times(x, triangle, acc=None):
    SMALL: gl.constexpr = accumulator(gl.num_warps())
    return mma_v2(as_left_operand(x, SMALL), triangle, gl.zeros(x.shape, gl.float32, SMALL) if acc is None else acc)


@gluon.jit
def _forward(read, given, REPLAY: gl.constexpr):
    """From what the keys and queries `read` of the state: what the tile writes, and its outputs or its errors."""
    DTYPE: gl.constexpr = given.v.dtype
    SHRINK: gl.constexpr = headroom(DTYPE, REPLAY)
    v = to_float32(given.v) * (1 / SHRINK)
    x = warpgroup_mma_wait(0, (read,))
    if not REPLAY:
        x, o = left_and_right(x)
    x = rounded(v + _as_small(x) * given.minus_k_scale, DTYPE)
    z = _times(x, given.high, _times(x, given.low))
    result = z if REPLAY else _times(x, given.mixer, _as_small(o) * given.q_scale) * SHRINK
    return rounded(z * given.tail_scale, DTYPE), rounded(result, DTYPE)


@gluon.jit
def _backward(read, given):
    """What the keys and the queries add to the state's gradient, side by side; and the values' gradient."""
    DTYPE: gl.constexpr = given.v.dtype
    by_queries, dv = rounded(to_float32(given.v) * given.q_scale, DTYPE), _times(given.v, given.mixer)
    dz = rounded(_as_small(warpgroup_mma_wait(0, (read,))) * given.tail_scale, DTYPE)
    dv = _times(dz, given.high, _times(dz, given.low, dv))
    return side_by_side(rounded(dv * given.minus_k_scale, DTYPE), by_queries), rounded(dv, DTYPE)


@gluon.jit
def _walk(s, first, end, States, prepared, values, segment, REVERSE: gl.constexpr, HEADS: gl.constexpr):
    """Through the steps first:end. A load from shared memory waits for every `wgmma` before it, so a tile's are made
    at the end of the tile before. KDA has no registers for that, and waits for its preparation anyway."""
    DTYPE: gl.constexpr = values.v.dtype
    REPLAY: gl.constexpr = States is not None and not REVERSE
    SHRINK: gl.constexpr = headroom(DTYPE, States is not None)
    EARLY: gl.constexpr = not HEADS.per_channel
    s = s[0] * (1 / SHRINK), s[1] * (1 / SHRINK)
    for step in tl.range(first, end, disable_licm=True):
        meet(values)
        wait_for_stage(values, step)
        results = ()
        if EARLY:
            decay = _load_decay(prepared, step, 3 * REVERSE, HEADS)
            given = _load_operands(prepared, values, step, 3 * REVERSE, REVERSE)
        for n in gl.static_range(4):
            s_low = rounded(s[0], DTYPE), rounded(s[1], DTYPE)
            if n == 0 and States is not None:
                _store_block(States, chunk_at(segment, step, REVERSE, HEADS)[1], segment.row, s_low, HEADS)
            if REVERSE:
                read = _start_reading(s_low, _keys(prepared.writers, step, 3 - n, TILE))
            else:
                read = _start_reading(s_low, _keys(prepared.readers, step, n, TILE if REPLAY else 2 * TILE))
            keep_order()
            if not EARLY:
                decay = _load_decay(prepared, step, 3 - n if REVERSE else n, HEADS)
            s = s[0] * decay[0], s[1] * decay[1]
            if not EARLY:
                given = _load_operands(prepared, values, step, 3 - n if REVERSE else n, REVERSE)
            keep_order()
            if REVERSE:
                written, result = _backward(read, given)
                s = _start_writing(s, written, _keys(prepared.readers, step, 3 - n, 2 * TILE))
            else:
                written, result = _forward(read, given, REPLAY)
                s = _start_writing(s, written, _keys(prepared.writers, step, n, TILE))
            results = (result,) + results if REVERSE else results + (result,)
            if n < 3:
                if EARLY:
                    decay = _load_decay(prepared, step, 2 - n if REVERSE else n + 1, HEADS)
                    given = _load_operands(prepared, values, step, 2 - n if REVERSE else n + 1, REVERSE)
            else:
                target = stage_of(values.results, step)
                (target if REPLAY else matrix(target).permute((1, 0))).store(_as_small(joined(results)))
            keep_order()
            s = warpgroup_mma_wait(0, s)
            s = s[0], s[1]
    return s[0] * SHRINK, s[1] * SHRINK


@gluon.jit
def scan(
    States,
    ends,
    legs,
    prepared,
    values,
    segment,
    REVERSE: gl.constexpr,
    V_FIRST: gl.constexpr,
    HEADS: gl.constexpr,
):
    """In a pool there are `legs`. Only a backward pass has States."""
    Start, End, index, has_start, has_end = ends
    ROWS: gl.constexpr = values.v.shape[-1]
    zeros = gl.zeros([ROWS, HALF], gl.float32, of_product(ROWS, HALF))
    s = zeros, zeros
    if has_start:  # Under a mask instead, the offsets would be kept for the end.
        s = _load_state(Start, index, segment.row, ROWS, V_FIRST, HEADS)
    if len(legs) == 0:
        s = _walk(s, 0, segment.chunks, States, prepared, values, segment, REVERSE, HEADS)
        meet(values)
        if has_end:
            _store_state(End, index, segment.row, s, V_FIRST, HEADS)
    else:
        for leg in tl.range(legs.first, 2, disable_licm=True):
            first, end = leg_chunks(legs, leg, segment.chunks)
            s = _walk(s, first, end, States, prepared, values, segment, REVERSE, HEADS)
            target, writes = leg_row(End, legs, leg)
            if writes:
                _store_state(target, index, segment.row, s, V_FIRST, HEADS)
        meet(values)
