"""A packed call's tables of chunks and segments, and clearing the tokens outside its sequences."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.arithmetic import cdiv
from ...runtime.launch import dependent_launch, launch
from .common import tables as kernels
from .common.places import TABLE_FIELDS
from .plan import Plan


class Tables(NamedTuple):
    """All are None unless the call is packed."""

    chunks: Tensor | None = None
    segments: Tensor | None = None
    stragglers: Tensor | None = None  # The rows that the table of segments then leaves out: see `Plan.most_stragglers`.


def make_tables(plan: Plan, cu_seqlens: Tensor | None, tokens: int, handover: Tensor | None = None) -> Tables:
    if cu_seqlens is None:
        return Tables()

    def new_table(slots: int) -> Tensor:
        return cu_seqlens.new_empty((slots * TABLE_FIELDS.value,), dtype=torch.int32)

    stragglers = new_table(kernels.SLOT_BLOCK.value) if plan.most_stragglers else None
    tables = Tables(new_table(plan.chunks), new_table(plan.segments), stragglers)
    # With no split, a sequence is long if one of its heads is more than half of what an SM gets on average.
    long_above = plan.span if plan.split else plan.span * plan.heads.HV // (2 * plan.hardware.sm_count)
    numbers = plan.sequences, tokens, plan.span, long_above, plan.chunks, plan.segments
    tiles = plan.heads.HV * plan.heads.padded_value_size // 64 if plan.most_stragglers else 0
    grid = cdiv(plan.chunks, kernels.SLOT_BLOCK.value), 2
    launch(
        kernels.fill_tables,
        cu_seqlens.device,
        grid,
        cu_seqlens,
        handover,
        *tables,
        *numbers,
        TILES=tiles,
        SM_COUNT=plan.hardware.sm_count,
        **dependent_launch(plan.hardware),
    )
    return tables


def clear_padding(
    plan: Plan, cu_seqlens: Tensor | None, by_token: tuple[Tensor, ...], states: Tensor | None, by_chunk: Tensor | None
) -> None:
    """The last launch of a packed call, on all of its results."""
    if cu_seqlens is None:
        return
    tokens, heads = by_token[0].shape[1], plan.heads
    launch(
        kernels.clear_padding,
        cu_seqlens.device,
        (plan.hardware.sm_count,),
        by_token,
        cu_seqlens.new_empty((0,), dtype=torch.float32) if states is None else states,  # One kernel serves both.
        by_chunk,
        cu_seqlens,
        plan.sequences,
        tokens,
        0 if states is None else plan.sequences,
        plan.chunks,
        WIDTHS=tuple(math.prod(tensor.shape[2:]) for tensor in by_token),
        STATE_WIDTH=heads.HV * heads.key_size * heads.value_size,
        CHUNK_WIDTH=0 if by_chunk is None else by_chunk.numel() // plan.chunks,
        **dependent_launch(plan.hardware),
    )
