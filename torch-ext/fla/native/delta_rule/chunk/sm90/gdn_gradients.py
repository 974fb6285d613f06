"""GDN's gradients, by the arithmetic of `portable/gdn_gradients.py`. A group's sums stay in registers."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from ....device.dependent_launch import wait_for_previous_kernel
from ....device.hopper import fence_and_sync
from ....device.operands import MATRIX, VECTOR, in_every_warp, mask_columns, rounded, to_float32
from ..common import records
from ..common.places import CHUNK, Head
from ..common.raw_gradients import frexp, gdn_beta_gradient, store_beta_gradient
from ..common.states import Scanned
from ..common.steps import RawGate, gate_parameters
from ..common.tokens import load_scalars
from ..gluon.gradient_steps import choose_place, load_vectors, place_of, store_gate_gradient, vector
from .copies import HEAD, allocate, matrix, new_barrier
from .persistent import (
    READERS,
    TOKENS,
    WIDE,
    WRITERS,
    Barriers,
    half_diagonals,
    half_sums,
    read,
    start_loads,
    start_products,
    start_states,
    start_stores,
    start_values,
    through_norms,
)

_EACH = gl.constexpr(in_every_warp(8))
# The sums over the channels that the two warp groups exchange.
_BY_QUERY, _BY_READING, _BY_WRITING, _TO_ALL = map(gl.constexpr, range(4))


@gluon.jit
def _offer(exchange, sums):
    """The four, each as `half_sums` leaves it."""
    joined = gl.join(gl.join(sums[0], sums[1]), gl.join(sums[2], sums[3]))
    exchange.store(joined.permute((3, 2, 1, 0)).reshape([8 * CHUNK]))
    tl.debug_barrier()


@gluon.jit
def _total(exchange, WHICH: gl.constexpr, LAYOUT: gl.constexpr):
    first, second = exchange.slice(2 * CHUNK * WHICH, CHUNK), exchange.slice(2 * CHUNK * WHICH + CHUNK, CHUNK)
    return first.load(LAYOUT) + second.load(LAYOUT)


@gluon.jit
def _widened(x):
    return x if x.dtype == gl.float32 else to_float32(x)


@gluon.jit
def _added(sums, x):
    total = _widened(sums) + x
    return total if sums.dtype == gl.float32 else rounded(total, sums.dtype)


@gluon.jit
def _square(K):
    return gl.allocate_shared_memory(K.dtype, [CHUNK, CHUNK], MATRIX)


@gluon.jit
def _store_pairs(pairs, dp, da, vectors, scale):
    """Stores the writers' dP^T and dA^T, and the readers', which differ by beta's power of two."""
    DTYPE: gl.constexpr = pairs[0].dtype
    writer = gl.arange(0, CHUNK, WRITERS)
    fraction, power = frexp(vector(vectors, records.BETA, WRITERS))
    decay = gl.exp2(vector(vectors, records.GATE, READERS)[None, :] - vector(vectors, records.GATE, WRITERS)[:, None])
    decay *= (vector(vectors, records.K_NORM, WRITERS) * fraction)[:, None]
    dp = mask_columns(
        (dp * decay * (vector(vectors, records.Q_NORM, READERS) * scale)[None, :]).to(DTYPE), "ge", writer
    )
    da = mask_columns((da * decay * -vector(vectors, records.K_NORM, READERS)[None, :]).to(DTYPE), "ge", writer + 1)
    power = power.to(DTYPE)[:, None]
    pairs[0].store(dp)
    pairs[1].store(da)
    pairs[2].store(dp * power)
    pairs[3].store(da * power)


@gluon.jit(do_not_specialize=["n_tokens", "items"])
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
    n_tokens,
    items,
    scale,
    HEADS: gl.constexpr,
    ACT: gl.constexpr,
):
    """Grid: at most one program of eight warps for each SM, which take turns at the `items`.

    The arguments are those of the portable `gradients`, with descriptors for the tensors that have channels. `Barriers`
    lists its mbarriers.
    """
    GROUP: gl.constexpr = HEADS.HV // HEADS.H
    SUMS: gl.constexpr = K.dtype if GROUP <= 4 else gl.float32  # More would be too many roundings for 16 bits.
    scanned = Scanned(DO, DV, Errors, States, DStates)
    values, states = (allocate(DO), allocate(DV), allocate(Errors)), (allocate(States), allocate(DStates))
    keys, results = (allocate(Q), allocate(K)), (allocate(DQ), allocate(DK))
    pairs = _square(K), _square(K), _square(K), _square(K)
    vectors = gl.allocate_shared_memory(gl.float32, [256], VECTOR)  # a record's four from BETA on
    exchange = gl.allocate_shared_memory(gl.float32, [8 * CHUNK], VECTOR)
    z_times_dv = gl.allocate_shared_memory(gl.float32, [2 * CHUNK], VECTOR)  # Each warp group's part.
    barriers = Barriers(new_barrier(), new_barrier(), new_barrier())
    fence_and_sync()
    wait_for_previous_kernel(True)

    item, phase, keys_phase = gl.program_id(0), 0, 0
    at = place_of(Chunks, item, items, n_tokens, HEADS)
    start_values(scanned, values, barriers.errors, at, item % HEADS.H * GROUP, item * GROUP)
    start_states(scanned, states, barriers.states, at, item * GROUP)
    while tl.condition(at.left > 0, disable_licm=True):
        start_loads((Q, K), keys, barriers.inputs, at, item % HEADS.H)
        following = item + gl.num_programs(0)
        after = place_of(Chunks, following, items, n_tokens, HEADS)
        dq_sum, dk_sum = gl.zeros([CHUNK, HEAD], SUMS, WIDE), gl.zeros([CHUNK, HEAD], SUMS, WIDE)
        along_q, along_k = gl.zeros([CHUNK], gl.float32, TOKENS), gl.zeros([CHUNK], gl.float32, TOKENS)
        for member in tl.range(GROUP, disable_licm=True):
            record = item * GROUP + member
            hv, o_token = record % HEADS.HV, gl.arange(0, CHUNK, _EACH)
            loaded = load_vectors(Scales, record, HEADS)
            total = gl.load(records.vector(Scales, record, records.GATE, HEADS, CHUNK - 1))
            raw_beta = load_scalars(Beta, at, hv, o_token)
            rate, bias = gate_parameters(ALog, DtBias, hv, 0, HEADS)
            raw_gate = RawGate(load_scalars(G, at, hv, o_token), rate, bias, o_token < at.left)
            products, by_decay = start_products(values, states, barriers, phase)
            by_decay = half_sums(by_decay) * gl.exp2(total)
            dp, da, dq, dk, dk_write = warpgroup_mma_wait(0, products)
            vectors.store(loaded)
            fence_and_sync()
            more = member + 1 < GROUP
            next_at = choose_place(more, at, after)
            next_record = gl.where(more, record + 1, following * GROUP)
            start_values(scanned, values, barriers.errors, next_at, next_record % HEADS.HV, next_record)
            start_states(scanned, states, barriers.states, next_at, next_record)
            phase ^= 1

            if K.dtype == gl.bfloat16:
                z_times_dv.store(half_diagonals(da).permute((1, 0)).reshape([2 * CHUNK]))
            _store_pairs(pairs, dp, da, vectors, scale)
            gate, k_norm = vector(vectors, records.GATE, TOKENS), vector(vectors, records.K_NORM, TOKENS)
            fraction, power = frexp(vector(vectors, records.BETA, TOKENS))
            dq *= (gl.exp2(gate) * vector(vectors, records.Q_NORM, TOKENS) * scale)[:, None]
            dk *= (gl.exp2(gate) * -k_norm)[:, None]
            dk_write *= (gl.exp2(total - gate) * k_norm * fraction)[:, None]
            mbarrier.wait(barriers.inputs, keys_phase)
            q, k = matrix(keys[0]), matrix(keys[1])
            to_all = half_sums(read(k) * dk_write * power[:, None]) + by_decay
            fence_and_sync()
            dq = warpgroup_mma(pairs[2].permute((1, 0)), k, dq, is_async=True)
            dk = warpgroup_mma(pairs[3].permute((1, 0)), k, dk, is_async=True)
            dk_write = warpgroup_mma(pairs[1], k, warpgroup_mma(pairs[0], q, dk_write, is_async=True), is_async=True)
            dq, dk, dk_write = warpgroup_mma_wait(0, (dq, dk, dk_write))
            dq_sum, by_query = _added(dq_sum, dq), half_sums(read(q) * dq)
            dk_sum, k_rows = _added(dk_sum, dk + dk_write * power[:, None]), read(k)
            _offer(exchange, (by_query, half_sums(k_rows * dk), half_sums(k_rows * dk_write), to_all))

            along_q += _total(exchange, _BY_QUERY, TOKENS)
            along_k += _total(exchange, _BY_READING, TOKENS) + _total(exchange, _BY_WRITING, TOKENS) * power
            beta = vector(vectors, records.BETA, _EACH)
            fraction, power = frexp(beta)
            by_writing, to_all = _total(exchange, _BY_WRITING, _EACH), gl.sum(_total(exchange, _TO_ALL, _EACH), 0)
            from_here = _total(exchange, _BY_QUERY, _EACH) + _total(exchange, _BY_READING, _EACH) - by_writing * power
            store_gate_gradient(DG, Sums, Head(at, hv, record), raw_gate, from_here, to_all, HEADS, ACT)
            if K.dtype == gl.bfloat16:
                dbeta = gdn_beta_gradient(by_writing, fraction, _total(z_times_dv, 0, _EACH), beta, total, at)
            else:
                dbeta = by_writing / fraction
            store_beta_gradient(DBeta, at, hv, o_token, raw_beta, dbeta, ACT)
        tma.store_wait(0)
        tl.debug_barrier()
        norms = vector(vectors, records.Q_NORM, TOKENS), vector(vectors, records.K_NORM, TOKENS)
        through_norms(keys, (_widened(dq_sum), _widened(dk_sum)), (along_q, along_k), norms, results, ACT)
        fence_and_sync()
        start_stores((DQ, DK), results, at, item % HEADS.H)
        item, at, keys_phase = following, after, keys_phase ^ 1
    tma.store_wait(0)
