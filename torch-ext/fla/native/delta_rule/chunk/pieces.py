"""Cutting sequences into chunks and segments, and finding a program's piece.

Equal-length sequences need only arithmetic. Packed ones get tables, filled on the device, so the host never reads
`cu_seqlens`. A table has a fixed number of slots, and the unused ones hold no tokens.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...launch import launch
from ...replay import empty
from .plan import Plan, cdiv

_FIELDS = tl.constexpr(8)
_BLOCK = tl.constexpr(64)


class Tables(NamedTuple):
    chunks: torch.Tensor | None = None
    segments: torch.Tensor | None = None
    first_segments: torch.Tensor | None = None  # of each sequence


@triton.jit
def _bounds(CuSeqlens, sequence, sequences, T):
    """Clamped, so that wrong values in `cu_seqlens` cannot lead outside the tensors."""
    start = tl.load(CuSeqlens + sequence, sequence < sequences, 0)
    end = tl.load(CuSeqlens + sequence + 1, sequence < sequences, 0)
    start = tl.minimum(tl.maximum(start, 0), T)
    return start.to(tl.int32), (tl.minimum(tl.maximum(end, start), T) - start).to(tl.int32)


@triton.jit(do_not_specialize=["sequences", "T", "span", "chunks", "segments"])
def cut(CuSeqlens, Chunks, Segments, FirstSegments, sequences, T, span, chunks, segments):
    """Grid (blocks of slots, 2): fills the chunk table, or on the second axis the segment table.

    A row is (sequence, first token, tokens left, first chunk, place in the sequence). An empty sequence has no chunk
    but one segment, which passes its state through.
    """
    in_segments = tl.program_id(1)
    size = tl.where(in_segments == 1, span, 1)
    slot = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    owner, first_slot, first_chunk = tl.zeros_like(slot), tl.zeros_like(slot), tl.zeros_like(slot)
    pieces_before, chunks_before = 0, 0
    for block in range(0, sequences, _BLOCK):
        sequence = block + tl.arange(0, _BLOCK)
        own_chunks = tl.cdiv(_bounds(CuSeqlens, sequence, sequences, T)[1], 64)
        own_pieces = tl.where(sequence < sequences, tl.maximum(tl.cdiv(own_chunks, size), in_segments), 0)
        piece_end = pieces_before + tl.cumsum(own_pieces)
        if (in_segments == 1) & (tl.program_id(0) == 0):
            tl.store(FirstSegments + sequence, tl.minimum(piece_end - own_pieces, segments - 1), sequence < sequences)
        passed = piece_end[None, :] <= slot[:, None]
        owner += tl.sum(passed.to(tl.int32), 1)
        first_slot += tl.sum(tl.where(passed, own_pieces[None, :], 0), 1)
        first_chunk += tl.sum(tl.where(passed, own_chunks[None, :], 0), 1)
        pieces_before += tl.sum(own_pieces)
        chunks_before += tl.sum(own_chunks)
    start, length = _bounds(CuSeqlens, owner, sequences, T)
    place = tl.where(owner < sequences, slot - first_slot, -1)
    first_chunk += place * size
    left = tl.minimum(length - place * size * 64, (chunks - first_chunk) * 64)
    row = (owner, start + place * size * 64, tl.where(owner < sequences, tl.maximum(left, 0), 0), first_chunk, place)
    for field in tl.static_range(5):
        tl.store(Chunks + slot * _FIELDS + field, row[field], (slot < chunks) & (in_segments == 0))
        tl.store(Segments + slot * _FIELDS + field, row[field], (slot < segments) & (in_segments == 1))


@triton.jit(do_not_specialize=["sequences", "T"])
def clear(Outputs, CuSeqlens, sequences, T, WIDTHS: tl.constexpr):
    """Zeros the tokens that belong to no sequence. Each output is contiguous, with `WIDTHS[i]` elements a token."""
    start = _bounds(CuSeqlens, 0, sequences, T)[0]
    last, length = _bounds(CuSeqlens, sequences - 1, sequences, T)
    for outside in range(tl.program_id(0), start + T - last - length, tl.num_programs(0)):
        token = tl.cast(tl.where(outside < start, outside, outside - start + last + length), tl.int64)
        for i in tl.static_range(len(WIDTHS)):
            for block in range(0, WIDTHS[i], 1024):
                element = block + tl.arange(0, 1024)
                tl.store(Outputs[i] + token * WIDTHS[i] + element, 0.0, element < WIDTHS[i])


def make_tables(plan: Plan, cu_seqlens: torch.Tensor | None, T: int) -> Tables:
    if cu_seqlens is None:
        return Tables()
    sizes = plan.chunks * _FIELDS.value, plan.segments * _FIELDS.value, plan.sequences
    tables = Tables(*(empty(cu_seqlens, size, dtype=torch.int32) for size in sizes))
    grid = cdiv(plan.chunks, _BLOCK.value), 2
    launch(cut, cu_seqlens.device, grid, cu_seqlens, *tables, plan.sequences, T, plan.span, plan.chunks, plan.segments)
    return tables


def clear_padding(plan: Plan, cu_seqlens: torch.Tensor | None, *outputs: torch.Tensor) -> None:
    if cu_seqlens is not None:
        T, grid = outputs[0].shape[1], (plan.hardware.processors,)
        widths = tuple(output.numel() // T for output in outputs)
        launch(clear, cu_seqlens.device, grid, outputs, cu_seqlens, plan.sequences, T, WIDTHS=widths)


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


@triton.jit
def find_sequence(Segments, FirstSegments, sequence, T, span, slots):
    """Its first segment's slot, and how many segments it has."""
    if Segments is None:
        count = tl.cdiv(T, span * 64)
        first = sequence * count
    else:
        first = tl.load(FirstSegments + sequence)
        count = tl.cdiv(find_chunk(Segments, first, T)[2], span * 64)
        count = tl.minimum(tl.maximum(count, 1), slots - first)
    return first, count
