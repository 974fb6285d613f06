"""Moving q and k from where TMA has left them to where the scan reads them, and GDN's products of the two."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .....device.operands import doublings, stacked
from ...common.places import CHUNK
from ...gluon.square import TILES, as_tiles, in_a_tile, times_transpose
from ..copies import matrix
from .layouts import TILE, linear, to_scan_order
from .shared import half_of, hand_back_raw

_LANES = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]
# A product's two operands want their registers in different orders.
_LEFT = gl.constexpr(linear(64, [[0, 1], [8, 0], [0, 8], [0, 16], [0, 32]], _LANES))
_RIGHT = gl.constexpr(linear(64, [[0, 1], [0, 8], [0, 16], [0, 32], [8, 0]], _LANES))


@gluon.constexpr_function
def _as_stored(rows):
    """A thread has 16 adjacent channels, which keeps the threads of a store to different banks."""
    registers = [[0, 1], [0, 2], [0, 4], [0, 8]] + [[i, 0] for i in doublings(8, rows // 4)]
    return linear(rows, registers, [[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]], 4)


@gluon.jit
def load_keys(ring, step, half, IS_LEFT: gl.constexpr = True):
    """[tile, token, channel]."""
    return as_tiles(matrix(half_of(ring, step, half)).load(_LEFT if IS_LEFT else _RIGHT))


@gluon.jit
def store_keys(target, k, q):
    """The queries are stored only if the target has room for them."""
    if target.shape[0] > CHUNK:
        k = stacked(k, q)
    target.store(gl.convert_layout(to_scan_order(k.reshape(target.shape)), _as_stored(target.shape[0]), True))


@gluon.jit
def _diagonal(tiles):
    row, column = in_a_tile()
    return gl.sum(gl.where(row == column, tiles, 0.0), 2)


@gluon.jit
def gdn_pairs(raw, prepared, step):
    """Stores the readers. Returns the tiles' K K^T and Q K^T, and the squared lengths of k and q."""
    kk = gl.full([4, TILE, TILE], 0, gl.float32, TILES)
    qk, qq, loaded = kk, kk, ()
    for half in gl.static_range(2):
        # Loading each twice costs less than moving the registers from one order to the other.
        k, q = load_keys(raw.k, step, half, False), load_keys(raw.q, step, half, False)
        kk, q_left = times_transpose(load_keys(raw.k, step, half), k, kk), load_keys(raw.q, step, half)
        qk, qq = times_transpose(q_left, k, qk), times_transpose(q_left, q, qq)
        loaded += (k, q)
    hand_back_raw("arrive")
    for half in gl.static_range(2):
        store_keys(half_of(prepared.readers, step, half), loaded[2 * half], loaded[2 * half + 1])
    return kk, qk, _diagonal(kk), _diagonal(qq)
