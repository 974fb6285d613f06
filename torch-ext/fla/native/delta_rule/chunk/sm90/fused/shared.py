"""The fused kernel's shared memory, and the barriers that hand it from one partition to another.

| barrier | arrives | waits | means |
| --- | --- | --- | --- |
| a stage's mbarrier in `Raw` | TMA | the preparation | q, k and KDA's gate have come |
| a stage's mbarrier in `Values` | TMA | the scan | v has come |
| `hand_back_raw` | | the preparation, the feeder | that stage of `Raw` has been read |
| `meet` | | all | this step's chunk is prepared, and the results of the step before are there |
| `finish` | | the scan, the feeder | the last step's results are there |

Were `finish` one more `meet`, warps would arrive there twice in a row, and racecheck can then lose the first arrival.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .....device.hopper import named_barrier
from .....device.operands import MATRIX, VECTOR
from ...common.places import CHUNK
from ...sm80.copies import NARROW
from ..copies import allocate, new_barriers
from .layouts import HALF, TILE

_RAW_IS_READ, _MEETING, _FINISHED = gl.constexpr(8), gl.constexpr(9), gl.constexpr(10)
_OTHER_THREADS = gl.constexpr(128 + 32)  # Those that prepare, and those that feed.


class Raw(NamedTuple):
    """Each has both halves of a chunk for each stage. One that a call lacks is another name for `k`."""

    q: Any
    k: Any
    g: Any
    barriers: Any


class Prepared(NamedTuple):
    """What the scan reads, in two stages. The keys, and KDA's decay, have a buffer for each half."""

    readers: Any  # For each tile, its 16 keys and then its 16 queries. KDA's have their decay from the tile's start.
    writers: Any  # KDA's keys, with their decay to the tile's end. GDN's are its readers.
    decay: Any  # Of each tile: KDA's for each channel, and GDN's once for each token.
    high: Any  # The four tiles of T, and then those of W.
    low: Any  # What the rounding took from them.
    minus_k_scale: Any  # These three are as in `records.py`, within a tile. KDA's have no decay.
    q_scale: Any
    tail_scale: Any  # Ones follow it, so that it has a factor for each row of T and W.
    strength: Any  # Of each tile, the largest entry of A beta: see `tile.py`.


class Values(NamedTuple):
    v: Any
    barriers: Any
    results: Any  # Another name for `v`, but for the replay's errors, which are transposed.


@gluon.constexpr_function
def has_tail_in_t(reader_rows, dtype):
    """Whether T's rows come with their `tail_scale`, which spares the scan a step. The replay, which reads no queries,
    needs the errors without it, and float16 has not the range."""
    return reader_rows > 64 and dtype == gl.bfloat16


@gluon.jit
def new_raw(Q, K, G, HEADS: gl.constexpr):
    STAGES: gl.constexpr = 1 if HEADS.per_channel else 2
    k = allocate(K, 2 * STAGES)
    q, g = k, k
    if Q is not None:
        q = allocate(Q, 2 * STAGES)
    if HEADS.per_channel:
        g = allocate(G, 2 * STAGES)
    return Raw(q, k, g, new_barriers(STAGES))


@gluon.jit
def _new_vectors(SIZE: gl.constexpr = CHUNK):
    return gl.allocate_shared_memory(gl.float32, [2, SIZE], VECTOR)


@gluon.jit
def new_prepared(Q, K, HEADS: gl.constexpr):
    readers = gl.allocate_shared_memory(K.dtype, [4, CHUNK if Q is None else 2 * CHUNK, HALF], MATRIX)
    if HEADS.per_channel:
        writers = gl.allocate_shared_memory(K.dtype, [4, CHUNK, HALF], MATRIX)
        decay = gl.allocate_shared_memory(gl.float32, [4, 4 * HALF], VECTOR)
    else:
        writers, decay = readers, _new_vectors()
    high = gl.allocate_shared_memory(K.dtype, [2, 2 * CHUNK, TILE], NARROW)
    low = gl.allocate_shared_memory(K.dtype, [2, 2 * CHUNK, TILE], NARROW)
    return Prepared(
        readers, writers, decay, high, low, _new_vectors(), _new_vectors(), _new_vectors(2 * CHUNK), _new_vectors(4)
    )


@gluon.jit
def new_values(V, Errors, HEADS: gl.constexpr):
    STAGES: gl.constexpr = 2 if HEADS.per_channel else 3
    v = allocate(V, STAGES)
    results = v
    if Errors is not None:
        results = allocate(Errors, 2)
    return Values(v, new_barriers(STAGES), results)


@gluon.jit
def stage_of(ring, step):
    return ring.index(step % ring.shape[0])


@gluon.jit
def half_of(ring, step, half):
    return stage_of(ring, 2 * step + half)


@gluon.jit
def wait_for_stage(ring, step):
    """In `Raw` or in `Values`."""
    mbarrier.wait(stage_of(ring.barriers, step), step // ring.barriers.shape[0] & 1)


@gluon.jit
def meet(values):
    named_barrier("sync", _MEETING, gl.constexpr(2 * values.v.shape[-1] + _OTHER_THREADS))


@gluon.jit
def finish(values):
    named_barrier("sync", _FINISHED, gl.constexpr(2 * values.v.shape[-1] + 32))


@gluon.jit
def hand_back_raw(HOW: gl.constexpr):
    named_barrier(HOW, _RAW_IS_READ, _OTHER_THREADS)
