"""Moving tiles between global and shared memory with TMA. A tile is shaped like its descriptor's block."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.tools.ragged_tma import to_ragged_indices

from ....device.hopper import tma_load, tma_store
from ..common.places import CHUNK

HEAD = gl.constexpr(128)  # channels, to which K and V are padded
HALF_HEAD = gl.constexpr(64)
TILE_BYTES = gl.constexpr(CHUNK.value * HEAD.value * 2)


@gluon.constexpr_function
def _shape(block, stages):
    return [stages, *block] if stages else block


@gluon.jit
def allocate(X, STAGES: gl.constexpr = 0):
    return gl.allocate_shared_memory(X.dtype, _shape(X.block_shape, STAGES), X.layout)


@gluon.jit
def matrix(tile):
    return tile.reshape([CHUNK, tile.shape[-1]])


@gluon.jit
def new_barriers(COUNT: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for n in gl.static_range(COUNT):
        mbarrier.init(barriers.index(n), count=1)
    return barriers


@gluon.jit
def new_barrier():
    return new_barriers(1).index(0)


@gluon.jit
def _coordinates(X, at, head, column):
    if len(X.block_shape) == 5:
        outer, inner, token = to_ragged_indices(at.first, at.left, 0)
        coordinates = [outer, inner, head, token, column]
    else:
        coordinates = [at.batch, head, at.first, column]
    return coordinates


@gluon.jit
def load_chunk(X, at, head, barrier, tile, column=0):
    """Like `load_rows`, it does nothing where no token is left."""
    tma_load(X, _coordinates(X, at, head, column), barrier, tile, pred=at.left > 0)


@gluon.jit
def load_rows(X, at, record, barrier, tile):
    tma_load(X, [record * tile.shape[0], 0], barrier, tile, pred=at.left > 0)


@gluon.jit
def store_chunk(X, at, head, tile, column=0):
    tma_store(X, _coordinates(X, at, head, column), tile)


@gluon.jit
def store_rows(X, record, tile, row, ROWS: gl.constexpr):
    """X has ROWS for each record."""
    tma_store(X, [record * ROWS + row, 0], tile)
