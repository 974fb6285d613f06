"""Moving tiles between global and shared memory with the copy engine.

A tile is shaped like its descriptor's block, and a chunk's place is `find_chunk`'s.
"""

from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import to_ragged_indices

from ..tokens import addressable, tiled
from ..workspace import blocks

TILE_BYTES = gl.constexpr(64 * 128 * 2)
_LAYOUTS = {(size, rank): gl.NVMMASharedLayout(128, 8 * size, rank=rank) for size in (2, 4) for rank in (2, 4, 5)}
# Their names changed after Triton 3.6.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


def _with_layout(descriptor: Any) -> TensorDescriptor:
    """Gluon's form of one of Triton's descriptors."""
    made, base = object.__new__(TensorDescriptor), descriptor.base
    vars(made).update(vars(descriptor), layout=_LAYOUTS[base.itemsize, len(descriptor.shape)])
    return made


def chunks_of(tensor: torch.Tensor | None, packed: bool, width: int = 128) -> TensorDescriptor | None:
    """For `load_chunk` and `store_chunk`. An input that is not aligned is copied."""
    if tensor is None:
        return None
    aligned = tensor if addressable(tensor) else tensor.clone(memory_format=torch.contiguous_format)
    return _with_layout(tiled(aligned, width, True, packed))


def rows_of(dense: torch.Tensor | None, rows: int = 128) -> TensorDescriptor | None:
    """For `load_rows` and `store_rows`, which take some of a record's 128."""
    return None if dense is None else _with_layout(blocks(dense, rows, None, True))


@gluon.constexpr_function
def _shape(block, stages):
    return [stages, *block] if stages else block


@gluon.jit
def allocate(X, STAGES: gl.constexpr = 0):
    return gl.allocate_shared_memory(X.dtype, _shape(X.block_shape, STAGES), X.layout)


@gluon.jit
def matrix(tile):
    return tile.reshape([64, tile.shape[-1]])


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
        outer, inner, token = to_ragged_indices(at[1], at[2], 0)
        coordinates = [outer, inner, head, token, column]
    else:
        coordinates = [at[0], head, at[1], column]
    return coordinates


@gluon.jit
def load_chunk(X, at, head, barrier, tile, column=0):
    """Like `load_rows`, it does nothing where no token is left."""
    _tma_load(X, _coordinates(X, at, head, column), barrier, tile, pred=at[2] > 0)


@gluon.jit
def load_rows(X, at, record, barrier, tile):
    _tma_load(X, [record * 128, 0], barrier, tile, pred=at[2] > 0)


@gluon.jit
def store_chunk(X, at, head, tile, column=0):
    _tma_store(X, _coordinates(X, at, head, column), tile)


@gluon.jit
def store_rows(X, record, tile, row=0):
    _tma_store(X, [record * 128 + row, 0], tile)
