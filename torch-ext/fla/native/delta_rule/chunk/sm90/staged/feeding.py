"""The ring of shared memory through which the walks get their chunks and hand back their results.

A warp group of its own runs `feed`, so that the walk issues no copy. TMA brings q, k and v, and `cp.async` the
workspace, as it fills in a triangle's zeros.

| barrier | arrives | waits | means |
| --- | --- | --- | --- |
| a stage's mbarrier | TMA | the walk, in `wait_for_tiles` | q, k and v of this step have come |
| _FILLED | `feed` | the walk, once, in `wait_until_filled` | the first steps' workspace has come |
| _READY | `feed` | the walk, in `claim_results` | the results' tiles are free, and the next step's workspace has come |
| _DONE | the walk, in `release` | `feed` | this step's stage is free, and its results are there |
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from .....device.hopper import fence_and_sync, named_barrier, of_product
from .....device.operands import MATRIX, VECTOR, cp_async, prefetch
from ...common import records
from ...common.places import CHUNK, chunk_at
from ..copies import HEAD, allocate, load_chunk, load_rows, new_barriers, store_chunk, store_rows

_DECAY = gl.constexpr(192)  # its place among a stage's scales, after the workspace's first three vectors
_FILLED, _READY, _DONE = gl.constexpr(7), gl.constexpr(8), gl.constexpr(9)


class Ring(NamedTuple):
    """All but the last two have a buffer for each stage. One that a walk lacks is another name for `k`."""

    q: Any
    k: Any
    writers: Any  # KDA's keys that write the state.
    v: Any
    barriers: Any
    mixers: Any
    inverses: Any
    remainders: Any
    scales: Any
    result: Any  # a chunk of O, dV or the errors
    state: Any


@gluon.jit
def _triangles(K, STAGES: gl.constexpr):
    return gl.allocate_shared_memory(K.dtype, [STAGES, CHUNK, CHUNK], MATRIX)


@gluon.jit
def _copy_triangle(tile, Triangles, record, exists):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])  # A warp copies one tile at a time.
    row, column = gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT)), gl.arange(0, CHUNK, gl.SliceLayout(0, LAYOUT))
    p_triangle, m_triangle = records.triangle_entries(Triangles, record, row[:, None], column[None, :])
    cp_async(tile, p_triangle, m_triangle & exists, cache_modifier=".cg")


@gluon.jit
def _start_tiles(
    ring, segment, step, Q, K, V, Tiles, HAS_QUERIES: gl.constexpr, REVERSE: gl.constexpr, HEADS: gl.constexpr
):
    stage, hv = step % ring.k.shape[0], segment.hv
    at, record = chunk_at(segment, step, REVERSE, HEADS)
    barrier, h = ring.barriers.index(stage), hv // (HEADS.HV // HEADS.H)
    KEY_TILES: gl.constexpr = 1 + HAS_QUERIES + HEADS.per_channel
    mbarrier.expect(barrier, 2 * CHUNK * (KEY_TILES * HEAD + V.block_shape[-1]), pred=at.left > 0)
    load_chunk(V, at, hv, barrier, ring.v.index(stage), segment.row)
    if HEADS.per_channel:
        load_rows(Tiles, at, 3 * record + records.READ_KEYS, barrier, ring.k.index(stage))
        load_rows(Tiles, at, 3 * record + records.WRITE_KEYS, barrier, ring.writers.index(stage))
        if HAS_QUERIES:
            load_rows(Tiles, at, 3 * record + records.READ_QUERIES, barrier, ring.q.index(stage))
    else:
        load_chunk(K, at, h, barrier, ring.k.index(stage))
        if HAS_QUERIES:
            load_chunk(Q, at, h, barrier, ring.q.index(stage))


@gluon.jit
def _start_workspace(ring, segment, step, work, HAS_QUERIES: gl.constexpr, REVERSE: gl.constexpr, HEADS: gl.constexpr):
    Mixers, Inverses, Scales, _ = work
    at, record = chunk_at(segment, step, REVERSE, HEADS)
    stage, exists = step % ring.k.shape[0], at.left > 0
    if HAS_QUERIES:
        _copy_triangle(ring.mixers.index(stage), Mixers, record, exists)
    entry = gl.arange(0, 256, gl.BlockedLayout([2], [32], [4], [0]))
    if HEADS.per_channel:
        if not HAS_QUERIES:
            _copy_triangle(ring.inverses.index(stage), Inverses, record, exists)
        o_scales, m_scales = entry, entry < HEAD
    else:
        _copy_triangle(ring.inverses.index(stage), Inverses, 2 * record, exists)
        _copy_triangle(ring.remainders.index(stage), Inverses, 2 * record + 1, exists)
        o_scales, m_scales = gl.where(entry < _DECAY, HEADS.decay_size + entry, entry - _DECAY), entry < _DECAY + 2
    cp_async(ring.scales.index(stage), records.decay_of(Scales, record, HEADS) + o_scales, m_scales & exists)
    async_copy.commit_group()


@gluon.jit
def _prefetch_workspace(segment, step, work, HAS_QUERIES: gl.constexpr, REVERSE: gl.constexpr, HEADS: gl.constexpr):
    """`_land` leaves a copy less than a step to arrive, which is enough only from L2."""
    Mixers, Inverses, Scales, _ = work
    record = chunk_at(segment, gl.minimum(step, segment.chunks - 1), REVERSE, HEADS)[1]
    line = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    if HAS_QUERIES:
        prefetch(records.triangle_start(Mixers, record) + gl.minimum(64 * line, records.TRIANGLE - 1))
    if not (HEADS.per_channel and HAS_QUERIES):
        TERMS: gl.constexpr = 1 if HEADS.per_channel else 2
        prefetch(records.triangle_start(Inverses, TERMS * record) + gl.minimum(64 * line, TERMS * records.TRIANGLE - 1))
    SCALES: gl.constexpr = HEADS.decay_size + (0 if HEADS.per_channel else _DECAY)
    prefetch(records.decay_of(Scales, record, HEADS) + gl.minimum(32 * line, SCALES - 1))


@gluon.jit
def new_ring(Q, K, V, Tiles, O, States, Errors, STAGES: gl.constexpr):
    """KDA has Tiles in place of Q and K."""
    k = allocate(K if Tiles is None else Tiles, STAGES)
    q, writers, mixers, inverses, remainders, result, state = k, k, k, k, k, k, k
    if O is not None:
        q, mixers = allocate(Q if Tiles is None else Tiles, STAGES), _triangles(V, STAGES)
    if Tiles is None or Errors is not None:
        inverses = _triangles(V, STAGES)
    if Tiles is None:
        remainders = _triangles(V, STAGES)
    else:
        writers = allocate(Tiles, STAGES)
    if O is not None:
        result = allocate(O)
    if Errors is not None:
        result = allocate(Errors)
    if States is not None:
        state = allocate(States)
    v, scales = allocate(V, STAGES), gl.allocate_shared_memory(gl.float32, [STAGES, 256], VECTOR)
    ring = Ring(q, k, writers, v, new_barriers(STAGES), mixers, inverses, remainders, scales, result, state)
    fence_and_sync()
    return ring


@gluon.jit
def _land():
    """Lets the tensor cores see the workspace. The fence waits for every `cp.async`, so no later one may have begun."""
    async_copy.wait_group(0)
    fence_and_sync()


@gluon.jit
def _barrier(HOW: gl.constexpr, barrier, ring):
    named_barrier(HOW, barrier, gl.constexpr(2 * ring.v.shape[-1] + 128))


@gluon.jit
def feed(ring, segment, Q, K, V, work, O, States, Errors, REVERSE: gl.constexpr, HEADS: gl.constexpr):
    """`work` is (Mixers, Inverses, Scales, Tiles)."""
    HAS_QUERIES: gl.constexpr = O is not None
    STAGES: gl.constexpr = ring.k.shape[0]
    for first in range(STAGES):
        _start_tiles(ring, segment, first, Q, K, V, work[3], HAS_QUERIES, REVERSE, HEADS)
        _start_workspace(ring, segment, first, work, HAS_QUERIES, REVERSE, HEADS)
    _land()
    _barrier("arrive", _FILLED, ring)
    for step in tl.range(segment.chunks, disable_licm=True):
        _barrier("arrive", _READY, ring)
        _prefetch_workspace(segment, step + STAGES + 1, work, HAS_QUERIES, REVERSE, HEADS)
        _barrier("sync", _DONE, ring)
        _land()  # The fence also lets TMA see the walk's results.
        at, record = chunk_at(segment, step, REVERSE, HEADS)
        if O is not None:
            store_chunk(O, at, segment.hv, ring.result, segment.row)
        if Errors is not None:
            store_rows(Errors, record, ring.result, segment.row, HEADS.padded_value_size)
        if States is not None:
            store_rows(States, record, ring.state, segment.row, HEADS.padded_value_size)
        _start_tiles(ring, segment, step + STAGES, Q, K, V, work[3], HAS_QUERIES, REVERSE, HEADS)
        _start_workspace(ring, segment, step + STAGES, work, HAS_QUERIES, REVERSE, HEADS)
        if STAGES == 2:
            _land()
        tma.store_wait(0)
    async_copy.wait_group(0)


@gluon.jit
def wait_until_filled(ring):
    _barrier("sync", _FILLED, ring)


@gluon.jit
def wait_for_tiles(ring, step):
    """Returns the step's stage."""
    STAGES: gl.constexpr = ring.k.shape[0]
    mbarrier.wait(ring.barriers.index(step % STAGES), step // STAGES & 1)
    return step % STAGES


@gluon.jit
def claim_results(ring):
    _barrier("sync", _READY, ring)


@gluon.jit
def release(ring):
    """Every product must be done."""
    _barrier("arrive", _DONE, ring)


@gluon.jit
def by_token(ring, stage, WHICH: gl.constexpr, LAYOUT: gl.constexpr):
    """One of the workspace's first three vectors, as a row."""
    return ring.scales.index(stage).slice(64 * WHICH, 64).load(gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def decay(ring, stage, PER_CHANNEL: gl.constexpr):
    """As a row of the state."""
    entries = ring.scales.index(stage).slice(0, HEAD) if PER_CHANNEL else ring.scales.index(stage).slice(_DECAY, 1)
    return entries.load(gl.SliceLayout(0, of_product(16 * gl.num_warps(), HEAD)))[None, :]
