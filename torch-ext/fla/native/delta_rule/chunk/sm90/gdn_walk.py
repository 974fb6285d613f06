"""Hopper's twins of `walk.py`, `scan` and `summarise` for GDN. The arithmetic and the arguments are theirs.

A warp group holds 64 rows of the state. Each step is a chain of three products that wait for each other, so whatever
is not on that chain (the copies, the output, the decay) is done while one of them runs.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from .. import workspace as ws
from ..pieces import find_segment
from ..walk import state_entries
from . import ring as rings
from .copies import allocate, matrix, store_chunk, store_rows
from .operands import left, narrow, product, widen


@gluon.constexpr_function
def _layout(warps, columns):
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.jit
def _transposed(tiles, stage):
    return matrix(tiles.index(stage)).permute((1, 0))


@gluon.jit
def _reclaim_results():
    """Waits until the step before has copied its results out."""
    tma.store_wait(0)
    tl.debug_barrier()


@gluon.jit
def _walk_forward(s, ring, segment, Q, K, V, work, O, States, Errors, HEADS: gl.constexpr):
    STATE: gl.constexpr = _layout(gl.num_warps(), 128)
    BY_TOKEN: gl.constexpr = _layout(gl.num_warps(), 64)
    if O is None:
        state_tile, result = allocate(States), allocate(Errors)
    else:
        result = allocate(O)
    for step in tl.range(segment[2], disable_licm=True):
        s_low = left(narrow(s), BY_TOKEN)
        stage = rings.wait_for_tiles(ring, step)
        x = product(s_low, _transposed(ring.k, stage), BY_TOKEN, True)
        if O is not None:
            o = product(s_low, _transposed(ring.q, stage), BY_TOKEN, True)
        rings.refill(ring, segment, step, Q, K, V, work, False, HEADS)
        v = widen(_transposed(ring.v, stage).load(BY_TOKEN))
        k_scale = rings.by_token(ring, stage, ws.K_SCALE, BY_TOKEN)
        x = left(narrow(v - warpgroup_mma_wait(0 if O is None else 1, (x,)) * k_scale), BY_TOKEN)
        z = product(x, ring.remainders.index(stage), BY_TOKEN, True)
        z = warpgroup_mma(x, ring.inverses.index(stage), z, is_async=True)
        if O is not None:
            o = warpgroup_mma_wait(2, (o,)) * rings.by_token(ring, stage, ws.Q_SCALE, BY_TOKEN)
            o = warpgroup_mma(x, ring.mixers.index(stage), o, is_async=True)
        s *= rings.decay(ring, stage, STATE)
        tail = rings.by_token(ring, stage, ws.TAIL_SCALE, BY_TOKEN)
        _reclaim_results()
        if O is None:
            state_tile.store(s_low)
        z = warpgroup_mma_wait(0 if O is None else 1, (z,))
        s = warpgroup_mma(left(narrow(z * tail), STATE), matrix(ring.k.index(stage)), s, is_async=True)
        at, record = rings.chunk_at(segment, step, False, HEADS)
        if O is None:
            result.store(narrow(z))
            rings.publish_next(ring)
            store_rows(States, record, state_tile, segment[4])
            store_rows(Errors, record, result, segment[4])
        else:
            matrix(result).permute((1, 0)).store(narrow(warpgroup_mma_wait(1, (o,))))
            rings.publish_next(ring)
            store_chunk(O, at, segment[3], result, segment[4])
        s = warpgroup_mma_wait(0, (s,))
    tma.store_wait(0)
    return s


@gluon.jit
def _times_inverse_transposed(x, ring, stage, acc, USE_ACC: gl.constexpr):
    acc = warpgroup_mma(x, ring.remainders.index(stage).permute((1, 0)), acc, use_acc=USE_ACC, is_async=True)
    return warpgroup_mma(x, ring.inverses.index(stage).permute((1, 0)), acc, is_async=True)


@gluon.jit
def _walk_backward(ds, ring, segment, Q, K, DO, work, DV, States, HEADS: gl.constexpr):
    STATE: gl.constexpr = _layout(gl.num_warps(), 128)
    BY_TOKEN: gl.constexpr = _layout(gl.num_warps(), 64)
    if DV is not None:
        state_tile, result = allocate(States), allocate(DV)
    for step in tl.range(segment[2], disable_licm=True):
        ds_low = left(narrow(ds), BY_TOKEN)
        stage = rings.wait_for_tiles(ring, step)
        do = _transposed(ring.v, stage).load(BY_TOKEN)
        dz = product(ds_low, _transposed(ring.k, stage), BY_TOKEN, True)
        dv = product(left(do, BY_TOKEN), ring.mixers.index(stage).permute((1, 0)), BY_TOKEN, True)
        rings.refill(ring, segment, step, Q, K, DO, work, True, HEADS)
        tail = rings.by_token(ring, stage, ws.TAIL_SCALE, BY_TOKEN)
        dz = left(narrow(warpgroup_mma_wait(1, (dz,)) * tail), BY_TOKEN)
        dv = _times_inverse_transposed(dz, ring, stage, dv, True)
        ds *= rings.decay(ring, stage, STATE)
        read = left(narrow(widen(do) * rings.by_token(ring, stage, ws.Q_SCALE, BY_TOKEN)), STATE)
        ds = warpgroup_mma(read, matrix(ring.q.index(stage)), ds, is_async=True)
        if DV is not None:
            _reclaim_results()
            state_tile.store(ds_low)
        k_scale = rings.by_token(ring, stage, ws.K_SCALE, BY_TOKEN)
        dv = warpgroup_mma_wait(1, (dv,))
        ds = warpgroup_mma(left(narrow(dv * k_scale * -1.0), STATE), matrix(ring.k.index(stage)), ds, is_async=True)
        if DV is not None:
            matrix(result).permute((1, 0)).store(narrow(dv))
        rings.publish_next(ring)
        if DV is not None:
            at, record = rings.chunk_at(segment, step, True, HEADS)
            store_rows(States, record, state_tile, segment[4])
            store_chunk(DV, at, segment[3], result, segment[4])
        ds = warpgroup_mma_wait(0, (ds,))
    tma.store_wait(0)
    return ds


@gluon.jit
def _walk_map(m, ring, segment, K, V, work, HEADS: gl.constexpr):
    STATE: gl.constexpr = _layout(gl.num_warps(), 128)
    BY_TOKEN: gl.constexpr = _layout(gl.num_warps(), 64)
    c = gl.zeros([128, 128], gl.float32, STATE)
    for step in tl.range(segment[2], disable_licm=True):
        m_low = left(narrow(m), BY_TOKEN)
        stage = rings.wait_for_tiles(ring, step)
        u = product(m_low, _transposed(ring.k, stage), BY_TOKEN, True)
        rings.refill(ring, segment, step, None, K, V, work, True, HEADS)
        tail = rings.by_token(ring, stage, ws.TAIL_SCALE, BY_TOKEN)
        u = warpgroup_mma_wait(0, (u,))
        u = _times_inverse_transposed(left(narrow(u * tail), BY_TOKEN), ring, stage, u, False)
        m *= rings.decay(ring, stage, STATE)
        k, k_scale = matrix(ring.k.index(stage)), rings.by_token(ring, stage, ws.K_SCALE, BY_TOKEN)
        u = narrow(warpgroup_mma_wait(0, (u,)))
        c = warpgroup_mma(left(u, STATE), matrix(ring.v.index(stage)), c, is_async=True)
        reading = widen(u) * k_scale * -1.0
        high = narrow(reading)
        m = warpgroup_mma(left(high, STATE), k, m, is_async=True)
        m = warpgroup_mma(left(narrow(reading - widen(high)), STATE), k, m, is_async=True)
        rings.publish_next(ring)
        m, c = warpgroup_mma_wait(0, (m, c))
    return m, c


@gluon.jit
def _rows_and_columns(row, ROWS: gl.constexpr):
    STATE: gl.constexpr = _layout(gl.num_warps(), 128)
    o_row, o_column = gl.arange(0, ROWS, gl.SliceLayout(1, STATE)), gl.arange(0, 128, gl.SliceLayout(0, STATE))
    return row + o_row[:, None], o_column[None, :]


@gluon.jit(do_not_specialize=["T", "span", "has_start", "has_end"])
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
    Segments,
    T,
    span,
    has_start,
    has_end,
    HEADS: gl.constexpr,
    BV: gl.constexpr,
    STAGES: gl.constexpr,
    V_FIRST: gl.constexpr,
    REVERSE: gl.constexpr,
):
    """One program for each segment, value head and BV rows of the state, with a warp for each 16 of those."""
    BLOCKS: gl.constexpr = 128 // BV
    index, row = gl.program_id(0) // BLOCKS, gl.program_id(0) % BLOCKS * BV
    hv = index % HEADS.HV
    sequence, at, first_chunk, place = find_segment(Segments, index // HEADS.HV, T, span)
    if place < 0:
        return
    segment, work = (at, first_chunk, gl.minimum(gl.cdiv(at[2], 64), span), hv, row), (Mixers, Inverses, Scales)
    ring = rings.new_ring(segment, Q, K, V, work, STAGES, REVERSE, HEADS)
    is_split = (place > 0) | (at[2] > span * 64)
    s = gl.zeros([BV, 128], gl.float32, _layout(gl.num_warps(), 128))
    if is_split | (has_start != 0):  # under a mask instead, the offsets would be kept for the end
        source, source_index = Start, sequence * HEADS.HV + hv
        if is_split:
            source, source_index = SegmentStarts, index
        o_value, o_key = _rows_and_columns(row, BV)
        p_start, m_start = state_entries(source, source_index, o_value, o_key, V_FIRST, HEADS)
        s = gl.load(p_start, m_start, 0.0)
    rings.publish_next(ring)
    if REVERSE:
        s, ends = _walk_backward(s, ring, segment, Q, K, V, work, O, States, HEADS), place == 0
    else:
        s, ends = _walk_forward(s, ring, segment, Q, K, V, work, O, States, Errors, HEADS), at[2] <= span * 64
    rings.drain()
    if ends & (has_end != 0):
        o_value, o_key = _rows_and_columns(row, BV)
        p_end, m_end = state_entries(End, sequence * HEADS.HV + hv, o_value, o_key, V_FIRST, HEADS)
        gl.store(p_end, s, m_end)


@gluon.jit(do_not_specialize=["T", "span", "ends_from"])
def summarise_sm90(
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
    T,
    span,
    ends_from,
    HEADS: gl.constexpr,
    BV: gl.constexpr,
    STAGES: gl.constexpr,
):
    """One program of eight warps for each segment and value head."""
    index = gl.program_id(0)
    _, at, first_chunk, place = find_segment(Segments, index // HEADS.HV, T, span)
    ends = place == 0 if Maps is None else at[2] <= span * 64
    if (place < 0) | (ends & (place < ends_from)):
        return
    segment = at, first_chunk, gl.minimum(gl.cdiv(at[2], 64), span), index % HEADS.HV, 0
    work = Mixers, Inverses, Scales
    ring = rings.new_ring(segment, Q, K, V, work, STAGES, True, HEADS)
    rings.publish_next(ring)
    o_row, o_column = _rows_and_columns(0, BV)
    first = gl.cast(index, gl.int64) * (128 * 128)
    if Maps is None:
        d = gl.zeros([BV, 128], gl.float32, _layout(gl.num_warps(), 128))
        d = _walk_backward(d, ring, segment, Q, K, V, work, None, None, HEADS)
        rings.drain()
        gl.store(Offsets + first + (o_row * 128 + o_column), d)
    else:
        m, c = _walk_map((o_row == o_column).to(gl.float32), ring, segment, K, V, work, HEADS)
        rings.drain()
        gl.store(Offsets + first + (o_row + o_column * 128), c)
        high = narrow(m)
        _store_map(Maps + 2 * first, high)
        _store_map(Maps + 2 * first + 128 * 128, narrow(m - widen(high)))


@gluon.jit
def _store_map(Map, half):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [8, 1], [1, 0])
    row, column = gl.arange(0, 128, gl.SliceLayout(1, LAYOUT)), gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))
    gl.store(Map + (row[:, None] * 128 + column[None, :]), gl.convert_layout(half, LAYOUT))
