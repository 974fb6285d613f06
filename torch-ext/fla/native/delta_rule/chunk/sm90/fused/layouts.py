"""How the fused kernel's threads hold their numbers. No function here moves one from its register.

A product gives a thread 2 channels in every 8, and wide loads and stores want adjacent ones. As any order of the
channels will do, the scan takes each half of a head's in the order that `to_scan_order` gives.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .....device.hopper import of_product
from .....device.operands import doublings

TILE = gl.constexpr(16)  # tokens
HALF = gl.constexpr(64)  # channels


@gluon.constexpr_function
def linear(rows, registers, lanes, warps=None):
    """A layout of a half's channels. A list has the entries that the bits of a register's or a lane's number stand for.

    The warps share the rows evenly, and have 16 each unless their number is given."""
    down = [[i, 0] for i in doublings(rows // warps if warps else 16, rows)]
    return gl.DistributedLinearLayout(registers, lanes, down, [], [rows, 64])


@gluon.constexpr_function
def as_in_memory(rows):
    """Of a half of the state, with 8 adjacent channels for each thread."""
    return linear(rows, [[0, 1], [0, 2], [0, 4], [8, 0], [0, 32]], [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]])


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
def entries(row, half: gl.constexpr, ROWS: gl.constexpr):
    """The values and keys of one half of the state."""
    o_value = gl.arange(0, ROWS, gl.SliceLayout(1, as_in_memory(ROWS)))
    return row + o_value[:, None], HALF * half + gl.arange(0, HALF, gl.SliceLayout(0, as_in_memory(ROWS)))[None, :]
