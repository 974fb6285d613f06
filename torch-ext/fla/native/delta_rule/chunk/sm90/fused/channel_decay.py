"""KDA's part of the preparation, where the decay sits inside each product over the channels.

A tile is two blocks of 8 tokens. The decay from a writer to a reader is split at the first token of the reader's block:
the reader gets a factor that falls from there, and the writer one that rises. With each log-gate held at FLOOR for this
purpose, both stay within float32's range for any gate. They enter the products as TF32, which has that range.

Each warp takes one half of a tile's channels, so the tensors here are [half and tile, token, channel].
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .....device.operands import VECTOR, rounded, to_16_bits, to_float32
from ...common.places import CHUNK
from ...common.steps import GATE_FLOOR, gate_in_base_2, gate_parameters
from ..copies import HEAD, matrix
from .keys import by_half, chunk_layout, load_keys, store_keys
from .layouts import HALF, TILE, filled, in_tiles, of_tiles, side_by_side, stacked, times, unstacked
from .shared import hand_back_raw, stage_of

FLOOR = gl.constexpr(-26.0)  # In base 2. What such a gate leaves of a term is below float32's last digit.
_MIDDLE = gl.constexpr(-3.5 * FLOOR.value)  # A block has seven steps, so its factors reach 2^91 on either side of 1.
_ROUNDING = gl.constexpr(2.0**-11)  # TF32 truncates. In an exponent, this gives back what that takes on average.
_TILES = gl.constexpr(of_tiles(8))
# As the right operand of the products that sum them.
_GATES = gl.constexpr(
    chunk_layout([[1, 0], [8, 0], [0, 8], [0, 16], [0, 32]], [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]], 8)
)


@gluon.jit
def _held(gates, LEAST: gl.constexpr):
    return gl.maximum(gates, gl.full(gates.shape, LEAST, gl.float16, gates.type.layout), tl.PropagateNan.ALL)


@gluon.jit
def _activate(raw, ALog, DtBias, at, hv, HEADS: gl.constexpr, ACT: gl.constexpr):
    """The log-gates in float16, which is enough for their sums: see `portable/launchers.py`."""
    token, channel = gl.arange(0, CHUNK, gl.SliceLayout(1, _GATES)), gl.arange(0, HEAD, gl.SliceLayout(0, _GATES))
    rate, bias = gate_parameters(ALog, DtBias, hv, channel[None, :], HEADS)
    g = gate_in_base_2((raw.to(gl.float32), rate, bias, token[:, None] < at.left), ACT)
    return by_half(_held(to_16_bits(g, HALF=True), GATE_FLOOR))


@gluon.jit
def _before(bound):
    """A left operand whose rows sum over the tokens before their `bound`. With `gl.where`, ptxas would see that some
    of its registers are equal, and put it together again for each product."""
    operands = [(in_tiles()[1] + filled([8, TILE, TILE], 0)).to(gl.float16), bound.to(gl.float16)]
    return gl.inline_asm_elementwise("set.lt.f16x2.f16x2 $0, $1, $2;", "=r,r,r", operands, gl.float16, True, pack=2)


@gluon.jit
def _sums(spans, gates, START: gl.constexpr = 0.0):
    """For each token, START and the gates that its row of `spans` marks."""
    return times(spans, gates, filled([8, TILE, HALF], START))


@gluon.jit
def _whole_decays(gates):
    """Of each half and tile. Each 8 channels get a row of one product to themselves."""
    row, column = in_tiles(8 * TILE)
    spans = gl.where(column // TILE == row, 1.0, filled([8, TILE, 8 * TILE], 0)).to(gl.float16)
    gates = gates.reshape([8, TILE, 8, 8]).permute((0, 2, 1, 3)).reshape([8, 8 * TILE, 8])
    return gl.exp2(unstacked(times(spans, gates, filled([8, TILE, 8], 0)))[0]).reshape([8 * HALF])


@gluon.jit
def _blocks(x):
    """The first and the second block of each tile, with the channels in the order that a TF32 product takes."""
    return unstacked(x.reshape([8, TILE, 8, 4, 2]).permute((0, 1, 2, 4, 3)).reshape([8, TILE, HALF]))


@gluon.jit
def _block_pairs(readers, writers):
    """Those of the 8 keys, and those of the 8 queries."""
    return unstacked(times(readers, writers.permute((0, 2, 1)), filled([8, TILE, 8], 0)))


@gluon.jit
def _pairs(q, k, gates):
    """K K^T and Q K^T with their decays. The entries above the diagonal are of no use, and may not be finite."""
    token = in_tiles()[0]
    gates, through = _held(gates, FLOOR), _before(token + 1)
    anchor, second_anchor = _before((token & 8) + 1), _before(0 * token + 9)
    reading = gl.exp2(_sums(through - anchor, gates, _MIDDLE + _ROUNDING))
    writing = gl.exp2(_sums(anchor - through, gates, _ROUNDING - _MIDDLE))
    crossing = gl.exp2(_blocks(_sums(second_anchor - through, gates, _ROUNDING - _MIDDLE))[0])
    keys, queries, writers = _blocks(k * reading), _blocks(q * reading), _blocks(k * writing)
    first, readers = _block_pairs(stacked(keys[0], queries[0]), writers[0]), stacked(keys[1], queries[1])
    between, second = _block_pairs(readers, _blocks(k)[0] * crossing), _block_pairs(readers, writers[1])
    triangles = ()
    for n in gl.static_range(2):
        left, right = stacked(first[n], between[n]), stacked(first[n], second[n])
        triangles += (side_by_side(left.reshape([2 * CHUNK, 8]), right.reshape([2 * CHUNK, 8])),)
    return triangles


@gluon.jit
def new_exchange():
    """Where the two halves' sums meet: for K K^T, Q K^T, and the squared lengths of k and q."""
    PAIRS: gl.constexpr = gl.NVMMASharedLayout(64, 32)
    return (
        gl.allocate_shared_memory(gl.float32, [2 * CHUNK, TILE], PAIRS),
        gl.allocate_shared_memory(gl.float32, [2 * CHUNK, TILE], PAIRS),
        gl.allocate_shared_memory(gl.float32, [2 * CHUNK], VECTOR),
        gl.allocate_shared_memory(gl.float32, [2 * CHUNK], VECTOR),
    )


@gluon.jit
def _over_halves(sums, like):
    """In the shape and layout of `like`."""
    flat = like.reshape([CHUNK, TILE]) if len(like.shape) == 3 else like.reshape([CHUNK])
    total = sums.slice(0, CHUNK).load(flat.type.layout) + sums.slice(CHUNK, CHUNK).load(flat.type.layout)
    return gl.convert_layout(total.reshape(like.shape), like.type.layout, assert_trivial=True)


@gluon.jit
def kda_pairs(raw, prepared, exchange, step, ALog, DtBias, at, hv, HEADS: gl.constexpr, ACT: gl.constexpr):
    """As `gdn_pairs`, with the decay. It also stores the writers and the tiles' decays."""
    DTYPE: gl.constexpr = raw.k.dtype
    gates = matrix(stage_of(raw.g, step)).load(_GATES)
    k, q = load_keys(stage_of(raw.k, step), True), load_keys(stage_of(raw.q, step), True)
    hand_back_raw("arrive", HEADS)
    gates = _activate(gates, ALog, DtBias, at, hv, HEADS, ACT)
    k = to_float32(gl.convert_layout(by_half(k), _TILES, assert_trivial=True), ONCE=True)
    q = to_float32(gl.convert_layout(by_half(q), _TILES, assert_trivial=True), ONCE=True)
    kk, qk = _pairs(q, k, gates)
    exchange[0].store(kk)
    exchange[1].store(qk)
    if ACT.l2norm:
        exchange[2].store(gl.sum(k * k, 2).reshape([2 * CHUNK]))
        exchange[3].store(gl.sum(q * q, 2).reshape([2 * CHUNK]))
    stage_of(prepared.decay, step).store(_whole_decays(gates))
    through = _before(in_tiles()[0] + 1)
    store_keys(stage_of(prepared.writers, step), rounded(k * gl.exp2(_sums(1 - through, gates)), DTYPE), None)
    decay = gl.exp2(_sums(through, gates))
    store_keys(stage_of(prepared.readers, step), rounded(k * decay, DTYPE), rounded(q * decay, DTYPE))
    tl.debug_barrier()
    tiles, rows = filled([4, TILE, TILE], 0), gl.full([4, TILE], 1, gl.float32, gl.SliceLayout(2, _TILES))
    squares = (_over_halves(exchange[2], rows), _over_halves(exchange[3], rows)) if ACT.l2norm else (rows, rows)
    return _over_halves(exchange[0], tiles), _over_halves(exchange[1], tiles), squares[0], squares[1]
