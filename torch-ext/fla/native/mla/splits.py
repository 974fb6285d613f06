"""The split policy: how many programs share a call's contexts. It sees shapes only, never a length.

A *row* is one head of one query token. A sequence's rows are cut into blocks, `lanes` blocks run side by side so that
they find each other's cache tiles in L2, and one such round of a sequence over its whole context is a *task*.
`schedule.py` deals the tasks out to the programs, on the device.
"""

from typing import NamedTuple

from ..runtime.arithmetic import cdiv

MAX_SPLITS = 256


class Plan(NamedTuple):
    programs: int  # for each lane and KV head
    lanes: int
    splits: int  # the pieces of every task, or 0 where the device decides
    slots: int  # unfinished pieces that the workspace holds, for each lane and KV head
    most_pieces: int  # of one task


def mean_rows(tokens: int, sequences: int, group: int) -> int:
    """The rows that an average sequence has for each KV head."""
    return cdiv(tokens, sequences) * group


def plan(
    num_kv_splits: int | None, *, tokens: int, sequences: int, group: int, kv_heads: int, block_rows: int, resident: int
) -> Plan:
    """`resident` is the number of programs that the device runs at once."""
    lanes = min(cdiv(mean_rows(tokens, sequences, group), block_rows), max(1, resident // kv_heads))
    if num_kv_splits is not None:
        # However the tokens are shared among the sequences, each leaves at most one round partly filled.
        tasks = min(sequences, tokens) + (tokens * group - 1) // (lanes * block_rows)
        programs = tasks * num_kv_splits
        return Plan(programs, lanes, num_kv_splits, programs if num_kv_splits > 1 else 0, num_kv_splits)
    programs = max(1, resident // (lanes * kv_heads))
    # A few idle SMs cost no bandwidth, and with a multiple of the batch, equal lengths are cut at their ends.
    if programs % sequences <= programs // 10:
        programs -= programs % sequences
    # Only a program's first and last pieces can be parts of a task.
    return Plan(programs, lanes, 0, 2 * programs, programs)
