"""How KDA factors the decay between two tokens, so that a matrix product can sum over the key channels.

Two tokens of a chunk part at one level: that of the smallest aligned block, of 2 << level tokens, that holds both. The
middle of that block is their anchor, and their decay is the earlier one's up to the anchor times the later one's from
it. Each exponent is a sum of gates of one sign, so no gate can overflow it or cancel its digits, and none holds a gate
from after the later token.

The Triton kernels read these patterns from a small table: computing them would take most of a level's instructions.
"""

import triton
import triton.language as tl

from .places import CHUNK

LEVELS = tl.constexpr(6)
FROM_START = tl.constexpr(6)  # as a level: the anchor is the chunk's start
TO_END = tl.constexpr(7)
# In bfloat16 and float32, factors up to this power of 2 and down to its inverse leave half the exponents to the data.
WIDE_RANGE = tl.constexpr(64.0)
NARROW_RANGE = tl.constexpr(4.0)  # The same for float16.
_PAIRS = tl.constexpr(8)
PLANES = 14


@triton.jit
def pairs_at(row, column, level):
    return (row ^ column) >> level == 1


@triton.jit
def _plane(Table, plane):
    return Table + plane * (CHUNK * CHUNK) + (tl.arange(0, CHUNK)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :])


@triton.jit
def fill_levels(Table):
    """Grid: one program for each of Table's planes, [PLANES, 64, 64]: the spans of each level, and then its pairs."""
    plane, row, column = tl.program_id(0), tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    if plane < _PAIRS:
        anchor = tl.where(plane < LEVELS, (row >> plane | 1) << plane, tl.where(plane == TO_END, CHUNK, 0))
        ones = (column > row) != (column >= anchor)
    else:
        ones = pairs_at(row, column, plane - _PAIRS) & (row < column)
    tl.store(_plane(Table, plane), tl.where(ones, 1.0, 0.0))


@triton.jit
def spans(Table, level):
    """[64, 64]: 1 where the column's gate acts between the row's token and its anchor."""
    return tl.load(_plane(Table, level))


@triton.jit
def pairs(Table, level):
    """[64, 64]: 1 above the diagonal for the tokens that part at `level`."""
    return tl.load(_plane(Table, _PAIRS + level))
