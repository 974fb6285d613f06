"""Hopper's twins of `walk.py`, `scan` and `summarise` for GDN. The arithmetic and the arguments are theirs.

A warp group holds 64 rows of the state. Each step is a chain of three products that wait for each other, so whatever
is not on that chain (the output, the decay) is done while one of them runs.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ....overlap import follow_previous_kernel
from .. import workspace as ws
from ..pieces import find_segment
from ..walk import state_entries
from . import ring as rings
from .copies import matrix
from .operands import left, narrow, product, widen

_FEEDING_REGISTERS = gl.constexpr(40)  # for each thread; the walk's get the rest of `maxnreg`'s


@gluon.constexpr_function
def _layout(warps, columns):
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.jit
def _transposed(tiles, stage):
    return matrix(tiles.index(stage)).permute((1, 0))


@gluon.jit
def _walk_forward(s, ring, chunks, REPLAY: gl.constexpr):
    STATE: gl.constexpr = _layout(gl.num_warps(), 128)
    BY_TOKEN: gl.constexpr = _layout(gl.num_warps(), 64)
    for step in tl.range(chunks, disable_licm=True):
        s_low = left(narrow(s), BY_TOKEN)
        stage = rings.wait_for_tiles(ring, step)
        x = product(s_low, _transposed(ring.k, stage), BY_TOKEN, True)
        v = widen(_transposed(ring.v, stage).load(BY_TOKEN))
        k_scale = rings.by_token(ring, stage, ws.K_SCALE, BY_TOKEN)
        if not REPLAY:
            o = product(s_low, _transposed(ring.q, stage), BY_TOKEN, True)
        x = left(narrow(v - warpgroup_mma_wait(0 if REPLAY else 1, (x,)) * k_scale), BY_TOKEN)
        z = product(x, ring.remainders.index(stage), BY_TOKEN, True)
        z = warpgroup_mma(x, ring.inverses.index(stage), z, is_async=True)
        s *= rings.decay(ring, stage, STATE)
        if not REPLAY:
            o = warpgroup_mma_wait(2, (o,)) * rings.by_token(ring, stage, ws.Q_SCALE, BY_TOKEN)
            o = warpgroup_mma(x, ring.mixers.index(stage), o, is_async=True)
        tail = rings.by_token(ring, stage, ws.TAIL_SCALE, BY_TOKEN)
        z = warpgroup_mma_wait(0 if REPLAY else 1, (z,))
        s = warpgroup_mma(left(narrow(z * tail), STATE), matrix(ring.k.index(stage)), s, is_async=True)
        rings.claim_results(ring)
        if REPLAY:
            ring.state.store(s_low)
            ring.result.store(narrow(z))
        else:
            matrix(ring.result).permute((1, 0)).store(narrow(warpgroup_mma_wait(1, (o,))))
        s = warpgroup_mma_wait(0, (s,))
        rings.release(ring, True)
    return s


@gluon.jit
def _times_inverse_transposed(x, ring, stage, acc, USE_ACC: gl.constexpr):
    acc = warpgroup_mma(x, ring.remainders.index(stage).permute((1, 0)), acc, use_acc=USE_ACC, is_async=True)
    return warpgroup_mma(x, ring.inverses.index(stage).permute((1, 0)), acc, is_async=True)


@gluon.jit
def _walk_backward(ds, ring, chunks, HAS_RESULTS: gl.constexpr):
    STATE: gl.constexpr = _layout(gl.num_warps(), 128)
    BY_TOKEN: gl.constexpr = _layout(gl.num_warps(), 64)
    for step in tl.range(chunks, disable_licm=True):
        ds_low = left(narrow(ds), BY_TOKEN)
        stage = rings.wait_for_tiles(ring, step)
        dz = product(ds_low, _transposed(ring.k, stage), BY_TOKEN, True)
        do = _transposed(ring.v, stage).load(BY_TOKEN)
        dv = product(left(do, BY_TOKEN), ring.mixers.index(stage).permute((1, 0)), BY_TOKEN, True)
        tail = rings.by_token(ring, stage, ws.TAIL_SCALE, BY_TOKEN)
        dz = left(narrow(warpgroup_mma_wait(1, (dz,)) * tail), BY_TOKEN)
        dv = _times_inverse_transposed(dz, ring, stage, dv, True)
        ds *= rings.decay(ring, stage, STATE)
        read = left(narrow(widen(do) * rings.by_token(ring, stage, ws.Q_SCALE, BY_TOKEN)), STATE)
        ds = warpgroup_mma(read, matrix(ring.q.index(stage)), ds, is_async=True)
        k_scale = rings.by_token(ring, stage, ws.K_SCALE, BY_TOKEN)
        dv = warpgroup_mma_wait(1, (dv,))
        ds = warpgroup_mma(left(narrow(dv * k_scale * -1.0), STATE), matrix(ring.k.index(stage)), ds, is_async=True)
        rings.claim_results(ring)
        if HAS_RESULTS:
            ring.state.store(ds_low)
            matrix(ring.result).permute((1, 0)).store(narrow(dv))
        ds = warpgroup_mma_wait(0, (ds,))
        rings.release(ring, HAS_RESULTS)
    return ds


@gluon.jit
def _walk_map(m, ring, chunks):
    STATE: gl.constexpr = _layout(gl.num_warps(), 128)
    BY_TOKEN: gl.constexpr = _layout(gl.num_warps(), 64)
    c = gl.zeros([128, 128], gl.float32, STATE)
    for step in tl.range(chunks, disable_licm=True):
        m_low = left(narrow(m), BY_TOKEN)
        stage = rings.wait_for_tiles(ring, step)
        u = product(m_low, _transposed(ring.k, stage), BY_TOKEN, True)
        m *= rings.decay(ring, stage, STATE)
        u = warpgroup_mma_wait(0, (u,))
        written = left(narrow(u * rings.by_token(ring, stage, ws.TAIL_SCALE, BY_TOKEN)), BY_TOKEN)
        u = _times_inverse_transposed(written, ring, stage, u, False)
        k, k_scale = matrix(ring.k.index(stage)), rings.by_token(ring, stage, ws.K_SCALE, BY_TOKEN)
        u = warpgroup_mma_wait(0, (u,))
        m = warpgroup_mma(left(narrow(u * k_scale * -1.0), STATE), k, m, is_async=True)
        # C and M must have the same U, as in `walk_map`. Here they round alike, as they differ by a power of two.
        u = left(narrow(u * rings.mantissa(k_scale)), STATE)
        c = warpgroup_mma(u, matrix(ring.v.index(stage)), c, is_async=True)
        rings.claim_results(ring)
        m, c = warpgroup_mma_wait(0, (m, c))
        rings.release(ring, False)
    return m, c


@gluon.jit
def _rows_and_columns(row, ROWS: gl.constexpr):
    STATE: gl.constexpr = _layout(gl.num_warps(), 128)
    o_row, o_column = gl.arange(0, ROWS, gl.SliceLayout(1, STATE)), gl.arange(0, 128, gl.SliceLayout(0, STATE))
    return row + o_row[:, None], o_column[None, :]


@gluon.jit
def _scan(
    ring, segment, start, end, REVERSE: gl.constexpr, REPLAY: gl.constexpr, V_FIRST: gl.constexpr, HEADS: gl.constexpr
):
    """`start` and `end` are each some states, an index among them, and whether to use it."""
    BV: gl.constexpr = ring.v.shape[-1]
    s = gl.zeros([BV, 128], gl.float32, _layout(gl.num_warps(), 128))
    if start[2]:  # under a mask instead, the offsets would be kept for the end
        o_value, o_key = _rows_and_columns(segment[4], BV)
        p_start, m_start = state_entries(start[0], start[1], o_value, o_key, V_FIRST, HEADS)
        s = gl.load(p_start, m_start, 0.0)
    rings.wait_until_filled(ring)
    s = _walk_backward(s, ring, segment[2], True) if REVERSE else _walk_forward(s, ring, segment[2], REPLAY)
    if end[2]:
        o_value, o_key = _rows_and_columns(segment[4], BV)
        p_end, m_end = state_entries(end[0], end[1], o_value, o_key, V_FIRST, HEADS)
        gl.store(p_end, s, m_end)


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
    follow_previous_kernel(True)
    BLOCKS: gl.constexpr = 128 // BV
    index, row = gl.program_id(0) // BLOCKS, gl.program_id(0) % BLOCKS * BV
    hv = index % HEADS.HV
    sequence, at, first_chunk, place = find_segment(Segments, index // HEADS.HV, T, span)
    if place < 0:
        return
    segment, work = (at, first_chunk, gl.minimum(gl.cdiv(at[2], 64), span), hv, row), (Mixers, Inverses, Scales)
    ring = rings.new_ring(Q, K, V, O, States, Errors, STAGES)
    own = sequence * HEADS.HV + hv
    start = Start, own, has_start != 0
    if (place > 0) | (at[2] > span * 64):
        start = SegmentStarts, index, place >= 0
    ends = (place == 0 if REVERSE else at[2] <= span * 64) & (has_end != 0)
    REPLAY: gl.constexpr = Errors is not None
    gl.warp_specialize(
        [
            (_scan, (ring, segment, start, (End, own, ends), REVERSE, REPLAY, V_FIRST, HEADS)),
            (rings.feed, (ring, segment, Q, K, V, work, O, States, Errors, REVERSE, HEADS)),
        ],
        [4],
        [_FEEDING_REGISTERS],
    )


@gluon.jit
def _store_half(Map, half):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [8, 1], [1, 0])
    row, column = gl.arange(0, 128, gl.SliceLayout(1, LAYOUT)), gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))
    gl.store(Map + (row[:, None] * 128 + column[None, :]), gl.convert_layout(half, LAYOUT))


@gluon.jit
def _summarise(ring, chunks, Offsets, Maps, index):
    o_row, o_column = _rows_and_columns(0, 128)
    first = gl.cast(index, gl.int64) * (128 * 128)
    rings.wait_until_filled(ring)
    if Maps is None:
        d = _walk_backward(gl.zeros([128, 128], gl.float32, _layout(gl.num_warps(), 128)), ring, chunks, False)
        gl.store(Offsets + first + (o_row * 128 + o_column), d)
    else:
        m, c = _walk_map((o_row == o_column).to(gl.float32), ring, chunks)
        gl.store(Offsets + first + (o_row + o_column * 128), c)
        high = narrow(m)
        _store_half(Maps + 2 * first, high)
        _store_half(Maps + 2 * first + 128 * 128, narrow(m - widen(high)))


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
    follow_previous_kernel(True)
    index = gl.program_id(0)
    _, at, first_chunk, place = find_segment(Segments, index // HEADS.HV, T, span)
    ends = place == 0 if Maps is None else at[2] <= span * 64
    if (place < 0) | (ends & (place < ends_from)):
        return
    segment = at, first_chunk, gl.minimum(gl.cdiv(at[2], 64), span), index % HEADS.HV, 0
    work = Mixers, Inverses, Scales
    ring = rings.new_ring(Q, K, V, None, None, None, STAGES)
    gl.warp_specialize(
        [
            (_summarise, (ring, segment[2], Offsets, Maps, index)),
            (rings.feed, (ring, segment, Q, K, V, work, None, None, None, True, HEADS)),
        ],
        [4],
        [_FEEDING_REGISTERS],
    )
