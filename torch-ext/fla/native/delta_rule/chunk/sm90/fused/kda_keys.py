"""KDA's q and k on their way to the scan, which gets them with their decay."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .....device.operands import rounded, to_16_bits, to_float32, unstacked
from .....device.ordering import keep_order
from ...common.places import CHUNK
from ...common.steps import GATE_FLOOR, gate_in_base_2, gate_parameters
from ...gluon.channel_decay import GATES, add_pairs, as_triangles, before, held, no_pairs, sums
from ...gluon.square import TILES, in_a_tile, times
from ..copies import matrix
from .keys import load_keys, store_keys
from .layouts import HALF, TILE
from .shared import half_of, hand_back_raw


@gluon.jit
def _activate(raw, ALog, DtBias, at, hv, half, HEADS: gl.constexpr, ACT: gl.constexpr):
    """The log-gates in float16, which is enough for their sums: see `portable/launchers.py`."""
    token, channel = gl.arange(0, CHUNK, gl.SliceLayout(1, GATES)), gl.arange(0, HALF, gl.SliceLayout(0, GATES))
    rate, bias = gate_parameters(ALog, DtBias, hv, HALF * half + channel[None, :], HEADS)
    g = gate_in_base_2((raw.to(gl.float32), rate, bias, token[:, None] < at.left), ACT)
    return held(to_16_bits(g, HALF=True), GATE_FLOOR).reshape([4, TILE, HALF])


@gluon.jit
def _whole_decays(gates):
    """Of the four tiles, one after the other. Each 8 channels get a row of one product to themselves."""
    row, column = in_a_tile()[0], gl.arange(0, 8 * TILE, gl.SliceLayout(0, gl.SliceLayout(1, TILES)))[None, None, :]
    spans = gl.where(column // TILE == row, 1.0, gl.full([4, TILE, 8 * TILE], 0, gl.float32, TILES)).to(gl.float16)
    gates = gates.reshape([4, TILE, 8, 8]).permute((0, 2, 1, 3)).reshape([4, 8 * TILE, 8])
    totals = unstacked(times(spans, gates, gl.full([4, TILE, 8], 0, gl.float32, TILES)))[0]
    return gl.exp2(totals).reshape([4 * HALF])


@gluon.jit
def kda_pairs(raw, prepared, step, ALog, DtBias, at, hv, HEADS: gl.constexpr, ACT: gl.constexpr):
    """As `gdn_pairs`, with the decay. It also stores the writers and the tiles' decays."""
    DTYPE: gl.constexpr = raw.k.dtype
    pairs, k_squares = no_pairs(), gl.zeros([4, TILE], gl.float32, gl.SliceLayout(2, TILES))
    q_squares = k_squares
    for half in tl.range(2, disable_licm=True, loop_unroll_factor=1):
        gates = matrix(half_of(raw.g, step, half)).load(GATES)
        k, q = load_keys(raw.k, step, half), load_keys(raw.q, step, half)
        if half == 1:
            hand_back_raw("arrive")
        gates = _activate(gates, ALog, DtBias, at, hv, half, HEADS, ACT)
        k, q = to_float32(k, ONCE=True), to_float32(q, ONCE=True)
        pairs = add_pairs(pairs, q, k, gates)
        k_squares, q_squares = k_squares + gl.sum(k * k, 2), q_squares + gl.sum(q * q, 2)
        keep_order()  # Otherwise ptxas starts on the rest, and spills.
        half_of(prepared.decay, step, half).store(_whole_decays(gates))
        through = before(in_a_tile()[0] + 1)
        store_keys(half_of(prepared.writers, step, half), rounded(k * gl.exp2(sums(1 - through, gates)), DTYPE), None)
        decay = gl.exp2(sums(through, gates))
        store_keys(half_of(prepared.readers, step, half), rounded(k * decay, DTYPE), rounded(q * decay, DTYPE))
    kk, qk = as_triangles(pairs)
    return kk, qk, k_squares, q_squares
