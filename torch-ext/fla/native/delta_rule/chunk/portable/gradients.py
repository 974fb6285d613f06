"""The inputs' gradients, for all chunks at once, from what the two scans left.

With S the state before a chunk and dS the gradient of the one after it:

    d(q exp(G)) = dO S^T      d(k exp(G)) = -dV S^T      d(beta k exp(G_last - G)) = Z dS^T
    d(P beta) = dO Z^T        d(A beta) = -dV Z^T

A key both reads the state and writes to it, and beta scales only the writing. So beta's gradient is the key times its
gradient as a writer, taken before that is multiplied by beta.

A pair of tokens owes its share of the gates' gradient to the gates between them: it is added at the reader, taken off
at the writer, and summed from the chunk's end. Both ends use the same rounded operands, so that they cancel. A
remainder would reach every earlier gate, and add up in the gradient of dt_bias.
"""

import triton
import triton.language as tl

from ..common import records
from ..common.places import CHUNK, Head, find_chunk
from ..common.raw_gradients import store_beta_gradient
from ..common.states import Scanned
from ..common.steps import Gates
from ..common.tokens import load_scalars, load_tile, store_tile
from .gdn_gradients import gdn_head
from .gradient_steps import Outputs
from .kda_gradients import kda_head


@triton.jit
def _through_norms(Raw, Sums, Gradients, Scales, at, h, record, HEADS: tl.constexpr, ACT: tl.constexpr):
    """Stores the gradients of raw q and k, given those that hold their norms constant."""
    loaded = ()
    for n in tl.static_range(2):
        norm = tl.load(records.vector(Scales, record, records.Q_NORM if n == 0 else records.K_NORM, HEADS))
        loaded += (
            (
                load_tile(Raw[n], at, h, 0, HEADS.key_size, HEADS.padded_key_size),
                load_tile(Sums[n], at, h, 0, HEADS.key_size, HEADS.padded_key_size),
                norm,
            ),
        )
    for n in tl.static_range(2):
        x, dx, norm = loaded[n]
        if ACT.l2norm:
            dx -= x * (tl.sum(x * dx.to(tl.float32), 1) * norm * norm)[:, None]
        store_tile(Gradients[n], at, h, 0, HEADS.key_size, dx)


@triton.jit(do_not_specialize=["n_tokens"])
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
    n_tokens,
    scale,
    HEADS: tl.constexpr,
    ACT: tl.constexpr,
    BV: tl.constexpr,
    KB: tl.constexpr,
):
    """Grid: one program for each chunk and qk head, which goes through that head's value heads.

    The first five arguments are a `Scanned`. The inputs and their gradients are by token. QSum and KSum, which sum over
    the value heads, may be DQ and DK. Sums is [chunks, HV, 2, 1 or padded K], for the gradients of A_log and dt_bias.
    """
    GROUP: tl.constexpr = HEADS.HV // HEADS.H
    at, h = find_chunk(Chunks, tl.program_id(0) // HEADS.H, n_tokens), tl.program_id(0) % HEADS.H
    if at.left <= 0:
        return
    # Bundled only here: Triton 3.6 loses the constants of a nested tuple among a kernel's arguments.
    scanned, gates, out = (
        Scanned(DO, DV, Errors, States, DStates),
        Gates(G, ALog, DtBias),
        Outputs(QSum, KSum, DG, Sums),
    )
    for member in tl.range(GROUP, disable_licm=True):
        hv = h * GROUP + member
        head = Head(at, hv, tl.program_id(0) * GROUP + member)
        if HEADS.per_channel:
            dbeta = kda_head(Levels, Q, K, gates, scanned, Scales, out, head, scale, HEADS, ACT, BV, KB)
        else:
            dbeta = gdn_head(Q, K, gates, scanned, Scales, out, head, scale, HEADS, ACT, BV, KB)
        store_beta_gradient(DBeta, at, hv, tl.arange(0, CHUNK), load_scalars(Beta, at, hv), dbeta, ACT)
        tl.debug_barrier()  # other threads read the running sums next
    if ACT.l2norm or QSum.base.dtype != DQ.base.dtype:
        _through_norms((Q, K), (QSum, KSum), (DQ, DK), Scales, at, h, tl.program_id(0) * GROUP, HEADS, ACT)
