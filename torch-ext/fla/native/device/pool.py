"""Finding a sequence's tokens and its rows of a pool, as `runtime/pool.py` does on the host."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..runtime.pool import CHECKPOINT_SPACING

_SPACING = tl.constexpr(CHECKPOINT_SPACING)


class Visit(NamedTuple):
    """A row that the sequence does not use is -1."""

    read: Any
    write: Any
    checkpoint: Any
    offset: Any
    runs: Any  # It is not padding, not empty and not faulty.
    is_faulty: Any  # Its output is NaN, and it writes no row.


@triton.jit
def row_or_none(index, pool_rows):
    return tl.where((index >= 0) & (index < pool_rows), index, -1).to(tl.int64)


@triton.jit
def visit_of(rows, sequence, length, pool_rows):
    """`rows` is a `Rows`."""
    own = sequence
    if rows.state_indices is not None:
        own = row_or_none(tl.load(rows.state_indices + sequence), pool_rows)
    read, write, is_live = own, own, own >= 0
    if rows.final_state_indices is not None:
        write = row_or_none(tl.load(rows.final_state_indices + sequence), pool_rows)
    if rows.has_initial_state is not None:
        continues = tl.load(rows.has_initial_state + sequence) != 0
        read, is_live = tl.where(continues, own, -1), is_live | (~continues & (write >= 0))
    is_live &= length > 0
    checkpoint, offset, is_faulty = tl.full([], -1, tl.int64), tl.zeros([], tl.int64), False
    if rows.checkpoint_indices is not None:
        checkpoint = row_or_none(tl.load(rows.checkpoint_indices + sequence), pool_rows)
        offset = tl.load(rows.checkpoint_offsets + sequence).to(tl.int64)
        is_faulty = is_live & (checkpoint >= 0) & ((offset < 0) | (offset > length) | (offset % _SPACING != 0))
        is_live &= ~is_faulty
    return Visit(read, write, checkpoint, offset, is_live, is_faulty)


@triton.jit
def fill_tokens(p_first, stride, length, is_faulty, mask):
    """The output of a sequence that does not run."""
    for t in range(length):
        tl.store(p_first + tl.cast(t, tl.int64) * stride, tl.where(is_faulty, float("nan"), 0.0), mask)


@triton.jit
def fill_outside(p_output, stride, mask, CuSeqlens, sequence, sequences, T, is_valid):
    """A sequence's share of the tokens that lie outside all of them: zeros, or with bad bounds NaN for every token."""
    start = tl.where(is_valid, tl.load(CuSeqlens), 0).to(tl.int64)
    covered = tl.where(is_valid, tl.load(CuSeqlens + sequences), 0).to(tl.int64) - start
    for outside in range(sequence, T - covered, sequences):
        token = tl.where(outside < start, outside, outside + covered)
        tl.store(p_output + token * stride, tl.where(is_valid, 0.0, float("nan")), mask)
