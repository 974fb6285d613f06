"""How KDA factors the decay between two tokens, so that a matrix product can sum over the key channels.

Two tokens of a chunk part at one level: that of the smallest aligned block, of 2 << level tokens, that holds both. The
middle of that block is their anchor, and their decay is the earlier one's up to the anchor times the later one's from
it. Each exponent is a sum of gates of one sign, so no gate can overflow it or cancel its digits, and none holds a gate
from after the later token.

The kernels read these patterns from a small table. Computing them takes more instructions than all else in a level.
"""

import torch
import triton
import triton.language as tl

from ...launch import launch

LEVELS = tl.constexpr(6)
FROM_START = tl.constexpr(6)  # as a level: the anchor is the chunk's start
TO_END = tl.constexpr(7)
_EARLIER_ROW = tl.constexpr(8)
_LATER_ROW = tl.constexpr(14)
_PLANES = 20


@triton.jit
def pairs_at(row, column, level):
    return (row ^ column) >> level == 1


@triton.jit
def _plane(Table, plane):
    return Table + plane * 4096 + (tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :])


@triton.jit
def fill_levels(Table):
    plane, row, column = tl.program_id(0), tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    if plane < _EARLIER_ROW:
        anchor = tl.where(plane < LEVELS, (row >> plane | 1) << plane, tl.where(plane == TO_END, 64, 0))
        ones = (column > row) != (column >= anchor)
    else:
        ones = pairs_at(row, column, (plane - _EARLIER_ROW) % LEVELS) & ((row < column) == (plane < _LATER_ROW))
    tl.store(_plane(Table, plane), tl.where(ones, 1.0, 0.0))


@triton.jit
def spans(Table, level):
    """[64, 64]: 1 where the column's gate acts between the row's token and its anchor."""
    return tl.load(_plane(Table, level))


@triton.jit
def pairs(Table, level, LATER_ROW: tl.constexpr):
    """[64, 64]: 1 for the tokens that part at `level`, below the diagonal or above it."""
    return tl.load(_plane(Table, (_LATER_ROW if LATER_ROW else _EARLIER_ROW) + level))


def make_table(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    table = like.new_empty(_PLANES, 64, 64, dtype=dtype)
    launch(fill_levels, like.device, (_PLANES,), table)
    return table
