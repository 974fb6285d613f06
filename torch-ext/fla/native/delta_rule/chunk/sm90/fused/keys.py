"""Moving q and k from where TMA has left them to where the scan reads them, and GDN's products of the two."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .....device.operands import doublings
from ...common.places import CHUNK
from ..copies import HEAD, matrix
from .layouts import HALF, TILE, filled, in_tiles, linear, of_tiles, stacked, times, to_scan_order
from .shared import hand_back_raw, stage_of


@gluon.constexpr_function
def chunk_layout(registers, lanes, warps):
    """Of a chunk. A warp has a tile's tokens, and eight warps share the channels' halves."""
    more = [[0, 64]]
    registers, across = (registers, more) if warps == 8 else (registers + more, [])
    return linear([64, 128], registers, lanes, [[16, 0], [32, 0], *across])


@gluon.constexpr_function
def _as_operand(is_left, warps):
    registers = [[0, 1], [8, 0], [0, 8], [0, 16], [0, 32]] if is_left else [[0, 1], [0, 8], [0, 16], [0, 32], [8, 0]]
    return chunk_layout(registers, [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps)


@gluon.constexpr_function
def _as_stored(rows, warps):
    """Of both halves, one above the other. A thread has 16 adjacent channels."""
    registers = [[0, 1], [0, 2], [0, 4], [0, 8]] + [[i, 0] for i in doublings(8, rows // 8)]
    lanes, tiles = [[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]], [[i, 0] for i in doublings(rows // 8, rows)]
    return linear([rows, 64], registers + tiles[warps // 4 + 1 :], lanes, tiles[: warps // 4 + 1])


@gluon.jit
def by_half(x):
    """From a chunk to [half and tile, token, channel]."""
    return x.reshape([CHUNK, 2, HALF]).permute((1, 0, 2)).reshape([8, TILE, HALF])


@gluon.jit
def load_keys(tile, IS_LEFT: gl.constexpr = False):
    """With its registers in the order that one of a product's operands takes."""
    return matrix(tile).load(_as_operand(IS_LEFT, gl.num_warps()))


@gluon.jit
def store_keys(target, k, q):
    """Both are as `by_half` leaves them. The queries are stored only if the target has room for them."""
    if target.shape[0] > 2 * CHUNK:
        k = stacked(k, q)
    LAYOUT: gl.constexpr = _as_stored(target.shape[0], gl.num_warps())
    target.store(gl.convert_layout(to_scan_order(k.reshape(target.shape)), LAYOUT, assert_trivial=True))


@gluon.jit
def _gram(left, right):
    left, right = left.reshape([4, TILE, HEAD]), right.reshape([4, TILE, HEAD])
    return times(left, right.permute((0, 2, 1)), filled([4, TILE, TILE], 0))


@gluon.jit
def _diagonal(tiles):
    row, column = in_tiles()
    return gl.sum(gl.where(row == column, tiles, 0.0), 2)


@gluon.jit
def gdn_pairs(raw, prepared, step, HEADS: gl.constexpr):
    """Stores the readers. Returns the tiles' K K^T and Q K^T, and the squared lengths of k and q."""
    k_tile, q_tile = stage_of(raw.k, step), stage_of(raw.q, step)
    # Loading each twice costs less than moving the registers from one order to the other.
    k, q = load_keys(k_tile), load_keys(q_tile)
    kk, q_left = _gram(load_keys(k_tile, True), k), load_keys(q_tile, True)
    qk, qq = _gram(q_left, k), _gram(q_left, q)
    hand_back_raw("arrive", HEADS)
    store_keys(stage_of(prepared.readers, step), by_half(k), by_half(q))
    return kk, qk, _diagonal(kk), _diagonal(qq)
