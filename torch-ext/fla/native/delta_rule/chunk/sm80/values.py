"""Moving a walk's values and results between global memory and registers, with no shared memory or barrier.

A walk holds them as [values, tokens], and memory has [tokens, values], so a warp transposes its own. That leaves a
thread the places 2t, 2t + 1, 2t + 8 and 2t + 9 of the warp's 16. The rows of the state are put in an order that makes
those four adjacent values, so that four threads fill a sector of 32 bytes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....device.mma_sync import accumulator, transposed
from ....device.operands import doublings, prefetch
from ..common.places import CHUNK, adjacent, chunk_at
from ..common.tokens import first_row


@gluon.constexpr_function
def _by_token(values):
    registers, lanes = [[0, 1], [0, 2], [8, 0], [16, 0], [32, 0]], [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, i] for i in doublings(16, values)], [], [64, values])


@gluon.constexpr_function
def _by_value(values, columns):
    """One exchange between neighbouring threads away from a product's layout."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, i] for i in doublings(16, columns)]
    lanes, warps = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]], [[i, 0] for i in doublings(16, values)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [values, columns])


@gluon.jit
def _chunk(X, at, segment, BV: gl.constexpr, HEADS: gl.constexpr):
    LAYOUT: gl.constexpr = _by_token(BV)
    token = gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT))[:, None]
    value = segment.row + gl.arange(0, BV, gl.SliceLayout(0, LAYOUT))[None, :]
    p_chunk = first_row(X, at, segment.hv) + (token * X.token_stride + value)
    return p_chunk, (token < at.left) & (value < HEADS.value_size)


@gluon.jit
def request_values(sources, segment, step, BV: gl.constexpr, HEADS: gl.constexpr):
    """A step's, for `arrange_values`. No registers are free to hold them long, so later ones are sent for from L2."""
    later = chunk_at(segment, gl.maximum(gl.minimum(step + 2, segment.chunks - 1), 0), sources.reverse, HEADS)[0]
    line = gl.arange(0, 2 * BV, gl.BlockedLayout([1], [32], [BV // 16], [0]))
    token = gl.maximum(gl.minimum(line % CHUNK, later.left - 1), 0)
    value = gl.minimum(segment.row + line // CHUNK * 32, HEADS.value_size - 1)
    prefetch(first_row(sources.v, later, segment.hv) + (token * sources.v.token_stride + value))
    p_chunk, m_chunk = _chunk(sources.v, chunk_at(segment, step, sources.reverse, HEADS)[0], segment, BV, HEADS)
    return gl.load(p_chunk, m_chunk, 0.0)


@gluon.jit
def arrange_values(x):
    BV: gl.constexpr = x.shape[1]
    x = x.reshape([CHUNK, BV // 16, 4, 2, 2]).permute((0, 1, 3, 2, 4)).reshape([CHUNK, BV])
    return gl.convert_layout(transposed(x), accumulator(BV // 16), assert_trivial=True)


@gluon.jit
def store_values(X, at, segment, x, HEADS: gl.constexpr):
    BV: gl.constexpr = x.shape[0]
    x = transposed(x).reshape([CHUNK, BV // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4)).reshape([CHUNK, BV])
    p_chunk, m_chunk = _chunk(X, at, segment, BV, HEADS)
    gl.store(p_chunk, gl.convert_layout(x, _by_token(BV), assert_trivial=True), m_chunk)


@gluon.jit
def store_rows(Matrix, first, x):
    """From row `first` of a dense matrix on, in the order of the values."""
    LAYOUT: gl.constexpr = _by_value(x.shape[0], x.shape[1])
    row = adjacent(gl.arange(0, x.shape[0], gl.SliceLayout(1, LAYOUT)))[:, None]
    column = gl.arange(0, x.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(Matrix + gl.cast(first, gl.int64) * x.shape[1] + (row * x.shape[1] + column), gl.convert_layout(x, LAYOUT))
