"""Finding a tile's T and W by substitution, in float32. Each thread of the warp takes one row of one of them.

With M = -A beta, a row y of T solves y = r + y M for its row r of I, and a row of W for its row of P beta.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.places import CHUNK
from ...gluon.square import TILES, in_a_tile
from .layouts import TILE


class Scratch(NamedTuple):
    pairs: Any  # M.
    starts: Any  # The four tiles' I, and then their P beta.


@gluon.jit
def new_scratch():
    pairs = gl.allocate_shared_memory(gl.float32, [4, TILE, TILE], gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))
    return Scratch(pairs, gl.allocate_shared_memory(gl.float32, [2 * CHUNK, TILE], gl.NVMMASharedLayout(64, 32)))


@gluon.jit
def store_identity(scratch):
    row, column = in_a_tile()
    eye = gl.where(row == column, 1.0, gl.full([4, TILE, TILE], 0, gl.float32, TILES))
    scratch.starts.slice(0, CHUNK).store(eye.reshape([CHUNK, TILE]))


@gluon.jit
def _columns(x):
    """Each round splits off the lowest bit of the column's number."""
    parts = (x.reshape([2 * CHUNK, 2, 2, 2, 2]),)
    for _ in gl.static_range(4):
        evens, odds = (), ()
        for n in gl.static_range(len(parts)):
            even, odd = gl.split(parts[n])
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    return parts


@gluon.jit
def _from_columns(parts):
    for _ in gl.static_range(4):
        pairs = ()
        for n in gl.static_range(len(parts) // 2):
            pairs += (gl.join(parts[n], parts[n + len(parts) // 2]),)
        parts = pairs
    return parts[0].reshape([2 * CHUNK, TILE])


@gluon.jit
def solve(scratch, m, p):
    """[128, 16]: the four tiles' T, and then their W."""
    # Of [T or W, tile, row, column].
    ROWS: gl.constexpr = gl.BlockedLayout([1, 1, 1, 16], [2, 1, 16, 1], [1, 4, 1, 1], [3, 2, 0, 1])
    scratch.pairs.store(m)
    scratch.starts.slice(CHUNK, CHUNK).store(p.reshape([CHUNK, TILE]))
    tl.debug_barrier()
    zeros = gl.zeros([2, 4, TILE, TILE], gl.float32, ROWS).reshape([2 * CHUNK, TILE])
    y = _columns(scratch.starts.load(zeros.type.layout))
    for i in gl.static_range(TILE - 1, 0, -1):
        row = scratch.pairs.slice(i, 1, 1).load(gl.SliceLayout(0, ROWS))[None, :, :, :]
        row, updated = _columns(row.broadcast_to([2, 4, TILE, TILE])), ()
        for j in gl.static_range(TILE):
            updated += (gl.fma(y[i], row[j], y[j]) if j < i else y[j],)
        y = updated
    return gl.convert_layout(_from_columns(y), zeros.type.layout, assert_trivial=True)
