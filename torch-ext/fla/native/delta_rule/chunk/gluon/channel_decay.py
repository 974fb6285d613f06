"""KDA's K K^T and Q K^T within tiles of 16 tokens, where the decay sits inside each product over the channels.

A tile is two blocks of 8 tokens. The decay from a writer to a reader is split at the first token of the reader's block:
the reader gets a factor that falls from there, and the writer one that rises. With each log-gate held at FLOOR for this
purpose, both stay within float32's range for any gate. They enter the products as TF32, which has that range.

Each warp takes one tile, and 64 of its channels at a time: the tensors are [tile, token, channel].
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ....device.operands import side_by_side, stacked, unstacked
from ..common.places import CHUNK
from .square import TILES, in_a_tile, times

FLOOR = gl.constexpr(-26.0)  # In base 2. What such a gate leaves of a term is below float32's last digit.
_MIDDLE = gl.constexpr(-3.5 * FLOOR.value)  # A block has seven steps, so its factors reach 2^91 on either side of 1.
_ROUNDING = gl.constexpr(2.0**-11)  # TF32 truncates. In an exponent, this gives back what that takes on average.
# Of [token, channel]: the log-gates, as the right operand of the products that sum them.
GATES = gl.constexpr(
    gl.DistributedLinearLayout(
        [[1, 0], [8, 0], [0, 8], [0, 16], [0, 32]],
        [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]],
        [[16, 0], [32, 0]],
        [],
        [64, 64],
    )
)


@gluon.jit
def held(gates, LEAST: gl.constexpr):
    return gl.maximum(gates, gl.full(gates.shape, LEAST, gl.float16, gates.type.layout), tl.PropagateNan.ALL)


@gluon.jit
def before(bound):
    """A left operand whose rows sum over the tokens before their `bound`. With `gl.where`, ptxas would see that some
    of its registers are equal, and put it together again for each product."""
    operands = [(in_a_tile()[1] + gl.full([4, 16, 16], 0, gl.int32, TILES)).to(gl.float16), bound.to(gl.float16)]
    return gl.inline_asm_elementwise("set.lt.f16x2.f16x2 $0, $1, $2;", "=r,r,r", operands, gl.float16, True, pack=2)


@gluon.jit
def sums(spans, gates, START: gl.constexpr = 0.0):
    """For each token, START and the gates that its row of `spans` marks."""
    return times(spans, gates, gl.full(gates.shape, START, gl.float32, TILES))


@gluon.jit
def _blocks(x):
    """The first and the second block of each tile, with the channels in the order that a TF32 product takes."""
    return unstacked(x.reshape([4, 16, 8, 4, 2]).permute((0, 1, 2, 4, 3)).reshape(x.shape))


@gluon.jit
def _add_block(acc, readers, writers):
    left = gl.convert_layout(readers, gl.DotOperandLayout(0, TILES, 1), assert_trivial=True)
    right = gl.convert_layout(writers.permute((0, 2, 1)), gl.DotOperandLayout(1, TILES, 1), assert_trivial=True)
    return mma_v2(left, right, acc, input_precision="tf32")


@gluon.jit
def no_pairs():
    zeros = gl.full([4, 16, 8], 0, gl.float32, TILES)
    return zeros, zeros, zeros


@gluon.jit
def add_pairs(pairs, q, k, gates):
    """To those within the first block, between the blocks, and within the second. Each has 8 keys above 8 queries.

    q and k are in float32, and the gates in float16."""
    token = in_a_tile()[0]
    gates, through = held(gates, FLOOR), before(token + 1)
    anchor, second_anchor = before((token & 8) + 1), before(0 * token + 9)
    reading = gl.exp2(sums(through - anchor, gates, _MIDDLE + _ROUNDING))
    writing = gl.exp2(sums(anchor - through, gates, _ROUNDING - _MIDDLE))
    crossing = gl.exp2(_blocks(sums(second_anchor - through, gates, _ROUNDING - _MIDDLE))[0])
    keys, queries, writers = _blocks(k * reading), _blocks(q * reading), _blocks(k * writing)
    second = stacked(keys[1], queries[1])
    return (
        _add_block(pairs[0], stacked(keys[0], queries[0]), writers[0]),
        _add_block(pairs[1], second, _blocks(k)[0] * crossing),
        _add_block(pairs[2], second, writers[1]),
    )


@gluon.jit
def as_triangles(pairs):
    """K K^T and Q K^T, with a row for each reader. Entries above the diagonal are of no use, and may be infinite."""
    first, between, second = unstacked(pairs[0]), unstacked(pairs[1]), unstacked(pairs[2])
    triangles = ()
    for n in gl.static_range(2):
        left, right = stacked(first[n], between[n]), stacked(first[n], second[n])
        whole = side_by_side(left.reshape([CHUNK, 8]), right.reshape([CHUNK, 8]))
        triangles += (gl.convert_layout(whole.reshape([4, 16, 16]), TILES, assert_trivial=True),)
    return triangles
