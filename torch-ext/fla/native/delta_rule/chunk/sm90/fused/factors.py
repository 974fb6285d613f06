"""Each token's gate, beta and norms. The scan's warps find them a chunk ahead, as the preparation has more to do."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .....device.operands import in_every_warp, running_sum, to_float32
from ...common import ordinary, records
from ...common.places import CHUNK, later
from ...common.steps import activate_beta, activate_gate, gate_parameters, inverse_norm
from ...common.tokens import load_raw_scalars
from .shared import stage_of, wait_for_keys

_EACH = gl.constexpr(in_every_warp(8))
_QUARTER_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [8, 1], [0, 1]))
_TOKENS = gl.constexpr(gl.SliceLayout(1, _QUARTER_ROWS.value))


@gluon.jit
def load_gates(gates, at, hv):
    """The raw g and beta. Nothing waits for them before `describe`."""
    G, _, _, Beta, _, _ = gates
    g = load_raw_scalars(G, at, hv, gl.arange(0, CHUNK, _EACH))
    return g, load_raw_scalars(Beta, at, hv, gl.arange(0, CHUNK, _TOKENS))


@gluon.jit
def _squared_lengths(tile):
    x = to_float32(tile.load(_QUARTER_ROWS))
    return gl.sum(x * x, 1)


@gluon.jit
def describe(gates, raw, keys, factors, start, chunk, first_record, HEADS: gl.constexpr, ACT: gl.constexpr):
    """Writes the chunk's `Factors`, and in the replay its record in Scales."""
    _, ALog, DtBias, _, Scales, scale = gates
    at, o_token = later(start, chunk), gl.arange(0, CHUNK, _TOKENS)
    rate, bias = gate_parameters(ALog, DtBias, first_record % HEADS.HV, 0, HEADS)
    q, k = wait_for_keys(keys, chunk)
    g = activate_gate((raw[0].to(gl.float32), rate, bias, gl.arange(0, CHUNK, _EACH) < at.left), ACT)
    running = stage_of(factors.gate, chunk)
    running.store(running_sum(g))
    beta, k_squares, q_squares = activate_beta(raw[1], at, o_token, ACT), _squared_lengths(k), _squared_lengths(q)
    k_norm, q_norm = inverse_norm(k_squares, ACT), inverse_norm(q_squares, ACT)
    gate, total = running.load(_TOKENS), running.slice(CHUNK - 1, 1).load(_TOKENS)
    scales = gl.exp2(gate) * k_norm, gl.exp2(gate) * q_norm * scale, gl.exp2(total - gate) * k_norm * beta
    decay = gl.exp2(total).broadcast_to([CHUNK])
    if Scales is not None:
        record, saved = first_record + chunk * HEADS.HV, scales + (beta, gate, k_norm, q_norm)  # A record's order.
        gl.store(records.decay_of(Scales, record, HEADS) + 0 * o_token, decay, o_token == 0)
        for n in gl.static_range(len(saved)):
            gl.store(records.vector(Scales, record, n, HEADS, o_token), saved[n])
    if not ACT.l2norm:
        keeps = ordinary.is_ordinary(k_squares, q_squares, beta)
        k_norm, q_norm = gl.where(keeps, 1.0, 0.0), gl.where(keeps, 1.0, 0.0)
        stage_of(factors.irregular, chunk).store(gl.where(keeps, 0, CHUNK - o_token))
    found = (-scales[0], scales[1], scales[2], decay, beta, k_norm, q_norm)
    for n in gl.static_range(len(found)):
        stage_of(factors[n], chunk).store(found[n])
