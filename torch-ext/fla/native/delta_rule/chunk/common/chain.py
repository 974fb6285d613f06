"""Composing the summaries of a sequence's segments, to give each its true starting state.

A segment maps the state S to C + M S, and the gradient of the state after it to D + M^T dS. An *offset* is C^T or D^T,
as [padded V, padded K] in float32. A *map* is M as two bfloat16 `halves`, one above the other, which a product takes as
they are.
"""

import triton
import triton.language as tl

from ....device.dependent_launch import wait_for_previous_kernel
from . import records
from .places import CHUNK, find_segment
from .pool import starting_row
from .states import state_tile, summary_entries
from .steps import dot, halves

CHAIN_ROWS = tl.constexpr(16)  # of the state, in one program of `chain`


@triton.jit
def _rows(Matrices, index, row, HEIGHT: tl.constexpr, HEADS: tl.constexpr):
    o_row = row + tl.arange(0, CHAIN_ROWS)[:, None]
    return summary_entries(Matrices, index, o_row, tl.arange(0, HEADS.padded_key_size)[None, :], HEIGHT, HEADS)


@triton.jit(do_not_specialize=["n_tokens", "span", "has_start"])
def chain(
    Offsets,
    Maps,
    Start,
    pool,
    Starts,
    Totals,
    Segments,
    n_tokens,
    span,
    has_start,
    HEADS: tl.constexpr,
    STAGES: tl.constexpr,
    V_FIRST: tl.constexpr,
    REVERSE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Grid: one program for each split sequence, value head and CHAIN_ROWS rows of the state.

    A packed batch has programs for each slot that may hold a summary, and those of a sequence's first segment do its
    work. Offsets is [summaries, HV, padded V, padded K], and Maps has a map for each of those. Start has a state for
    each sequence, or is a `pool`. It writes either Starts, the state at which each segment starts; or Totals, each
    whole sequence's summary.
    """
    wait_for_previous_kernel(OVERLAP)
    HEIGHT: tl.constexpr = HEADS.padded_value_size if REVERSE else HEADS.padded_value_size + HEADS.padded_key_size
    BLOCKS: tl.constexpr = (HEADS.padded_value_size if Totals is None else HEIGHT) // CHAIN_ROWS
    first, hv = tl.program_id(0) // BLOCKS // HEADS.HV, tl.program_id(0) // BLOCKS % HEADS.HV
    if Segments is None:
        first *= tl.cdiv(n_tokens, span * CHUNK)
    sequence, at, _, place = find_segment(Segments, first, n_tokens, span)
    own, row, count = sequence * HEADS.HV + hv, tl.program_id(0) % BLOCKS * CHAIN_ROWS, tl.cdiv(at.left, span * CHUNK)
    if (place != 0) | (count < 2):
        return
    STEP: tl.constexpr = -HEADS.HV if REVERSE else HEADS.HV
    index = (first + count - 1 if REVERSE else first) * HEADS.HV + hv
    BK: tl.constexpr = HEADS.padded_key_size
    if Totals is None:
        if pool is not None:
            Start, has_start = starting_row(Start, pool, sequence)
            own = hv
        p_state, m_state = state_tile(Start, own, row, CHAIN_ROWS, V_FIRST, HEADS)
        s = tl.load(p_state, m_state & (has_start != 0), 0.0).to(tl.float32)
        tl.store(state_tile(Starts, index, row, CHAIN_ROWS, V_FIRST, HEADS)[0], s, m_state)
        count -= 1
    else:
        o_row = row + tl.arange(0, CHAIN_ROWS)[:, None]
        s = (o_row == HEADS.padded_value_size + tl.arange(0, BK)[None, :]).to(tl.float32)  # rows of [0; I]
    for step in tl.range(count, num_stages=STAGES):
        here = index + step * STEP
        m_high = records.load_block(Maps, 2 * here * BK, 0, BK, BK, BK)
        m_low = records.load_block(Maps, (2 * here + 1) * BK, 0, BK, BK, BK)
        if not REVERSE:
            m_high, m_low = m_high.T, m_low.T
        offset = tl.load(_rows(Offsets, here, row, HEADS.padded_value_size, HEADS), row < HEADS.padded_value_size, 0.0)
        high, low = halves(-s, m_high.dtype)  # Triton would turn a sum of products into one long chain
        s = offset - dot(high, m_high) - dot(high, m_low) - dot(low, m_high)
        if Totals is None:
            tl.store(state_tile(Starts, here + STEP, row, CHAIN_ROWS, V_FIRST, HEADS)[0], s, m_state)
    if Totals is not None:
        tl.store(_rows(Totals, own, row, HEIGHT, HEADS), s)
