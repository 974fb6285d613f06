"""The shared memory through which a walk gets its chunks. `cp.async` fills one stage while the walk reads the other.

It fits in 99 KiB because a triangle is kept without its zeros, the values go straight to registers, and the tile of
KDA's last product has one buffer: that tile is asked for at the start of its own step.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ....device.operands import MATRIX, VECTOR, cp_async
from ..common import records
from ..common.places import CHUNK, chunk_at
from .copies import NARROW, copy_chunk, copy_dense

_DECAY = gl.constexpr(192)  # Its place among a stage's scales for GDN, after the workspace's first three vectors.


class Sources(NamedTuple):
    """What a walk reads, and how. KDA has no q or k but those in `tiles`."""

    q: Any
    k: Any
    v: Any  # In reverse, dO.
    mixers: Any
    inverses: Any
    scales: Any
    tiles: Any
    reverse: Any  # The walk starts at the last chunk.
    reads_queries: Any  # Unless a constant comes last, Triton 3.6 loses those of the strided tensors.


class Ring(NamedTuple):
    """A buffer that a walk lacks is another name for `first`. A triangle is its first eight tiles and its last two."""

    first: Any  # The keys of a step's first product.
    last: Any  # Those of its last, which for GDN are the same.
    second: Any  # The queries, or the values in a walk that finds a map.
    mixer: Any
    inverse: Any  # Its terms.
    scales: Any


@gluon.jit
def _new_triangle(DTYPE: gl.constexpr):
    return gl.allocate_shared_memory(DTYPE, [2, 128, 16], NARROW), gl.allocate_shared_memory(DTYPE, [2, 32, 16], NARROW)


@gluon.jit
def new_ring(DTYPE: gl.constexpr, MAP_COLUMNS: gl.constexpr, QUERIES: gl.constexpr, TERMS: gl.constexpr, HEADS):
    """For a walk that reads QUERIES and the mixer, or so many columns of the values, and TERMS of the inverse."""
    BK: gl.constexpr = HEADS.padded_key_size
    first = gl.allocate_shared_memory(DTYPE, [2, CHUNK, BK], MATRIX)
    last, second, mixer, inverse = first, first, first, ()
    if HEADS.per_channel:
        last = gl.allocate_shared_memory(DTYPE, [1, CHUNK, BK], MATRIX)
    if QUERIES:
        second, mixer = gl.allocate_shared_memory(DTYPE, [2, CHUNK, BK], MATRIX), _new_triangle(DTYPE)
    if MAP_COLUMNS:
        second = gl.allocate_shared_memory(DTYPE, [2, CHUNK, MAP_COLUMNS], MATRIX)
    for _ in gl.static_range(TERMS):
        inverse += (_new_triangle(DTYPE),)
    scales = gl.allocate_shared_memory(gl.float32, [2, BK if HEADS.per_channel else 256], VECTOR)
    return Ring(first, last, second, mixer, inverse, scales)


@gluon.jit
def _copy_keys(buffer, X, sources, at, hv, record, WHICH: gl.constexpr, HEADS: gl.constexpr):
    if HEADS.per_channel:
        copy_dense(
            buffer,
            sources.tiles + (gl.cast(record, gl.int64) * 3 + WHICH) * (CHUNK * HEADS.padded_key_size),
            at.left > 0,
        )
    else:
        copy_chunk(buffer, X, at, hv // (HEADS.HV // HEADS.H), 0, HEADS.key_size)


@gluon.jit
def _copy_triangle(triangle, stage, Triangles, record, exists):
    start = records.triangle_start(Triangles, record)
    copy_dense(triangle[0].index(stage), start, exists)
    copy_dense(triangle[1].index(stage), start + 128 * 16, exists)


@gluon.jit
def fetch(ring, sources, segment, step, HEADS: gl.constexpr):
    """Starts filling a step's stage. Past the last step it gets zeros: a branch would keep the addresses from being
    found while the products run."""
    at, record = chunk_at(segment, step, sources.reverse, HEADS)
    stage, hv = step & 1, segment.hv
    FIRST: gl.constexpr = records.WRITE_KEYS if sources.reverse else records.READ_KEYS
    _copy_keys(ring.first.index(stage), sources.k, sources, at, hv, record, FIRST, HEADS)
    if sources.reads_queries:
        _copy_keys(ring.second.index(stage), sources.q, sources, at, hv, record, records.READ_QUERIES, HEADS)
        _copy_triangle(ring.mixer, stage, sources.mixers, record, at.left > 0)
    elif sources.reverse:
        copy_chunk(ring.second.index(stage), sources.v, at, hv, segment.row, HEADS.value_size)
    for term in gl.static_range(len(ring.inverse)):
        _copy_triangle(ring.inverse[term], stage, sources.inverses, len(ring.inverse) * record + term, at.left > 0)
    entry = gl.arange(0, ring.scales.shape[1], gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    o_scales = entry if HEADS.per_channel else gl.where(entry < _DECAY, HEADS.decay_size + entry, entry - _DECAY)
    p_scales = records.decay_of(sources.scales, record, HEADS) + o_scales
    cp_async(ring.scales.index(stage), p_scales, (entry >= 0) & (at.left > 0))
    async_copy.commit_group()


@gluon.jit
def turn_to(step, ring, sources, segment, HEADS: gl.constexpr):
    """Waits for that step's stage, and starts filling the other."""
    wait_for_all()
    if HEADS.per_channel:
        at, record = chunk_at(segment, step, sources.reverse, HEADS)
        LAST: gl.constexpr = records.READ_KEYS if sources.reverse else records.WRITE_KEYS
        _copy_keys(ring.last.index(0), None, sources, at, segment.hv, record, LAST, HEADS)
        async_copy.commit_group()
    fetch(ring, sources, segment, step + 1, HEADS)


@gluon.jit
def wait_for_all():
    async_copy.wait_group(0)
    tl.debug_barrier()


@gluon.jit
def last_keys(ring, stage, HEADS: gl.constexpr):
    if HEADS.per_channel:
        async_copy.wait_group(1)
        tl.debug_barrier()
    return ring.last.index(0 if HEADS.per_channel else stage)


@gluon.jit
def tile_of(triangle, stage, DOWN: gl.constexpr, ACROSS: gl.constexpr):
    NUMBER: gl.constexpr = records.tile_number(DOWN, ACROSS)
    return triangle[NUMBER // 8].index(stage).slice(16 * (NUMBER % 8), 16)


@gluon.jit
def by_token(ring, stage, WHICH: gl.constexpr, like):
    """One of the first three vectors of GDN's record, as a row."""
    return ring.scales.index(stage).slice(CHUNK * WHICH, CHUNK).load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def decayed(state, ring, stage, HEADS: gl.constexpr):
    decay = ring.scales.index(stage) if HEADS.per_channel else ring.scales.index(stage).slice(_DECAY, 1)
    return state * decay.load(gl.SliceLayout(0, state.type.layout))[None, :]
