"""Cutting sequences into chunks and segments, and finding a program's piece.

Equal-length sequences need only arithmetic. Packed ones get tables, filled on the device, so the host never reads
`cu_seqlens`. A table has a fixed number of slots, and the unused ones hold no tokens.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...launch import launch
from ...overlap import follow_previous_kernel, launch_options, overlaps
from ...replay import empty
from ..bounds import bounds_are_valid
from .plan import Plan, cdiv

_FIELDS = tl.constexpr(8)
_BLOCK = tl.constexpr(64)
_WIDE_BLOCK = tl.constexpr(1024)


class Tables(NamedTuple):
    chunks: torch.Tensor | None = None
    segments: torch.Tensor | None = None


@triton.jit
def _bounds(CuSeqlens, sequence, sequences, valid):
    """The start and the length. If `cu_seqlens` is not valid, every sequence is empty."""
    start = tl.load(CuSeqlens + sequence, (sequence < sequences) & valid, 0)
    end = tl.load(CuSeqlens + sequence + 1, (sequence < sequences) & valid, 0)
    return start.to(tl.int32), (end - start).to(tl.int32)


@triton.jit
def _split_segments(CuSeqlens, sequences, span, valid):
    """How many segments belong to sequences that have several."""
    counts = tl.zeros((_WIDE_BLOCK,), tl.int32)
    for block in range(0, sequences, _WIDE_BLOCK):
        own = tl.cdiv(_bounds(CuSeqlens, block + tl.arange(0, _WIDE_BLOCK), sequences, valid)[1], span * 64)
        counts += tl.where(own > 1, own, 0)
    return tl.sum(counts)


@triton.jit(do_not_specialize=["sequences", "T", "span", "chunks", "segments"])
def cut(CuSeqlens, Chunks, Segments, sequences, T, span, chunks, segments):
    """Grid (blocks of slots, 2): fills the chunk table, or on the second axis the segment table.

    A row is (sequence, first token, tokens left, first chunk, place in the sequence). An empty sequence has no chunk
    but one segment, which passes its state through. The segments of split sequences come first, so that only those
    need buffers for their summaries, and so that the longest work starts first.
    """
    in_segments, valid = tl.program_id(1) == 1, bounds_are_valid(CuSeqlens, sequences, T, _WIDE_BLOCK)
    size = tl.where(in_segments, span, 1)
    slot = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    front = tl.where(in_segments, _split_segments(CuSeqlens, sequences, span, valid), 0)
    in_front = slot < front
    rank = tl.where(in_front, slot, slot - front)  # among the slots of its own part of the table
    owner, first_rank, first_chunk = tl.zeros_like(slot), tl.zeros_like(slot), tl.zeros_like(slot)
    front_before, back_before = 0, 0
    for block in range(0, sequences, _BLOCK):
        sequence = block + tl.arange(0, _BLOCK)
        own_chunks = tl.cdiv(_bounds(CuSeqlens, sequence, sequences, valid)[1], 64)
        own = tl.where(sequence < sequences, tl.maximum(tl.cdiv(own_chunks, size), in_segments.to(tl.int32)), 0)
        own_front = tl.where(in_segments & (own > 1), own, 0)
        own_back = own - own_front
        front_end, back_end = front_before + tl.cumsum(own_front), back_before + tl.cumsum(own_back)
        passed = tl.where(in_front[:, None], front_end[None, :], back_end[None, :]) <= rank[:, None]
        owner += tl.sum(passed.to(tl.int32), 1)
        first_rank += tl.sum(tl.where(passed, tl.where(in_front[:, None], own_front[None, :], own_back[None, :]), 0), 1)
        first_chunk += tl.sum(tl.where(passed, own_chunks[None, :], 0), 1)
        front_before, back_before = front_before + tl.sum(own_front), back_before + tl.sum(own_back)
    start, length = _bounds(CuSeqlens, owner, sequences, valid)
    place = tl.where(owner < sequences, rank - first_rank, -1)
    left = tl.where(owner < sequences, length - place * size * 64, 0)
    row = (owner, start + place * size * 64, left, first_chunk + place * size, place)
    for field in tl.static_range(5):
        tl.store(Chunks + slot * _FIELDS + field, row[field], (slot < chunks) & ~in_segments)
        tl.store(Segments + slot * _FIELDS + field, row[field], (slot < segments) & in_segments)


@triton.jit
def _fill(Output, row, value, WIDTH: tl.constexpr):
    for block in range(0, WIDTH, _WIDE_BLOCK):
        element = block + tl.arange(0, _WIDE_BLOCK)
        tl.store(Output + tl.cast(row, tl.int64) * WIDTH + element, value, element < WIDTH)


@triton.jit(do_not_specialize=["sequences", "T", "state_rows", "chunk_rows"])
def clear(
    Outputs,
    States,
    ByChunk,
    CuSeqlens,
    sequences,
    T,
    state_rows,
    chunk_rows,
    WIDTHS: tl.constexpr,
    STATE_WIDTH: tl.constexpr,
    CHUNK_WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Zeros the tokens that belong to no sequence, or if `cu_seqlens` is not valid, fills every result with NaN.

    Each output is contiguous, with `WIDTHS[i]` elements a token. States has a row for each sequence, and ByChunk for
    each chunk; either may have no rows."""
    follow_previous_kernel(OVERLAP)
    valid = bounds_are_valid(CuSeqlens, sequences, T, _WIDE_BLOCK)
    program, programs = tl.program_id(0), tl.num_programs(0)
    start = tl.load(CuSeqlens, valid, 0).to(tl.int32)
    covered = tl.load(CuSeqlens + sequences, valid, 0).to(tl.int32) - start
    value = tl.where(valid, 0.0, float("nan"))
    for outside in range(program, T - covered, programs):
        for i in tl.static_range(len(WIDTHS)):
            _fill(Outputs[i], tl.where(outside < start, outside, outside + covered), value, WIDTHS[i])
    for row in range(program, tl.where(valid, 0, state_rows), programs):
        _fill(States, row, value, STATE_WIDTH)
    if ByChunk is not None:
        for row in range(program, tl.where(valid, 0, chunk_rows), programs):
            _fill(ByChunk, row, value, CHUNK_WIDTH)


def make_tables(plan: Plan, cu_seqlens: torch.Tensor | None, T: int) -> Tables:
    if cu_seqlens is None:
        return Tables()
    tables = Tables(*(empty(cu_seqlens, n * _FIELDS.value, dtype=torch.int32) for n in (plan.chunks, plan.segments)))
    grid = cdiv(plan.chunks, _BLOCK.value), 2
    launch(cut, cu_seqlens.device, grid, cu_seqlens, *tables, plan.sequences, T, plan.span, plan.chunks, plan.segments)
    return tables


def clear_padding(
    plan: Plan,
    cu_seqlens: torch.Tensor | None,
    outputs: tuple[torch.Tensor, ...],
    states: torch.Tensor | None,
    by_chunk: torch.Tensor | None,
) -> None:
    """The last launch of a packed call. `outputs` have a row for each token."""
    if cu_seqlens is None:
        return
    T, heads = outputs[0].shape[1], plan.heads
    launch(
        clear,
        cu_seqlens.device,
        (plan.hardware.processors,),
        outputs,
        empty(cu_seqlens, 0, dtype=torch.float32) if states is None else states,  # one kernel serves both
        by_chunk,
        cu_seqlens,
        plan.sequences,
        T,
        0 if states is None else plan.sequences,
        plan.chunks,
        WIDTHS=tuple(output.numel() // T for output in outputs),
        STATE_WIDTH=heads.HV * heads.K * heads.V,
        CHUNK_WIDTH=0 if by_chunk is None else by_chunk.numel() // plan.chunks,
        OVERLAP=overlaps(plan.hardware),
        **launch_options(overlaps(plan.hardware)),
    )


@triton.jit
def find_chunk(Chunks, slot, T):
    """(batch, first token, tokens left in the sequence)."""
    if Chunks is None:
        chunks = tl.cdiv(T, 64)
        first = slot % chunks * 64
        at = slot // chunks, first, T - first
    else:
        at = tl.cast(0, tl.int32), tl.load(Chunks + slot * _FIELDS + 1), tl.load(Chunks + slot * _FIELDS + 2)
    return at


@triton.jit
def find_segment(Segments, slot, T, span):
    """Its sequence, its first chunk's place and slot, and its own place in the sequence: -1 for an unused slot."""
    if Segments is None:
        chunks = tl.cdiv(T, 64)
        segments = tl.cdiv(chunks, span)
        sequence, place = slot // segments, slot % segments
        first = place * span * 64
        at, first_chunk = (sequence, first, T - first), sequence * chunks + place * span
    else:
        at = find_chunk(Segments, slot, T)
        sequence = tl.load(Segments + slot * _FIELDS)
        first_chunk, place = tl.load(Segments + slot * _FIELDS + 3), tl.load(Segments + slot * _FIELDS + 4)
    return sequence, at, first_chunk, place
