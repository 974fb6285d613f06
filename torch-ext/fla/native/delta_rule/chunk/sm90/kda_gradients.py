"""KDA's gradients, by the portable kernel's arithmetic. DQ and DK have a head for each value head.

Shared memory is full: the levels' operands take the place of dO, dV and Z^T, and dq and dk that of q and k.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from ....device.dependent_launch import wait_for_previous_kernel
from ....device.hopper import fence_and_sync, product
from ....device.operands import (
    VECTOR,
    in_every_warp,
    mask_columns,
    rounded,
    to_16_bits,
    to_float32,
    to_shared,
    tokens_before,
    tokens_from,
)
from ..common import levels, records
from ..common.places import CHUNK
from ..common.raw_gradients import is_found_from_values, store_beta_gradient, through_gate
from ..common.states import Scanned
from ..common.steps import RawGate, activate_gate, gate_parameters, halves
from ..common.tokens import first_row, load_scalars
from ..gluon.gradient_steps import load_vectors, place_of, row_sums, vector
from .copies import HEAD, allocate, load_chunk, matrix, new_barrier
from .persistent import (
    CHANNELS,
    PAIRS,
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

_LEFT = gl.constexpr(gl.DotOperandLayout(0, WIDE.value, 2))
_ROWS = gl.constexpr(gl.SliceLayout(1, _LEFT.value))
_EACH = gl.constexpr(in_every_warp(8))
_SPREAD = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))


@gluon.jit
def _norms(vectors):
    return vector(vectors, records.Q_NORM, TOKENS), vector(vectors, records.K_NORM, TOKENS)


@gluon.jit
def _through_levels(sums, dp, da, q, k, gates, beta, operands):
    """`dp` and `da` are transposed, and each level leaves only the pairs within its blocks there.

    With its range, bfloat16 always ends by level 0. Below that, in float16, a token is its own anchor."""
    dq, dk, dbeta, from_here = sums
    queries, readers, writers = operands
    HALF: gl.constexpr = q.dtype == gl.float16
    RANGE: gl.constexpr = levels.NARROW_RANGE if HALF else levels.WIDE_RANGE
    LOWEST: gl.constexpr = -1 if HALF else 0
    level = gl.cast(levels.LEVELS - 1, gl.int32)
    while tl.condition(level >= LOWEST, disable_licm=True):
        row, shift = gl.arange(0, CHUNK, _ROWS), gl.maximum(level, 0) if HALF else level
        anchor = (row >> shift | 1) << shift
        if HALF:
            anchor = gl.where(level < 0, row + 1, anchor)
        spans = tokens_before(row + 1, gl.float16, _LEFT) - tokens_before(anchor, gl.float16, _LEFT)
        from_anchor = product(spans, gates, WIDE)
        last = gl.max(gl.abs(from_anchor)) <= RANGE
        reads = (gl.arange(0, CHUNK, TOKENS) >> shift) & 1 == 1
        reading = gl.minimum(from_anchor, gl.where(last | reads, RANGE, float("-inf"))[:, None])
        writing = gl.minimum(-from_anchor, gl.where(last | ~reads, RANGE, float("-inf"))[:, None])
        reading, writing = rounded(gl.exp2(reading), q.dtype), rounded(gl.exp2(writing), q.dtype)
        queries.store(q.load(WIDE) * reading)
        keys = k.load(WIDE)
        readers.store(keys * reading)
        writers.store(rounded(to_float32(keys * writing) * beta[:, None], q.dtype))
        if level < levels.LEVELS - 1:
            block_end = (gl.arange(0, CHUNK, WRITERS) | (1 << level + 1) - 1) + 1
            dp.store(mask_columns(dp.load(PAIRS), "lt", block_end))
            da.store(mask_columns(da.load(PAIRS), "lt", block_end))
        fence_and_sync()

        through = product(dp.permute((1, 0)), writers, WIDE)
        dq += through * to_float32(reading)
        from_here += through * read(queries)
        through = product(da.permute((1, 0)), writers, WIDE)
        dk += through * to_float32(reading)
        from_here += through * read(readers)
        through = warpgroup_mma(da, readers, product(dp, queries, WIDE, True), is_async=True)
        through = warpgroup_mma_wait(0, (through,))
        from_here -= through * read(writers)
        through *= to_float32(writing)
        dk += through * beta[:, None]
        dbeta += half_sums(through * read(k))
        fence_and_sync()
        level = gl.where(last, LOWEST - 1, level - 1)
    return dq, dk, dbeta, from_here


@gluon.jit
def _raw_gate(tile, ALog, DtBias, at, hv, HEADS: gl.constexpr):
    rate, bias = gate_parameters(ALog, DtBias, hv, gl.arange(0, HEAD, CHANNELS)[None, :], HEADS)
    return RawGate(matrix(tile).load(WIDE).to(gl.float32), rate, bias, (gl.arange(0, CHUNK, TOKENS) < at.left)[:, None])


@gluon.jit(do_not_specialize=["n_tokens", "items"])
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
    n_tokens,
    items,
    scale,
    HEADS: gl.constexpr,
    ACT: gl.constexpr,
):
    """Grid: at most one program of eight warps for each SM, which take turns at the `items`.

    The arguments are those of the portable `gradients`, with descriptors for the tensors that have channels, but DG.
    `Barriers` lists its mbarriers.
    """
    GATE_BYTES: gl.constexpr = CHUNK * HEAD * (4 if G.dtype == gl.float32 else 2)
    scanned = Scanned(DO, DV, Errors, States, DStates)
    values, states = (allocate(DO), allocate(DV), allocate(Errors)), (allocate(States), allocate(DStates))
    keys = allocate(Q), allocate(K), allocate(G)
    vectors = gl.allocate_shared_memory(gl.float32, [256], VECTOR)
    decays = gl.allocate_shared_memory(gl.float32, [HEAD], VECTOR)
    z_times_dv = gl.allocate_shared_memory(gl.float32, [2 * CHUNK], VECTOR)  # Each warp group's part.
    barriers = Barriers(new_barrier(), new_barrier(), new_barrier())
    fence_and_sync()
    wait_for_previous_kernel(True)

    record, phase = gl.program_id(0), 0
    at = place_of(Chunks, record, items, n_tokens, HEADS)
    start_values(scanned, values, barriers.errors, at, record % HEADS.HV, record)
    start_states(scanned, states, barriers.states, at, record)
    while tl.condition(at.left > 0, disable_licm=True):
        hv, following = record % HEADS.HV, record + gl.num_programs(0)
        start_loads((Q, K), keys, barriers.inputs, at, hv // (HEADS.HV // HEADS.H), GATE_BYTES)
        load_chunk(G, at, hv, barriers.inputs, keys[2])
        after = place_of(Chunks, following, items, n_tokens, HEADS)
        o_token, o_key, row = gl.arange(0, CHUNK, TOKENS), gl.arange(0, HEAD, CHANNELS), gl.arange(0, CHUNK, _ROWS)
        # Each thread loads one number, as any more would be spilled, and the products would wait for them.
        loaded = load_vectors(Scales, record, HEADS)
        decay = gl.load(records.decay_of(Scales, record, HEADS) + gl.arange(0, HEAD, _SPREAD))
        raw_beta = load_scalars(Beta, at, hv, o_token)
        products, by_decay = start_products(values, states, barriers, phase)
        dp, da, dq, dk, dk_write = warpgroup_mma_wait(0, products)
        vectors.store(loaded)
        decays.store(decay)
        if K.dtype == gl.bfloat16:
            z_times_dv.store(half_diagonals(da).permute((1, 0)).reshape([2 * CHUNK]))
        fence_and_sync()
        start_states(scanned, states, barriers.states, after, following)
        by_decay = to_16_bits(by_decay * decays.load(CHANNELS)[None, :])
        writer, k_writers = gl.arange(0, CHUNK, WRITERS), vector(vectors, records.K_NORM, WRITERS)[:, None]
        q_readers, k_readers = vector(vectors, records.Q_NORM, READERS), vector(vectors, records.K_NORM, READERS)
        dp = mask_columns((dp * (k_writers * scale) * q_readers[None, :]).to(K.dtype), "ge", writer)
        da = mask_columns((da * -k_writers * k_readers[None, :]).to(K.dtype), "ge", writer + 1)
        dp, da = to_shared(dp), to_shared(da)

        mbarrier.wait(barriers.inputs, phase)
        q, k = matrix(keys[0]), matrix(keys[1])
        gates = activate_gate(_raw_gate(keys[2], ALog, DtBias, at, hv, HEADS), ACT)
        gates = to_shared(gates.to(gl.float16))
        fence_and_sync()
        beta = vector(vectors, records.BETA, TOKENS)
        q_norm, k_norm = _norms(vectors)
        # The decay's gradient belongs to every gate, so it joins both the sum before a token and the sum from it on.
        dk_write *= gl.exp2(product(tokens_from(row + 1, gl.float16, _LEFT), gates, WIDE)) * k_norm[:, None]
        by_writing = read(k) * dk_write
        dbeta = half_sums(by_writing)
        by_writing = to_shared((by_writing * beta[:, None] + to_float32(by_decay)).to(gl.bfloat16))
        reading = gl.exp2(product(tokens_before(row + 1, gl.float16, _LEFT), gates, WIDE))
        dq *= reading * (q_norm * scale)[:, None]
        dk *= reading * -k_norm[:, None]
        sums = dq, dk + dk_write * beta[:, None], dbeta, to_float32(by_decay) + read(q) * dq + read(k) * dk
        operands = matrix(values[0]), matrix(values[1]), values[2].permute((1, 0))
        dq, dk, dbeta, from_here = _through_levels(sums, dp, da, q, k, gates, beta, operands)
        start_values(scanned, values, barriers.errors, after, following % HEADS.HV, following)

        dbeta = gl.convert_layout(gl.sum(dbeta, 1), TOKENS)
        if K.dtype == gl.bfloat16:
            own = z_times_dv.slice(0, CHUNK).load(TOKENS) + z_times_dv.slice(CHUNK, CHUNK).load(TOKENS)
            is_channel = gl.arange(0, HEAD, _EACH) < HEADS.key_size
            from_values = is_found_from_values(beta, gl.max(gl.where(is_channel, decays.load(_EACH), 0.0), 0), at)
            dbeta = gl.where(from_values, own, dbeta) / gl.where(from_values, beta, 1.0)
        store_beta_gradient(DBeta, at, hv, o_token, raw_beta, dbeta, ACT)
        along = row_sums(read(q) * dq, read(k) * dk) if ACT.l2norm else ()
        through_norms(keys, (dq, dk), along, _norms(vectors), keys, ACT)
        high, low = halves(from_here)
        high, low = to_shared(high), to_shared(low)
        fence_and_sync()
        start_stores((DQ, DK), keys, at, hv)
        onwards = tokens_from(row, gl.bfloat16, _LEFT)
        dg = product(tokens_before(row, gl.bfloat16, _LEFT), by_writing, WIDE)
        dg = warpgroup_mma(onwards, high, warpgroup_mma(onwards, low, dg))
        dg = through_gate(Sums, record, o_key, _raw_gate(keys[2], ALog, DtBias, at, hv, HEADS), dg, HEADS, ACT)
        p_dg = first_row(DG, at, hv) + o_token[:, None] * DG.token_stride + o_key[None, :]
        gl.store(p_dg, dg, (o_token < at.left)[:, None] & (o_key < HEADS.key_size)[None, :])
        tma.store_wait(0)
        fence_and_sync()
        record, at, phase = following, after, phase ^ 1
