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


@triton.jit
def _load_map(Maps, index, BK: tl.constexpr, REVERSE: tl.constexpr):
    high = records.load_block(Maps, 2 * index * BK, 0, BK, BK, BK)
    low = records.load_block(Maps, (2 * index + 1) * BK, 0, BK, BK, BK)
    if not REVERSE:
        high, low = high.T, low.T
    return high, low


@triton.jit
def _mapped(s, m, offset):
    """offset + s m. It subtracts, as Triton would turn a sum of products into one long chain."""
    m_high, m_low = m
    high, low = halves(-s, m_high.dtype)
    return offset - dot(high, m_high) - dot(high, m_low) - dot(low, m_high)


@triton.jit(do_not_specialize=["n_tokens", "span", "has_start", "follows_leads"])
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
    follows_leads,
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
    whole sequence's summary. If it `follows_leads`, the second segment's start is there already.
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
        if follows_leads != 0:
            index, count = index + STEP, count - 1
            s = tl.load(state_tile(Starts, index, row, CHAIN_ROWS, V_FIRST, HEADS)[0], m_state, 0.0)
    else:
        o_row = row + tl.arange(0, CHAIN_ROWS)[:, None]
        s = (o_row == HEADS.padded_value_size + tl.arange(0, BK)[None, :]).to(tl.float32)  # rows of [0; I]
    for step in tl.range(count, num_stages=STAGES):
        here = index + step * STEP
        m = _load_map(Maps, here, BK, REVERSE)
        offset = tl.load(_rows(Offsets, here, row, HEADS.padded_value_size, HEADS), row < HEADS.padded_value_size, 0.0)
        s = _mapped(s, m, offset)
        if Totals is None:
            tl.store(state_tile(Starts, here + STEP, row, CHAIN_ROWS, V_FIRST, HEADS)[0], s, m_state)
    if Totals is not None:
        tl.store(_rows(Totals, own, row, HEIGHT, HEADS), s)


@triton.jit
def halve_maps(Maps, Halves, Passes, K: tl.constexpr, BK: tl.constexpr, MAPS_STRIDE: tl.constexpr):
    """Grid: one program for each of the float32 Maps. It does all that `chain_slots` would otherwise do in turn.

    Passes gets 0 for an M of zeros, which cuts the chain."""
    index, o_key = tl.program_id(0), tl.arange(0, BK)
    p_map = Maps + (index.to(tl.int64) * K + o_key[:, None]) * MAPS_STRIDE + o_key[None, :]
    m = tl.load(p_map, (o_key[:, None] < K) & (o_key[None, :] < K), 0.0)
    high, low = halves(m, Halves.dtype.element_ty)
    records.store_block(Halves, 2 * index * BK, high)
    records.store_block(Halves, (2 * index + 1) * BK, low)
    tl.store(Passes + index, tl.max((m != 0).to(tl.int32)))


@triton.jit(do_not_specialize=["ranks", "heads"])
def chain_slots(
    Constants,
    Halves,
    Passes,
    States,
    ranks,
    heads,
    PARTS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    CONSTANTS_STRIDE: tl.constexpr,
    STAGES: tl.constexpr,
    REVERSE: tl.constexpr,
):
    """Grid: one program for each head and CHAIN_ROWS values. The same chain between the slots of a divided batch.

    Constants and States are those of `ranks/exchange.py`, in float32, and the stride is between rows.
    """
    BLOCKS: tl.constexpr = (V + CHAIN_ROWS - 1) // CHAIN_ROWS
    head, o_key = tl.program_id(0) // BLOCKS, tl.arange(0, BK)
    o_value = tl.program_id(0) % BLOCKS * CHAIN_ROWS + tl.arange(0, CHAIN_ROWS)[:, None]
    m_state = (o_value < V) & (o_key[None, :] < K)
    s = tl.zeros((CHAIN_ROWS, BK), tl.float32)
    for step in tl.range(ranks * PARTS, num_stages=STAGES):
        slot = ranks * PARTS - 1 - step if REVERSE else step
        index = (tl.where(slot < ranks, slot, 2 * ranks - 1 - slot) * heads + head) * PARTS + slot // ranks
        o_row = index.to(tl.int64) * K + o_key
        passes = tl.load(Passes + index) != 0
        constant = tl.load(Constants + o_row[None, :] * CONSTANTS_STRIDE + o_value, m_state, 0.0)
        m = _load_map(Halves, index, BK, REVERSE)
        tl.store(States + o_row[None, :] * V + o_value, s, m_state)
        s = tl.where(passes, _mapped(s, m, constant), constant)
