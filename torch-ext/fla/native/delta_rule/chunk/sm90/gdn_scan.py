"""GDN's `prepare` and `scan` in one kernel, for unit keys. T and W stay on the processor, and q and k are read once.

A program takes a sequence of one value head. One warp group prepares a chunk while two more take the state through
the chunk before it, and start the loads. The backward's replay writes its workspace in place of the output.
"""

import functools

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ....hopper import MATRIX, VECTOR, hold, in_every_warp, meet, publish
from ....launch import launch
from ....overlap import follow_previous_kernel
from ...activations import write_strength
from .. import workspace as ws
from ..pieces import find_segment
from ..scan import Prepared
from ..steps import BETA_GAIN, activate_gate, gate_parameters, inverse_norm
from ..tokens import later, load_raw_scalars, strided
from ..walk import state_entries
from . import square
from .copies import TILE_BYTES, allocate, chunks_of, load_chunk, matrix, new_barriers, rows_of, store_chunk, store_rows
from .operands import keep, left, narrow, product, running_sum, widen
from .square import COLUMNS, ROWS, SQUARE

_STATE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 128, 16]))  # [values, keys]
_BY_TOKEN = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 64, 16]))  # [values, tokens]
_TOKENS = gl.constexpr(gl.SliceLayout(0, _BY_TOKEN.value))
_HALF_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [16, 2], [4, 1], [0, 1]))
_KEY_STAGES = gl.constexpr(3)  # scanned, prepared and loading
_VALUE_STAGES = gl.constexpr(2)
_PREPARING_REGISTERS = gl.constexpr(152)  # of 168 for each thread; the scan's then have 176
# The buffers in `prepared`, as in `workspace.py`.
_INVERSE, _REMAINDER, _MIXER, _MINUS_K_SCALE, _Q_SCALE, _TAIL_SCALE, _DECAY = map(gl.constexpr, range(7))
# Named barriers that hand `prepared` back and forth.
_WRITTEN, _FREE = gl.constexpr(8), gl.constexpr(9)


@gluon.jit
def _vector(SIZE: gl.constexpr = 64):
    return gl.allocate_shared_memory(gl.float32, [SIZE], VECTOR)


@gluon.jit
def _wait_for_keys(keys, chunk):
    stage = chunk % _KEY_STAGES
    mbarrier.wait(keys[2].index(stage), chunk // _KEY_STAGES & 1)
    return matrix(keys[0].index(stage)), matrix(keys[1].index(stage))


@gluon.jit
def _inverse_norms(tile, ACT: gl.constexpr):
    x = widen(tile.load(_HALF_ROWS))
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
    hv, o_token, writer = first_record % HEADS.HV, gl.arange(0, 64, EACH), gl.arange(0, 64, ROWS)
    rate, bias = gate_parameters(ALog, DtBias, hv, 0, HEADS)
    gates, betas, k_norms, q_norms = _vector(), _vector(), _vector(), _vector()
    raw_gate, raw_beta = load_raw_scalars(G, start, hv, o_token), load_raw_scalars(Beta, start, hv, o_token)
    for chunk in tl.range(gl.cdiv(start[2], 64), disable_licm=True):
        q, k = _wait_for_keys(keys, chunk)
        kk, kq = product(k, k.permute((1, 0)), SQUARE, True), product(k, q.permute((1, 0)), SQUARE, True)
        real = o_token < later(start, chunk)[2]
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
        a = narrow(kk * -writing * k_norms.load(COLUMNS)[None, :], HALF=True)
        p = keep(narrow(kq * (writing * BETA_GAIN) * q_norms.load(COLUMNS)[None, :], HALF=True), "ge", writer)
        ahead = later(start, chunk + 1)
        raw_gate, raw_beta = load_raw_scalars(G, ahead, hv, o_token), load_raw_scalars(Beta, ahead, hv, o_token)

        diagonal = square.on_the_diagonal(_invert_tiles(square.diagonal_tiles(a)))
        held, p = hold(diagonal), hold(p)
        publish()
        steps = product(left(keep(a, "ge", writer // 16 * 16 + 16), SQUARE), held, SQUARE, True)
        k_norm, q_norm = k_norms.load(EACH), q_norms.load(EACH)
        total = gl.sum(gl.where(o_token == 63, gate, 0.0), 0)
        scales = gl.exp2(gate) * k_norm, gl.exp2(gate) * q_norm * scale, gl.exp2(total - gate) * k_norm * beta
        if Scales is not None:
            record, saved = first_record + chunk * HEADS.HV, scales + (beta, gate, k_norm, q_norm)  # a record's order
            gl.store(ws.decay_of(Scales, record, HEADS), gl.exp2(total))
            for n in gl.static_range(len(saved)):
                gl.store(ws.vector(Scales, record, n, HEADS, o_token), saved[n])
        start_inverse = widen(diagonal)
        steps = hold(narrow(warpgroup_mma_wait(0, (steps,)), HALF=True))
        publish()
        inverse = square.substitute(start_inverse, steps)
        mixer = product(left(narrow(inverse, HALF=True), SQUARE), p, SQUARE, True)
        # The limit keeps the decay finite where it meets the zeros below the diagonal.
        decay = gl.exp2(gl.minimum(gates.load(COLUMNS)[None, :] - gates.load(ROWS)[:, None], 64.0))
        inverse *= decay
        high = narrow(inverse)
        low = narrow(inverse - widen(high))

        meet("sync", _FREE)
        prepared[_MINUS_K_SCALE].store(-scales[0])
        prepared[_Q_SCALE].store(scales[1])
        prepared[_TAIL_SCALE].store(scales[2])
        prepared[_DECAY].store(gl.full([128], 0, gl.float32, gl.BlockedLayout([1], [32], [4], [0])) + gl.exp2(total))
        prepared[_INVERSE].store(high)
        prepared[_REMAINDER].store(low)
        prepared[_MIXER].store(narrow(warpgroup_mma_wait(0, (mixer,)) * decay * (scale / BETA_GAIN)))
        fence_async_shared()
        meet("arrive", _WRITTEN)
    meet("sync", _FREE)


@gluon.jit
def _start_keys(Q, K, keys, start, chunk, h):
    at, stage = later(start, chunk), chunk % _KEY_STAGES
    mbarrier.expect(keys[2].index(stage), 2 * TILE_BYTES, pred=at[2] > 0)
    load_chunk(Q, at, h, keys[2].index(stage), keys[0].index(stage))
    load_chunk(K, at, h, keys[2].index(stage), keys[1].index(stage))


@gluon.jit
def _start_values(V, values, start, chunk, hv):
    at, stage = later(start, chunk), chunk % _VALUE_STAGES
    mbarrier.expect(values[1].index(stage), TILE_BYTES, pred=at[2] > 0)
    load_chunk(V, at, hv, values[1].index(stage), values[0].index(stage))


@gluon.jit
def _state(States, index, V_FIRST: gl.constexpr, HEADS: gl.constexpr):
    o_value, o_key = gl.arange(0, 128, gl.SliceLayout(1, _STATE)), gl.arange(0, 128, gl.SliceLayout(0, _STATE))
    return state_entries(States, index, o_value[:, None], o_key[None, :], V_FIRST, HEADS)


@gluon.jit
def _scan(
    Q,
    K,
    V,
    O,
    States,
    Errors,
    Mixers,
    Inverses,
    Start,
    End,
    keys,
    values,
    prepared,
    start,
    first_record,
    index,
    has_start,
    has_end,
    HEADS: gl.constexpr,
    V_FIRST: gl.constexpr,
):
    hv = first_record % HEADS.HV
    s = gl.zeros([128, 128], gl.float32, _STATE)
    if has_start != 0:  # under a mask instead, the offsets would be kept for the end
        p_start, m_start = _state(Start, index, V_FIRST, HEADS)
        s = gl.load(p_start, m_start, 0.0)
    if O is None:
        state_tile, result = allocate(States), allocate(Errors)
    else:
        result = allocate(O)
    meet("arrive", _FREE)
    for chunk in tl.range(gl.cdiv(start[2], 64), disable_licm=True):
        record, stage = first_record + chunk * HEADS.HV, chunk % _VALUE_STAGES
        k = _wait_for_keys(keys, chunk)[1]
        s_low = left(narrow(s), _BY_TOKEN)
        if O is None:
            tma.store_wait(0)
            tl.debug_barrier()
            state_tile.store(s_low)
            publish()
            store_rows(States, record, state_tile)
        x = product(s_low, k.permute((1, 0)), _BY_TOKEN)
        mbarrier.wait(values[1].index(stage), chunk // _VALUE_STAGES & 1)
        meet("sync", _WRITTEN)
        v = matrix(values[0].index(stage)).permute((1, 0)).load(_BY_TOKEN)
        x = left(narrow(widen(v) + x * prepared[_MINUS_K_SCALE].load(_TOKENS)[None, :]), _BY_TOKEN)
        if O is None:
            square.store_triangle(Inverses, 2 * record, prepared[_INVERSE].load(square.whole_rows(8)))
            square.store_triangle(Inverses, 2 * record + 1, prepared[_REMAINDER].load(square.whole_rows(8)))
            square.store_triangle(Mixers, record, prepared[_MIXER].load(square.whole_rows(8)))
        else:
            tma.store_wait(0)
            tl.debug_barrier()
            q = _wait_for_keys(keys, chunk)[0]  # a wait keeps ptxas from starting on o while x fills the registers
            o = product(s_low, q.permute((1, 0)), _BY_TOKEN) * prepared[_Q_SCALE].load(_TOKENS)[None, :]
            o = warpgroup_mma(x, prepared[_MIXER], o, is_async=True)
        z = warpgroup_mma(x, prepared[_INVERSE], product(x, prepared[_REMAINDER], _BY_TOKEN, True), is_async=True)
        if O is not None:
            matrix(result).permute((1, 0)).store(narrow(warpgroup_mma_wait(2, (o,))))
        s *= prepared[_DECAY].load(gl.SliceLayout(1, _STATE))[:, None]
        z = warpgroup_mma_wait(0, (z,))
        if O is None:
            result.store(narrow(z))
        s = warpgroup_mma(left(narrow(z * prepared[_TAIL_SCALE].load(_TOKENS)[None, :]), _STATE), k, s, is_async=True)
        meet("arrive", _FREE)
        s = warpgroup_mma_wait(0, (s,))
        publish()
        if O is None:
            store_rows(Errors, record, result)
        else:
            store_chunk(O, later(start, chunk), hv, result)
        _start_keys(Q, K, keys, start, chunk + _KEY_STAGES, hv // (HEADS.HV // HEADS.H))
        _start_values(V, values, start, chunk + _VALUE_STAGES, hv)
    if has_end != 0:
        p_state, m_state = _state(End, index, V_FIRST, HEADS)
        gl.store(p_state, s, m_state)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["T", "span", "has_start", "has_end"])
def gdn_scan_sm90(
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
    Segments,
    T,
    span,
    has_start,
    has_end,
    scale,
    HEADS: gl.constexpr,
    ACT: gl.constexpr,
    V_FIRST: gl.constexpr,
):
    """`keys` and `values` are rings: tiles and their barriers, by stage. Start and End are as in `scan`."""
    follow_previous_kernel(True)
    index, hv = gl.program_id(0), gl.program_id(0) % HEADS.HV
    _, start, first_chunk, _ = find_segment(Segments, index // HEADS.HV, T, span)
    keys = allocate(Q, _KEY_STAGES), allocate(K, _KEY_STAGES), new_barriers(_KEY_STAGES)
    values = allocate(V, _VALUE_STAGES), new_barriers(_VALUE_STAGES)
    prepared = (
        gl.allocate_shared_memory(gl.bfloat16, [64, 64], MATRIX),
        gl.allocate_shared_memory(gl.bfloat16, [64, 64], MATRIX),
        gl.allocate_shared_memory(gl.bfloat16, [64, 64], MATRIX),
        _vector(),
        _vector(),
        _vector(),
        _vector(128),
    )
    publish()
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
                    Q,
                    K,
                    V,
                    O,
                    States,
                    Errors,
                    Mixers,
                    Inverses,
                    Start,
                    End,
                    keys,
                    values,
                    prepared,
                    start,
                    record,
                    index,
                    has_start,
                    has_end,
                    HEADS,
                    V_FIRST,
                ),
            ),
            (_prepare, (G, ALog, DtBias, Beta, Scales, keys, prepared, start, record, scale, HEADS, ACT)),
        ],
        [4],
        [_PREPARING_REGISTERS],
    )


def run_fused(
    call: Prepared,
    start: torch.Tensor | None,
    end: torch.Tensor | None,
    out: torch.Tensor | None,
    states: torch.Tensor | None,
    errors: torch.Tensor | None,
) -> None:
    x, plan, work = call.x, call.plan, call.work
    chunks = functools.partial(chunks_of, packed=x.cu_seqlens is not None)
    launch(
        gdn_scan_sm90,
        x.q.device,
        (plan.sequences * plan.heads.HV,),
        *map(chunks, (x.q, x.k, x.v)),
        strided(x.g),
        x.A_log,
        x.dt_bias,
        strided(x.beta),
        chunks(out),
        *map(rows_of, (states, errors)),
        *((work.mixers, work.inverses, work.scales) if out is None else (None,) * 3),
        work.scales if start is None else start,
        work.scales if end is None else end,
        call.tables.segments,
        x.q.shape[1],
        plan.span,
        int(start is not None),
        int(end is not None),
        call.scale,
        HEADS=plan.heads,
        ACT=plan.activations,
        V_FIRST=call.v_first,
        num_warps=8,
        maxnreg=168,
        launch_pdl=True,
    )
