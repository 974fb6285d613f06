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
def _split_segments(CuSeqlens, Handover, sequences, span, valid):
    """How many segments belong to sequences that have several."""
    counts = tl.zeros((_WIDE_BLOCK,), tl.int32)
    for block in range(0, sequences, _WIDE_BLOCK):
        own = tl.cdiv(
            _bounds(CuSeqlens, Handover, block + tl.arange(0, _WIDE_BLOCK), sequences, valid)[1], span * CHUNK
        )
        counts += tl.where(own > 1, own, 0)
    return tl.sum(counts)


@triton.jit(do_not_specialize=["sequences", "n_tokens", "span", "chunks", "segments"])
def fill_tables(CuSeqlens, Handover, Chunks, Segments, sequences, n_tokens, span, chunks, segments):
    """Grid (blocks of slots, 2): fills the chunk table, or on the second axis the segment table.

    A row is (sequence, first token, tokens left, first chunk, place in the sequence). An empty sequence has no chunk
    but one segment, which passes its state through; with the Handover of `pool.py`, it has neither. The segments of
    split sequences come first, so that only those need buffers for their summaries, and the longest work starts first.
    """
    in_segments, valid = tl.program_id(1) == 1, bounds_are_valid(CuSeqlens, sequences, n_tokens, _WIDE_BLOCK)
    size = tl.where(in_segments, span, 1)
    slot = tl.program_id(0) * SLOT_BLOCK + tl.arange(0, SLOT_BLOCK)
    front = tl.where(in_segments, _split_segments(CuSeqlens, Handover, sequences, span, valid), 0)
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
        own_front = tl.where(in_segments & (own > 1), own, 0)
        own_back = own - own_front
        front_end, back_end = front_before + tl.cumsum(own_front), back_before + tl.cumsum(own_back)
        passed = tl.where(in_front[:, None], front_end[None, :], back_end[None, :]) <= rank[:, None]
        owner += tl.sum(passed.to(tl.int32), 1)
        first_rank += tl.sum(tl.where(passed, tl.where(in_front[:, None], own_front[None, :], own_back[None, :]), 0), 1)
        first_chunk += tl.sum(tl.where(passed, own_chunks[None, :], 0), 1)
        front_before, back_before = front_before + tl.sum(own_front), back_before + tl.sum(own_back)
    start, length = _bounds(CuSeqlens, Handover, owner, sequences, valid)
    place = tl.where(owner < sequences, rank - first_rank, -1)
    left = tl.where(owner < sequences, length - place * size * CHUNK, 0)
    row = (owner, start + place * size * CHUNK, left, first_chunk + place * size, place)
    for field in tl.static_range(5):
        tl.store(Chunks + slot * TABLE_FIELDS + field, row[field], (slot < chunks) & ~in_segments)
        tl.store(Segments + slot * TABLE_FIELDS + field, row[field], (slot < segments) & in_segments)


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
    wait_for_previous_kernel(OVERLAP)
    valid = bounds_are_valid(CuSeqlens, sequences, n_tokens, _WIDE_BLOCK)
    program, programs = tl.program_id(0), tl.num_programs(0)
    start = tl.load(CuSeqlens, valid, 0).to(tl.int32)
    covered = tl.load(CuSeqlens + sequences, valid, 0).to(tl.int32) - start
    value = tl.where(valid, 0.0, float("nan"))
    for outside in range(program, n_tokens - covered, programs):
        for i in tl.static_range(len(WIDTHS)):
            _fill(Outputs[i], tl.where(outside < start, outside, outside + covered), value, WIDTHS[i])
    for row in range(program, tl.where(valid, 0, state_rows), programs):
        _fill(States, row, value, STATE_WIDTH)
    if ByChunk is not None:
        for row in range(program, tl.where(valid, 0, chunk_rows), programs):
            _fill(ByChunk, row, value, CHUNK_WIDTH)
