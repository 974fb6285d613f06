"""A server's pool of states: which rows a call's sequences read and write. `device/pool.py` has the kernels' side."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import INDICES, Checks
from .eager import dense

CHECKPOINT_SPACING = 64  # tokens


class Rows(NamedTuple):
    """Each has an entry for every sequence. An index that is negative or past the pool names no row."""

    state_indices: Tensor | None = None  # None stands for row n.
    has_initial_state: Tensor | None = None  # None stands for True.
    final_state_indices: Tensor | None = None  # None stands for `state_indices`.
    checkpoint_offsets: Tensor | None = None
    checkpoint_indices: Tensor | None = None

    def dense(self) -> "Rows":
        return Rows._make(map(dense, self))

    @property
    def are_given(self) -> bool:
        return any(each is not None for each in self)


def check_rows(checks: Checks, rows: Rows, name: str, pool: Tensor, sequences: int) -> None:
    for field, each in zip(Rows._fields, rows, strict=True):
        if each is not None:
            checks.tensor(field, each, (torch.bool,) if field == "has_initial_state" else INDICES, (sequences,), "N")
    if (rows.checkpoint_offsets is None) != (rows.checkpoint_indices is None):
        checks.fail("checkpoint_offsets and checkpoint_indices must be given together")
    checks.writable(name, pool)


class Visit(NamedTuple):
    """A sequence that is neither padding nor empty. A row that it does not use is None."""

    sequence: int
    start: int  # Its tokens are start:end, counted over the whole batch.
    end: int
    read: int | None
    write: int | None
    checkpoint: int | None
    offset: int


def visits(checks: Checks, rows: Rows, pool: Tensor, shape: Sequence[int], cu_seqlens: Tensor | None) -> list[Visit]:
    """For a route without our kernels, which reads the indices on the host. `shape` is the batch's and its length."""
    batch, tokens = shape
    bounds = [n * tokens for n in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    checks.bounds(bounds, batch * tokens)
    named, continues, finals, offsets, checkpoints = (None if each is None else each.tolist() for each in rows)

    def row(index: int) -> int | None:
        return index if 0 <= index < len(pool) else None

    found = []
    for n, (start, end) in enumerate(pairwise(bounds)):
        own, is_fresh = row(n if named is None else named[n]), continues is not None and not continues[n]
        write = own if finals is None else row(finals[n])
        if start < end and (own is not None or (is_fresh and write is not None)):
            checkpoint = None if checkpoints is None else row(checkpoints[n])
            offset = 0 if offsets is None or checkpoint is None else offsets[n]
            if offset % CHECKPOINT_SPACING or not 0 <= offset <= end - start:
                expected = f"be a multiple of {CHECKPOINT_SPACING} from 0 to its sequence's {end - start} tokens"
                checks.refuse(f"checkpoint_offsets[{n}]", expected, offset)
            found.append(Visit(n, start, end, None if is_fresh else own, write, checkpoint, offset))
    return found


def is_ready_for_output(out: Tensor, source: Tensor) -> bool:
    """Whether kernels that make a dense result of `source`'s type may write it there while they read `source`."""
    is_alike = out.dtype == source.dtype and out.is_contiguous()
    return is_alike and not out.data_ptr() & 15 and out.data_ptr() != source.data_ptr()


def delivered(result: Tensor, out: Tensor | None) -> tuple[Tensor | None]:
    """An op's results, where the caller may have given a buffer for the one that it has."""
    if out is not None and result is not out:
        out.copy_(result)
    return (result if out is None else None,)
