"""GDN's gradients, by the arithmetic of `portable/gdn_gradients.py`. A group's sums stay in registers.

A chunk's states alone would fill most of 99 KiB. So the five products over the value channels take 16 at a time, from
a ring that runs on into the next record, while the rest of that record is on its way to L2.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ....device.mma_sync import accumulator
from ....device.operands import MATRIX, VECTOR, in_every_warp, prefetch, rounded, to_float32
from ..common import records
from ..common.places import CHUNK, Head
from ..common.raw_gradients import frexp, gdn_beta_gradient, store_beta_gradient
from ..common.states import Scanned
from ..common.steps import RawGate, gate_parameters
from ..common.tokens import first_row, load_scalars
from ..gluon.gradient_steps import choose_place, load_vectors, place_of, row_sums, store_gate_gradient, vector
from .copies import NARROW, chunk_entries, copy_chunk, copy_dense, copy_layout

_STAGES = gl.constexpr(3)
_AHEAD = gl.constexpr(32)  # The value channels of the other stages.
_WIDE = gl.constexpr(accumulator(4, 2))  # Of [tokens, key channels], and of [readers, writers].
_ROWS, _COLUMNS = gl.constexpr(gl.SliceLayout(1, _WIDE.value)), gl.constexpr(gl.SliceLayout(0, _WIDE.value))
_LEFT, _RIGHT = (gl.constexpr(gl.DotOperandLayout(index, _WIDE.value, 2)) for index in range(2))


class _Keys(NamedTuple):
    """Like q and k, or their gradients."""

    q: Any
    k: Any


@gluon.jit
def _new_ring(DTYPE: gl.constexpr, BK: gl.constexpr):
    """A `Scanned`, with 16 value channels in each stage."""
    return Scanned(
        gl.allocate_shared_memory(DTYPE, [_STAGES, CHUNK, 16], NARROW),
        gl.allocate_shared_memory(DTYPE, [_STAGES, CHUNK, 16], NARROW),
        gl.allocate_shared_memory(DTYPE, [_STAGES, 16, CHUNK], MATRIX),
        gl.allocate_shared_memory(DTYPE, [_STAGES, 16, BK], MATRIX),
        gl.allocate_shared_memory(DTYPE, [_STAGES, 16, BK], MATRIX),
    )


@gluon.jit
def _fetch(ring, stage, scanned, at, record, ROW: gl.constexpr, HEADS: gl.constexpr):
    first, hv = gl.cast(record, gl.int64) * HEADS.padded_value_size, record % HEADS.HV
    BK: gl.constexpr = HEADS.padded_key_size
    copy_chunk(ring.d_o.index(stage), scanned.d_o, at, hv, ROW, HEADS.value_size)
    copy_chunk(ring.d_v.index(stage), scanned.d_v, at, hv, ROW, HEADS.value_size)
    copy_dense(ring.errors.index(stage), scanned.errors + first * CHUNK + ROW * CHUNK, at.left > 0)
    copy_dense(ring.states.index(stage), scanned.states + first * BK + ROW * BK, at.left > 0)
    copy_dense(ring.d_states.index(stage), scanned.d_states + first * BK + ROW * BK, at.left > 0)
    async_copy.commit_group()


@gluon.jit
def _prefetch(scanned, at, record, HEADS: gl.constexpr):
    """Each thread takes one line of 64 numbers from each tensor, which is all of it up to 128 value channels."""
    if at.left > 0:
        VP: gl.constexpr = HEADS.padded_value_size
        line, first = gl.arange(0, 256, gl.BlockedLayout([1], [32], [8], [0])), gl.cast(record, gl.int64) * VP
        o_state = first * HEADS.padded_key_size + gl.minimum(64 * line, VP * HEADS.padded_key_size - 1)
        prefetch(scanned.states + o_state)
        prefetch(scanned.d_states + o_state)
        prefetch(scanned.errors + (first + gl.minimum(line, VP - 1)) * CHUNK)
        token, channel = gl.minimum(line // 4, at.left - 1), gl.minimum(64 * (line % 4), HEADS.value_size - 1)
        for n in gl.static_range(2):
            prefetch(first_row(scanned[n], at, record % HEADS.HV) + (token * scanned[n].token_stride + channel))


@gluon.jit
def _through_values(ring, stage, scanned, head, next_at, next_record, HEADS: gl.constexpr):
    """dO Z^T, dV Z^T, dO S^T, dV S^T and Z dS^T; the entries of S dS, partly added up; and the ring's next stage."""
    BK: gl.constexpr = HEADS.padded_key_size
    VP: gl.constexpr = HEADS.padded_value_size
    ANY: gl.constexpr = copy_layout(BK, 8)
    dp = gl.full([CHUNK, CHUNK], 0, gl.float32, _WIDE)
    dq = gl.full([CHUNK, BK], 0, gl.float32, _WIDE)
    da, dk, dk_write, by_decay = dp, dq, dq, gl.full([16, BK], 0, gl.float32, ANY)
    for row in gl.static_range(0, VP, 16):
        async_copy.wait_group(_STAGES - 2)
        tl.debug_barrier()
        do, dv, errors = ring.d_o.index(stage).load(_LEFT), ring.d_v.index(stage).load(_LEFT), ring.errors.index(stage)
        z, s, ds = errors.load(_RIGHT), ring.states.index(stage), ring.d_states.index(stage)
        dp, da = mma_v2(do, z, dp), mma_v2(dv, z, da)
        right = s.load(_RIGHT)
        dq, dk = mma_v2(do, right, dq), mma_v2(dv, right, dk)
        dk_write = mma_v2(errors.permute((1, 0)).load(_LEFT), ds.load(_RIGHT), dk_write)
        by_decay += to_float32(s.load(ANY)) * to_float32(ds.load(ANY))
        free = gl.where(stage == 0, _STAGES - 1, stage - 1)
        if row + _AHEAD < VP:
            _fetch(ring, free, scanned, head.at, head.record, row + _AHEAD, HEADS)
        else:
            _fetch(ring, free, scanned, next_at, next_record, row + _AHEAD - VP, HEADS)
        stage = gl.where(stage == _STAGES - 1, 0, stage + 1)
    return dp, da, dq, dk, dk_write, by_decay, stage


@gluon.jit
def _read(tile):
    return to_float32(tile.load(_WIDE))


@gluon.jit
def _store_pairs(pairs, dp, da, vectors, scale):
    """dP and dA as their writers need them, without beta's power of two."""
    reader, writer = gl.arange(0, CHUNK, _ROWS)[:, None], gl.arange(0, CHUNK, _COLUMNS)[None, :]
    decay = gl.exp2(vector(vectors, records.GATE, _ROWS)[:, None] - vector(vectors, records.GATE, _COLUMNS)[None, :])
    decay *= (vector(vectors, records.K_NORM, _COLUMNS) * frexp(vector(vectors, records.BETA, _COLUMNS))[0])[None, :]
    dp *= decay * (vector(vectors, records.Q_NORM, _ROWS) * scale)[:, None]
    da *= decay * -vector(vectors, records.K_NORM, _ROWS)[:, None]
    pairs.q.store(rounded(gl.where(reader >= writer, dp, 0.0), pairs.q.dtype))
    pairs.k.store(rounded(gl.where(reader > writer, da, 0.0), pairs.k.dtype))


@gluon.jit
def _through_pairs(pairs, keys, vectors, dq, dk, dk_write):
    power = frexp(vector(vectors, records.BETA, gl.SliceLayout(0, _LEFT)))[1].to(pairs.q.dtype)[None, :]
    k = keys.k.load(_RIGHT)
    dq, dk = mma_v2(pairs.q.load(_LEFT) * power, k, dq), mma_v2(pairs.k.load(_LEFT) * power, k, dk)
    dk_write = mma_v2(pairs.k.permute((1, 0)).load(_LEFT), k, dk_write)
    return dq, dk, mma_v2(pairs.q.permute((1, 0)).load(_LEFT), keys.q.load(_RIGHT), dk_write)


@gluon.jit
def _store_through_norms(targets, keys, sums, vectors, at, h, HEADS: gl.constexpr, ACT: gl.constexpr):
    """The gradients of raw q and k, given those that hold their norms constant. They pass through `keys`."""
    dq, dk = sums
    if ACT.l2norm:
        q_norm, k_norm = vector(vectors, records.Q_NORM, _ROWS), vector(vectors, records.K_NORM, _ROWS)
        along_q, along_k = row_sums(_read(keys.q) * dq, _read(keys.k) * dk)
        dq -= _read(keys.q) * (along_q * q_norm * q_norm)[:, None]
        dk -= _read(keys.k) * (along_k * k_norm * k_norm)[:, None]
    keys.q.store(rounded(dq, keys.q.dtype))
    keys.k.store(rounded(dk, keys.k.dtype))
    for n in gl.static_range(2):
        p_chunk, m_chunk = chunk_entries(keys[n], targets[n], at, h, 0, HEADS.key_size)
        gl.store(p_chunk, keys[n].load(copy_layout(HEADS.padded_key_size, 8)), m_chunk)
    tl.debug_barrier()


@gluon.jit(do_not_specialize=["n_tokens", "items"])
def gdn_gradients_sm80(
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
    TWO_WAYS: gl.constexpr,
):
    """Grid: at most one program of eight warps for each SM, which take turns at the `items`.

    The arguments are those of the portable `gradients`. With TWO_WAYS, beta's gradient asks `is_found_from_values`.
    """
    GROUP: gl.constexpr = HEADS.HV // HEADS.H
    BK: gl.constexpr = HEADS.padded_key_size
    DTYPE: gl.constexpr = States.dtype.element_ty
    scanned, ring = Scanned(DO, DV, Errors, States, DStates), _new_ring(DTYPE, BK)
    keys = _Keys(
        gl.allocate_shared_memory(DTYPE, [CHUNK, BK], MATRIX), gl.allocate_shared_memory(DTYPE, [CHUNK, BK], MATRIX)
    )
    pairs = _Keys(
        gl.allocate_shared_memory(DTYPE, [CHUNK, CHUNK], MATRIX),
        gl.allocate_shared_memory(DTYPE, [CHUNK, CHUNK], MATRIX),
    )
    vectors = gl.allocate_shared_memory(gl.float32, [256], VECTOR)

    item, stage = gl.program_id(0), 0
    at = place_of(Chunks, item, items, n_tokens, HEADS)
    for first in gl.static_range(_STAGES - 1):
        _fetch(ring, first, scanned, at, item * GROUP, 16 * first, HEADS)
    while tl.condition(at.left > 0, disable_licm=True):
        # These join the ring's next group, which has come before the products over the values end.
        copy_chunk(keys.q, Q, at, item % HEADS.H, 0, HEADS.key_size)
        copy_chunk(keys.k, K, at, item % HEADS.H, 0, HEADS.key_size)
        following = item + gl.num_programs(0)
        after = place_of(Chunks, following, items, n_tokens, HEADS)
        dq_sum, dk_sum = gl.full([CHUNK, BK], 0, gl.float32, _WIDE), gl.full([CHUNK, BK], 0, gl.float32, _WIDE)
        for member in tl.range(GROUP, disable_licm=True):
            record, o_token = item * GROUP + member, gl.arange(0, CHUNK, in_every_warp(8))
            head = Head(at, record % HEADS.HV, record)
            next_at = choose_place(member + 1 < GROUP, at, after)
            next_record = gl.where(member + 1 < GROUP, record + 1, following * GROUP)
            loaded = load_vectors(Scales, record, HEADS)
            total = gl.load(records.vector(Scales, record, records.GATE, HEADS, CHUNK - 1))
            dp, da, dq, dk, dk_write, by_decay, stage = _through_values(
                ring, stage, scanned, head, next_at, next_record, HEADS
            )
            vectors.store(loaded)
            _prefetch(scanned, next_at, next_record, HEADS)
            raw_beta = load_scalars(Beta, at, head.hv, gl.arange(0, CHUNK, _ROWS))
            rate, bias = gate_parameters(ALog, DtBias, head.hv, 0, HEADS)
            raw_gate = RawGate(load_scalars(G, at, head.hv, o_token), rate, bias, o_token < at.left)

            own = gl.where(gl.arange(0, CHUNK, _ROWS)[:, None] == gl.arange(0, CHUNK, _COLUMNS)[None, :], da, 0.0)
            z_times_dv = gl.sum(own, 1)
            _store_pairs(pairs, dp, da, vectors, scale)
            gate, k_norm = vector(vectors, records.GATE, _ROWS), vector(vectors, records.K_NORM, _ROWS)
            fraction, power = frexp(vector(vectors, records.BETA, _ROWS))
            dq *= (gl.exp2(gate) * vector(vectors, records.Q_NORM, _ROWS) * scale)[:, None]
            dk *= (gl.exp2(gate) * -k_norm)[:, None]
            dk_write *= (gl.exp2(total - gate) * k_norm * fraction)[:, None]
            to_all = gl.sum(_read(keys.k) * dk_write * power[:, None]) + gl.sum(by_decay) * gl.exp2(total)
            dq, dk, dk_write = _through_pairs(pairs, keys, vectors, dq, dk, dk_write)
            dq_sum += dq
            dk_sum += dk + dk_write * power[:, None]
            k = _read(keys.k)
            by_reading, by_writing = row_sums(_read(keys.q) * dq + k * dk, k * dk_write)
            store_gate_gradient(DG, Sums, head, raw_gate, by_reading - by_writing * power, to_all, HEADS, ACT)
            if TWO_WAYS:
                beta = vector(vectors, records.BETA, _ROWS)
                dbeta = gdn_beta_gradient(by_writing, fraction, z_times_dv, beta, total, at)
            else:
                dbeta = by_writing / fraction
            store_beta_gradient(DBeta, at, head.hv, gl.arange(0, CHUNK, _ROWS), raw_beta, dbeta, ACT)
        _store_through_norms((DQ, DK), keys, (dq_sum, dk_sum), vectors, at, item % HEADS.H, HEADS, ACT)
        item, at = following, after
    async_copy.wait_group(0)
