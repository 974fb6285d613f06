"""GDN's gradients for one chunk of one value head. The decay and the norms scale the pairs, so q and k stay raw."""

import triton
import triton.language as tl

from ..common import records
from ..common.places import CHUNK
from ..common.raw_gradients import frexp
from ..common.steps import dot
from ..common.tokens import load_tile
from .gradient_steps import add_to_group, store_gate_gradient, through_pairs, through_states, value_rows


@triton.jit
def gdn_head(
    Q,
    K,
    gates,
    scanned,
    Scales,
    out,
    head,
    scale,
    HEADS: tl.constexpr,
    ACT: tl.constexpr,
    BV: tl.constexpr,
    KB: tl.constexpr,
):
    """Returns beta's gradient."""
    at, hv, record = head
    h, i, j = hv // (HEADS.HV // HEADS.H), tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    DTYPE: tl.constexpr = K.base.dtype.element_ty
    beta = tl.load(records.vector(Scales, record, records.BETA, HEADS))
    gate = tl.load(records.vector(Scales, record, records.GATE, HEADS))
    k_norm = tl.load(records.vector(Scales, record, records.K_NORM, HEADS))
    q_norm = tl.load(records.vector(Scales, record, records.Q_NORM, HEADS)) * scale
    total = tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, gate, 0.0))
    held = value_rows(scanned, head, 0, BV, HEADS)
    dp, da = through_pairs(scanned, head, held, HEADS)
    fraction, power = frexp(beta)
    decay = tl.exp2(tl.where(i >= j, gate[:, None] - gate[None, :], float("-inf"))) * (k_norm * fraction)[None, :]
    dp = (dp * decay * q_norm[:, None]).to(DTYPE)
    da = (da * decay * -k_norm[:, None]).to(DTYPE) * (i != j).to(DTYPE)
    dp_reader, da_reader = dp * power.to(DTYPE)[None, :], da * power.to(DTYPE)[None, :]

    by_reading, by_state, by_writing = tl.zeros_like(gate), tl.zeros_like(gate), tl.zeros_like(gate)
    by_decay = tl.zeros((KB,), tl.float32)
    for column in tl.range(0, HEADS.key_size, KB, disable_licm=True):
        q, k = load_tile(Q, at, h, column, HEADS.key_size, KB), load_tile(K, at, h, column, HEADS.key_size, KB)
        dq, dk, dk_write, d_decay = through_states(scanned, head, held, column, KB, HEADS)
        by_decay += d_decay
        dq = dot(dp_reader, k, dq * (tl.exp2(gate) * q_norm)[:, None])
        by_reading += tl.sum(q * dq, 1)
        add_to_group(out.dq, head, column, dq, HEADS)
        dk = dot(da_reader, k, dk * (tl.exp2(gate) * -k_norm)[:, None])
        by_reading += tl.sum(k * dk, 1)
        dk_write *= (tl.exp2(total - gate) * k_norm * fraction)[:, None]
        by_state += tl.sum(k * dk_write, 1)
        dk_write = dot(da.T, k, dot(dp.T, q, dk_write))
        by_writing += tl.sum(k * dk_write, 1)
        add_to_group(out.dk, head, column, dk + dk_write * power[:, None], HEADS)
    from_here = by_reading - by_writing * power
    to_all = tl.sum(by_decay) * tl.exp2(total) + tl.sum(by_state * power + from_here)
    dg = to_all - (tl.cumsum(from_here) - from_here)
    store_gate_gradient(gates, out, head, 0, dg, HEADS, ACT)
    return by_writing / fraction
