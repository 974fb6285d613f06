"""The inputs' gradients, for all chunks at once, from what the two scans left.

With U the writes, R the gradient of X, and S and dS the state before a chunk and the gradient of the one after it:

    d(q exp(G)) = dO S^T      d(k exp(G)) = -beta R S^T      d(k exp(G_last - G)) = U dS^T
    dP = dO U^T               dA = -beta R U^T               dV = beta R

One program serves a chunk of one qk head and sums over its value heads. It holds gradients as [K, 64], so that its
warps divide the key channels between them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...launch import launch
from ..activations import log_gate_slopes, write_strength_slope
from ..call import Inputs
from . import workspace as ws
from .pieces import find_chunk
from .scan import Prepared
from .steps import GATE_FLOOR, activate_gate, anchor_at, dot, gates_between, load_raw_gate, pairs_at
from .tokens import load_scalars, load_tile, store_scalars, store_tile, strided


class Scanned(NamedTuple):
    d_o: torch.Tensor
    r: torch.Tensor  # becomes dV
    writes: torch.Tensor
    states: torch.Tensor
    d_states: torch.Tensor


@triton.jit
def _value_block(Values, at, hv, record, row, beta, BV: tl.constexpr, HEADS: tl.constexpr):
    """dO^T, R^T and U^T as [BV, 64], S^T and dS^T as [BV, BK], and R . V for each token. Overwrites R with dV."""
    V, DO, R, Writes, States, DStates = Values
    do = load_tile(DO, at, hv, row, HEADS.V, BV)
    r = load_tile(R, at, hv, row, HEADS.V, BV)
    v = load_tile(V, at, hv, row, HEADS.V, BV)
    u = ws.load_block(Writes, record * HEADS.VP + row, BV, 64)
    s = ws.load_block(States, record * HEADS.VP + row, BV, HEADS.BK)
    ds = ws.load_block(DStates, record * HEADS.VP + row, BV, HEADS.BK)
    return do, r, u, s, ds, tl.sum(r.to(tl.float32) * v, 1)


@triton.jit
def _finish_head(Gates, Beta, DG, DBeta, Sums, at, hv, record, dg, dbeta, HEADS: tl.constexpr, ACT: tl.constexpr):
    """Takes a value head's gradients back through the activations, and stores them."""
    if ACT.beta_sigmoid != 0:
        dbeta *= write_strength_slope(load_scalars(Beta, at, hv), ACT.beta_sigmoid)
    store_scalars(DBeta, at, hv, dbeta)
    if ACT.gate:
        raw = load_raw_gate(Gates, at, hv, 0, HEADS.BK, HEADS)
        by_g, by_a_log = log_gate_slopes(raw[0], raw[1], raw[2], ACT.lower_bound)
        live = raw[3] & (activate_gate(raw, ACT) != GATE_FLOOR)
        d_a_log, dg = tl.where(live, dg * by_a_log, 0.0), tl.where(live, dg * by_g, 0.0)
        if HEADS.per_channel:
            p_sums = Sums + tl.cast(record, tl.int64) * (2 * HEADS.BK) + tl.arange(0, HEADS.BK)
            tl.store(p_sums, tl.sum(d_a_log, 0))
            tl.store(p_sums + HEADS.BK, tl.sum(dg, 0))
        else:
            tl.store(Sums + 2 * record, tl.sum(d_a_log))
            tl.store(Sums + 2 * record + 1, tl.sum(dg))
    if HEADS.per_channel:
        store_tile(DG, at, hv, 0, HEADS.K, dg)
    else:
        store_scalars(DG, at, hv, dg)


@triton.jit
def _finish_keys(DX, at, h, x, dx, norm, HEADS: tl.constexpr, ACT: tl.constexpr):
    """Stores the gradient of raw q or k, given the one that holds their norms constant."""
    if ACT.l2norm:
        dx -= x * (tl.sum(x * dx, 0) * norm * norm)[None, :]
    store_tile(DX, at, h, 0, HEADS.K, dx.to(x.dtype).T)


@triton.jit(do_not_specialize=["T"])
def gdn_gradients(
    Q,
    K,
    V,
    DO,
    R,
    Writes,
    States,
    DStates,
    DQ,
    DK,
    DG,
    DBeta,
    Sums,
    Gates,
    Beta,
    Scales,
    Chunks,
    T,
    scale,
    HEADS: tl.constexpr,
    ACT: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
):
    GROUP: tl.constexpr = HEADS.HV // HEADS.H
    at, h = find_chunk(Chunks, tl.program_id(0) // HEADS.H, T), tl.program_id(0) % HEADS.H
    if at[2] <= 0:
        return
    q, k = load_tile(Q, at, h, 0, HEADS.K, HEADS.BK), load_tile(K, at, h, 0, HEADS.K, HEADS.BK)
    k_norm = tl.load(ws.vector(Scales, tl.program_id(0) * GROUP, ws.K_NORM, HEADS))
    q_norm = tl.load(ws.vector(Scales, tl.program_id(0) * GROUP, ws.Q_NORM, HEADS))
    i, j = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    dq, dk = tl.zeros((HEADS.BK, 64), tl.float32), tl.zeros((HEADS.BK, 64), tl.float32)
    for member in range(GROUP):
        hv, record = h * GROUP + member, tl.program_id(0) * GROUP + member
        beta = tl.load(ws.vector(Scales, record, ws.BETA, HEADS))
        dq_read, dk_read, dk_write = tl.zeros_like(dq), tl.zeros_like(dq), tl.zeros_like(dq)
        dp, da = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32)
        dbeta, d_decay = tl.zeros((64,), tl.float32), tl.zeros((BV,), tl.float32)
        for row in tl.range(0, HEADS.VP, BV, num_stages=STAGES):
            do, r, u, s, ds, rv = _value_block((V, DO, R, Writes, States, DStates), at, hv, record, row, beta, BV, HEADS)
            dq_read, dk_read, dk_write = dot(s.T, do.T, dq_read), dot(s.T, r.T, dk_read), dot(ds.T, u, dk_write)
            dp, da = dot(do, u, dp), dot(r, u, da)
            dbeta += rv
            d_decay += tl.sum(s.to(tl.float32) * ds, 1)
            store_tile(R, at, hv, row, HEADS.V, r * beta[:, None])

        dq_read *= tl.load(ws.vector(Scales, record, ws.Q_SCALE, HEADS))[None, :]
        dk_read *= -tl.load(ws.vector(Scales, record, ws.K_SCALE, HEADS))[None, :]
        dk_write *= tl.load(ws.vector(Scales, record, ws.TAIL_SCALE, HEADS))[None, :]
        by_reading, by_keys, by_writing = tl.sum(q.T * dq_read, 0), tl.sum(k.T * dk_read, 0), tl.sum(k.T * dk_write, 0)
        dq += dq_read
        dk += dk_read * beta[None, :] + dk_write

        gate = tl.load(ws.vector(Scales, record, ws.GATE, HEADS))
        decay = tl.exp2(tl.where(i >= j, gate[:, None] - gate[None, :], float("-inf"))) * k_norm[None, :]
        dp *= decay * (q_norm * scale)[:, None]
        da = tl.where(i > j, da * decay * -k_norm[:, None], 0.0)
        by_pair = da * dot(k, k.T)
        dbeta += by_keys + tl.sum(by_pair, 1)
        # A pair's share goes to the gates between its tokens. The same float32 numbers are added at one end and taken
        # off at the other, so they cancel.
        by_pair = tl.where(i > j, by_pair * beta[:, None] + dp * dot(q, k.T), 0.0)
        dp, da = dp.to(k.dtype), (da * beta[:, None]).to(k.dtype)
        dq = dot(k.T, dp.T, dq)
        dk = dot(k.T, da.T, dot(k.T, da, dot(q.T, dp, dk)))

        from_here = by_reading + by_keys * beta + tl.sum(by_pair, 1) - tl.sum(by_pair, 0)
        dg = tl.sum(tl.where(j >= i, from_here[None, :], by_writing[None, :]), 1)
        dg += tl.sum(d_decay) * ws.load_decay(Scales, record, HEADS)
        _finish_head(Gates, Beta, DG, DBeta, Sums, at, hv, record, dg, dbeta, HEADS, ACT)
    _finish_keys(DQ, at, h, q.T, dq, q_norm, HEADS, ACT)
    _finish_keys(DK, at, h, k.T, dk, k_norm, HEADS, ACT)


@triton.jit
def _decays(g, anchor):
    """[K, 64]: each token's decay to its anchor. `g` is [K, 64], and `anchor` a number or [1, 64]."""
    other, token = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    return tl.exp2(dot(g, gates_between(token, other, anchor).to(g.dtype)))


@triton.jit
def _to_gates(dg, by_token, anchor, DTYPE: tl.constexpr):
    """Adds the gradient of each token's exponent to the gates that it sums. `anchor` is a number or [64, 1]."""
    token, other = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    return dot(by_token.to(DTYPE), gates_between(token, other, anchor).to(DTYPE), dg)


@triton.jit(do_not_specialize=["T"])
def kda_gradients(
    Q,
    K,
    V,
    DO,
    R,
    Writes,
    States,
    DStates,
    DQ,
    DK,
    DG,
    DBeta,
    Sums,
    Gates,
    Beta,
    Scales,
    Chunks,
    T,
    scale,
    HEADS: tl.constexpr,
    ACT: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Follows `prepare_kda` through its levels. At each a token is either the later or the earlier one of all its
    pairs, so one product with a symmetric matrix serves both roles."""
    GROUP: tl.constexpr = HEADS.HV // HEADS.H
    at, h = find_chunk(Chunks, tl.program_id(0) // HEADS.H, T), tl.program_id(0) % HEADS.H
    if at[2] <= 0:
        return
    k_norm = tl.load(ws.vector(Scales, tl.program_id(0) * GROUP, ws.K_NORM, HEADS))
    q_norm = tl.load(ws.vector(Scales, tl.program_id(0) * GROUP, ws.Q_NORM, HEADS))
    q, k = load_tile(Q, at, h, 0, HEADS.K, HEADS.BK).T, load_tile(K, at, h, 0, HEADS.K, HEADS.BK).T
    DTYPE: tl.constexpr = k.dtype
    SUMS: tl.constexpr = tl.float32 if DTYPE == tl.float32 else tl.float16
    i, j = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    dq, dk = tl.zeros((HEADS.BK, 64), tl.float32), tl.zeros((HEADS.BK, 64), tl.float32)
    for member in range(GROUP):
        hv, record = h * GROUP + member, tl.program_id(0) * GROUP + member
        beta = tl.load(ws.vector(Scales, record, ws.BETA, HEADS))
        g = activate_gate(load_raw_gate(Gates, at, hv, 0, HEADS.BK, HEADS), ACT).to(SUMS).T
        dq_read, dk_read, dk_write = tl.zeros_like(dq), tl.zeros_like(dq), tl.zeros_like(dq)
        dp, da = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32)
        dbeta, d_decay = tl.zeros((64,), tl.float32), tl.zeros((HEADS.BK,), tl.float32)
        for row in tl.range(0, HEADS.VP, BV, num_stages=STAGES):
            do, r, u, s, ds, rv = _value_block((V, DO, R, Writes, States, DStates), at, hv, record, row, beta, BV, HEADS)
            dq_read, dk_read, dk_write = dot(s.T, do.T, dq_read), dot(s.T, r.T, dk_read), dot(ds.T, u, dk_write)
            dp, da = dot(do, u, dp), dot(r, u, da)
            dbeta += rv
            d_decay += tl.sum(s.to(tl.float32) * ds, 0)
            store_tile(R, at, hv, row, HEADS.V, r * beta[:, None])

        # Entry (j, i) of these multiplies token j's decayed q or k, for token i's gradient.
        dp = tl.where(i >= j, dp * (q_norm * scale)[:, None] * k_norm[None, :], 0.0)
        own = tl.sum(tl.where(i == j, dp, 0.0), 1)[None, :]
        dp = dp.to(DTYPE)
        dp += dp.T
        da = tl.where(i > j, da * -k_norm[:, None] * k_norm[None, :], 0.0)
        da = (da * beta[:, None]).to(DTYPE) + da.to(DTYPE).T

        decays = _decays(g, 0)
        dq_read *= decays * (q_norm * scale)[None, :]
        dk_read *= decays * -k_norm[None, :]
        by_beta = k * dk_read
        dbeta += tl.sum(by_beta, 0)
        dg = tl.broadcast_to((d_decay * ws.load_decay(Scales, record, HEADS).reshape(HEADS.BK))[:, None], dq.shape)
        dg = _to_gates(dg, q * dq_read + by_beta * beta[None, :], 0, DTYPE)
        dk_write *= _decays(g, 64) * k_norm[None, :]
        dg = _to_gates(dg, k * dk_write, 64, DTYPE)
        dq += dq_read + own * k
        dk += dk_read * beta[None, :] + dk_write + own * q

        for level in range(6):
            later, m_level = (j >> level) & 1 == 1, pairs_at(i, j, level)
            decays = _decays(g, anchor_at(j, level))
            mixed = tl.where(later, q, k)
            through_p = dot((mixed * decays).to(DTYPE), tl.where(m_level, dp, 0.0).to(DTYPE)) * decays
            dq += tl.where(later, through_p, 0.0)
            dk += tl.where(later, 0.0, through_p)
            through_a = dot((k * decays).to(DTYPE), tl.where(m_level, da, 0.0).to(DTYPE)) * decays
            dbeta += tl.sum(tl.where(later, k * through_a, 0.0), 0)
            through_a *= tl.where(later, beta[None, :], 1.0)
            dk += through_a
            dg = _to_gates(dg, mixed * through_p + k * through_a, anchor_at(i, level), DTYPE)
        _finish_head(Gates, Beta, DG, DBeta, Sums, at, hv, record, dg.T, dbeta, HEADS, ACT)
    _finish_keys(DQ, at, h, q, dq, q_norm, HEADS, ACT)
    _finish_keys(DK, at, h, k, dk, k_norm, HEADS, ACT)


def input_gradients(call: Prepared, scale: float, scanned: Scanned) -> Inputs:
    """All but the initial state's. Those of A_log and dt_bias are float32, and None without the gate's activation."""
    x, plan, heads = call.x, call.plan, call.plan.heads
    tiling = plan.gradient_tiling()
    dq, dk, dg, dbeta = (tensor.new_empty(tensor.shape) for tensor in (x.q, x.k, x.g, x.beta))
    sums = None
    if plan.activations.gate:
        sums = call.work.scales.new_zeros(plan.chunks, heads.HV, 2, heads.BK if heads.per_channel else 1)
    launch(
        kda_gradients if heads.per_channel else gdn_gradients,
        dq.device,
        (plan.chunks * heads.H,),
        *(call.tiled(tensor, heads.BK) for tensor in (x.q, x.k)),
        *(call.tiled(tensor, tiling.BV) for tensor in (x.v, scanned.d_o, scanned.r)),
        *(call.blocks(matrix, tiling.BV) for matrix in (scanned.writes, scanned.states, scanned.d_states)),
        *map(strided, (dq, dk, dg, dbeta)),
        sums,
        (strided(x.g), x.A_log, x.dt_bias),
        strided(x.beta),
        call.work.scales,
        call.tables.chunks,
        x.q.shape[1],
        scale,
        HEADS=heads,
        ACT=plan.activations,
        BV=tiling.BV,
        STAGES=tiling.stages,
        num_warps=tiling.warps,
        num_stages=1,
    )
    if sums is None:
        return Inputs(dq, dk, scanned.r, dg, dbeta)
    d_a_log, d_bias = sums.sum(0)[..., : heads.K].unbind(1)
    return Inputs(dq, dk, scanned.r, dg, dbeta, d_a_log.sum(1), d_bias)
