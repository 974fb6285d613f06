"""The fused kernel's feeder. It starts every copy, and finds each token's factors ahead of the other partitions."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .....device.hopper import named_barrier
from .....device.operands import in_every_warp, running_sum
from ...common import ordinary, records
from ...common.places import CHUNK, later
from ...common.steps import activate_gates, inverse_norm, load_raw_gates
from ...gluon.square import SQUARE, squared_lengths
from ..copies import TILE_BYTES, load_chunk, store_chunk, store_rows
from .shared import DESCRIBED, DONE, FILLED, READY, TWO_GROUPS, stage_of, wait_for_keys

_EACH = gl.constexpr(in_every_warp(4))
_LEAD = gl.constexpr(3)  # chunks, from the one that has been scanned to the one that is described next


@gluon.jit
def start_keys(Q, K, keys, start, chunk, h):
    at, barrier = later(start, chunk), stage_of(keys.barriers, chunk)
    mbarrier.expect(barrier, 2 * TILE_BYTES, pred=at.left > 0)
    load_chunk(Q, at, h, barrier, stage_of(keys.q, chunk))
    load_chunk(K, at, h, barrier, stage_of(keys.k, chunk))


@gluon.jit
def start_values(V, values, start, chunk, hv):
    at, barrier = later(start, chunk), stage_of(values.barriers, chunk)
    mbarrier.expect(barrier, TILE_BYTES, pred=at.left > 0)
    load_chunk(V, at, hv, barrier, stage_of(values.v, chunk))


@gluon.jit
def _describe(keys, factors, chunk, g, beta, Scales, record, scale, HEADS: gl.constexpr, ACT: gl.constexpr):
    o_token, gate = gl.arange(0, CHUNK, _EACH), running_sum(g)
    total = gl.sum(gl.where(o_token == CHUNK - 1, gate, 0.0), 0)
    q, k = wait_for_keys(keys, chunk)
    k_squares = gl.convert_layout(squared_lengths((k.load(SQUARE),)), _EACH)
    q_squares = gl.convert_layout(squared_lengths((q.load(SQUARE),)), _EACH)
    k_norm, q_norm, decay = inverse_norm(k_squares, ACT), inverse_norm(q_squares, ACT), gl.exp2(total)
    scales = gl.exp2(gate) * k_norm, gl.exp2(gate) * q_norm * scale, gl.exp2(total - gate) * k_norm * beta
    if Scales is not None:
        saved = scales + (beta, gate, k_norm, q_norm)  # in a record's order
        gl.store(records.decay_of(Scales, record, HEADS), decay)
        for n in gl.static_range(len(saved)):
            gl.store(records.vector(Scales, record, n, HEADS, o_token), saved[n])
    if not ACT.l2norm:
        keeps = ordinary.is_ordinary(k_squares, q_squares, beta)
        k_norm, q_norm = gl.where(keeps, 1.0, 0.0), gl.where(keeps, 1.0, 0.0)
        stage_of(factors.irregular, chunk).store(gl.where(keeps, 0, CHUNK - o_token))
    found = scales + (gl.zeros([CHUNK], gl.float32, _EACH) + decay, beta, gate, k_norm, q_norm)
    for n in gl.static_range(len(found)):
        stage_of(factors[n], chunk).store(found[n])


@gluon.jit
def feed(
    sources,
    gates,
    targets,
    keys,
    values,
    factors,
    results,
    start,
    first_record,
    scale,
    HEADS: gl.constexpr,
    ACT: gl.constexpr,
):
    """The rings have been filled once."""
    Q, K, V = sources
    G, ALog, DtBias, Beta = gates
    O, States, Errors, Scales = targets
    hv, chunks, o_token = first_record % HEADS.HV, gl.cdiv(start.left, CHUNK), gl.arange(0, CHUNK, _EACH)
    raw = load_raw_gates(G, Beta, start, hv, o_token)
    for chunk in tl.range(chunks + _LEAD, disable_licm=True):
        done = chunk - _LEAD
        if done >= 0:
            named_barrier("sync", DONE)
            if O is None:
                store_rows(States, first_record + done * HEADS.HV, results.state)
                store_rows(Errors, first_record + done * HEADS.HV, results.result)
            else:
                store_chunk(O, later(start, done), hv, results.result)
            start_values(V, values, start, done + values.v.shape[0], hv)
            start_keys(Q, K, keys, start, done + keys.k.shape[0], hv // (HEADS.HV // HEADS.H))
            tma.store_wait(0)
        if (chunk > 0) & (chunk < chunks + _LEAD - 1):
            named_barrier("arrive", gl.where(chunk == 1, FILLED, READY))
        if chunk < chunks:
            g, beta = activate_gates(raw, ALog, DtBias, later(start, chunk), hv, o_token, HEADS, ACT)
            _describe(keys, factors, chunk, g, beta, Scales, first_record + chunk * HEADS.HV, scale, HEADS, ACT)
            raw = load_raw_gates(G, Beta, later(start, chunk + 1), hv, o_token)
            named_barrier("sync", DESCRIBED, TWO_GROUPS)
