"""The exact time split, for calls with too few heads to fill the GPU.

`summaries.py` finds what each segment does to a state, and `chain` composes those to give each its true starting state.
"""

import torch
import triton
import triton.language as tl

from ...launch import launch
from ...overlap import follow_previous_kernel, launch_options, overlaps
from ...replay import empty
from . import summaries
from . import workspace as ws
from .pieces import find_segment
from .scan import Prepared
from .steps import dot, halves
from .walk import state_tile

_ROWS = tl.constexpr(16)  # of the state, in one program of `chain`


@triton.jit
def _rows(Matrices, index, row, HEIGHT: tl.constexpr, HEADS: tl.constexpr):
    o_row = row + tl.arange(0, _ROWS)[:, None]
    return summaries.entries(Matrices, index, o_row, tl.arange(0, HEADS.BK)[None, :], HEIGHT, HEADS)


@triton.jit(do_not_specialize=["T", "span", "has_start"])
def chain(
    Offsets,
    Maps,
    Start,
    Starts,
    Totals,
    Segments,
    T,
    span,
    has_start,
    HEADS: tl.constexpr,
    STAGES: tl.constexpr,
    V_FIRST: tl.constexpr,
    REVERSE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """One program for each split sequence, value head and block of rows. It writes either the state at which each
    segment starts, or the whole sequence's summary. A packed batch has programs for each slot that may hold a summary,
    and those of a sequence's first segment do its work."""
    follow_previous_kernel(OVERLAP)
    HEIGHT: tl.constexpr = HEADS.VP if REVERSE else HEADS.VP + HEADS.BK
    BLOCKS: tl.constexpr = (HEADS.VP if Totals is None else HEIGHT) // _ROWS
    first, hv = tl.program_id(0) // BLOCKS // HEADS.HV, tl.program_id(0) // BLOCKS % HEADS.HV
    if Segments is None:
        first *= tl.cdiv(T, span * 64)
    sequence, at, _, place = find_segment(Segments, first, T, span)
    own, row, count = sequence * HEADS.HV + hv, tl.program_id(0) % BLOCKS * _ROWS, tl.cdiv(at[2], span * 64)
    if (place != 0) | (count < 2):
        return
    STEP: tl.constexpr = -HEADS.HV if REVERSE else HEADS.HV
    index = (first + count - 1 if REVERSE else first) * HEADS.HV + hv
    BK: tl.constexpr = HEADS.BK
    if Totals is None:
        p_state, m_state = state_tile(Start, own, row, _ROWS, V_FIRST, HEADS)
        s = tl.load(p_state, m_state & (has_start != 0), 0.0)
        tl.store(state_tile(Starts, index, row, _ROWS, V_FIRST, HEADS)[0], s, m_state)
        count -= 1
    else:
        o_row = row + tl.arange(0, _ROWS)[:, None]
        s = (o_row == HEADS.VP + tl.arange(0, BK)[None, :]).to(tl.float32)  # rows of [0; I]
    for step in tl.range(count, num_stages=STAGES):
        here = index + step * STEP
        m_high = ws.load_block(Maps, 2 * here * BK, 0, BK, BK, BK)
        m_low = ws.load_block(Maps, (2 * here + 1) * BK, 0, BK, BK, BK)
        if not REVERSE:
            m_high, m_low = m_high.T, m_low.T
        offset = tl.load(_rows(Offsets, here, row, HEADS.VP, HEADS), row < HEADS.VP, 0.0)
        high, low = halves(-s, m_high.dtype)  # Triton would turn a sum of products into one long chain
        s = offset - dot(high, m_high) - dot(high, m_low) - dot(low, m_high)
        if Totals is None:
            tl.store(state_tile(Starts, here + STEP, row, _ROWS, V_FIRST, HEADS)[0], s, m_state)
    if Totals is not None:
        tl.store(_rows(Totals, own, row, HEIGHT, HEADS), s)


def _chain(
    call: Prepared,
    offsets: torch.Tensor,
    maps: torch.Tensor,
    start: torch.Tensor | None,
    starts: torch.Tensor | None,
    totals: torch.Tensor | None,
    reverse: bool,
) -> None:
    plan, heads = call.plan, call.plan.heads
    rows = heads.VP if totals is None else totals.shape[2]
    chains = plan.sequences if plan.split and call.tables.segments is None else plan.summaries
    launch(
        chain,
        maps.device,
        (chains * heads.HV * rows // _ROWS.value,),
        offsets,
        call.blocks(maps, heads.BK),
        offsets if start is None else start,
        starts,
        totals,
        call.tables.segments,
        call.x.q.shape[1],
        plan.span,
        int(start is not None),
        HEADS=heads,
        STAGES=3 if plan.hardware.shared_bytes >= 200 * 1024 else 1,
        V_FIRST=call.v_first,
        REVERSE=reverse,
        OVERLAP=overlaps(plan.hardware),
        **launch_options(overlaps(plan.hardware)),
        num_warps=8 if heads.BK > 64 else 4,
        num_stages=1,
    )


def forward_starts(call: Prepared) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """If the call is split: the state at which each segment of a split sequence starts, and those segments' maps."""
    if _wanted(call, reverse=False):
        offsets, maps = summaries.of_states(call)
        starts = call.empty_states(offsets.shape[0])
        _chain(call, offsets, maps, call.x.initial_state, starts, None, reverse=False)
        if call.plan.split:
            return starts, maps
    return None, None


def reverse_starts(
    call: Prepared, maps: torch.Tensor | None, d_o: torch.Tensor, d_final: torch.Tensor | None
) -> torch.Tensor | None:
    """If the call is split: the gradient of the state that leaves each segment of a split sequence."""
    if _wanted(call, reverse=True):
        offsets = summaries.of_gradients(call, d_o)
        starts = call.empty_states(offsets.shape[0])
        maps = summaries.empty_maps(call, 0) if maps is None else maps
        _chain(call, offsets, maps, d_final, starts, None, reverse=True)
        if call.plan.split:
            return starts
    return None


def _totals(call: Prepared, offsets: torch.Tensor, maps: torch.Tensor, reverse: bool) -> torch.Tensor:
    """Each sequence's [C^T; M^T], or in reverse its D^T. For a call too short to split, this only compiles."""
    heads = call.plan.heads
    totals = empty(offsets, call.plan.sequences, heads.HV, heads.VP + (0 if reverse else heads.BK), heads.BK)
    _chain(call, offsets, maps, None, None, totals, reverse)
    return totals


def sequence_maps(call: Prepared) -> tuple[torch.Tensor, torch.Tensor]:
    """Each whole sequence's C and M, padded as the kernels hold them."""
    heads = call.plan.heads
    offsets, maps = summaries.of_states(call, whole=True)
    if call.plan.may_split:
        totals = _totals(call, offsets, maps, reverse=False).mT
        if call.plan.split:
            return totals[..., : heads.VP], totals[..., heads.VP :]
    return offsets.mT, maps.view(-1, heads.HV, 2, heads.BK, heads.BK).sum(2, dtype=torch.float32)


def sequence_gradients(call: Prepared, d_o: torch.Tensor) -> torch.Tensor:
    """Each whole sequence's D, padded likewise."""
    offsets = summaries.of_gradients(call, d_o, whole=True)
    if call.plan.may_split:
        totals = _totals(call, offsets, summaries.of_states(call, whole=True)[1], reverse=True)
        if call.plan.split:
            return totals.mT
    return offsets.mT


_compiled: set[tuple[object, ...]] = set()


def _wanted(call: Prepared, reverse: bool) -> bool:
    """Whether to launch the split's kernels. A call too short to split launches them once, on an empty grid, so that a
    longer one has nothing left to compile."""
    plan = call.plan
    if plan.split or not plan.may_split:
        return plan.split
    key = (
        plan.heads,
        reverse,
        plan.hardware,
        plan.gluon,
        plan.dtype,
        call.v_first,
        call.x.cu_seqlens is None,
        call.x.k.stride(1),
    )
    first = key not in _compiled
    _compiled.add(key)
    return first
