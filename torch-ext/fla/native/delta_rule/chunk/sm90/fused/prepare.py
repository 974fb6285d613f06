"""The fused kernel's preparing partition. A warp takes one tile of a chunk."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from .....device.operands import in_every_warp, rounded, running_sum, side_by_side, to_float32
from ...common import records
from ...common.places import CHUNK, chunk_at
from ...common.steps import activate_beta, activate_gate, gate_parameters, inverse_norm
from ...common.tokens import load_raw_scalars
from ...gluon.square import TILES, in_a_tile
from .kda_keys import kda_pairs
from .keys import gdn_pairs
from .layouts import TILE
from .shared import has_tail_in_t, meet, stage_of, wait_for_stage
from .solve import new_scratch, solve, store_identity

_TOKENS = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))  # [tile, token]


@gluon.jit
def _tokens():
    tile, token = gl.arange(0, 4, gl.SliceLayout(1, _TOKENS)), gl.arange(0, TILE, gl.SliceLayout(0, _TOKENS))
    return TILE * tile[:, None] + token[None, :]


@gluon.jit
def _as_rows(x):
    return gl.convert_layout(x, gl.SliceLayout(2, TILES))[:, :, None]


@gluon.jit
def _as_columns(x):
    return gl.convert_layout(x, gl.SliceLayout(1, TILES))[:, None, :]


@gluon.jit
def _load_scalars(G, Beta, at, hv, HEADS: gl.constexpr):
    """The raw beta, and GDN's raw gate. They are loaded a chunk ahead."""
    beta = load_raw_scalars(Beta, at, hv, _tokens())
    return beta, beta if HEADS.per_channel else load_raw_scalars(G, at, hv, _tokens())


@gluon.jit
def _store_vector(vectors, step, x):
    stage_of(vectors, step).store(x.reshape([CHUNK]))


@gluon.jit
def _store_record(Scales, record, g, beta, k_norm, q_norm, HEADS: gl.constexpr):
    """What the gradients' kernel reads of it, but for KDA's decay, which the feeder stores."""
    gl.store(records.vector(Scales, record, records.BETA, HEADS, _tokens()), beta)
    gl.store(records.vector(Scales, record, records.K_NORM, HEADS, _tokens()), k_norm)
    gl.store(records.vector(Scales, record, records.Q_NORM, HEADS, _tokens()), q_norm)
    if not HEADS.per_channel:
        EACH: gl.constexpr = in_every_warp(4)
        gate = running_sum(gl.convert_layout(g.reshape([CHUNK]), EACH))
        gl.store(records.vector(Scales, record, records.GATE, HEADS, gl.arange(0, CHUNK, EACH)), gate)


@gluon.jit
def prepare(
    gates, Scales, raw, prepared, values, segment, scale, REVERSE: gl.constexpr, HEADS: gl.constexpr, ACT: gl.constexpr
):
    G, ALog, DtBias, Beta = gates
    HAS_QUERIES: gl.constexpr = prepared.readers.shape[1] > CHUNK
    scratch, hv = new_scratch(), segment.hv
    store_identity(scratch)
    scalars = _load_scalars(G, Beta, chunk_at(segment, 0, REVERSE, HEADS)[0], hv, HEADS)
    if not HEADS.per_channel:
        rate, bias = gate_parameters(ALog, DtBias, hv, 0, HEADS)
    for step in tl.range(segment.chunks, disable_licm=True):
        at, record = chunk_at(segment, step, REVERSE, HEADS)
        beta, g = activate_beta(scalars[0], at, _tokens(), ACT), scalars[1].to(gl.float32)
        following = chunk_at(segment, step + 1, REVERSE, HEADS)[0]
        if HEADS.per_channel:
            wait_for_stage(raw, step)
            kk, qk, k_squares, q_squares = kda_pairs(raw, prepared, step, ALog, DtBias, at, hv, HEADS, ACT)
            scalars = _load_scalars(G, Beta, following, hv, HEADS)  # Any earlier, it would be waited for and spilled.
            from_start, to_end, between = 1.0, 1.0, 1.0
        else:
            scalars = _load_scalars(G, Beta, following, hv, HEADS)
            wait_for_stage(raw, step)
            g = activate_gate((g, rate, bias, _tokens() < at.left), ACT)
            gate, total = running_sum(g, 1), gl.sum(g, 1)[:, None]
            from_start, to_end = gl.exp2(gate), gl.exp2(total - gate)
            between = gl.exp2(_as_rows(gate) - _as_columns(gate))
            kk, qk, k_squares, q_squares = gdn_pairs(raw, prepared, step)
            _store_vector(prepared.decay, step, gl.exp2(total).broadcast_to([4, TILE]))
        k_rows, q_rows = inverse_norm(k_squares, ACT), inverse_norm(q_squares, ACT)
        k_norm, q_norm = gl.convert_layout(k_rows, _TOKENS), gl.convert_layout(q_rows, _TOKENS)
        writing = _as_columns(k_norm * beta) * between
        _store_vector(prepared.minus_k_scale, step, -k_norm * from_start)
        _store_vector(prepared.q_scale, step, q_norm * scale * from_start)
        tail_scale = (k_norm * beta * to_end).reshape([1, CHUNK])
        stage_of(prepared.tail_scale, step).store(
            side_by_side(tail_scale, gl.full([1, CHUNK], 1, gl.float32, tail_scale.type.layout)).reshape([2 * CHUNK])
        )
        row, column = in_a_tile()
        p = gl.where((column <= row) & HAS_QUERIES, qk * writing * (q_rows * scale)[:, :, None], 0.0)
        m = gl.where(column < row, kk * writing * -k_rows[:, :, None], 0.0)
        sizes = gl.abs(m).to(gl.int32, bitcast=True)  # A warp finds the largest of its integers in one instruction.
        largest = gl.max(sizes.reshape([4, TILE * TILE]), 1)
        stage_of(prepared.strength, step).store(largest.to(gl.float32, bitcast=True))
        solved = solve(scratch, m, p)
        if has_tail_in_t(prepared.readers.shape[1], prepared.readers.dtype):
            solved *= stage_of(prepared.tail_scale, step).load(gl.SliceLayout(1, solved.type.layout))[:, None]
        high = rounded(solved, prepared.high.dtype)
        stage_of(prepared.high, step).store(high)
        stage_of(prepared.low, step).store(rounded(solved - to_float32(high), high.dtype))
        fence_async_shared()
        meet(values)
        if Scales is not None:
            if segment.row == 0:
                _store_record(Scales, record, g, beta, k_norm, q_norm, HEADS)
