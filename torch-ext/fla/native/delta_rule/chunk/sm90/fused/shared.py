"""The fused kernel's shared memory, and the barriers that hand it from one partition to another.

| barrier | arrives | waits | means |
| --- | --- | --- | --- |
| a stage's mbarrier in `Keys` | TMA | all three | q and k of that chunk have come |
| a stage's mbarrier in `Values` | TMA | the scan | v has come |
| DESCRIBED | | the feeder and the preparation | the next chunk's `Factors` are there |
| WRITTEN | the preparation | the scan | `Triangles` has the next chunk's |
| FREE | the scan | the preparation | `Triangles` may be written again |
| FILLED | the feeder | the scan, once | the first chunk's `Factors` are there |
| READY | the feeder | the scan | `Results` may be written again, and the next chunk's `Factors` are there |
| DONE | the scan | the feeder | the chunk's stages are free, and its `Results` are there |
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .....device.operands import MATRIX, VECTOR
from ...common.places import CHUNK
from ..copies import matrix

DESCRIBED, WRITTEN, FREE, FILLED, READY, DONE = map(gl.constexpr, range(6, 12))
TWO_GROUPS = gl.constexpr(256)  # The threads that meet at DESCRIBED. Three warp groups meet at the others.


class Keys(NamedTuple):
    """Each field has a tile or an mbarrier for each stage."""

    q: Any
    k: Any
    barriers: Any


class Values(NamedTuple):
    v: Any
    barriers: Any


class Factors(NamedTuple):
    """For each stage of `Keys`, a number for each token. The scan reads the first four: see `records.py`."""

    k_scale: Any
    q_scale: Any
    tail_scale: Any
    decay: Any  # Of the whole chunk.
    beta: Any
    gate: Any
    k_norm: Any  # 0 for a token that is not ordinary, like the next.
    q_norm: Any
    irregular: Any  # In int32. The largest is the count of `ordinary.py`.


class Triangles(NamedTuple):
    inverse: Any
    remainder: Any
    mixer: Any


class Results(NamedTuple):
    result: Any  # A chunk of O, or in the replay of the errors.
    state: Any  # Only the replay uses it.


@gluon.jit
def new_factors(STAGES: gl.constexpr):
    vectors = ()
    for _ in gl.static_range(8):
        vectors += (gl.allocate_shared_memory(gl.float32, [STAGES, CHUNK], VECTOR),)
    return Factors(*vectors, gl.allocate_shared_memory(gl.int32, [STAGES, CHUNK], VECTOR))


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
