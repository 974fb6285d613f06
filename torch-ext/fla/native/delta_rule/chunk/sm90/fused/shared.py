"""The fused kernel's shared memory, and the barriers that hand it from one partition to another.

| barrier | arrives | waits | means |
| --- | --- | --- | --- |
| a stage's mbarrier in `Keys` | TMA | both | q and k of that chunk have come |
| a stage's mbarrier in `Values` | TMA | the scan | v has come |
| WRITTEN | | both | `Triangles` has this chunk's, and `Factors` the next chunk's |
| FREE | the scan | the preparation | `Triangles` may be written again |
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .....device.operands import MATRIX, VECTOR
from ...common.places import CHUNK, later
from ..copies import TILE_BYTES, load_chunk, matrix

WRITTEN, FREE = gl.constexpr(8), gl.constexpr(9)


class Keys(NamedTuple):
    """Each field has a tile or an mbarrier for each stage."""

    q: Any
    k: Any
    barriers: Any


class Values(NamedTuple):
    v: Any
    barriers: Any


class Factors(NamedTuple):
    """For each of two chunks, a number for each token. The scan reads the first four: see `records.py`."""

    minus_k_scale: Any  # The scan would spend an instruction on each entry's sign.
    q_scale: Any
    tail_scale: Any
    decay: Any  # Of the whole chunk.
    beta: Any
    k_norm: Any  # 0 for a token that is not ordinary, like the next.
    q_norm: Any
    gate: Any
    irregular: Any  # In int32. The largest is the count of `ordinary.py`.


class Triangles(NamedTuple):
    inverse: Any
    remainder: Any
    mixer: Any


class Results(NamedTuple):
    result: Any  # A chunk of O, or in the replay of the errors.
    state: Any  # Only the replay uses it.


@gluon.jit
def new_factors():
    vectors = ()
    for _ in gl.static_range(8):
        vectors += (gl.allocate_shared_memory(gl.float32, [2, CHUNK], VECTOR),)
    return Factors(*vectors, gl.allocate_shared_memory(gl.int32, [2, CHUNK], VECTOR))


@gluon.jit
def new_triangle(K):
    return gl.allocate_shared_memory(K.dtype, [CHUNK, CHUNK], MATRIX)


@gluon.jit
def stage_of(ring, chunk):
    return ring.index(chunk % ring.shape[0])


@gluon.jit
def wait_for_tiles(ring, chunk):
    """In `Keys` or in `Values`."""
    mbarrier.wait(stage_of(ring.barriers, chunk), chunk // ring[0].shape[0] & 1)


@gluon.jit
def wait_for_keys(keys, chunk):
    """Returns q and k."""
    wait_for_tiles(keys, chunk)
    return matrix(stage_of(keys.q, chunk)), matrix(stage_of(keys.k, chunk))


@gluon.jit
def start_keys(Q, K, keys, start, chunk, h):
    at, barrier = later(start, chunk), stage_of(keys.barriers, chunk)
    mbarrier.expect(barrier, 2 * TILE_BYTES, pred=at.left > 0)
    load_chunk(Q, at, h, barrier, stage_of(keys.q, chunk))
    load_chunk(K, at, h, barrier, stage_of(keys.k, chunk))


@gluon.jit
def start_values(V, values, start, chunk, hv):
    at, barrier = later(start, chunk), stage_of(values.barriers, chunk)
    mbarrier.expect(barrier, TILE_BYTES, pred=at.left > 0)
    load_chunk(V, at, hv, barrier, stage_of(values.v, chunk))
