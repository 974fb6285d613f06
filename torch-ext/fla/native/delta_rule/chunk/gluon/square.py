"""A chunk's [64, 64] matrices in one warp group, where each warp holds 16 rows, and inverting them.

A warp can multiply its own [16, 16] tile on the diagonal with no barrier. The four are held as one [4, 16, 16] tensor.
SQUARE is the layout of a `wgmma`. Four warps of `mma.sync` hold their results in the same registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ....device.mma_sync import multiply
from ....device.operands import as_left_operand, joined, quarters, select, to_16_bits
from ..common import records
from ..common.places import CHUNK

SQUARE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
ROWS = gl.constexpr(gl.SliceLayout(1, SQUARE.value))
COLUMNS = gl.constexpr(gl.SliceLayout(0, SQUARE.value))
TILES = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))


@gluon.jit
def as_tiles(x):
    return gl.convert_layout(x.reshape([4, 16, x.shape[1]]), TILES, assert_trivial=True)


@gluon.jit
def times(x, y, acc):
    """Each tile's product. Both operands must already be in the registers that it takes."""
    x = gl.convert_layout(x, gl.DotOperandLayout(0, TILES, 2), assert_trivial=True)
    return mma_v2(x, gl.convert_layout(y, gl.DotOperandLayout(1, TILES, 2), assert_trivial=True), acc)


@gluon.jit
def times_transpose(x, y, acc):
    return times(x, y.permute((0, 2, 1)), acc)


@gluon.jit
def in_a_tile():
    """Rows and columns."""
    j = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(2, TILES)))
    return j[None, :, None], gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(1, TILES)))[None, None, :]


@gluon.jit
def _warp():
    return gl.arange(0, 4, gl.SliceLayout(1, gl.SliceLayout(2, TILES)))[:, None, None]


@gluon.jit
def gram(x, y):
    """Within each tile, of two tensors that are given as blocks of channels in the layout SQUARE."""
    products = gl.full([4, 16, 16], 0, gl.float32, TILES)
    for block in gl.static_range(len(x)):
        products = times_transpose(as_tiles(x[block]), as_tiles(y[block]), products)
    return products


@gluon.jit
def squared_lengths(x):
    """Of the rows of such a tensor, in the layout ROWS."""
    row, column = in_a_tile()
    squares = gl.sum(gl.where(row == column, gram(x, x), 0.0), 2).reshape([CHUNK])
    return gl.convert_layout(squares, ROWS, assert_trivial=True)


@gluon.jit
def on_the_diagonal(tiles):
    zeros, parts = gl.full([4, 16, 16], 0, tiles.dtype, TILES), ()
    for n in gl.static_range(4):
        parts += (select(_warp() == n, tiles, zeros).reshape([CHUNK, 16]),)
    return gl.convert_layout(joined(parts), SQUARE, assert_trivial=True)


@gluon.jit
def substitute(inverse, steps, WGMMA: gl.constexpr = True):
    """(I - A)^-1, given D, that of A's tiles on the diagonal, in float32; and (A's other tiles) D, in shared memory.

    Each product finishes 16 more columns."""
    for n in gl.static_range(3):
        finished = as_left_operand(to_16_bits(quarters(inverse)[n], HALF=True), SQUARE)
        if WGMMA:
            inverse = warpgroup_mma(finished, steps.slice(16 * n, 16), inverse)
        else:
            inverse = gl.convert_layout(multiply(finished, steps.slice(16 * n, 16), inverse), SQUARE, True)
    return inverse


@gluon.constexpr_function
def whole_rows(warps):
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def store_triangle(Triangles, record, x):
    LAYOUT: gl.constexpr = whole_rows(gl.num_warps())
    row, column = gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT)), gl.arange(0, CHUNK, gl.SliceLayout(0, LAYOUT))
    p_triangle, m_triangle = records.triangle_entries(Triangles, record, row[:, None], column[None, :])
    gl.store(p_triangle, gl.convert_layout(x.to(Triangles.dtype.element_ty), LAYOUT), m_triangle)
