"""GDN's `prepare` and `scan` in one kernel, for unit keys. T and W stay on the SM, and q and k are read once.

A program takes a sequence of one value head. One warp group prepares a chunk while two more take the state through
the chunk before it, and start the loads. The backward's replay writes its workspace in place of the output.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ....device.activations import write_strength
from ....device.dependent_launch import wait_for_previous_kernel
from ....device.hopper import fence_and_sync, named_barrier, product
from ....device.operands import (
    MATRIX,
    VECTOR,
    as_left_operand,
    in_every_warp,
    mask_columns,
    running_sum,
    to_16_bits,
    to_float32,
    to_shared,
)
from ..common import records
from ..common.places import CHUNK, find_segment, later
from ..common.pool import is_long, leg_chunks, leg_row, legs_of, starting_row
from ..common.states import state_entries
from ..common.steps import BETA_GAIN, activate_gate, gate_parameters, inverse_norm
from ..common.tokens import load_raw_scalars
from ..gluon import square
from ..gluon.square import COLUMNS, ROWS, SQUARE
from .copies import HEAD, TILE_BYTES, allocate, load_chunk, matrix, new_barriers, store_chunk, store_rows

_STATE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 128, 16]))  # [values, keys]
_BY_TOKEN = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 64, 16]))  # [values, tokens]
_TOKENS = gl.constexpr(gl.SliceLayout(0, _BY_TOKEN.value))
_HALF_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [16, 2], [4, 1], [0, 1]))
_KEY_STAGES = gl.constexpr(3)  # scanned, prepared and loading
_VALUE_STAGES = gl.constexpr(2)
_PREPARING_REGISTERS = gl.constexpr(152)  # of 168 for each thread; the scan's then have 176
# Named barriers that hand `prepared` back and forth.
_WRITTEN, _FREE = gl.constexpr(8), gl.constexpr(9)


class _KeyRing(NamedTuple):
    """Each field has a tile or an mbarrier for each stage."""

    q: Any
    k: Any
    barriers: Any


class _ValueRing(NamedTuple):
    v: Any
    barriers: Any


class _Prepared(NamedTuple):
    """One chunk's record, as in `records.py`, in shared memory."""

    inverse: Any
    remainder: Any
    mixer: Any
    minus_k_scale: Any
    q_scale: Any
    tail_scale: Any
    decay: Any


@gluon.jit
def _vector(SIZE: gl.constexpr = CHUNK):
    return gl.allocate_shared_memory(gl.float32, [SIZE], VECTOR)


@gluon.jit
def _as_row(vector):
    return vector.load(_TOKENS)[None, :]


@gluon.jit
def _wait_for_keys(keys, chunk):
    stage = chunk % _KEY_STAGES
    mbarrier.wait(keys.barriers.index(stage), chunk // _KEY_STAGES & 1)
    return matrix(keys.q.index(stage)), matrix(keys.k.index(stage))


@gluon.jit
def _inverse_norms(tile, ACT: gl.constexpr):
    x = to_float32(tile.load(_HALF_ROWS))
    return inverse_norm(gl.sum(x * x, 1), ACT)


@gluon.jit
def _invert_tiles(a):
    """(I - a)^-1 above the diagonal, by merging blocks of 1, 2, 4 and then 8 tokens."""
    j, i = square.in_a_tile()
    zeros = gl.full([4, 16, 16], 0, gl.float16, square.TILES)
    a, eye = gl.where(i > j, a, zeros), gl.where(i == j, 1.0, zeros)
    inverse = gl.where(i == j ^ 1, a, eye)
    transposed = square.times_transpose(eye, inverse, zeros)
    for level in gl.static_range(1, 4):
        corner = gl.where((j >> level == (i >> level) + 1) & ((j >> level) % 2 == 1), 1.0, zeros)
        joined = square.times_transpose(transposed, a, zeros) * corner
        inverse, transposed = (
            square.times_transpose(inverse, joined, inverse),
            square.times_transpose(joined, inverse, transposed),
        )
    return inverse


@gluon.jit
def _prepare(
    G,
    ALog,
    DtBias,
    Beta,
    Scales,
    keys,
    prepared,
    start,
    first_record,
    scale,
    HEADS: gl.constexpr,
    ACT: gl.constexpr,
):
    EACH: gl.constexpr = in_every_warp(4)
    hv, o_token, writer = first_record % HEADS.HV, gl.arange(0, CHUNK, EACH), gl.arange(0, CHUNK, ROWS)
    rate, bias = gate_parameters(ALog, DtBias, hv, 0, HEADS)
    gates, betas, k_norms, q_norms = _vector(), _vector(), _vector(), _vector()
    raw_gate, raw_beta = load_raw_scalars(G, start, hv, o_token), load_raw_scalars(Beta, start, hv, o_token)
    for chunk in tl.range(gl.cdiv(start.left, CHUNK), disable_licm=True):
        q, k = _wait_for_keys(keys, chunk)
        kk, kq = product(k, k.permute((1, 0)), SQUARE, True), product(k, q.permute((1, 0)), SQUARE, True)
        real = o_token < later(start, chunk).left
        gate = running_sum(activate_gate((raw_gate.to(gl.float32), rate, bias, real), ACT))
        beta = gl.where(real, write_strength(raw_beta.to(gl.float32), ACT.beta_sigmoid), 0.0)
        q_norm = _inverse_norms(q, ACT)
        gates.store(gate)
        betas.store(beta)
        q_norms.store(q_norm)
        kk = warpgroup_mma_wait(1, (kk,))
        k_norm = inverse_norm(square.diagonal(kk), ACT)
        k_norms.store(k_norm)
        tl.debug_barrier()
        # The decay comes after the inverse, as in `prepare_warp.py`.
        writing = (k_norm * betas.load(ROWS))[:, None]
        kq = warpgroup_mma_wait(0, (kq,))
        a = to_16_bits(kk * -writing * k_norms.load(COLUMNS)[None, :], HALF=True)
        p = mask_columns(
            to_16_bits(kq * (writing * BETA_GAIN) * q_norms.load(COLUMNS)[None, :], HALF=True), "ge", writer
        )
        ahead = later(start, chunk + 1)
        raw_gate, raw_beta = load_raw_scalars(G, ahead, hv, o_token), load_raw_scalars(Beta, ahead, hv, o_token)

        diagonal = square.on_the_diagonal(_invert_tiles(square.diagonal_tiles(a)))
        held, p = to_shared(diagonal), to_shared(p)
        fence_and_sync()
        steps = product(as_left_operand(mask_columns(a, "ge", writer // 16 * 16 + 16), SQUARE), held, SQUARE, True)
        k_norm, q_norm = k_norms.load(EACH), q_norms.load(EACH)
        total = gl.sum(gl.where(o_token == CHUNK - 1, gate, 0.0), 0)
        scales = gl.exp2(gate) * k_norm, gl.exp2(gate) * q_norm * scale, gl.exp2(total - gate) * k_norm * beta
        if Scales is not None:
            record, saved = first_record + chunk * HEADS.HV, scales + (beta, gate, k_norm, q_norm)  # a record's order
            gl.store(records.decay_of(Scales, record, HEADS), gl.exp2(total))
            for n in gl.static_range(len(saved)):
                gl.store(records.vector(Scales, record, n, HEADS, o_token), saved[n])
        start_inverse = to_float32(diagonal)
        steps = to_shared(to_16_bits(warpgroup_mma_wait(0, (steps,)), HALF=True))
        fence_and_sync()
        inverse = square.substitute(start_inverse, steps)
        mixer = product(as_left_operand(to_16_bits(inverse, HALF=True), SQUARE), p, SQUARE, True)
        # The limit keeps the decay finite where it meets the zeros below the diagonal.
        decay = gl.exp2(gl.minimum(gates.load(COLUMNS)[None, :] - gates.load(ROWS)[:, None], 64.0))
        inverse *= decay
        high = to_16_bits(inverse)
        low = to_16_bits(inverse - to_float32(high))

        named_barrier("sync", _FREE)
        prepared.minus_k_scale.store(-scales[0])
        prepared.q_scale.store(scales[1])
        prepared.tail_scale.store(scales[2])
        prepared.decay.store(gl.full([128], 0, gl.float32, gl.BlockedLayout([1], [32], [4], [0])) + gl.exp2(total))
        prepared.inverse.store(high)
        prepared.remainder.store(low)
        prepared.mixer.store(to_16_bits(warpgroup_mma_wait(0, (mixer,)) * decay * (scale / BETA_GAIN)))
        fence_and_sync()
        named_barrier("arrive", _WRITTEN)
    named_barrier("sync", _FREE)


@gluon.jit
def _start_keys(Q, K, keys, start, chunk, h):
    at, stage = later(start, chunk), chunk % _KEY_STAGES
    mbarrier.expect(keys.barriers.index(stage), 2 * TILE_BYTES, pred=at.left > 0)
    load_chunk(Q, at, h, keys.barriers.index(stage), keys.q.index(stage))
    load_chunk(K, at, h, keys.barriers.index(stage), keys.k.index(stage))


@gluon.jit
def _start_values(V, values, start, chunk, hv):
    at, stage = later(start, chunk), chunk % _VALUE_STAGES
    mbarrier.expect(values.barriers.index(stage), TILE_BYTES, pred=at.left > 0)
    load_chunk(V, at, hv, values.barriers.index(stage), values.v.index(stage))


@gluon.jit
def _state(States, index, V_FIRST: gl.constexpr, HEADS: gl.constexpr):
    o_value, o_key = gl.arange(0, HEAD, gl.SliceLayout(1, _STATE)), gl.arange(0, HEAD, gl.SliceLayout(0, _STATE))
    return state_entries(States, index, o_value[:, None], o_key[None, :], V_FIRST, HEADS)


@gluon.jit
def _walk(s, first, end, tensors, keys, values, prepared, state_tile, result, start, first_record, HEADS: gl.constexpr):
    """Through the chunks first:end."""
    Q, K, V, O, States, Errors, Mixers, Inverses = tensors
    hv = first_record % HEADS.HV
    for chunk in tl.range(first, end, disable_licm=True):
        record, stage = first_record + chunk * HEADS.HV, chunk % _VALUE_STAGES
        k = _wait_for_keys(keys, chunk)[1]
        s_low = as_left_operand(to_16_bits(s), _BY_TOKEN)
        if O is None:
            tma.store_wait(0)
            tl.debug_barrier()
            state_tile.store(s_low)
            fence_and_sync()
            store_rows(States, record, state_tile)
        x = product(s_low, k.permute((1, 0)), _BY_TOKEN)
        mbarrier.wait(values.barriers.index(stage), chunk // _VALUE_STAGES & 1)
        named_barrier("sync", _WRITTEN)
        v = matrix(values.v.index(stage)).permute((1, 0)).load(_BY_TOKEN)
        x = as_left_operand(to_16_bits(to_float32(v) + x * _as_row(prepared.minus_k_scale)), _BY_TOKEN)
        if O is None:
            square.store_triangle(Inverses, 2 * record, prepared.inverse.load(square.whole_rows(8)))
            square.store_triangle(Inverses, 2 * record + 1, prepared.remainder.load(square.whole_rows(8)))
            square.store_triangle(Mixers, record, prepared.mixer.load(square.whole_rows(8)))
        else:
            tma.store_wait(0)
            tl.debug_barrier()
            q = _wait_for_keys(keys, chunk)[0]  # a wait keeps ptxas from starting on o while x fills the registers
            o = product(s_low, q.permute((1, 0)), _BY_TOKEN)
        # From here on, each product runs while the threads work on the result of the one before it.
        z = warpgroup_mma(x, prepared.inverse, product(x, prepared.remainder, _BY_TOKEN, True), is_async=True)
        if O is not None:
            o = warpgroup_mma(x, prepared.mixer, o * _as_row(prepared.q_scale), is_async=True)
        s *= prepared.decay.load(gl.SliceLayout(1, _STATE))[:, None]
        z = warpgroup_mma_wait(0 if O is None else 1, (z,))
        if O is None:
            result.store(to_16_bits(z))
        s = warpgroup_mma(as_left_operand(to_16_bits(z * _as_row(prepared.tail_scale)), _STATE), k, s, is_async=True)
        if O is not None:
            o = warpgroup_mma_wait(1, (o,))
        tl.debug_barrier()  # Only racecheck needs this.
        named_barrier("arrive", _FREE)
        if O is not None:
            matrix(result).permute((1, 0)).store(to_16_bits(o))
        s = warpgroup_mma_wait(0, (s,))
        fence_and_sync()
        if O is None:
            store_rows(Errors, record, result)
        else:
            store_chunk(O, later(start, chunk), hv, result)
        _start_keys(Q, K, keys, start, chunk + _KEY_STAGES, hv // (HEADS.HV // HEADS.H))
        _start_values(V, values, start, chunk + _VALUE_STAGES, hv)
    return s


@gluon.jit
def _scan(tensors, ends, legs, keys, values, prepared, start, first_record, HEADS: gl.constexpr, V_FIRST: gl.constexpr):
    Start, End, index, has_start, has_end = ends
    O, States, Errors = tensors[3:6]
    s, chunks = gl.zeros([HEAD, HEAD], gl.float32, _STATE), gl.cdiv(start.left, CHUNK)
    if has_start:  # under a mask instead, the offsets would be kept for the end
        p_start, m_start = _state(Start, index, V_FIRST, HEADS)
        s = gl.load(p_start, m_start, 0.0).to(gl.float32)
    state_tile, result = allocate(States) if O is None else None, allocate(Errors if O is None else O)
    named_barrier("arrive", _FREE)
    if len(legs) == 0:
        s = _walk(s, 0, chunks, tensors, keys, values, prepared, state_tile, result, start, first_record, HEADS)
        if has_end:
            p_state, m_state = _state(End, index, V_FIRST, HEADS)
            gl.store(p_state, s, m_state)
    else:
        for leg in tl.range(legs.first, 2, disable_licm=True):
            first, end = leg_chunks(legs, leg, chunks)
            s = _walk(s, first, end, tensors, keys, values, prepared, state_tile, result, start, first_record, HEADS)
            target, writes = leg_row(End, legs, leg)
            if writes:
                p_state, m_state = _state(target, index, V_FIRST, HEADS)
                gl.store(p_state, s, m_state)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["n_tokens", "span", "has_start", "has_end"])
def gdn_fused_sm90(
    Q,
    K,
    V,
    G,
    ALog,
    DtBias,
    Beta,
    O,
    States,
    Errors,
    Mixers,
    Inverses,
    Scales,
    Start,
    End,
    pool,
    Segments,
    n_tokens,
    span,
    has_start,
    has_end,
    scale,
    HEADS: gl.constexpr,
    ACT: gl.constexpr,
    V_FIRST: gl.constexpr,
):
    """Grid: one program for each sequence and value head. Eight warps scan, and four more prepare.

    Q, K, V and O are descriptors by token, and G and Beta are strided. Start and End have a state for each sequence,
    or are the `pool`. The backward's replay has no O, and writes States, Errors and the workspace.

    | barrier | arrives | waits | means |
    | --- | --- | --- | --- |
    | a stage's mbarrier in `keys` | TMA | both | q and k of that chunk have come |
    | a stage's mbarrier in `values` | TMA | the scan | v has come |
    | _WRITTEN | the preparation | the scan | `prepared` holds the next chunk |
    | _FREE | the scan | the preparation | `prepared` may be written again |
    """
    wait_for_previous_kernel(True)
    index, hv = gl.program_id(0), gl.program_id(0) % HEADS.HV
    sequence, start, first_chunk, place = find_segment(Segments, index // HEADS.HV, n_tokens, span)
    ends = Start, End, index, has_start != 0, has_end != 0
    if pool is not None:
        if not is_long(pool.handover, sequence, place >= 0):
            return
        source, has_row = starting_row(Start, pool, sequence)
        ends = source, End, hv, has_row, has_row
    legs = () if pool is None else legs_of(pool, sequence, start, place, span)
    keys = _KeyRing(allocate(Q, _KEY_STAGES), allocate(K, _KEY_STAGES), new_barriers(_KEY_STAGES))
    values = _ValueRing(allocate(V, _VALUE_STAGES), new_barriers(_VALUE_STAGES))
    prepared = _Prepared(
        gl.allocate_shared_memory(gl.bfloat16, [CHUNK, CHUNK], MATRIX),
        gl.allocate_shared_memory(gl.bfloat16, [CHUNK, CHUNK], MATRIX),
        gl.allocate_shared_memory(gl.bfloat16, [CHUNK, CHUNK], MATRIX),
        _vector(),
        _vector(),
        _vector(),
        _vector(HEAD),
    )
    fence_and_sync()
    for chunk in gl.static_range(_KEY_STAGES):
        _start_keys(Q, K, keys, start, chunk, hv // (HEADS.HV // HEADS.H))
        if chunk < _VALUE_STAGES:
            _start_values(V, values, start, chunk, hv)
    record = first_chunk * HEADS.HV + hv
    gl.warp_specialize(
        [
            (
                _scan,
                (
                    (Q, K, V, O, States, Errors, Mixers, Inverses),
                    ends,
                    legs,
                    keys,
                    values,
                    prepared,
                    start,
                    record,
                    HEADS,
                    V_FIRST,
                ),
            ),
            (_prepare, (G, ALog, DtBias, Beta, Scales, keys, prepared, start, record, scale, HEADS, ACT)),
        ],
        [4],
        [_PREPARING_REGISTERS],
    )
