"""The partition that finds what a segment does to a state, in place of the scan: see `common/chain.py`."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .....device.hopper import of_product
from .....device.operands import as_left_operand, rounded, to_16_bits, to_float32
from .....device.ordering import keep_order
from ...common.states import summary_entries
from ...common.steps import map_gain
from ..copies import HEAD, matrix
from .layouts import HALF, TILE, entries, from_memory, to_memory
from .scan import walk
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
def _add(m, c, u, minus_k_scale, k, v):
    """C and M must have the same U, so what M takes of it goes in two terms."""
    reading = to_float32(u) * minus_k_scale
    m = start_writing(start_writing(m, rounded(reading, u.dtype), k), rounded(remainder(reading, u.dtype), u.dtype), k)
    c = warpgroup_mma(as_left_operand(u, of_product(HEAD, HEAD)), v, c, is_async=True)
    first, second, c = warpgroup_mma_wait(0, (m[0], m[1], c))
    return (first, second), c


@gluon.jit
def _walk_map(m, prepared, values, chunks, HEADS: gl.constexpr):
    """As the portable `walk_map`, from the last tile to the first. Only GDN has registers to load early."""
    DTYPE: gl.constexpr = values.v.dtype
    c = gl.zeros([HEAD, HEAD], gl.float32, of_product(HEAD, HEAD))
    for step in tl.range(chunks, disable_licm=True):
        meet(values)
        wait_for_stage(values, step)
        for tile in gl.static_range(3, -1, -1):
            needs_remainder = nearly_cancels(prepared, step, tile)
            if not HEADS.per_channel:
                given = load_operands(prepared, values, step, tile, True)
                decay = load_decay(prepared, step, tile, HEADS)
            u = start_reading((rounded(m[0], DTYPE), rounded(m[1], DTYPE)), keys_of(prepared.writers, step, tile, TILE))
            keep_order()
            if HEADS.per_channel:
                u = warpgroup_mma_wait(0, (u,))
                keep_order()
                given = load_operands(prepared, values, step, tile, True)
                decay = load_decay(prepared, step, tile, HEADS)
            m = m[0] * decay[0], m[1] * decay[1]
            keep_order()
            if not HEADS.per_channel:
                u = warpgroup_mma_wait(0, (u,))
            u = rounded(as_small(u) * given.tail_scale, DTYPE)
            u = times(u, given.high, times(u, given.low))
            k, v = (
                keys_of(prepared.readers, step, tile, TILE),
                matrix(stage_of(values.v, step)).slice(TILE * tile, TILE),
            )
            m, c = _add(m, c, rounded(u, DTYPE), given.minus_k_scale, k, v)
            if needs_remainder:
                m, c = _add(m, c, rounded(remainder(u, DTYPE), DTYPE), given.minus_k_scale, k, v)
    return m, c


@gluon.jit
def summarise_segment(Offsets, Maps, index, prepared, values, segment, HEADS: gl.constexpr):
    """It finds some rows of C^T, and all of M. Without Maps, the values are dO and it finds those rows of D^T."""
    VALUES: gl.constexpr = HEADS.padded_value_size
    if Maps is None:
        zeros = gl.zeros([HEAD, HALF], gl.float32, of_product(HEAD, HALF))
        d = walk((zeros, zeros), 0, segment.chunks, None, prepared, values, segment, True, False, HEADS, 1)
        finish(values)
        for half in gl.static_range(2):
            o_value, o_key = entries(segment.row, half, HEAD)
            gl.store(
                summary_entries(Offsets, index, o_value, o_key, VALUES, HEADS), to_memory(d[half]), o_value < VALUES
            )
    else:
        GAIN: gl.constexpr = map_gain(values.v.dtype)
        m = ()
        for half in gl.static_range(2):
            o_row, o_key = entries(0, half, HEAD)
            m += (from_memory(gl.where(o_row == o_key, GAIN, 0.0)),)
        m, c = _walk_map(m, prepared, values, segment.chunks, HEADS)
        finish(values)
        o_row = gl.arange(0, HEAD, gl.SliceLayout(1, of_product(HEAD, HEAD)))[:, None]
        o_value = segment.row + gl.arange(0, HEAD, gl.SliceLayout(0, of_product(HEAD, HEAD)))[None, :]
        gl.store(summary_entries(Offsets, index, o_value, o_row, VALUES, HEADS), c * (1 / GAIN), o_value < VALUES)
        if segment.row == 0:
            for half in gl.static_range(2):
                o_entry, o_key = entries(0, half, HEAD)
                p_map = Maps + gl.cast(index, gl.int64) * (2 * HEAD * HEAD) + (o_entry * HEAD + o_key)
                exact = to_memory(m[half]) * (1 / GAIN)
                high = to_16_bits(exact)
                gl.store(p_map, high)
                gl.store(p_map + HEAD * HEAD, to_16_bits(exact - to_float32(high)))
