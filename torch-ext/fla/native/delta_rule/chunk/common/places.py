"""Finding a program's chunk or segment.

Sequences of one length need only arithmetic. Packed ones get tables, filled on the device, so the host never reads
`cu_seqlens`. A table has a fixed number of slots, and the unused ones hold no tokens.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

CHUNK = tl.constexpr(64)  # tokens
TABLE_FIELDS = tl.constexpr(8)
# The segments that a launch takes. A *lead* is the one at which the walk through a split sequence begins.
EVERY_SEGMENT, ONLY_LEADS, NO_LEADS = map(tl.constexpr, range(3))


class Place(NamedTuple):
    """Where a chunk is."""

    batch: Any
    first: Any  # Its first token.
    left: Any  # The tokens of its sequence from there on; 0 or less if there is no such chunk.


class Segment(NamedTuple):
    """A run of chunks through which one program takes some rows of one value head's state."""

    start: Any  # The place of its first chunk.
    first_chunk: Any  # That chunk's slot.
    chunks: Any
    hv: Any  # The value head.
    row: Any  # The program's first row.


class Head(NamedTuple):
    """One chunk of one value head."""

    at: Any
    hv: Any
    record: Any


@triton.jit
def adjacent(place):
    """An order within each 16 that gives four adjacent numbers to the places 2t, 2t + 1, 2t + 8 and 2t + 9, which one
    thread holds of a product's row."""
    return place & -15 | (place & 6) << 1 | (place & 8) >> 2


@triton.jit
def later(at, chunks):
    """The place of a chunk further on in the same sequence."""
    return Place(at.batch, at.first + CHUNK * chunks, at.left - CHUNK * chunks)


@triton.jit
def part_of(segment, first, end):
    """Its chunks first:end."""
    return Segment(later(segment.start, first), segment.first_chunk + first, end - first, segment.hv, segment.row)


@triton.jit
def chunk_at(segment, step, REVERSE: tl.constexpr, HEADS: tl.constexpr):
    """The place and the record of a step's chunk. Past the last step, no token is left."""
    start, first_chunk, chunks, hv, _ = segment
    chunk = chunks - 1 - step if REVERSE else step
    at = later(start, chunk)
    return Place(at.batch, at.first, tl.where(step < chunks, at.left, 0)), (first_chunk + chunk) * HEADS.HV + hv


@triton.jit
def find_chunk(Chunks, slot, n_tokens):
    """The place of the chunk in that slot."""
    if Chunks is None:
        chunks = tl.cdiv(n_tokens, CHUNK)
        first = slot % chunks * CHUNK
        at = Place(slot // chunks, first, n_tokens - first)
    else:
        at = Place(
            tl.cast(0, tl.int32), tl.load(Chunks + slot * TABLE_FIELDS + 1), tl.load(Chunks + slot * TABLE_FIELDS + 2)
        )
    return at


@triton.jit
def find_segment(Segments, slot, n_tokens, span):
    """Its sequence, its first chunk's place and slot, and its own place in the sequence: -1 for an unused slot."""
    if Segments is None:
        chunks = tl.cdiv(n_tokens, CHUNK)
        segments = tl.cdiv(chunks, span)
        sequence, place = slot // segments, slot % segments
        first = place * span * CHUNK
        at, first_chunk = Place(sequence, first, n_tokens - first), sequence * chunks + place * span
    else:
        at = find_chunk(Segments, slot, n_tokens)
        sequence = tl.load(Segments + slot * TABLE_FIELDS)
        first_chunk, place = tl.load(Segments + slot * TABLE_FIELDS + 3), tl.load(Segments + slot * TABLE_FIELDS + 4)
    return sequence, at, first_chunk, place


@triton.jit
def is_lead(at, place, span, REVERSE: tl.constexpr):
    is_last = at.left <= span * CHUNK
    return (place > 0) & is_last if REVERSE else (place == 0) & ~is_last
