"""The portable kernel for all gradients but those of v and the initial state."""

import triton
import triton.language as tl

from .. import workspace as ws
from ..pieces import find_chunk
from ..tokens import load_scalars, load_tile, store_tile
from .activations import store_beta_gradient
from .gdn import gdn_head
from .kda import kda_head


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
    DQ,
    DK,
    DG,
    DBeta,
    Sums,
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
        store_beta_gradient(DBeta, at, hv, tl.arange(0, 64), load_scalars(Beta, at, hv), dbeta, ACT)
        tl.debug_barrier()  # other threads read the running sums next
    if ACT.l2norm or QSum[0].dtype != DQ[0].dtype:
        _through_norms((Q, K), (QSum, KSum), (DQ, DK), Scales, at, h, tl.program_id(0) * GROUP, HEADS, ACT)
