"""The kernel that finds all gradients but those of v and the initial state, and its launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ....launch import launch
from ...activations import write_strength_slope
from ...call import Inputs
from .. import workspace as ws
from ..pieces import find_chunk
from ..scan import Prepared
from ..tokens import load_scalars, load_tile, store_scalars, store_tile, strided
from .gdn import gdn_head
from .kda import kda_head


class Scanned(NamedTuple):
    d_o: torch.Tensor
    d_v: torch.Tensor
    errors: torch.Tensor
    states: torch.Tensor
    d_states: torch.Tensor


@triton.jit
def _through_norms(Raw, Sums, Gradients, Scales, at, h, record, HEADS: tl.constexpr, ACT: tl.constexpr):
    """Stores the gradients of raw q and k, given those that hold their norms constant."""
    loaded = ()
    for n in tl.static_range(2):
        norm = tl.load(ws.vector(Scales, record, ws.Q_NORM if n == 0 else ws.K_NORM, HEADS))
        loaded += (
            (load_tile(Raw[n], at, h, 0, HEADS.K, HEADS.BK), load_tile(Sums[n], at, h, 0, HEADS.K, HEADS.BK), norm),
        )
    for n in tl.static_range(2):
        x, dx, norm = loaded[n]
        if ACT.l2norm:
            dx -= x * (tl.sum(x * dx.to(tl.float32), 1) * norm * norm)[:, None]
        store_tile(Gradients[n], at, h, 0, HEADS.K, dx)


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
            dbeta = kda_head(Levels, Q, K, gates, scanned, Scales, out, head, scale, HEADS, ACT, BV, KB)
        else:
            dbeta = gdn_head(Q, K, gates, scanned, Scales, out, head, scale, HEADS, ACT, BV, KB)
        if ACT.beta_sigmoid != 0:
            dbeta *= write_strength_slope(load_scalars(Beta, at, hv), ACT.beta_sigmoid)
        store_scalars(DBeta, at, hv, dbeta)
        tl.debug_barrier()  # other threads read the running sums next
    if ACT.l2norm or QSum[0].dtype != DQ[0].dtype:
        _through_norms((Q, K), (QSum, KSum), (DQ, DK), Scales, at, h, tl.program_id(0) * GROUP, HEADS, ACT)


def input_gradients(call: Prepared, scale: float, scanned: Scanned) -> Inputs:
    """All but the initial state's. Those of A_log and dt_bias are float32, and None without the gate's activation."""
    x, plan, heads = call.x, call.plan, call.plan.heads
    values, keys = plan.gradient_blocks()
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
        strided(scanned.d_o),
        strided(scanned.d_v),
        *scanned[2:],
        strided(x.q),
        strided(x.k),
        strided(x.g),
        x.A_log,
        x.dt_bias,
        strided(x.beta),
        call.work.scales,
        call.work.levels,
        *map(strided, (*running, dg)),
        sums,
        *map(strided, (dq, dk, dbeta)),
        call.tables.chunks,
        x.q.shape[1],
        scale,
        HEADS=heads,
        ACT=plan.activations,
        BV=values,
        KB=keys,
        num_stages=1,
    )
    if sums is None:
        return Inputs(dq, dk, scanned.d_v, dg, dbeta)
    d_a_log, d_bias = sums.sum(0)[..., : heads.K].unbind(1)
    return Inputs(dq, dk, scanned.d_v, dg, dbeta, d_a_log.sum(1), d_bias)
