"""How the fused kernel's threads hold their numbers. No function here moves one from its register.

A product gives a thread 2 channels in every 8, and wide loads and stores want adjacent ones. As any order of the
channels will do, the scan takes each half of a head's in the order that `to_scan_order` gives.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from .....device.operands import doublings

TILE = gl.constexpr(16)  # tokens
HALF = gl.constexpr(64)  # channels


@gluon.constexpr_function
def linear(shape, registers, lanes, warps):
    """A layout of a matrix. Each list has the entries that the bits of that index stand for."""
    return gl.DistributedLinearLayout(registers, lanes, warps, [], shape)


@gluon.constexpr_function
def as_in_memory(rows):
    """Of a half of the state, with 16 rows for each warp and 8 adjacent channels for each thread."""
    registers, lanes = [[0, 1], [0, 2], [0, 4], [8, 0], [0, 32]], [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return linear([rows, 64], registers, lanes, [[i, 0] for i in doublings(16, rows)])


@gluon.constexpr_function
def of_product(rows, columns):
    """Of a `wgmma`'s result, with 16 rows for each warp."""
    return gl.NVMMADistributedLayout([3, 0], [rows // 16, 1], [16, columns, 16])


@gluon.constexpr_function
def of_tiles(warps):
    """Of [tiles, 16, columns], where each warp multiplies a tile of its own."""
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.jit
def to_scan_order(x):
    return x.reshape([x.shape[0], 8, 4, 2]).permute((0, 2, 1, 3)).reshape(x.shape)


@gluon.jit
def from_memory(x):
    """A half of the state, as the scan holds it."""
    return gl.convert_layout(to_scan_order(x), of_product(x.shape[0], HALF), assert_trivial=True)


@gluon.jit
def to_memory(x):
    x = x.reshape([x.shape[0], 4, 8, 2]).permute((0, 2, 1, 3)).reshape(x.shape)
    return gl.convert_layout(x, as_in_memory(x.shape[0]), assert_trivial=True)


@gluon.jit
def filled(SHAPE: gl.constexpr, value):
    """Tiles in float32."""
    return gl.full(SHAPE, value, gl.float32, of_tiles(gl.num_warps()))


@gluon.jit
def in_tiles(COLUMNS: gl.constexpr = TILE):
    """Rows and columns."""
    TILES: gl.constexpr = of_tiles(gl.num_warps())
    row = gl.arange(0, TILE, gl.SliceLayout(0, gl.SliceLayout(2, TILES)))
    return row[None, :, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, gl.SliceLayout(1, TILES)))[None, None, :]


@gluon.jit
def times(x, y, acc):
    """Each tile's product. Float32 operands are taken as TF32."""
    TILES: gl.constexpr = of_tiles(gl.num_warps())
    WIDTH: gl.constexpr = 1 if x.dtype == gl.float32 else 2
    x = gl.convert_layout(x, gl.DotOperandLayout(0, TILES, WIDTH), assert_trivial=True)
    y = gl.convert_layout(y, gl.DotOperandLayout(1, TILES, WIDTH), assert_trivial=True)
    return mma_v2(x, y, acc, input_precision="tf32")


@gluon.jit
def stacked(upper, lower):
    """Of [tiles, rows, columns]: each tile of one above that of the other."""
    return gl.join(upper, lower).permute((0, 3, 1, 2)).reshape([upper.shape[0], 2 * upper.shape[1], upper.shape[2]])


@gluon.jit
def unstacked(x):
    return gl.split(x.reshape([x.shape[0], 2, x.shape[1] // 2, x.shape[2]]).permute((0, 2, 3, 1)))


@gluon.jit
def side_by_side(left, right):
    return gl.join(left, right).permute((0, 2, 1)).reshape([left.shape[0], 2 * left.shape[1]])


@gluon.jit
def left_and_right(x):
    return gl.split(x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute((0, 2, 1)))
