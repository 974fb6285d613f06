"""Hopper's twins of the portable `scan` and `summarise`, for GDN. The arithmetic and the arguments are theirs.

A warp group holds 64 rows of the state. Each step is a chain of three products that wait for each other, so whatever
is not on that chain (the output, the decay) is done while one of them runs. A load from shared memory waits for every
product before it, so each is made before the product that runs while its result is used.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ....device.dependent_launch import wait_for_previous_kernel
from ....device.hopper import product
from ....device.operands import as_left_operand, keep_order, rounded, to_16_bits, to_float32
from ..common import records
from ..common.places import CHUNK, Segment, find_segment
from ..common.pool import is_long, leg_chunks, leg_row, legs_of, starting_row
from ..common.states import state_entries
from ..common.steps import headroom
from . import feeding
from .copies import HEAD, matrix

_FEEDING_REGISTERS = gl.constexpr(40)  # for each thread; the walk's get the rest of `maxnreg`'s


class _State(NamedTuple):
    """One of the states in a tensor."""

    states: Any
    place: Any
    is_used: Any


@gluon.constexpr_function
def _layout(warps, columns):
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.jit
def _transposed(tiles, stage):
    return matrix(tiles.index(stage)).permute((1, 0))


@gluon.jit
def _walk_forward(s, ring, first, end, REPLAY: gl.constexpr):
    STATE: gl.constexpr = _layout(gl.num_warps(), HEAD)
    BY_TOKEN: gl.constexpr = _layout(gl.num_warps(), CHUNK)
    DTYPE: gl.constexpr = ring.k.dtype
    SHRINK: gl.constexpr = headroom(DTYPE, REPLAY)
    s *= 1 / SHRINK
    for step in tl.range(first, end, disable_licm=True):
        stage = feeding.wait_for_tiles(ring, step)
        v, decay = _transposed(ring.v, stage).load(BY_TOKEN), feeding.decay(ring, stage, STATE)
        k_scale = feeding.by_token(ring, stage, records.K_SCALE, BY_TOKEN)
        s_low = as_left_operand(rounded(s, DTYPE), BY_TOKEN)
        x = product(s_low, _transposed(ring.k, stage), BY_TOKEN, True)
        if not REPLAY:
            o = product(s_low, _transposed(ring.q, stage), BY_TOKEN, True)
        x = warpgroup_mma_wait(0 if REPLAY else 1, (x,))
        x = as_left_operand(rounded(to_float32(v) * (1 / SHRINK) - x * k_scale, DTYPE), BY_TOKEN)
        q_scale = feeding.by_token(ring, stage, records.Q_SCALE, BY_TOKEN)
        tail = feeding.by_token(ring, stage, records.TAIL_SCALE, BY_TOKEN)
        keep_order()
        z = product(x, ring.remainders.index(stage), BY_TOKEN, True)
        z = warpgroup_mma(x, ring.inverses.index(stage), z, is_async=True)
        keep_order()
        s *= decay
        keep_order()
        if not REPLAY:
            o = warpgroup_mma(x, ring.mixers.index(stage), warpgroup_mma_wait(2, (o,)) * q_scale, is_async=True)
        z = warpgroup_mma_wait(0 if REPLAY else 1, (z,))
        written = as_left_operand(rounded(z * tail, DTYPE), STATE)
        s = warpgroup_mma(written, matrix(ring.k.index(stage)), s, is_async=True)
        feeding.claim_results(ring)
        if REPLAY:
            ring.state.store(s_low)
            ring.result.store(rounded(z, DTYPE))
        else:
            matrix(ring.result).permute((1, 0)).store(rounded(warpgroup_mma_wait(1, (o,)) * SHRINK, DTYPE))
        s = warpgroup_mma_wait(0, (s,))
        feeding.release(ring)
    return s * SHRINK


@gluon.jit
def _times_inverse_transposed(x, ring, stage, acc, USE_ACC: gl.constexpr):
    acc = warpgroup_mma(x, ring.remainders.index(stage).permute((1, 0)), acc, use_acc=USE_ACC, is_async=True)
    return warpgroup_mma(x, ring.inverses.index(stage).permute((1, 0)), acc, is_async=True)


@gluon.jit
def _walk_backward(ds, ring, chunks, HAS_RESULTS: gl.constexpr):
    STATE: gl.constexpr = _layout(gl.num_warps(), HEAD)
    BY_TOKEN: gl.constexpr = _layout(gl.num_warps(), CHUNK)
    DTYPE: gl.constexpr = ring.k.dtype
    for step in tl.range(chunks, disable_licm=True):
        stage = feeding.wait_for_tiles(ring, step)
        do, decay = _transposed(ring.v, stage).load(BY_TOKEN), feeding.decay(ring, stage, STATE)
        tail = feeding.by_token(ring, stage, records.TAIL_SCALE, BY_TOKEN)
        ds_low = as_left_operand(rounded(ds, DTYPE), BY_TOKEN)
        dz = product(ds_low, _transposed(ring.k, stage), BY_TOKEN, True)
        dv = product(as_left_operand(do, BY_TOKEN), ring.mixers.index(stage).permute((1, 0)), BY_TOKEN, True)
        dz = as_left_operand(rounded(warpgroup_mma_wait(1, (dz,)) * tail, DTYPE), BY_TOKEN)
        q_scale = feeding.by_token(ring, stage, records.Q_SCALE, BY_TOKEN)
        k_scale = feeding.by_token(ring, stage, records.K_SCALE, BY_TOKEN)
        keep_order()
        dv = _times_inverse_transposed(dz, ring, stage, dv, True)
        keep_order()
        read = as_left_operand(rounded(to_float32(do) * q_scale, DTYPE), STATE)
        ds = warpgroup_mma(read, matrix(ring.q.index(stage)), ds * decay, is_async=True)
        dv = warpgroup_mma_wait(1, (dv,))
        ds = warpgroup_mma(
            as_left_operand(rounded(dv * k_scale * -1.0, DTYPE), STATE), matrix(ring.k.index(stage)), ds, is_async=True
        )
        feeding.claim_results(ring)
        if HAS_RESULTS:
            ring.state.store(ds_low)
            matrix(ring.result).permute((1, 0)).store(rounded(dv, DTYPE))
        ds = warpgroup_mma_wait(0, (ds,))
        feeding.release(ring)
    return ds


@gluon.jit
def _walk_map(m, ring, chunks):
    """Only in bfloat16, whose range keeps a power of two from changing how a number rounds."""
    STATE: gl.constexpr = _layout(gl.num_warps(), HEAD)
    BY_TOKEN: gl.constexpr = _layout(gl.num_warps(), CHUNK)
    c = gl.zeros([HEAD, HEAD], gl.float32, STATE)
    for step in tl.range(chunks, disable_licm=True):
        stage = feeding.wait_for_tiles(ring, step)
        tail, decay = feeding.by_token(ring, stage, records.TAIL_SCALE, BY_TOKEN), feeding.decay(ring, stage, STATE)
        u = product(as_left_operand(to_16_bits(m), BY_TOKEN), _transposed(ring.k, stage), BY_TOKEN, True)
        written = as_left_operand(to_16_bits(warpgroup_mma_wait(0, (u,)) * tail), BY_TOKEN)
        k, k_scale = matrix(ring.k.index(stage)), feeding.by_token(ring, stage, records.K_SCALE, BY_TOKEN)
        keep_order()
        u = _times_inverse_transposed(written, ring, stage, gl.zeros(written.shape, gl.float32, BY_TOKEN), False)
        keep_order()
        m *= decay  # Before the first wait, this makes ptxas serialise the products.
        keep_order()
        u = warpgroup_mma_wait(0, (u,))
        m = warpgroup_mma(as_left_operand(to_16_bits(u * k_scale * -1.0), STATE), k, m, is_async=True)
        # C and M must have the same U, as in `walk_map`. Here they round alike, as they differ by a power of two.
        u = as_left_operand(to_16_bits(u * feeding.mantissa(k_scale)), STATE)
        c = warpgroup_mma(u, matrix(ring.v.index(stage)), c, is_async=True)
        feeding.claim_results(ring)
        m, c = warpgroup_mma_wait(0, (m, c))
        feeding.release(ring)
    return m, c


@gluon.jit
def _rows_and_columns(row, ROWS: gl.constexpr):
    STATE: gl.constexpr = _layout(gl.num_warps(), HEAD)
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
):
    """A segment of a split sequence starts from `resumed`. In a pool there are `legs`."""
    BV: gl.constexpr = ring.v.shape[-1]
    s = gl.zeros([BV, HEAD], gl.float32, _layout(gl.num_warps(), HEAD))
    if resumed.is_used:
        s = _load_state(resumed, segment.row, BV, V_FIRST, HEADS)
    elif start.is_used:  # under a mask instead, the offsets would be kept for the end
        s = _load_state(start, segment.row, BV, V_FIRST, HEADS)
    feeding.wait_until_filled(ring)
    if len(legs) == 0:
        chunks = segment.chunks
        s = _walk_backward(s, ring, chunks, True) if REVERSE else _walk_forward(s, ring, 0, chunks, REPLAY)
        _store_state(end, segment.row, s, V_FIRST, HEADS)
    else:
        for leg in tl.range(legs.first, 2, disable_licm=True):
            first, last = leg_chunks(legs, leg, segment.chunks)
            s = _walk_forward(s, ring, first, last, False)
            target, writes = leg_row(end.states, legs, leg)
            _store_state(_State(target, segment.hv, writes), segment.row, s, V_FIRST, HEADS)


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
    JOINS: gl.constexpr,
):
    """Grid: one program for each segment, value head and BV rows of the state, with a warp for each 16 of those.

    The arguments are those of the portable `scan`, with a descriptor for each tensor by token, for States and for
    Errors. `feeding.py` has the barriers between the walk and the four warps that feed it.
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
        (Mixers, Inverses, Scales),
    )
    own = sequence * HEADS.HV + hv
    start, resumed = (
        _State(Start, own, has_start != 0),
        _State(SegmentStarts, index, (place > 0) | (at.left > span * CHUNK)),
    )
    if pool is not None:
        if not is_long(pool.handover, sequence, True):
            return
        source, has_row = starting_row(Start, pool, sequence)
        start = _State(source, hv, has_row)
    legs = () if pool is None else legs_of(pool, sequence, at, place, span)
    ring = feeding.new_ring(Q, K, V, O, States, Errors, STAGES)
    ends = (place == 0 if REVERSE else at.left <= span * CHUNK) & (has_end != 0)
    REPLAY: gl.constexpr = Errors is not None
    gl.warp_specialize(
        [
            (_scan, (ring, segment, resumed, start, _State(End, own, ends), legs, REVERSE, REPLAY, V_FIRST, HEADS)),
            (feeding.feed, (ring, segment, Q, K, V, work, O, States, Errors, REVERSE, HEADS)),
        ],
        [4],
        [_FEEDING_REGISTERS],
    )
    wait_for_previous_kernel(JOINS)


@gluon.jit
def _store_half(Map, half):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [8, 1], [1, 0])
    row, column = gl.arange(0, HEAD, gl.SliceLayout(1, LAYOUT)), gl.arange(0, HEAD, gl.SliceLayout(0, LAYOUT))
    gl.store(Map + (row[:, None] * HEAD + column[None, :]), gl.convert_layout(half, LAYOUT))


@gluon.jit
def _summarise(ring, chunks, Offsets, Maps, index):
    o_row, o_column = _rows_and_columns(0, HEAD)
    first = gl.cast(index, gl.int64) * (HEAD * HEAD)
    feeding.wait_until_filled(ring)
    if Maps is None:
        d = _walk_backward(gl.zeros([HEAD, HEAD], gl.float32, _layout(gl.num_warps(), HEAD)), ring, chunks, False)
        gl.store(Offsets + first + (o_row * HEAD + o_column), d)
    else:
        m, c = _walk_map((o_row == o_column).to(gl.float32), ring, chunks)
        gl.store(Offsets + first + (o_row + o_column * HEAD), c)
        high = to_16_bits(m)
        _store_half(Maps + 2 * first, high)
        _store_half(Maps + 2 * first + HEAD * HEAD, to_16_bits(m - to_float32(high)))


@gluon.jit(do_not_specialize=["n_tokens", "span", "ends_from"])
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
    n_tokens,
    span,
    ends_from,
    HEADS: gl.constexpr,
    BV: gl.constexpr,
    STAGES: gl.constexpr,
):
    """Grid: one program of eight warps for each segment and value head.

    The arguments are those of the portable `summarise`, with descriptors for Q, K and V.
    `feeding.py` has the barriers between the walk and the four warps that feed it.
    """
    wait_for_previous_kernel(True)
    index = gl.program_id(0)
    _, at, first_chunk, place = find_segment(Segments, index // HEADS.HV, n_tokens, span)
    ends = place == 0 if Maps is None else at.left <= span * CHUNK
    if (place < 0) | (ends & (place < ends_from)):
        return
    segment = Segment(at, first_chunk, gl.minimum(gl.cdiv(at.left, CHUNK), span), index % HEADS.HV, 0)
    work = Mixers, Inverses, Scales
    ring = feeding.new_ring(Q, K, V, None, None, None, STAGES)
    gl.warp_specialize(
        [
            (_summarise, (ring, segment.chunks, Offsets, Maps, index)),
            (feeding.feed, (ring, segment, Q, K, V, work, None, None, None, True, HEADS)),
        ],
        [4],
        [_FEEDING_REGISTERS],
    )
