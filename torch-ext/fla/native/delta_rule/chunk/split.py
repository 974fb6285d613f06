"""The exact time split, for calls with too few heads to fill the GPU.

A segment maps the state S to C + M S, and the gradient of the state after it to D + M^T dS. `summarise` finds these for
all segments at once, and `chain` composes them to give each segment its true starting state. A segment's summary is
[C^T; M^T] or D^T in float32: VP rows, and in the forward BK more.
"""

import torch
import triton
import triton.language as tl

from ...launch import launch
from ...replay import empty
from .pieces import find_segment, find_sequence
from .scan import Prepared
from .steps import wide_dot
from .walk import state_tile, walk_backward, walk_forward

_ROWS = tl.constexpr(16)  # of the state, in one program of `chain`


@triton.jit
def _summary_tile(Summaries, index, row, ROWS: tl.constexpr, HEIGHT: tl.constexpr, HEADS: tl.constexpr):
    o_tile = (row + tl.arange(0, ROWS)[:, None]) * HEADS.BK + tl.arange(0, HEADS.BK)[None, :]
    return Summaries + tl.cast(index, tl.int64) * (HEIGHT * HEADS.BK) + o_tile


@triton.jit
def _identity_rows(row, ROWS: tl.constexpr, HEADS: tl.constexpr):
    """Some rows of [0; I]. Rows past V meet zero values, so the recurrence turns this into [C^T; M^T]."""
    return (row + tl.arange(0, ROWS)[:, None] == HEADS.VP + tl.arange(0, HEADS.BK)[None, :]).to(tl.float32)


@triton.jit(do_not_specialize=["T", "span", "ends_from"])
def summarise(
    Q,
    K,
    V,
    Mixers,
    Inverses,
    Scales,
    Tiles,
    Summaries,
    Segments,
    T,
    span,
    ends_from,
    HEADS: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    REVERSE: tl.constexpr,
):
    """One program for each segment, value head and block of rows. The segment at which a walk through the sequence
    would end is summarised only if its place is `ends_from` or later."""
    HEIGHT: tl.constexpr = HEADS.VP if REVERSE else HEADS.VP + HEADS.BK
    index, row = tl.program_id(0) // (HEIGHT // BV), tl.program_id(0) % (HEIGHT // BV) * BV
    _, at, first_chunk, place = find_segment(Segments, index // HEADS.HV, T, span)
    ends = place == 0 if REVERSE else at[2] <= span * 64
    if (place < 0) | (ends & (place < ends_from)):
        return
    segment = at, first_chunk, tl.minimum(tl.cdiv(at[2], 64), span), index % HEADS.HV, row
    s = _identity_rows(row, BV, HEADS)
    if REVERSE:
        s = walk_backward(s, segment, Q, K, V, Mixers, Inverses, Scales, Tiles, None, None, HEADS, STAGES)
    else:
        s = walk_forward(s, segment, Q, K, V, Mixers, Inverses, Scales, Tiles, None, None, None, HEADS, STAGES, True)
    tl.store(_summary_tile(Summaries, index, row, BV, HEIGHT, HEADS), s)


@triton.jit(do_not_specialize=["T", "span", "slots", "has_start"])
def chain(
    Offsets,
    Maps,
    Start,
    Starts,
    Totals,
    Segments,
    FirstSegments,
    T,
    span,
    slots,
    has_start,
    HEADS: tl.constexpr,
    STAGES: tl.constexpr,
    V_FIRST: tl.constexpr,
    REVERSE: tl.constexpr,
):
    """One program for each sequence, value head and block of rows. It writes either the state at which each segment
    starts, or the whole sequence's summary. C or D comes from Offsets, and M from Maps."""
    HEIGHT: tl.constexpr = HEADS.VP if REVERSE else HEADS.VP + HEADS.BK
    BLOCKS: tl.constexpr = (HEADS.VP if Totals is None else HEIGHT) // _ROWS
    own, row = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * _ROWS
    first, count = find_sequence(Segments, FirstSegments, own // HEADS.HV, T, span, slots)
    STEP: tl.constexpr = -HEADS.HV if REVERSE else HEADS.HV
    index = (first + count - 1 if REVERSE else first) * HEADS.HV + own % HEADS.HV
    if Totals is None:
        p_state, m_state = state_tile(Start, own, row, _ROWS, V_FIRST, HEADS)
        s = tl.load(p_state, m_state & (has_start != 0), 0.0)
        tl.store(state_tile(Starts, index, row, _ROWS, V_FIRST, HEADS)[0], s, m_state)
        count -= 1
    else:
        s = _identity_rows(row, _ROWS, HEADS)
    for step in tl.range(count, num_stages=STAGES):
        here = index + step * STEP
        m_t = tl.load(_summary_tile(Maps, here, HEADS.VP, HEADS.BK, HEADS.VP + HEADS.BK, HEADS))
        offset = tl.load(_summary_tile(Offsets, here, row, _ROWS, HEIGHT, HEADS), row < HEADS.VP, 0.0)
        s = wide_dot(s, m_t.T if REVERSE else m_t) + offset
        if Totals is None:
            tl.store(state_tile(Starts, here + STEP, row, _ROWS, V_FIRST, HEADS)[0], s, m_state)
    if Totals is not None:
        tl.store(_summary_tile(Totals, own, row, _ROWS, HEIGHT, HEADS), s)


def _empty_summaries(call: Prepared, count: int, reverse: bool) -> torch.Tensor:
    heads = call.plan.heads
    return empty(call.work.scales, count, heads.HV, heads.VP + (0 if reverse else heads.BK), heads.BK)


def summaries(call: Prepared, d_o: torch.Tensor | None = None, *, whole: bool = False) -> torch.Tensor:
    """Each segment's [C^T; M^T], or given `d_o` its D^T. Unless `whole`, those that no scan needs are left out."""
    plan, heads, reverse = call.plan, call.plan.heads, d_o is not None
    tiling = plan.summary_tiling(1 + reverse + heads.per_channel)
    result = _empty_summaries(call, plan.segments if whole or plan.split else 0, reverse)
    # The backward chains in both directions, so it needs the last segment's M as well.
    ends_from = 0 if whole else 1 if plan.backward else plan.segments
    launch(
        summarise,
        result.device,
        (result.numel() // (tiling.BV * heads.BK),),
        *call.operands(call.x.v if d_o is None else d_o, reverse, reverse, tiling),
        result,
        call.tables.segments,
        call.x.q.shape[1],
        plan.span,
        ends_from,
        HEADS=heads,
        BV=tiling.BV,
        STAGES=tiling.stages,
        REVERSE=reverse,
        num_warps=tiling.warps,
        num_stages=1,
    )
    return result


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
    launch(
        chain,
        maps.device,
        (plan.sequences * heads.HV * rows // _ROWS.value if plan.split else 0,),
        offsets,
        maps,
        maps if start is None else start,
        starts,
        totals,
        call.tables.segments,
        call.tables.first_segments,
        call.x.q.shape[1],
        plan.span,
        plan.segments,
        int(start is not None),
        HEADS=heads,
        STAGES=3 if plan.hardware.shared_bytes >= 200 * 1024 else 1,
        V_FIRST=call.v_first,
        REVERSE=reverse,
        num_warps=8 if heads.BK > 64 else 4,
        num_stages=1,
    )


def forward_starts(call: Prepared) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The state at which each segment starts, and if the call is split, the segments' summaries."""
    if _wanted(call, reverse=False):
        maps = summaries(call)
        starts = call.empty_states(maps.shape[0])
        _chain(call, maps, maps, call.x.initial_state, starts, None, reverse=False)
        if call.plan.split:
            return starts, maps
    return call.x.initial_state, None


def reverse_starts(
    call: Prepared, maps: torch.Tensor | None, d_o: torch.Tensor, d_final: torch.Tensor | None
) -> torch.Tensor | None:
    """The gradient of the state that leaves each segment."""
    if _wanted(call, reverse=True):
        offsets = summaries(call, d_o)
        starts = call.empty_states(offsets.shape[0])
        _chain(call, offsets, offsets if maps is None else maps, d_final, starts, None, reverse=True)
        if call.plan.split:
            return starts
    return d_final


def sequence_summaries(call: Prepared, d_o: torch.Tensor | None = None) -> torch.Tensor:
    """Each whole sequence's [C^T; M^T], or given `d_o` its D^T."""
    offsets = summaries(call, d_o, whole=True)
    if not call.plan.may_split:
        return offsets
    totals = _empty_summaries(call, call.plan.sequences, d_o is not None)
    maps = offsets if d_o is None else summaries(call, whole=True)
    _chain(call, offsets, maps, None, None, totals, reverse=d_o is not None)
    return totals if call.plan.split else offsets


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
        plan.dtype,
        call.v_first,
        call.x.cu_seqlens is None,
        call.x.k.stride(1),
    )
    first = key not in _compiled
    _compiled.add(key)
    return first
