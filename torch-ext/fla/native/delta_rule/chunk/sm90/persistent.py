"""What Hopper's two gradient kernels share.

One program stays on each SM and goes through many chunks. Its two warp groups each hold 64 of the key channels.
A tile's next load starts as soon as the last product has read it, so memory stays busy during the arithmetic.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ....device.hopper import product
from ....device.operands import to_float32
from ..common.places import CHUNK
from .copies import HALF_HEAD, TILE_BYTES, load_chunk, load_rows, matrix, store_chunk

WIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 64, 16]))  # [tokens, key channels]
TOKENS = gl.constexpr(gl.SliceLayout(1, WIDE.value))
CHANNELS = gl.constexpr(gl.SliceLayout(0, WIDE.value))
PAIRS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))  # [writers, readers]
WRITERS = gl.constexpr(gl.SliceLayout(1, PAIRS.value))
READERS = gl.constexpr(gl.SliceLayout(0, PAIRS.value))


class Barriers(NamedTuple):
    """The mbarriers at which a chunk's tiles arrive. Each changes its phase once for each load."""

    errors: Any  # Of dO, dV and Z^T.
    states: Any  # Of S and dS.
    inputs: Any  # Of q and k, and KDA's gate.


@gluon.jit
def read(tile):
    return to_float32(tile.load(WIDE))


@gluon.jit
def start_loads(Sources, tiles, barrier, at, head, MORE_BYTES: gl.constexpr = 0):
    """Starts loading a chunk of each source, if there is one. The first two have 16 bits."""
    mbarrier.expect(barrier, 2 * TILE_BYTES + MORE_BYTES, pred=at.left > 0)
    for n in gl.static_range(len(Sources)):
        load_chunk(Sources[n], at, head, barrier, tiles[n])


@gluon.jit
def start_values(scanned, tiles, barrier, at, hv, record):
    """dO, dV and Z^T."""
    start_loads((scanned.d_o, scanned.d_v), tiles, barrier, at, hv, TILE_BYTES)
    load_rows(scanned.errors, at, record, barrier, tiles[2])


@gluon.jit
def start_states(scanned, tiles, barrier, at, record):
    """S and dS."""
    mbarrier.expect(barrier, 4 * TILE_BYTES, pred=at.left > 0)
    load_rows(scanned.states, at, record, barrier, tiles[0])
    load_rows(scanned.d_states, at, record, barrier, tiles[1])


@gluon.jit
def start_stores(Targets, tiles, at, head):
    for n in gl.static_range(2):
        store_chunk(Targets[n], at, head, tiles[n])


@gluon.jit
def start_products(values, states, barriers, phase):
    """Z dO^T, Z dV^T, dO S^T, dV S^T and Z dS^T, to be waited for; and S dS, its rows added up to 64."""
    do, dv, z = matrix(values[0]), matrix(values[1]), values[2].permute((1, 0))
    s, ds = states
    mbarrier.wait(barriers.states, phase)
    mbarrier.wait(barriers.errors, phase)
    dp, da = product(z, do.permute((1, 0)), PAIRS, True), product(z, dv.permute((1, 0)), PAIRS, True)
    dq, dk, dk_write = product(do, s, WIDE, True), product(dv, s, WIDE, True), product(z, ds, WIDE, True)
    by_decay = read(s.slice(0, HALF_HEAD)) * read(ds.slice(0, HALF_HEAD)) + read(s.slice(HALF_HEAD, HALF_HEAD)) * read(
        ds.slice(HALF_HEAD, HALF_HEAD)
    )
    return (dp, da, dq, dk, dk_write), by_decay


@gluon.jit
def half_sums(x):
    """[64, 2]: each warp group's part of the rows' sums, which needs no barrier."""
    return gl.sum(x.reshape([CHUNK, 2, HALF_HEAD]), 2)


@gluon.jit
def half_diagonals(pairs):
    """Like `half_sums`, of the diagonal's entries alone."""
    own = gl.where(gl.arange(0, CHUNK, WRITERS)[:, None] == gl.arange(0, CHUNK, READERS)[None, :], pairs, 0.0)
    return gl.sum(own.reshape([CHUNK, 2, CHUNK // 2]), 2)


@gluon.jit
def through_norms(keys, gradients, along, norms, targets, ACT: gl.constexpr):
    """Leaves the gradients of raw q and k in `targets`, given those that hold their norms constant, and each token's
    products of those with q and k."""
    dq, dk = gradients
    if ACT.l2norm:
        q, k = matrix(keys[0]), matrix(keys[1])
        along_q, along_k = along
        dq -= read(q) * (along_q * norms[0] * norms[0])[:, None]
        dk -= read(k) * (along_k * norms[1] * norms[1])[:, None]
    matrix(targets[0]).store(dq.to(targets[0].dtype))
    matrix(targets[1]).store(dk.to(targets[1].dtype))
