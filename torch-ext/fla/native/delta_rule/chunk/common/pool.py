"""Scanning in place on a pool of states, whose rows are dense and may lie any distance apart.

The decode kernel runs first. It takes the short sequences and the padding, and writes a *handover* for each sequence:
whether it is left to the chunked kernels, and its rows, which are then known to be inside the pool or -1. A scan goes
through its segment in two *legs*, of which the first ends at the checkpoint.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .places import CHUNK

_IS_LONG, _READ, _WRITE, _CHECKPOINT, _CHECKPOINT_CHUNKS, FIELDS = map(tl.constexpr, range(6))


class Pool(NamedTuple):
    handover: Any
    row_stride: Any


class Legs(NamedTuple):
    """Of one segment. A row that it does not write is -1."""

    first: Any  # 1 if it has no checkpoint, and so only the second leg.
    cut: Any  # The chunks of the first leg.
    checkpoint: Any
    final: Any
    row_stride: Any


@triton.jit
def hand_over(Handover, sequence, visit, is_long):
    entry = is_long, visit.read, visit.write, visit.checkpoint, visit.offset // CHUNK
    for field in tl.static_range(FIELDS):
        tl.store(Handover + sequence * FIELDS + field, entry[field].to(tl.int32))


@triton.jit
def is_long(Handover, sequence, exists):
    return tl.load(Handover + sequence * FIELDS + _IS_LONG, exists, 0) != 0


@triton.jit
def starting_row(States, pool, sequence):
    """The sequence's row, and whether it has one."""
    row = tl.load(pool.handover + sequence * FIELDS + _READ)
    return States + row.to(tl.int64) * pool.row_stride, row >= 0


@triton.jit
def legs_of(pool, sequence, at, place, span):
    entry = pool.handover + sequence * FIELDS
    cut, checkpoint = tl.load(entry + _CHECKPOINT_CHUNKS) - place * span, tl.load(entry + _CHECKPOINT)
    is_here = (checkpoint >= 0) & ((cut > 0) | (place == 0)) & (cut <= span)
    final = tl.where(at.left <= span * CHUNK, tl.load(entry + _WRITE), -1)
    return Legs(tl.where(is_here, 0, 1), tl.where(is_here, cut, 0), checkpoint, final, pool.row_stride)


@triton.jit
def leg_chunks(legs, leg, chunks):
    """The first chunk of a leg, and the one after its last."""
    return tl.where(leg == 0, 0, legs.cut), tl.where(leg == 0, legs.cut, chunks)


@triton.jit
def leg_row(States, legs, leg):
    """The row that gets the state after a leg, and whether there is one."""
    row = tl.where(leg == 0, legs.checkpoint, legs.final)
    return States + row.to(tl.int64) * legs.row_stride, row >= 0
