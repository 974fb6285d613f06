"""GDN's gradients, by the arithmetic of `gradients.gdn`. A group's sums stay in registers."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from ....hopper import MATRIX, VECTOR, in_every_warp, publish
from .. import workspace as ws
from ..gradients.activations import store_beta_gradient, through_gate
from ..gradients.gdn import frexp
from ..steps import gate_parameters
from ..tokens import load_scalars, store_scalars
from .copies import allocate, matrix, new_barrier
from .operands import keep, running_sum
from .persistent import (
    READERS,
    TOKENS,
    WIDE,
    WRITERS,
    half_sums,
    place_of,
    read,
    row_sums,
    start_loads,
    start_products,
    start_states,
    start_stores,
    start_values,
    through_norms,
)

_ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))


@gluon.jit
def _square():
    return gl.allocate_shared_memory(gl.bfloat16, [64, 64], MATRIX)


@gluon.jit
def _vector(vectors, WHICH: gl.constexpr, LAYOUT: gl.constexpr):
    return vectors.slice(64 * (WHICH - ws.BETA), 64).load(LAYOUT)


@gluon.jit
def _store_pairs(pairs, dp, da, vectors, scale):
    """Stores the writers' dP^T and dA^T, and the readers', which differ by beta's power of two."""
    writer = gl.arange(0, 64, WRITERS)
    fraction, power = frexp(_vector(vectors, ws.BETA, WRITERS))
    decay = gl.exp2(_vector(vectors, ws.GATE, READERS)[None, :] - _vector(vectors, ws.GATE, WRITERS)[:, None])
    decay *= (_vector(vectors, ws.K_NORM, WRITERS) * fraction)[:, None]
    dp = keep((dp * decay * (_vector(vectors, ws.Q_NORM, READERS) * scale)[None, :]).to(gl.bfloat16), "ge", writer)
    da = keep((da * decay * -_vector(vectors, ws.K_NORM, READERS)[None, :]).to(gl.bfloat16), "ge", writer + 1)
    power = power.to(gl.bfloat16)[:, None]
    pairs[0].store(dp)
    pairs[1].store(da)
    pairs[2].store(dp * power)
    pairs[3].store(da * power)


@gluon.jit(do_not_specialize=["T", "items"])
def gdn_gradients_sm90(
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
    DQ,
    DK,
    DG,
    DBeta,
    Sums,
    Chunks,
    T,
    items,
    scale,
    HEADS: gl.constexpr,
    ACT: gl.constexpr,
):
    GROUP: gl.constexpr = HEADS.HV // HEADS.H
    scanned = DO, DV, Errors, States, DStates
    values, states = (allocate(DO), allocate(DV), allocate(Errors)), (allocate(States), allocate(DStates))
    keys, results = (allocate(Q), allocate(K)), (allocate(DQ), allocate(DK))
    pairs = _square(), _square(), _square(), _square()
    vectors = gl.allocate_shared_memory(gl.float32, [256], VECTOR)  # a record's four from BETA on
    barriers = new_barrier(), new_barrier(), new_barrier()  # of the values, the states and the keys
    publish()

    item, phase, keys_phase = gl.program_id(0), 0, 0
    at = place_of(Chunks, item, items, T, HEADS)
    start_values(scanned, values, barriers[0], at, item % HEADS.H * GROUP, item * GROUP)
    start_states(scanned, states, barriers[1], at, item * GROUP)
    while tl.condition(at[2] > 0, disable_licm=True):
        start_loads((Q, K), keys, barriers[2], at, item % HEADS.H)
        following = item + gl.num_programs(0)
        after = place_of(Chunks, following, items, T, HEADS)
        dq_sum, dk_sum = gl.zeros([64, 128], gl.float32, WIDE), gl.zeros([64, 128], gl.float32, WIDE)
        for member in tl.range(GROUP, disable_licm=True):
            record = item * GROUP + member
            hv, o_token = record % HEADS.HV, gl.arange(0, 64, in_every_warp(8))
            loaded = gl.load(ws.vector(Scales, record, ws.BETA, HEADS, gl.arange(0, 256, _ONE_EACH)))
            total = gl.load(ws.vector(Scales, record, ws.GATE, HEADS, 63))
            raw_beta = load_scalars(Beta, at, hv, gl.arange(0, 64, TOKENS))
            rate, bias = gate_parameters(ALog, DtBias, hv, 0, HEADS)
            raw_gate = load_scalars(G, at, hv, o_token), rate, bias, o_token < at[2]
            products, by_decay = start_products(values, states, barriers, phase)
            by_decay = half_sums(by_decay) * gl.exp2(total)
            dp, da, dq, dk, dk_write = warpgroup_mma_wait(0, products)
            vectors.store(loaded)
            publish()
            more = member + 1 < GROUP
            next_at = gl.where(more, at[0], after[0]), gl.where(more, at[1], after[1]), gl.where(more, at[2], after[2])
            next_record = gl.where(more, record + 1, following * GROUP)
            start_values(scanned, values, barriers[0], next_at, next_record % HEADS.HV, next_record)
            start_states(scanned, states, barriers[1], next_at, next_record)
            phase ^= 1

            _store_pairs(pairs, dp, da, vectors, scale)
            gate, k_norm = _vector(vectors, ws.GATE, TOKENS), _vector(vectors, ws.K_NORM, TOKENS)
            fraction, power = frexp(_vector(vectors, ws.BETA, TOKENS))
            dq *= (gl.exp2(gate) * _vector(vectors, ws.Q_NORM, TOKENS) * scale)[:, None]
            dk *= (gl.exp2(gate) * -k_norm)[:, None]
            dk_write *= (gl.exp2(total - gate) * k_norm * fraction)[:, None]
            mbarrier.wait(barriers[2], keys_phase)
            q, k = matrix(keys[0]), matrix(keys[1])
            to_all = gl.sum(half_sums(read(k) * dk_write * power[:, None]) + by_decay)
            publish()
            dq = warpgroup_mma(pairs[2].permute((1, 0)), k, dq, is_async=True)
            dk = warpgroup_mma(pairs[3].permute((1, 0)), k, dk, is_async=True)
            dk_write = warpgroup_mma(pairs[1], k, warpgroup_mma(pairs[0], q, dk_write, is_async=True), is_async=True)
            dq, dk, dk_write = warpgroup_mma_wait(0, (dq, dk, dk_write))
            dq_sum += dq
            dk_sum += dk + dk_write * power[:, None]
            by_reading, by_writing = row_sums(read(q) * dq + read(k) * dk, read(k) * dk_write)

            from_here = gl.convert_layout(by_reading - by_writing * power, in_every_warp(8))
            dg = to_all + gl.sum(from_here, 0) - (running_sum(from_here) - from_here)
            store_scalars(DG, at, hv, through_gate(Sums, record, 0, raw_gate, dg, HEADS, ACT), o_token)
            store_beta_gradient(DBeta, at, hv, gl.arange(0, 64, TOKENS), raw_beta, by_writing / fraction, ACT)
        tma.store_wait(0)
        tl.debug_barrier()
        norms = _vector(vectors, ws.Q_NORM, TOKENS), _vector(vectors, ws.K_NORM, TOKENS)
        through_norms(keys, (dq_sum, dk_sum), norms, results, ACT)
        publish()
        start_stores((DQ, DK), results, at, item % HEADS.H)
        item, at, keys_phase = following, after, keys_phase ^ 1
    tma.store_wait(0)
