"""The ring of shared memory through which GDN's walks read their chunks, some steps ahead of the one that they are at.

The copy engine brings q, k and v. The threads bring the workspace with `cp.async`, which fills in a triangle's zeros.
A step calls `wait_for_tiles`, then `refill` before it uses the workspace, and `publish_next` near its end.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ....hopper import MATRIX, VECTOR, publish
from .. import workspace as ws
from ..tokens import later
from .copies import allocate, load_chunk, new_barriers
from .square import whole_rows

_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_DECAY = gl.constexpr(192)  # its place among a stage's scales, after the workspace's first three vectors


class Ring(NamedTuple):
    """Each has a buffer for each stage. Without Q, `q` and `mixers` stand for nothing."""

    q: Any
    k: Any
    v: Any
    barriers: Any
    mixers: Any
    inverses: Any
    remainders: Any
    scales: Any


@gluon.jit
def _triangles(STAGES: gl.constexpr):
    return gl.allocate_shared_memory(gl.bfloat16, [STAGES, 64, 64], MATRIX)


@gluon.jit
def _copy_triangle(tile, Triangles, record, exists):
    LAYOUT: gl.constexpr = whole_rows(gl.num_warps())
    row, column = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))
    p_triangle, m_triangle = ws.triangle_entries(Triangles, record, row[:, None], column[None, :])
    _async_load(tile, p_triangle, m_triangle & exists, cache_modifier=".cg")


@gluon.jit
def chunk_at(segment, step, REVERSE: gl.constexpr, HEADS: gl.constexpr):
    """The place and the record of a step's chunk. Past the last step, no token is left."""
    start, first_chunk, chunks, hv, _ = segment
    chunk = chunks - 1 - step if REVERSE else step
    at = later(start, chunk)
    return (at[0], at[1], gl.where(step < chunks, at[2], 0)), (first_chunk + chunk) * HEADS.HV + hv


@gluon.jit
def _start(ring, segment, step, Q, K, V, work, REVERSE: gl.constexpr, HEADS: gl.constexpr):
    Mixers, Inverses, Scales = work
    STAGES: gl.constexpr = ring.k.shape[0]
    stage, hv = step % STAGES, segment[3]
    at, record = chunk_at(segment, step, REVERSE, HEADS)
    barrier, exists, h = ring.barriers.index(stage), at[2] > 0, hv // (HEADS.HV // HEADS.H)
    mbarrier.expect(barrier, 2 * 64 * ((128 if Q is None else 256) + V.block_shape[-1]), pred=exists)
    load_chunk(K, at, h, barrier, ring.k.index(stage))
    load_chunk(V, at, hv, barrier, ring.v.index(stage), segment[4])
    if Q is not None:
        load_chunk(Q, at, h, barrier, ring.q.index(stage))
        _copy_triangle(ring.mixers.index(stage), Mixers, record, exists)
    _copy_triangle(ring.inverses.index(stage), Inverses, 2 * record, exists)
    _copy_triangle(ring.remainders.index(stage), Inverses, 2 * record + 1, exists)
    entry = gl.arange(0, 256, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    p_scales = ws.decay_of(Scales, record, HEADS) + gl.where(entry < _DECAY, ws.decay_size(HEADS) + entry, 0)
    _async_load(ring.scales.index(stage), p_scales, (entry <= _DECAY) & exists)
    async_copy.commit_group()


@gluon.jit
def new_ring(segment, Q, K, V, work, STAGES: gl.constexpr, REVERSE: gl.constexpr, HEADS: gl.constexpr):
    """`work` is (Mixers, Inverses, Scales). It starts the first copies; call `publish_next` before the first step."""
    keys, inverses = allocate(K, STAGES), _triangles(STAGES)
    if Q is None:
        queries, mixers = keys, inverses
    else:
        queries, mixers = allocate(Q, STAGES), _triangles(STAGES)
    scales = gl.allocate_shared_memory(gl.float32, [STAGES, 256], VECTOR)
    ring = Ring(queries, keys, allocate(V, STAGES), new_barriers(STAGES), mixers, inverses, _triangles(STAGES), scales)
    publish()
    for step in gl.static_range(STAGES - 1):
        _start(ring, segment, gl.to_tensor(step), Q, K, V, work, REVERSE, HEADS)
    return ring


@gluon.jit
def wait_for_tiles(ring, step):
    """Returns the step's stage."""
    STAGES: gl.constexpr = ring.k.shape[0]
    mbarrier.wait(ring.barriers.index(step % STAGES), step // STAGES & 1)
    return step % STAGES


@gluon.jit
def refill(ring, segment, step, Q, K, V, work, REVERSE: gl.constexpr, HEADS: gl.constexpr):
    """Reuses the stage of the step before."""
    tl.debug_barrier()
    _start(ring, segment, step + (ring.k.shape[0] - 1), Q, K, V, work, REVERSE, HEADS)


@gluon.jit
def publish_next(ring):
    """Waits for the next step's workspace, and lets the tensor cores see it, and whatever else was stored."""
    async_copy.wait_group(ring.k.shape[0] - 2)
    publish()


@gluon.jit
def drain():
    """Before the program ends."""
    async_copy.wait_group(0)


@gluon.jit
def by_token(ring, stage, WHICH: gl.constexpr, LAYOUT: gl.constexpr):
    """One of the workspace's first three vectors, as a row."""
    return ring.scales.index(stage).slice(64 * WHICH, 64).load(gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def decay(ring, stage, LAYOUT: gl.constexpr):
    return ring.scales.index(stage).slice(_DECAY, 1).load(gl.SliceLayout(0, LAYOUT))[None, :]
