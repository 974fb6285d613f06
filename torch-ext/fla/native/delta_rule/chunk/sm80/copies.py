"""Filling shared memory with `cp.async`, 16 bytes for each thread at a time."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....device.operands import cp_async
from ..common.tokens import first_row

NARROW = gl.constexpr(gl.NVMMASharedLayout(32, 16))  # Of a matrix with 16 columns.


@gluon.constexpr_function
def copy_layout(columns, warps):
    """A warp takes up to 128 bytes of a row at a time."""
    across = min(columns // 8, 8)
    side_by_side = columns // (8 * across)
    return gl.BlockedLayout([1, 8], [32 // across, across], [max(1, warps // side_by_side), side_by_side], [1, 0])


@gluon.jit
def _entries(buffer):
    LAYOUT: gl.constexpr = copy_layout(buffer.shape[1], gl.num_warps())
    row = gl.arange(0, buffer.shape[0], gl.SliceLayout(1, LAYOUT))
    return row[:, None], gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def copy_dense(buffer, Matrix, exists=True):
    row, column = _entries(buffer)
    o_entry = row * buffer.shape[1] + column
    cp_async(buffer, Matrix + o_entry, (o_entry >= 0) & exists, cache_modifier=".cg")


@gluon.jit
def chunk_entries(buffer, X, at, head, first_channel, SIZE: gl.constexpr):
    """The addresses of what `buffer` holds of a tensor by token, and their mask."""
    token, channel = _entries(buffer)
    p_chunk = first_row(X, at, head) + first_channel + (token * X.token_stride + channel)
    return p_chunk, (token < at.left) & (first_channel + channel < SIZE)


@gluon.jit
def copy_chunk(buffer, X, at, head, first_channel, SIZE: gl.constexpr):
    p_chunk, m_chunk = chunk_entries(buffer, X, at, head, first_channel, SIZE)
    cp_async(buffer, p_chunk, m_chunk, cache_modifier=".cg")
