"""KDA's gradients, by the arithmetic of `gradients.kda`, for one value head to a qk head.

Shared memory is full: the levels' operands take the place of dO, dV and Z^T, and dq and dk that of q and k.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from ....hopper import hold, publish
from .. import levels
from .. import workspace as ws
from ..gradients.activations import store_beta_gradient, through_gate
from ..steps import activate_gate, gate_parameters, halves
from ..tokens import first_row, load_scalars
from .copies import allocate, matrix, new_barrier
from .operands import keep, narrow, product, tokens_before, tokens_from, widen
from .persistent import (
    CHANNELS,
    PAIRS,
    READERS,
    TOKENS,
    WIDE,
    WRITERS,
    half_sums,
    place_of,
    read,
    start_loads,
    start_products,
    start_states,
    start_stores,
    start_values,
    through_norms,
)

_LEFT = gl.constexpr(gl.DotOperandLayout(0, WIDE.value, 2))
_ROWS = gl.constexpr(gl.SliceLayout(1, _LEFT.value))


@gluon.jit
def _load_vector(Scales, record, WHICH: gl.constexpr, LAYOUT: gl.constexpr, HEADS: gl.constexpr):
    return gl.load(ws.vector(Scales, record, WHICH, HEADS, gl.arange(0, 64, LAYOUT)))


@gluon.jit
def _through_levels(sums, dp, da, q, k, gates, beta, operands):
    """`dp` and `da` are transposed, and each level leaves only the pairs within its blocks there.

    With its range, bfloat16 always ends by level 0."""
    dq, dk, dbeta, from_here = sums
    queries, readers, writers = operands
    level = gl.cast(levels.LEVELS - 1, gl.int32)
    while tl.condition(level >= 0, disable_licm=True):
        row = gl.arange(0, 64, _ROWS)
        anchor = (row >> level | 1) << level
        spans = tokens_before(row + 1, gl.float16, _LEFT) - tokens_before(anchor, gl.float16, _LEFT)
        from_anchor = product(spans, gates, WIDE)
        last = gl.max(gl.abs(from_anchor)) <= levels.WIDE_RANGE
        reads = (gl.arange(0, 64, TOKENS) >> level) & 1 == 1
        reading = gl.minimum(from_anchor, gl.where(last | reads, levels.WIDE_RANGE, float("-inf"))[:, None])
        writing = gl.minimum(-from_anchor, gl.where(last | ~reads, levels.WIDE_RANGE, float("-inf"))[:, None])
        reading, writing = narrow(gl.exp2(reading)), narrow(gl.exp2(writing))
        queries.store(q.load(WIDE) * reading)
        keys = k.load(WIDE)
        readers.store(keys * reading)
        writers.store(narrow(widen(keys * writing) * beta[:, None]))
        if level < levels.LEVELS - 1:
            block_end = (gl.arange(0, 64, WRITERS) | (2 << level) - 1) + 1
            dp.store(keep(dp.load(PAIRS), "lt", block_end))
            da.store(keep(da.load(PAIRS), "lt", block_end))
        publish()

        through = product(dp.permute((1, 0)), writers, WIDE)
        dq += through * widen(reading)
        from_here += through * read(queries)
        through = product(da.permute((1, 0)), writers, WIDE)
        dk += through * widen(reading)
        from_here += through * read(readers)
        through = warpgroup_mma(da, readers, product(dp, queries, WIDE, True), is_async=True)
        through = warpgroup_mma_wait(0, (through,))
        from_here -= through * read(writers)
        through *= widen(writing)
        dk += through * beta[:, None]
        dbeta += half_sums(through * read(k))
        publish()
        level = gl.where(last, -1, level - 1)
    return dq, dk, dbeta, from_here


@gluon.jit
def _raw_gate(tile, ALog, DtBias, at, hv, HEADS: gl.constexpr):
    rate, bias = gate_parameters(ALog, DtBias, hv, gl.arange(0, 128, CHANNELS)[None, :], HEADS)
    return matrix(tile).load(WIDE).to(gl.float32), rate, bias, (gl.arange(0, 64, TOKENS) < at[2])[:, None]


@gluon.jit(do_not_specialize=["T", "items"])
def kda_gradients_sm90(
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
    GATE_BYTES: gl.constexpr = 64 * 128 * (4 if G.dtype == gl.float32 else 2)
    scanned = DO, DV, Errors, States, DStates
    values, states = (allocate(DO), allocate(DV), allocate(Errors)), (allocate(States), allocate(DStates))
    keys = allocate(Q), allocate(K), allocate(G)
    barriers = new_barrier(), new_barrier(), new_barrier()  # of the values, the states and the keys
    publish()

    record, phase = gl.program_id(0), 0
    at = place_of(Chunks, record, items, T, HEADS)
    start_values(scanned, values, barriers[0], at, record % HEADS.H, record)
    start_states(scanned, states, barriers[1], at, record)
    while tl.condition(at[2] > 0, disable_licm=True):
        h, following = record % HEADS.H, record + gl.num_programs(0)
        start_loads((Q, K, G), keys, barriers[2], at, h, GATE_BYTES)
        after = place_of(Chunks, following, items, T, HEADS)
        o_token, o_key, row = gl.arange(0, 64, TOKENS), gl.arange(0, 128, CHANNELS), gl.arange(0, 64, _ROWS)
        beta, raw_beta = _load_vector(Scales, record, ws.BETA, TOKENS, HEADS), load_scalars(Beta, at, h, o_token)
        q_norm = _load_vector(Scales, record, ws.Q_NORM, TOKENS, HEADS)
        k_norm = _load_vector(Scales, record, ws.K_NORM, TOKENS, HEADS)
        q_readers = _load_vector(Scales, record, ws.Q_NORM, READERS, HEADS)
        k_readers = _load_vector(Scales, record, ws.K_NORM, READERS, HEADS)
        decay = gl.load(ws.decay_of(Scales, record, HEADS) + o_key)
        products, by_decay = start_products(values, states, barriers, phase)
        by_decay = narrow(by_decay * decay[None, :])
        dp, da, dq, dk, dk_write = warpgroup_mma_wait(0, products)
        publish()
        start_states(scanned, states, barriers[1], after, following)
        writer = gl.arange(0, 64, WRITERS)
        k_writers = gl.convert_layout(k_norm, WRITERS)[:, None]
        dp = keep((dp * (k_writers * scale) * q_readers[None, :]).to(gl.bfloat16), "ge", writer)
        da = keep((da * -k_writers * k_readers[None, :]).to(gl.bfloat16), "ge", writer + 1)
        dp, da = hold(dp), hold(da)

        mbarrier.wait(barriers[2], phase)
        q, k = matrix(keys[0]), matrix(keys[1])
        gates = activate_gate(_raw_gate(keys[2], ALog, DtBias, at, h, HEADS), ACT)
        gates = hold(gates.to(gl.float16))
        publish()
        # The decay's gradient belongs to every gate, so it joins both the sum before a token and the sum from it on.
        dk_write *= gl.exp2(product(tokens_from(row + 1, gl.float16, _LEFT), gates, WIDE)) * k_norm[:, None]
        by_writing = read(k) * dk_write
        dbeta = half_sums(by_writing)
        by_writing = hold((by_writing * beta[:, None] + widen(by_decay)).to(gl.bfloat16))
        reading = gl.exp2(product(tokens_before(row + 1, gl.float16, _LEFT), gates, WIDE))
        dq *= reading * (q_norm * scale)[:, None]
        dk *= reading * -k_norm[:, None]
        sums = dq, dk + dk_write * beta[:, None], dbeta, widen(by_decay) + read(q) * dq + read(k) * dk
        operands = matrix(values[0]), matrix(values[1]), values[2].permute((1, 0))
        dq, dk, dbeta, from_here = _through_levels(sums, dp, da, q, k, gates, beta, operands)
        start_values(scanned, values, barriers[0], after, following % HEADS.H, following)

        dbeta = gl.convert_layout(gl.sum(dbeta, 1), TOKENS)
        store_beta_gradient(DBeta, at, h, o_token, raw_beta, dbeta, ACT)
        through_norms(keys, (dq, dk), (q_norm, k_norm), keys, ACT)
        high, low = halves(from_here)
        high, low = hold(high), hold(low)
        publish()
        start_stores((DQ, DK), keys, at, h)
        onwards = tokens_from(row, gl.bfloat16, _LEFT)
        dg = product(tokens_before(row, gl.bfloat16, _LEFT), by_writing, WIDE)
        dg = warpgroup_mma(onwards, high, warpgroup_mma(onwards, low, dg))
        dg = through_gate(Sums, record, o_key, _raw_gate(keys[2], ALog, DtBias, at, h, HEADS), dg, HEADS, ACT)
        p_dg = first_row(DG, at, h) + o_token[:, None] * DG[3] + o_key[None, :]
        gl.store(p_dg, dg, (o_token < at[2])[:, None] & (o_key < HEADS.K)[None, :])
        tma.store_wait(0)
        publish()
        record, at, phase = following, after, phase ^ 1
