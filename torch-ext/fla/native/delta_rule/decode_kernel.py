"""The recurrence token by token, with the state in registers. It is bound by one read and one write of the state."""

import triton
import triton.language as tl

from ..device.activations import LOG2_E, activate, log_gate, write_strength
from ..device.bounds import bounds_are_valid
from ..device.dependent_launch import wait_for_previous_kernel
from ..device.pool import fill_outside, fill_tokens, row_or_none, visit_of
from .call import MOST_RECURRENT_TOKENS
from .chunk.common.pool import hand_over

_MOST_TOKENS = tl.constexpr(MOST_RECURRENT_TOKENS)


@triton.jit
def _channels(tensor, strides, batch, t, head, channels, mask):
    """Some channels of one token's head."""
    start = batch * strides[0] + t * strides[1] + head * strides[2]
    return tl.load(tensor + start + channels.to(tl.int64) * strides[3], mask, other=0)


@triton.jit
def _scalar(tensor, strides, batch, t, head, mask):
    """One token's value for a head. `strides` are 16 times the real ones: see `decode.py`."""
    return tl.load(tensor + ((batch * strides[0] + t * strides[1] + head * strides[2]) >> 4), mask, other=0)


@triton.jit
def _token(tensors, strides, at, t, wanted, PER_CHANNEL: tl.constexpr):
    """q, k, v, g and beta as they are stored. A cast here would make each load wait for the one before it."""
    batch, qk_head, head, o_k, m_k, o_v, m_v = at
    q = _channels(tensors[0], strides[0], batch, t, qk_head, o_k, m_k & wanted)
    k = _channels(tensors[1], strides[1], batch, t, qk_head, o_k, m_k & wanted)
    v = _channels(tensors[2], strides[2], batch, t, head, o_v, m_v & wanted)
    if PER_CHANNEL:
        g = _channels(tensors[3], strides[3], batch, t, head, o_k, m_k & wanted)
    else:
        g = _scalar(tensors[3], strides[3], batch, t, head, wanted)
    return q, k, v, g, _scalar(tensors[4], strides[4], batch, t, head, wanted)


@triton.jit
def _activated(raw, gate, L2NORM: tl.constexpr, GATE_ACTIVATION: tl.constexpr, BETA_SIGMOID: tl.constexpr):
    """From a `_token`: q, k, v, the decay and beta, in float32. `gate` has the other arguments of `log_gate`."""
    q, k, g = raw[0].to(tl.float32), raw[1].to(tl.float32), raw[3].to(tl.float32)
    if GATE_ACTIVATION:
        g = log_gate(g, gate[0], gate[1], gate[2])
    if L2NORM:
        q *= tl.rsqrt(tl.sum(q * q) + 1e-6)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
    return q, k, raw[2].to(tl.float32), tl.exp2(g * LOG2_E), write_strength(raw[4].to(tl.float32), BETA_SIGMOID)


@triton.jit
def _tile(states, strides, row, head, o_k, o_v):
    """Pointers to a [BK, BV] tile of one state, whichever way round it is stored."""
    offsets = o_k.to(tl.int64)[:, None] * strides[2] + o_v.to(tl.int64)[None, :] * strides[3]
    return states + row * strides[0] + head * strides[1] + offsets


@triton.jit(do_not_specialize=["T", "sequences", "pool_rows"])
def decode_kernel(
    q,
    k,
    v,
    g,
    beta,
    A_log,
    dt_bias,
    source,
    cu_seqlens,
    rows,
    token_state_indices,
    handover,
    target,
    o,
    q_strides,
    k_strides,
    v_strides,
    g_strides,
    beta_strides,
    source_strides,
    target_strides,
    z,
    z_strides,
    norm_weight,
    eps,
    T,
    sequences,
    pool_rows,
    scale,
    lower_bound,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    L2NORM: tl.constexpr,
    GATE_ACTIVATION: tl.constexpr,
    BETA_SIGMOID: tl.constexpr,
    NORM_ACTIVATION: tl.constexpr,
    IN_PLACE: tl.constexpr,
    ONE_TOKEN: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """One program takes BV value channels of one head through one sequence's tokens.

    The state comes from a row of `source` (or is zero) and goes to a row of `target` (or nowhere), or after every
    token to the row that `token_state_indices` names. IN_PLACE, the two are one pool, and `rows` says which: a program
    reads its tile before it writes, and no other program touches that tile. `o` is contiguous [B, T, HV, V]. With `z`,
    it gets the gated norm, and BV covers a head. If `cu_seqlens` is not valid, every result is NaN, and a pool stays as
    it is.
    """
    blocks: tl.constexpr = (V + BV - 1) // BV
    program = tl.program_id(0)
    head = (program // blocks % HV).to(tl.int64)
    sequence = (program // (blocks * HV)).to(tl.int64)
    o_k, o_v = tl.arange(0, BK), program % blocks * BV + tl.arange(0, BV)
    m_k, m_v = o_k < K, o_v < V
    m_state = m_k[:, None] & m_v[None, :]

    wait_for_previous_kernel(OVERLAP)
    if cu_seqlens is None:
        batch, start, length = sequence, tl.zeros([], tl.int64), T
    else:
        batch, start = 0, tl.load(cu_seqlens + sequence).to(tl.int64)
        length = tl.load(cu_seqlens + sequence + 1) - start
    visit = visit_of(rows, sequence, length, pool_rows)
    writes_tokens = token_state_indices is not None
    if token_state_indices is not None and rows.final_state_indices is not None:
        writes_tokens = visit.write < 0
    m_read, is_long = m_state & (visit.read >= 0), False
    if handover is not None:
        is_long = visit.runs & (length > _MOST_TOKENS) & (writes_tokens == 0)
        m_read &= ~is_long
    if source is None:  # zeros from a load that is masked off: `tl.zeros` would give each thread one long column
        p_state = _tile(o.to(tl.pointer_type(tl.float32)), source_strides, visit.read, head, o_k, o_v)
        b_state = tl.load(p_state, m_state & (pool_rows < 0), other=0)
    else:
        b_state = tl.load(_tile(source, source_strides, visit.read, head, o_k, o_v), m_read, other=0).to(tl.float32)

    p_o = o + head * V + o_v
    if handover is not None:
        if program % (blocks * HV) == 0:
            hand_over(handover, sequence, visit, is_long)
    if cu_seqlens is not None:
        is_valid = bounds_are_valid(cu_seqlens, sequences, T, 128)
        fill_outside(p_o, HV * V, m_v, cu_seqlens, sequence, sequences, T, is_valid)
        if not is_valid:
            if not IN_PLACE and target is not None:
                tl.store(_tile(target, target_strides, sequence, head, o_k, o_v), float("nan"), m_state)
            return
    p_o += (batch * T + start) * (HV * V)
    if IN_PLACE:
        if is_long | ~visit.runs:
            fill_tokens(p_o, HV * V, tl.where(visit.runs, 0, length), visit.is_faulty, m_v)
            return
    tensors, strides = (q, k, v, g, beta), (q_strides, k_strides, v_strides, g_strides, beta_strides)
    at = batch, head // (HV // H), head, o_k, m_k, o_v, m_v
    ahead = _token(tensors, strides, at, start, True if ONE_TOKEN else length > 0, PER_CHANNEL)
    rate, bias = 1.0, 0.0
    if A_log is not None:
        rate = tl.exp(tl.load(A_log + head).to(tl.float32))
    if dt_bias is not None:
        if PER_CHANNEL:
            bias = tl.load(dt_bias + head * K + o_k, m_k, other=0).to(tl.float32)
        else:
            bias = tl.load(dt_bias + head).to(tl.float32)
    if z is not None:
        b_weight = tl.load(norm_weight + o_v, m_v, other=0)
    tl.debug_barrier()  # or ptxas starts the state's loads only once q has arrived

    # Carried through the loop, a token is activated once for a warp, and not once for each thread that reads it.
    token = _activated(ahead, (rate, bias, lower_bound), L2NORM, GATE_ACTIVATION, BETA_SIGMOID)
    for step in range(1 if ONE_TOKEN else length):
        t = start + step
        b_q, b_k, b_v, b_decay, b_beta = token
        if z is not None:
            b_z = _channels(z, z_strides, batch, t, head, o_v, m_v)
        if rows.checkpoint_indices is not None:
            if (visit.checkpoint >= 0) & (step == visit.offset):
                tl.store(_tile(target, target_strides, visit.checkpoint, head, o_k, o_v), b_state, m_state)
        if not ONE_TOKEN:
            raw = _token(tensors, strides, at, t + 1, step + 1 < length, PER_CHANNEL)
        b_state *= b_decay[:, None] if PER_CHANNEL else b_decay
        if z is None:  # q reads the state before the write, so that neither sum waits for the other.
            b_held, b_o = tl.split(tl.sum(tl.join(b_state * b_k[:, None], b_state * b_q[:, None]), 0))
            b_u = b_beta * (b_v - b_held)
            b_state += b_k[:, None] * b_u[None, :]
            b_o = (b_o + tl.sum(b_q * b_k) * b_u) * scale
        else:  # Among a whole head's warps, a third sum would cost more than that.
            b_u = b_beta * (b_v - tl.sum(b_state * b_k[:, None], 0))
            b_state += b_k[:, None] * b_u[None, :]
            b_o = tl.sum(b_state * b_q[:, None], 0) * scale
            b_o *= tl.rsqrt(tl.sum(b_o * b_o) / V + eps) * b_weight.to(tl.float32)
            b_o *= activate(b_z.to(tl.float32), NORM_ACTIVATION)[0]
        tl.store(p_o, b_o, m_v)
        p_o += HV * V
        if token_state_indices is not None:
            token_row = row_or_none(tl.load(token_state_indices + batch * T + t), pool_rows)
            m_row = m_state & (token_row >= 0) & writes_tokens
            tl.store(_tile(target, target_strides, token_row, head, o_k, o_v), b_state, m_row)
        if not ONE_TOKEN:
            token = _activated(raw, (rate, bias, lower_bound), L2NORM, GATE_ACTIVATION, BETA_SIGMOID)

    if rows.checkpoint_indices is not None:
        if (visit.checkpoint >= 0) & (length == visit.offset):
            tl.store(_tile(target, target_strides, visit.checkpoint, head, o_k, o_v), b_state, m_state)
    if target is not None and (token_state_indices is None or rows.final_state_indices is not None):
        tl.store(_tile(target, target_strides, visit.write, head, o_k, o_v), b_state, m_state & (visit.write >= 0))
