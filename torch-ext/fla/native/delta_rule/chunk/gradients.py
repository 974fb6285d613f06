"""The inputs' gradients, for all chunks at once, from what the two scans left.

With S the state before a chunk and dS the gradient of the one after it:

    d(q exp(G)) = dO S^T      d(k exp(G)) = -dV S^T      d(beta k exp(G_last - G)) = Z dS^T
    d(P beta) = dO Z^T        d(A beta) = -dV Z^T

A key both reads the state and writes to it, and beta scales only the writing. So beta's gradient is the key times its
gradient as a writer, taken before that is multiplied by beta.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...launch import launch
from ..activations import log_gate_slopes, write_strength_slope
from ..call import Inputs
from . import levels
from . import workspace as ws
from .pieces import find_chunk
from .scan import Prepared
from .steps import GATE_FLOOR, activate_gate, dot, load_raw_gate
from .tokens import load_scalars, load_tile, store_scalars, store_tile, strided


class Scanned(NamedTuple):
    d_o: torch.Tensor
    d_v: torch.Tensor
    errors: torch.Tensor
    states: torch.Tensor
    d_states: torch.Tensor


@triton.jit
def _value_rows(Scanned, head, row, BV: tl.constexpr, HEADS: tl.constexpr):
    """dO and dV as [64, BV], and Z^T. `head` is (the chunk's place, value head, record)."""
    at, hv, record = head
    do, dv = load_tile(Scanned[0], at, hv, row, HEADS.V, BV), load_tile(Scanned[1], at, hv, row, HEADS.V, BV)
    return do, dv, ws.load_block(Scanned[2], record * HEADS.VP + row, 0, BV, 64, 64)


@triton.jit
def _through_pairs(Scanned, head, BV: tl.constexpr, STAGES: tl.constexpr, HEADS: tl.constexpr):
    """dO Z^T and dV Z^T."""
    dp, da = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32)
    for row in tl.range(0, HEADS.VP, BV, num_stages=STAGES):
        do, dv, z = _value_rows(Scanned, head, row, BV, HEADS)
        dp, da = dot(do, z, dp), dot(dv, z, da)
    return dp, da


@triton.jit
def _through_states(
    Scanned, head, column, BV: tl.constexpr, KB: tl.constexpr, STAGES: tl.constexpr, HEADS: tl.constexpr
):
    """dO S^T, dV S^T, Z dS^T and the sum over values of S dS, for one block of key channels."""
    dq_read = tl.zeros((64, KB), tl.float32)
    dk_read, dk_write, d_decay = tl.zeros_like(dq_read), tl.zeros_like(dq_read), tl.zeros((KB,), tl.float32)
    for row in tl.range(0, HEADS.VP, BV, num_stages=STAGES):
        do, dv, z = _value_rows(Scanned, head, row, BV, HEADS)
        s = ws.load_block(Scanned[3], head[2] * HEADS.VP + row, column, BV, KB, HEADS.BK)
        ds = ws.load_block(Scanned[4], head[2] * HEADS.VP + row, column, BV, KB, HEADS.BK)
        dq_read, dk_read, dk_write = dot(do, s, dq_read), dot(dv, s, dk_read), dot(z.T, ds, dk_write)
        d_decay += tl.sum(s.to(tl.float32) * ds, 0)
    return dq_read, dk_read, dk_write, d_decay


@triton.jit
def _add_to_group(Sum, head, column, gradient, HEADS: tl.constexpr):
    """Adds a value head's share to the gradient of its q or k. Held in registers instead, the sums would spill."""
    GROUP: tl.constexpr = HEADS.HV // HEADS.H
    at, hv, _ = head
    if GROUP > 1:
        earlier = at[0], at[1], tl.where(hv % GROUP == 0, 0, at[2])
        gradient += load_tile(Sum, earlier, hv // GROUP, column, HEADS.K, gradient.shape[1])
    store_tile(Sum, at, hv // GROUP, column, HEADS.K, gradient.to(Sum[0].dtype.element_ty))


@triton.jit
def _store_gate_gradient(Gates, DG, Sums, head, column, dg, HEADS: tl.constexpr, ACT: tl.constexpr):
    """Sums gets the chunk's share of the gradients of A_log and dt_bias."""
    at, hv, record = head
    KB: tl.constexpr = dg.shape[-1]
    if ACT.gate:
        raw = load_raw_gate(Gates, at, hv, column, KB, HEADS)
        by_g, by_a_log = log_gate_slopes(raw[0], raw[1], raw[2], ACT.lower_bound)
        live = raw[3] & (activate_gate(raw, ACT) != GATE_FLOOR)
        WIDTH: tl.constexpr = HEADS.BK if HEADS.per_channel else 1
        p_sums = Sums + tl.cast(record, tl.int64) * (2 * WIDTH)
        if HEADS.per_channel:
            p_sums += column + tl.arange(0, KB)
        tl.store(p_sums, tl.sum(tl.where(live, dg * by_a_log, 0.0), 0))
        dg = tl.where(live, dg * by_g, 0.0)
        tl.store(p_sums + WIDTH, tl.sum(dg, 0))
    if HEADS.per_channel:
        store_tile(DG, at, hv, column, HEADS.K, dg)
    else:
        store_scalars(DG, at, hv, dg)


@triton.jit
def _gdn_head(
    Q,
    K,
    Gates,
    Scanned,
    Scales,
    Out,
    head,
    scale,
    HEADS: tl.constexpr,
    ACT: tl.constexpr,
    BV: tl.constexpr,
    KB: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Returns beta's gradient."""
    at, hv, record = head
    h, i, j = hv // (HEADS.HV // HEADS.H), tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    beta = tl.load(ws.vector(Scales, record, ws.BETA, HEADS))
    gate = tl.load(ws.vector(Scales, record, ws.GATE, HEADS))
    k_norm = tl.load(ws.vector(Scales, record, ws.K_NORM, HEADS))
    q_norm = tl.load(ws.vector(Scales, record, ws.Q_NORM, HEADS)) * scale
    dp, da = _through_pairs(Scanned, head, BV, STAGES, HEADS)
    decay = tl.exp2(tl.where(i >= j, gate[:, None] - gate[None, :], float("-inf"))) * k_norm[None, :]
    dp *= decay * q_norm[:, None]
    da = tl.where(i > j, da * decay * -k_norm[:, None], 0.0)
    qk, kk = tl.zeros_like(dp), tl.zeros_like(dp)
    for column in tl.static_range(0, tl.constexpr(HEADS.K), KB):
        keys = load_tile(K, at, h, column, HEADS.K, KB)
        qk, kk = dot(load_tile(Q, at, h, column, HEADS.K, KB), keys.T, qk), dot(keys, keys.T, kk)
    # A pair's share goes to the gates between its tokens. It is added at one end and taken off at the other, in
    # float32 both times, so that it cancels.
    by_pair = dp * qk + da * kk
    dbeta = tl.sum(by_pair, 0)
    from_here = tl.sum(by_pair * beta[None, :], 1) - dbeta * beta
    dp, da = (dp * beta[None, :]).to(keys.dtype), (da * beta[None, :]).to(keys.dtype)

    total = tl.sum(tl.where(tl.arange(0, 64) == 63, gate, 0.0))
    by_writing, by_decay = tl.zeros_like(gate), tl.zeros((KB,), tl.float32)
    for column in range(0, HEADS.K, KB):
        dq, dk, dk_write, d_decay = _through_states(Scanned, head, column, BV, KB, STAGES, HEADS)
        q, k = load_tile(Q, at, h, column, HEADS.K, KB), load_tile(K, at, h, column, HEADS.K, KB)
        dq *= (tl.exp2(gate) * q_norm)[:, None]
        dk *= (tl.exp2(gate) * -k_norm)[:, None]
        dk_write *= (tl.exp2(total - gate) * k_norm)[:, None]
        from_here += tl.sum(q * dq + k * dk, 1)
        by_writing += tl.sum(k * dk_write, 1)
        by_decay += d_decay
        dk = dot(da.T, k, dot(da, k, dot(dp.T, q, dk + dk_write * beta[:, None])))
        _add_to_group(Out[0], head, column, dot(dp, k, dq), HEADS)
        _add_to_group(Out[1], head, column, dk, HEADS)
    dg = tl.sum(tl.where(j >= i, from_here[None, :], (by_writing * beta)[None, :]), 1)
    _store_gate_gradient(Gates, Out[2], Out[3], head, 0, dg + tl.sum(by_decay) * tl.exp2(total), HEADS, ACT)
    return dbeta + by_writing


@triton.jit
def _kda_head(
    Summing,
    Levels,
    Q,
    K,
    Gates,
    Scanned,
    Scales,
    Out,
    head,
    scale,
    HEADS: tl.constexpr,
    ACT: tl.constexpr,
    BV: tl.constexpr,
    KB: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Returns beta's gradient. It follows `prepare_kda` through the levels. At each, a key reads in all
    its pairs or writes in all, so one product with dA and its mirror image serves both roles.

    Summing and Levels are the same table, in the gates' type and in the keys'."""
    at, hv, record = head
    DTYPE: tl.constexpr = K[0].dtype.element_ty
    h, i, j = hv // (HEADS.HV // HEADS.H), tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    beta = tl.load(ws.vector(Scales, record, ws.BETA, HEADS))
    k_norm = tl.load(ws.vector(Scales, record, ws.K_NORM, HEADS))
    q_norm = tl.load(ws.vector(Scales, record, ws.Q_NORM, HEADS)) * scale
    dp, da = _through_pairs(Scanned, head, BV, STAGES, HEADS)
    dp *= q_norm[:, None] * k_norm[None, :]
    da *= -k_norm[:, None] * k_norm[None, :]
    own = tl.sum(tl.where(i == j, dp, 0.0), 1)
    dp_reader, dp_writer = (dp * beta[None, :]).to(DTYPE), dp.to(DTYPE).T
    da = tl.where(i > j, (da * beta[None, :]).to(DTYPE), da.to(DTYPE).T)

    dbeta = tl.zeros_like(beta)
    for column in range(0, HEADS.K, KB):
        dq, dk, dk_write, d_decay = _through_states(Scanned, head, column, BV, KB, STAGES, HEADS)
        g = activate_gate(load_raw_gate(Gates, at, hv, column, KB, HEADS), ACT).to(Summing.dtype.element_ty)
        q, k = load_tile(Q, at, h, column, HEADS.K, KB), load_tile(K, at, h, column, HEADS.K, KB)
        decays = tl.exp2(dot(levels.spans(Summing, levels.FROM_START), g))
        dq *= decays * q_norm[:, None]
        dk *= decays * -k_norm[:, None]
        d_decay *= tl.load(ws.decay_of(Scales, record, HEADS) + column + tl.arange(0, KB))
        dg = tl.broadcast_to(d_decay[None, :], dq.shape)
        dg = dot(levels.spans(Levels, levels.FROM_START).T, (q * dq + k * dk).to(DTYPE), dg)
        dk_write *= tl.exp2(dot(levels.spans(Summing, levels.TO_END), g)) * k_norm[:, None]
        dg = dot(levels.spans(Levels, levels.TO_END).T, (k * dk_write * beta[:, None]).to(DTYPE), dg)
        dk_write += own[:, None] * q
        dbeta += tl.sum(k * dk_write, 1)
        dq += (own * beta)[:, None] * k
        dk += dk_write * beta[:, None]
        for level in tl.range(levels.LEVELS, num_stages=STAGES, disable_licm=True):
            reads = (tl.arange(0, 64) >> level) & 1 == 1
            weight = tl.where(reads, 1.0, beta)[:, None]
            m_reader, m_writer = levels.pairs(Levels, level, True), levels.pairs(Levels, level, False)
            decays = tl.exp2(dot(levels.spans(Summing, level), g))
            q_decayed, k_decayed = (q * decays).to(DTYPE), (k * decays).to(DTYPE)
            to_q = dot(dp_reader * m_reader, k_decayed) * decays
            to_k = dot(da * (m_reader + m_writer), k_decayed, dot(dp_writer * m_writer, q_decayed)) * decays
            dq += to_q
            dk += to_k * weight
            by_key = k * to_k
            dbeta += tl.where(reads, 0.0, tl.sum(by_key, 1))
            dg = dot(levels.spans(Levels, level).T, (q * to_q + by_key * weight).to(DTYPE), dg)
        _add_to_group(Out[0], head, column, dq, HEADS)
        _add_to_group(Out[1], head, column, dk, HEADS)
        _store_gate_gradient(Gates, Out[2], Out[3], head, column, dg, HEADS, ACT)
    return dbeta


@triton.jit
def _through_norm(X, Sum, DX, Norm, at, h, HEADS: tl.constexpr, ACT: tl.constexpr):
    """Stores the gradient of raw q or k, given the one that holds their norms constant."""
    dx = load_tile(Sum, at, h, 0, HEADS.K, HEADS.BK).to(tl.float32)
    if ACT.l2norm:
        x, norm = load_tile(X, at, h, 0, HEADS.K, HEADS.BK), tl.load(Norm)
        dx -= x * (tl.sum(x * dx, 1) * norm * norm)[:, None]
    store_tile(DX, at, h, 0, HEADS.K, dx)


@triton.jit(do_not_specialize=["T"])
def gradients(
    DO,
    DV,
    Errors,
    States,
    DStates,
    Q,
    K,
    G,
    ALog,
    DtBias,
    Beta,
    Scales,
    Summing,
    Levels,
    QSum,
    KSum,
    DG,
    Sums,
    DQ,
    DK,
    DBeta,
    Chunks,
    T,
    scale,
    HEADS: tl.constexpr,
    ACT: tl.constexpr,
    BV: tl.constexpr,
    KB: tl.constexpr,
    STAGES: tl.constexpr,
):
    """One program for each chunk and qk head. QSum and KSum, which sum over its value heads, may be DQ and DK."""
    GROUP: tl.constexpr = HEADS.HV // HEADS.H
    at, h = find_chunk(Chunks, tl.program_id(0) // HEADS.H, T), tl.program_id(0) % HEADS.H
    if at[2] <= 0:
        return
    # Bundled only here: Triton 3.6 loses the constants of a nested tuple among a kernel's arguments.
    scanned, gates, out = (DO, DV, Errors, States, DStates), (G, ALog, DtBias), (QSum, KSum, DG, Sums)
    for member in tl.range(GROUP, disable_licm=True):
        hv = h * GROUP + member
        head = at, hv, tl.program_id(0) * GROUP + member
        if HEADS.per_channel:
            dbeta = _kda_head(
                Summing, Levels, Q, K, gates, scanned, Scales, out, head, scale, HEADS, ACT, BV, KB, STAGES
            )
        else:
            dbeta = _gdn_head(Q, K, gates, scanned, Scales, out, head, scale, HEADS, ACT, BV, KB, STAGES)
        if ACT.beta_sigmoid != 0:
            dbeta *= write_strength_slope(load_scalars(Beta, at, hv), ACT.beta_sigmoid)
        store_scalars(DBeta, at, hv, dbeta)
        tl.debug_barrier()  # other threads read the running sums next
    if ACT.l2norm or QSum[0].dtype != DQ[0].dtype:
        _through_norm(Q, QSum, DQ, ws.vector(Scales, tl.program_id(0) * GROUP, ws.Q_NORM, HEADS), at, h, HEADS, ACT)
        _through_norm(K, KSum, DK, ws.vector(Scales, tl.program_id(0) * GROUP, ws.K_NORM, HEADS), at, h, HEADS, ACT)


def input_gradients(call: Prepared, scale: float, scanned: Scanned) -> Inputs:
    """All but the initial state's. Those of A_log and dt_bias are float32, and None without the gate's activation."""
    x, plan, heads = call.x, call.plan, call.plan.heads
    tiling, summing = plan.gradient_tiling(), call.work.levels
    # Key channels at a time. KDA spills with more than 32, but for Hopper Triton 3.6's ptxas has miscompiled float32
    # products of that width.
    narrow = heads.per_channel and not (plan.dtype == torch.float32 and plan.hardware.capability == 90)
    keys = 32 if narrow else 64
    dq, dk, dg, dbeta = (tensor.new_empty(tensor.shape) for tensor in (x.q, x.k, x.g, x.beta))
    running = dq, dk
    if heads.HV > 4 * heads.H and plan.dtype != torch.float32:  # too many roundings for 16 bits
        running = torch.empty_like(dq, dtype=torch.float32), torch.empty_like(dk, dtype=torch.float32)
    sums = None
    if plan.activations.gate:
        sums = call.work.scales.new_zeros(plan.chunks, heads.HV, 2, heads.BK if heads.per_channel else 1)
    launch(
        gradients,
        dq.device,
        (plan.chunks * heads.H,),
        call.tiled(scanned.d_o, tiling.BV),
        call.tiled(scanned.d_v, tiling.BV),
        call.blocks(scanned.errors, tiling.BV),
        call.blocks(scanned.states, tiling.BV, keys),
        call.blocks(scanned.d_states, tiling.BV, keys),
        strided(x.q),
        strided(x.k),
        strided(x.g),
        x.A_log,
        x.dt_bias,
        strided(x.beta),
        call.work.scales,
        summing,
        summing if summing is None or summing.dtype == plan.dtype else levels.make_table(dq, plan.dtype),
        *map(strided, (*running, dg)),
        sums,
        *map(strided, (dq, dk, dbeta)),
        call.tables.chunks,
        x.q.shape[1],
        scale,
        HEADS=heads,
        ACT=plan.activations,
        BV=tiling.BV,
        KB=keys,
        STAGES=tiling.stages,
        num_warps=tiling.warps,
        num_stages=1,
    )
    if sums is None:
        return Inputs(dq, dk, scanned.d_v, dg, dbeta)
    d_a_log, d_bias = sums.sum(0)[..., : heads.K].unbind(1)
    return Inputs(dq, dk, scanned.d_v, dg, dbeta, d_a_log.sum(1), d_bias)
