"""KDA's gradients for one chunk of one value head. Each channel has its own decay, which scales q and k."""

import triton
import triton.language as tl

from ..common import levels, records
from ..common.places import CHUNK
from ..common.steps import activate_gate, dot, load_raw_gate
from ..common.tokens import load_tile
from .gradient_steps import add_to_group, store_gate_gradient, through_pairs, through_states, value_rows


@triton.jit
def _through_levels(Levels, sums, dp, da, q, k, g, beta):
    """Adds the pairs of tokens to `sums`: dq, dk, beta's gradient, and the gates' before its running sum.

    The levels go from the largest blocks down. Once every decay within a block, and its inverse, is in the range of
    the operands' type, the block's anchor serves all its pairs, and no lower level is needed. Below level 0, which
    only float16 can reach, a token is its own anchor.
    """
    dq, dk, dbeta, from_here = sums
    RANGE: tl.constexpr = levels.NARROW_RANGE if dp.dtype == tl.float16 else levels.WIDE_RANGE
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    level = tl.cast(levels.LEVELS - 1, tl.int32)
    while level >= -1:
        reads = (i >> tl.maximum(level, 0)) & 1 == 1
        from_anchor = dot(levels.spans(Levels, tl.maximum(level, 0)), g) * (tl.where(reads, 1.0, -1.0) * (level >= 0))
        last = (level < 0) | (tl.max(tl.abs(from_anchor)) <= RANGE)
        reading = tl.exp2(tl.minimum(from_anchor, tl.where(last | reads, RANGE, float("-inf"))))
        writing = tl.exp2(tl.minimum(-from_anchor, tl.where(last | ~reads, RANGE, float("-inf"))))
        queries, readers = q * reading.to(q.dtype), k * reading.to(k.dtype)
        writers = k * (writing * beta[:, None]).to(k.dtype)
        m_block = (j >= i & -(1 << level + 1)).to(dp.dtype)
        dp_block, da_block = dp * m_block, da * m_block

        through = dot(dp_block, writers)
        dq += through * reading
        from_here += through * queries
        through = dot(da_block, writers)
        dk += through * reading
        from_here += through * readers
        through = dot(da_block.T, readers, dot(dp_block.T, queries))
        from_here -= through * writers
        through *= writing
        dk += through * beta[:, None]
        dbeta += tl.sum(through * k, 1)
        level = tl.where(last, -2, level - 1)
    return dq, dk, dbeta, from_here


@triton.jit
def kda_head(
    Levels,
    Q,
    K,
    gates,
    scanned,
    Scales,
    out,
    head,
    scale,
    HEADS: tl.constexpr,
    ACT: tl.constexpr,
    BV: tl.constexpr,
    KB: tl.constexpr,
):
    """Returns beta's gradient."""
    at, hv, record = head
    h, i, j = hv // (HEADS.HV // HEADS.H), tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    DTYPE: tl.constexpr = K.base.dtype.element_ty
    beta = tl.load(records.vector(Scales, record, records.BETA, HEADS))
    k_norm = tl.load(records.vector(Scales, record, records.K_NORM, HEADS))
    q_norm = tl.load(records.vector(Scales, record, records.Q_NORM, HEADS)) * scale
    held = value_rows(scanned, head, 0, BV, HEADS)
    dp, da = through_pairs(scanned, head, held, HEADS)
    # Masked by a product: LLVM would move a `where` behind the cast, and then keep each half in a register of its own.
    dp = (dp * q_norm[:, None] * k_norm[None, :]).to(DTYPE) * (i >= j).to(DTYPE)
    da = (da * -k_norm[:, None] * k_norm[None, :]).to(DTYPE) * (i > j).to(DTYPE)

    dbeta = tl.zeros_like(beta)
    for column in tl.range(0, HEADS.key_size, KB, disable_licm=True):
        q, k = load_tile(Q, at, h, column, HEADS.key_size, KB), load_tile(K, at, h, column, HEADS.key_size, KB)
        raw_gate = load_raw_gate(gates, at, hv, column, KB, HEADS)
        decay = tl.load(records.decay_of(Scales, record, HEADS) + column + tl.arange(0, KB))
        dq, dk, dk_write, d_decay = through_states(scanned, head, held, column, KB, HEADS)
        from_start, to_end = levels.spans(Levels, levels.FROM_START), levels.spans(Levels, levels.TO_END)
        g = activate_gate(raw_gate, ACT).to(to_end.dtype)
        reading = tl.exp2(dot(from_start, g))
        dq *= reading * q_norm[:, None]
        dk *= reading * -k_norm[:, None]
        dk_write *= tl.exp2(dot(to_end, g)) * k_norm[:, None]
        by_writing = (k * dk_write * beta[:, None]).to(DTYPE)
        sums = dq, dk + dk_write * beta[:, None], dbeta + tl.sum(k * dk_write, 1), q * dq + k * dk
        dq, dk, dbeta, from_here = _through_levels(Levels, sums, dp, da, q, k, g, beta)

        add_to_group(out.dq, head, column, dq, HEADS)
        add_to_group(out.dk, head, column, dk, HEADS)
        onwards = levels.spans(Levels, levels.FROM_START).T.to(DTYPE)
        dg = dot(1 - onwards, by_writing, tl.broadcast_to((d_decay * decay)[None, :], dq.shape))
        dg = dot(onwards, from_here.to(DTYPE), dg)
        if not DTYPE.is_fp32():  # with what the rounding left out, or the pairs would not cancel
            dg = dot(onwards, (from_here - from_here.to(DTYPE)).to(DTYPE), dg)
        store_gate_gradient(gates, out, head, column, dg, HEADS, ACT)
    return dbeta
