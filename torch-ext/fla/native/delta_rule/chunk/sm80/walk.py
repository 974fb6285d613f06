"""The walks of `portable/walk.py`, with its arithmetic, for `mma.sync`.

A warp holds 16 rows of the state and never needs another warp's, so each product's result is the next one's left
operand where it lies. Products with a triangle go tile by tile, and skip its zeros.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....device.mma_sync import accumulator, multiply
from ....device.operands import joined, quarters, rounded, to_float32
from ....device.ordering import keep_order
from ..common import records
from ..common.places import chunk_at
from ..common.steps import headroom
from .ring import by_token, decayed, fetch, last_keys, new_ring, tile_of, turn_to, wait_for_all
from .values import arrange_values, request_values, store_rows, store_values


@gluon.jit
def _times_triangles(x, triangles, stage, acc, TRANSPOSED: gl.constexpr):
    """acc + x times each of some upper triangles, or their transposes."""
    LAYOUT: gl.constexpr = accumulator(x.shape[0] // 16)
    if acc is None:
        acc = gl.full(x.shape, 0, gl.float32, LAYOUT)
    parts, sums = quarters(x), quarters(acc)
    for term in gl.static_range(len(triangles)):
        for j in gl.static_range(4):
            added = ()
            for i in gl.static_range(4):
                if TRANSPOSED and i <= j:
                    added += (multiply(parts[j], tile_of(triangles[term], stage, i, j).permute((1, 0)), sums[i]),)
                elif not TRANSPOSED and i >= j:
                    added += (multiply(parts[j], tile_of(triangles[term], stage, j, i), sums[i]),)
                else:
                    added += (gl.convert_layout(sums[i], LAYOUT, assert_trivial=True),)
            sums = added
    return gl.convert_layout(joined(sums), LAYOUT, assert_trivial=True)


@gluon.jit
def walk_forward(s, segment, sources, O, States, Errors, HEADS: gl.constexpr, GAIN: gl.constexpr):
    """It writes O; or in the backward's replay, States and Errors."""
    BV: gl.constexpr = s.shape[0]
    DTYPE: gl.constexpr = sources.mixers.dtype.element_ty
    REPLAY: gl.constexpr = O is None
    SHRINK: gl.constexpr = headroom(DTYPE, REPLAY)
    ring = new_ring(DTYPE, 0, not REPLAY, (1 if REPLAY else 0) if HEADS.per_channel else 2, HEADS)
    fetch(ring, sources, segment, gl.to_tensor(0), HEADS)
    v = request_values(sources, segment, 0, BV, HEADS)
    turn_to(gl.to_tensor(0), ring, sources, segment, HEADS)
    s *= 1 / SHRINK
    for step in tl.range(segment.chunks, disable_licm=True):
        at, record = chunk_at(segment, step, False, HEADS)
        stage, s_low = step & 1, rounded(s, DTYPE)
        x = multiply(s_low, ring.first.index(stage).permute((1, 0)))
        if not HEADS.per_channel:
            x *= by_token(ring, stage, records.K_SCALE, x)
        keep_order()
        x = rounded(to_float32(arrange_values(v)) * (1 / SHRINK) - x, DTYPE)
        if REPLAY:
            store_rows(States, record * HEADS.padded_value_size + segment.row, s_low)
        else:
            o = multiply(s_low, ring.second.index(stage).permute((1, 0)))
        if REPLAY or not HEADS.per_channel:
            z = _times_triangles(x, ring.inverse, stage, None, False)
        if REPLAY:
            store_rows(Errors, record * HEADS.padded_value_size + segment.row, rounded(z, DTYPE))
        else:
            if not HEADS.per_channel:
                o *= by_token(ring, stage, records.Q_SCALE, o)
            o = _times_triangles(x, (ring.mixer,), stage, o, False)
            store_values(O, at, segment, rounded(o * (SHRINK / GAIN), DTYPE), HEADS)
        if not HEADS.per_channel:
            x = rounded(z * by_token(ring, stage, records.TAIL_SCALE, z), DTYPE)
        v = request_values(sources, segment, step + 1, BV, HEADS)
        s = decayed(s, ring, stage, HEADS)
        s = multiply(x, last_keys(ring, stage, HEADS), s)
        turn_to(step + 1, ring, sources, segment, HEADS)
    wait_for_all()
    return s * SHRINK


@gluon.jit
def walk_backward(ds, segment, sources, DV, States, HEADS: gl.constexpr):
    BV: gl.constexpr = ds.shape[0]
    DTYPE: gl.constexpr = sources.mixers.dtype.element_ty
    ring = new_ring(DTYPE, 0, True, 0 if HEADS.per_channel else 2, HEADS)
    fetch(ring, sources, segment, gl.to_tensor(0), HEADS)
    loaded = request_values(sources, segment, 0, BV, HEADS)
    turn_to(gl.to_tensor(0), ring, sources, segment, HEADS)
    for step in tl.range(segment.chunks, disable_licm=True):
        at, record = chunk_at(segment, step, True, HEADS)
        stage, ds_low = step & 1, rounded(ds, DTYPE)
        dv = multiply(ds_low, ring.first.index(stage).permute((1, 0)))
        if States is not None:
            store_rows(States, record * HEADS.padded_value_size + segment.row, ds_low)
        do = arrange_values(loaded)
        read = do
        if not HEADS.per_channel:
            dz = rounded(dv * by_token(ring, stage, records.TAIL_SCALE, dv), DTYPE)
            dv = _times_triangles(dz, ring.inverse, stage, None, True)
            read = rounded(to_float32(do) * by_token(ring, stage, records.Q_SCALE, do), DTYPE)
        dv = _times_triangles(do, (ring.mixer,), stage, dv, True)
        ds = multiply(read, ring.second.index(stage), decayed(ds, ring, stage, HEADS))
        if DV is not None:
            store_values(DV, at, segment, rounded(dv, DTYPE), HEADS)
        if not HEADS.per_channel:
            dv *= by_token(ring, stage, records.K_SCALE, dv)
        written = rounded(dv * -1.0, DTYPE)
        ds = multiply(written, last_keys(ring, stage, HEADS), ds)
        loaded = request_values(sources, segment, step + 1, BV, HEADS)
        turn_to(step + 1, ring, sources, segment, HEADS)
    wait_for_all()
    return ds


@gluon.jit
def walk_map(m, segment, sources, HEADS: gl.constexpr):
    BV: gl.constexpr = m.shape[0]
    DTYPE: gl.constexpr = sources.mixers.dtype.element_ty
    ring = new_ring(DTYPE, BV, False, 0 if HEADS.per_channel else 2, HEADS)
    fetch(ring, sources, segment, gl.to_tensor(0), HEADS)
    turn_to(gl.to_tensor(0), ring, sources, segment, HEADS)
    c = gl.full([BV, BV], 0, gl.float32, accumulator(BV // 16))
    for step in tl.range(segment.chunks, disable_licm=True):
        stage, m_low = step & 1, rounded(m, DTYPE)
        u = multiply(m_low, ring.first.index(stage).permute((1, 0)))
        if not HEADS.per_channel:
            written = rounded(u * by_token(ring, stage, records.TAIL_SCALE, u), DTYPE)
            u = _times_triangles(written, ring.inverse, stage, None, True)
        u = rounded(u, DTYPE)
        c = multiply(u, ring.second.index(stage), c)
        m, reading = decayed(m, ring, stage, HEADS), to_float32(u) * -1.0
        if not HEADS.per_channel:
            reading *= by_token(ring, stage, records.K_SCALE, u)
        high, k = rounded(reading, DTYPE), last_keys(ring, stage, HEADS)
        if not HEADS.per_channel:  # C and M must have the same U, as in the portable walk.
            m = multiply(rounded(reading - to_float32(high), DTYPE), k, m)
        m = multiply(high, k, m)
        turn_to(step + 1, ring, sources, segment, HEADS)
    wait_for_all()
    return m, c
