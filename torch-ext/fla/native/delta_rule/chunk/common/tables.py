"""The first and the last kernel of a packed call: filling its tables, and clearing the tokens outside its sequences."""

import triton
import triton.language as tl

from ....device.bounds import bounds_are_valid
from ....device.dependent_launch import wait_for_previous_kernel
from . import pool
from .places import CHUNK, TABLE_FIELDS

SLOT_BLOCK = tl.constexpr(64)


_WIDE_BLOCK = tl.constexpr(1024)


@triton.jit
def _bounds(CuSeqlens, Handover, sequence, sequences, valid):
    """The start and the length. If `cu_seqlens` is not valid, every sequence is empty, as is one that is done."""
    counts = (sequence < sequences) & valid
    start, end = tl.load(CuSeqlens + sequence, counts, 0), tl.load(CuSeqlens + sequence + 1, counts, 0)
    if Handover is not None:
        end = tl.where(pool.is_long(Handover, sequence, counts), end, start)
    return start.to(tl.int32), (end - start).to(tl.int32)


@triton.jit
def _survey(CuSeqlens, Handover, sequences, span, long_above, valid):
    """The segments of long sequences, and the chunks of all sequences."""
    segments, total = tl.zeros((_WIDE_BLOCK,), tl.int32), 0
    for block in range(0, sequences, _WIDE_BLOCK):
        own = tl.cdiv(_bounds(CuSeqlens, Handover, block + tl.arange(0, _WIDE_BLOCK), sequences, valid)[1], CHUNK)
        segments += tl.where(own > long_above, tl.cdiv(own, span), 0)
        total += tl.sum(own)
    return tl.sum(segments), total


@triton.jit
def _store_rows(Table, slot, row, is_used, mask):
    sequence, first, left, first_chunk, place = row
    fields = sequence, first, tl.where(is_used, left, 0), first_chunk, tl.where(is_used, place, -1)
    for field in tl.static_range(5):
        tl.store(Table + slot * TABLE_FIELDS + field, fields[field], mask)


@triton.jit(do_not_specialize=["sequences", "n_tokens", "span", "long_above", "chunks", "segments"])
def fill_tables(
    CuSeqlens,
    Handover,
    Chunks,
    Segments,
    Stragglers,
    sequences,
    n_tokens,
    span,
    long_above,
    chunks,
    segments,
    TILES: tl.constexpr,
    SM_COUNT: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Grid (blocks of slots, 2): fills the chunk table, or on the second axis the segment table.

    A row is (sequence, first token, tokens left, first chunk, place in the sequence). An empty sequence has no chunk
    but one segment, which passes its state through; with the Handover of `pool.py`, it has neither. The segments of
    sequences of more than `long_above` chunks come first. So the longest work starts first, and where those are the
    sequences that are split, only they need buffers for their summaries.

    Stragglers, which has one block of slots, takes the rows of sequences whose share of all chunks is above that
    of their narrow TILES among the SMs.
    """
    wait_for_previous_kernel(OVERLAP)
    in_segments, valid = tl.program_id(1) == 1, bounds_are_valid(CuSeqlens, sequences, n_tokens, _WIDE_BLOCK)
    size = tl.where(in_segments, span, 1)
    slot = tl.program_id(0) * SLOT_BLOCK + tl.arange(0, SLOT_BLOCK)
    front, total = _survey(CuSeqlens, Handover, sequences, span, long_above, valid)
    front = tl.where(in_segments, front, 0)
    in_front = slot < front
    rank = tl.where(in_front, slot, slot - front)  # among the slots of its own part of the table
    owner, first_rank, first_chunk = tl.zeros_like(slot), tl.zeros_like(slot), tl.zeros_like(slot)
    front_before, back_before = 0, 0
    for block in range(0, sequences, SLOT_BLOCK):
        sequence = block + tl.arange(0, SLOT_BLOCK)
        own_chunks = tl.cdiv(_bounds(CuSeqlens, Handover, sequence, sequences, valid)[1], CHUNK)
        own = tl.cdiv(own_chunks, size)
        if Handover is None:
            own = tl.where(sequence < sequences, tl.maximum(own, in_segments.to(tl.int32)), 0)
        own_front = tl.where(in_segments & (own_chunks > long_above), own, 0)
        own_back = own - own_front
        front_end, back_end = front_before + tl.cumsum(own_front), back_before + tl.cumsum(own_back)
        passed = tl.where(in_front[:, None], front_end[None, :], back_end[None, :]) <= rank[:, None]
        owner += tl.sum(passed.to(tl.int32), 1)
        first_rank += tl.sum(tl.where(passed, tl.where(in_front[:, None], own_front[None, :], own_back[None, :]), 0), 1)
        first_chunk += tl.sum(tl.where(passed, own_chunks[None, :], 0), 1)
        front_before, back_before = front_before + tl.sum(own_front), back_before + tl.sum(own_back)
    start, length = _bounds(CuSeqlens, Handover, owner, sequences, valid)
    place, is_used = rank - first_rank, owner < sequences
    row = owner, start + place * size * CHUNK, length - place * size * CHUNK, first_chunk + place * size, place
    m_chunks, m_segments = (slot < chunks) & ~in_segments, (slot < segments) & in_segments
    _store_rows(Chunks, slot, row, is_used, m_chunks)
    if Stragglers is not None:  # They are long, and so among the first slots.
        is_first = in_segments & (tl.program_id(0) == 0)
        straggles = (
            is_first & is_used & (tl.cdiv(length, CHUNK).to(tl.int64) * SM_COUNT > tl.cast(total, tl.int64) * TILES)
        )
        ahead = tl.cumsum(straggles.to(tl.int32))
        rank = tl.where(straggles, ahead - 1, tl.max(ahead) + slot - ahead)
        _store_rows(Stragglers, rank, row, straggles, is_first)
        is_used &= ~straggles
    _store_rows(Segments, slot, row, is_used, m_segments)


@triton.jit
def _fill(Output, row, value, WIDTH: tl.constexpr):
    for block in range(0, WIDTH, _WIDE_BLOCK):
        element = block + tl.arange(0, _WIDE_BLOCK)
        tl.store(Output + tl.cast(row, tl.int64) * WIDTH + element, value, element < WIDTH)


@triton.jit(do_not_specialize=["sequences", "n_tokens", "state_rows", "chunk_rows"])
def clear_padding(
    Outputs,
    States,
    ByChunk,
    CuSeqlens,
    sequences,
    n_tokens,
    state_rows,
    chunk_rows,
    WIDTHS: tl.constexpr,
    STATE_WIDTH: tl.constexpr,
    CHUNK_WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Zeros the tokens that belong to no sequence, or if `cu_seqlens` is not valid, fills every result with NaN.

    Its programs take turns at the rows. Each output is contiguous, with `WIDTHS[i]` elements a token. States has a row
    for each sequence, and ByChunk for each chunk; either may have no rows."""
    valid = bounds_are_valid(CuSeqlens, sequences, n_tokens, _WIDE_BLOCK)
    program, programs = tl.program_id(0), tl.num_programs(0)
    start = tl.load(CuSeqlens, valid, 0).to(tl.int32)
    covered = tl.load(CuSeqlens + sequences, valid, 0).to(tl.int32) - start
    wait_for_previous_kernel(OVERLAP)  # The bounds were ready before `fill_tables`.
    value = tl.where(valid, 0.0, float("nan"))
    for outside in range(program, n_tokens - covered, programs):
        for i in tl.static_range(len(WIDTHS)):
            _fill(Outputs[i], tl.where(outside < start, outside, outside + covered), value, WIDTHS[i])
    for row in range(program, tl.where(valid, 0, state_rows), programs):
        _fill(States, row, value, STATE_WIDTH)
    if ByChunk is not None:
        for row in range(program, tl.where(valid, 0, chunk_rows), programs):
            _fill(ByChunk, row, value, CHUNK_WIDTH)
