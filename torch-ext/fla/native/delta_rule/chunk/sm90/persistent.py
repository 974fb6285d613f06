"""What the two gradient kernels share.

One program stays on each processor and goes through many chunks. Its two warp groups each hold 64 of the key channels.
A tile's next load starts as soon as the last product has read it, so memory stays busy during the arithmetic.

An item is a chunk of a qk head, and a place is `find_chunk`'s. A tile is shaped like its descriptor's block.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import to_ragged_indices

from ..pieces import find_chunk
from .operands import product, widen

WIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 64, 16]))  # [tokens, key channels]
TOKENS = gl.constexpr(gl.SliceLayout(1, WIDE.value))
CHANNELS = gl.constexpr(gl.SliceLayout(0, WIDE.value))
PAIRS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))  # [writers, readers]
WRITERS = gl.constexpr(gl.SliceLayout(1, PAIRS.value))
READERS = gl.constexpr(gl.SliceLayout(0, PAIRS.value))
_TILE_BYTES = gl.constexpr(64 * 128 * 2)
_LAYOUTS = {(size, rank): gl.NVMMASharedLayout(128, 8 * size, rank=rank) for size in (2, 4) for rank in (2, 4, 5)}
# Their names changed after Triton 3.6.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


def with_layout(descriptor: Any) -> TensorDescriptor:
    """Gluon's form of one of Triton's descriptors."""
    made, base = object.__new__(TensorDescriptor), descriptor.base
    vars(made).update(vars(descriptor), layout=_LAYOUTS[base.itemsize, len(descriptor.shape)])
    return made


@gluon.jit
def allocate(X):
    return gl.allocate_shared_memory(X.dtype, X.block_shape, X.layout)


@gluon.jit
def new_barrier():
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    return barrier


@gluon.jit
def read(tile):
    return widen(tile.load(WIDE))


@gluon.jit
def place_of(Chunks, item, items, T, HEADS: gl.constexpr):
    """Past the last item no token is left, as in the unused slots that end a packed batch."""
    batch, first, left = find_chunk(Chunks, gl.minimum(item, items - 1) // HEADS.H, T)
    return batch, first, gl.where(item < items, left, 0)


@gluon.jit
def _coordinates(X, at, head):
    if len(X.block_shape) == 5:
        outer, inner, token = to_ragged_indices(at[1], at[2], 0)
        coordinates = [outer, inner, head, token, 0]
    else:
        coordinates = [at[0], head, at[1], 0]
    return coordinates


@gluon.jit
def start_loads(Sources, tiles, barrier, at, head, MORE_BYTES: gl.constexpr = 0):
    """Starts loading a chunk of each source, if there is one. The first two have 16 bits."""
    mbarrier.expect(barrier, 2 * _TILE_BYTES + MORE_BYTES, pred=at[2] > 0)
    for n in gl.static_range(len(Sources)):
        _tma_load(Sources[n], _coordinates(Sources[n], at, head), barrier, tiles[n], pred=at[2] > 0)


@gluon.jit
def start_values(Scanned, tiles, barrier, at, hv, record):
    """dO, dV and Z^T."""
    start_loads(Scanned[:2], tiles, barrier, at, hv, _TILE_BYTES)
    _tma_load(Scanned[2], [record * 128, 0], barrier, tiles[2], pred=at[2] > 0)


@gluon.jit
def start_states(Scanned, tiles, barrier, at, record):
    """S and dS."""
    mbarrier.expect(barrier, 4 * _TILE_BYTES, pred=at[2] > 0)
    for n in gl.static_range(2):
        _tma_load(Scanned[3 + n], [record * 128, 0], barrier, tiles[n], pred=at[2] > 0)


@gluon.jit
def start_stores(Targets, tiles, at, head):
    for n in gl.static_range(2):
        _tma_store(Targets[n], _coordinates(Targets[n], at, head), tiles[n])


@gluon.jit
def matrix(tile):
    return tile.reshape([64, 128])


@gluon.jit
def start_products(values, states, barriers, phase):
    """Z dO^T, Z dV^T, dO S^T, dV S^T and Z dS^T, to be waited for; and S dS, its rows added up to 64."""
    do, dv, z = matrix(values[0]), matrix(values[1]), values[2].permute((1, 0))
    s, ds = states
    mbarrier.wait(barriers[1], phase)
    mbarrier.wait(barriers[0], phase)
    dp, da = product(z, do.permute((1, 0)), PAIRS, True), product(z, dv.permute((1, 0)), PAIRS, True)
    dq, dk, dk_write = product(do, s, WIDE, True), product(dv, s, WIDE, True), product(z, ds, WIDE, True)
    by_decay = read(s.slice(0, 64)) * read(ds.slice(0, 64)) + read(s.slice(64, 64)) * read(ds.slice(64, 64))
    return (dp, da, dq, dk, dk_write), by_decay


@gluon.jit
def half_sums(x):
    """[64, 2]: each warp group's part of the rows' sums, which needs no barrier."""
    return gl.sum(x.reshape([64, 2, 64]), 2)


@gluon.jit
def _add_both(a, b, c, d):
    return a + c, b + d


@gluon.jit
def row_sums(first, second):
    """Both in one exchange between the warp groups."""
    return gl.reduce((first, second), 1, _add_both)


@gluon.jit
def through_norms(keys, gradients, norms, targets, ACT: gl.constexpr):
    """Leaves the gradients of raw q and k in `targets`, given those that hold their norms constant."""
    dq, dk = gradients
    if ACT.l2norm:
        q, k = matrix(keys[0]), matrix(keys[1])
        along_q, along_k = row_sums(read(q) * dq, read(k) * dk)
        dq -= read(q) * (along_q * norms[0] * norms[0])[:, None]
        dk -= read(k) * (along_k * norms[1] * norms[1])[:, None]
    matrix(targets[0]).store(dq.to(gl.bfloat16))
    matrix(targets[1]).store(dk.to(gl.bfloat16))
