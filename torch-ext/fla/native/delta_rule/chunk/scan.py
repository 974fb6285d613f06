"""The sequential half: one program for each segment, value head and block of value channels."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...hardware import Hardware
from ...launch import launch
from ...replay import empty
from ..call import Inputs, Options
from . import float16
from . import workspace as ws
from .pieces import Tables, find_segment, make_tables
from .plan import CHUNK, Plan, Tiling, make_plan
from .prepare import prepare
from .tokens import tiled
from .walk import state_tile, walk_backward, walk_forward


class Prepared(NamedTuple):
    """A call, ready to be scanned."""

    x: Inputs
    plan: Plan
    tables: Tables
    work: ws.Workspace
    scale: float
    v_first: bool

    def tiled(self, tensor: torch.Tensor | None, width: int) -> Any:
        if tensor is None:
            return None
        if self.plan.gluon_walks:
            from .sm90.copies import chunks_of

            return chunks_of(tensor, self.x.cu_seqlens is not None, width)
        return tiled(tensor, width, self.plan.hardware.has_tma, self.x.cu_seqlens is not None)

    def blocks(self, matrix: torch.Tensor | None, rows: int, columns: int | None = None) -> Any:
        return ws.blocks(matrix, rows, columns, self.plan.hardware.has_tma)

    def state_blocks(self, matrix: torch.Tensor | None, rows: int) -> Any:
        if self.plan.gluon_walks:
            from .sm90.copies import rows_of

            return rows_of(matrix, rows)
        return self.blocks(matrix, rows)

    def operands(self, values: torch.Tensor, queries: bool, tiling: Tiling) -> tuple[Any, ...]:
        """What a walk reads: Q, K, V (or dO), Mixers, Inverses, Scales and Tiles."""
        x, heads, work = self.x, self.plan.heads, self.work
        q, k = (None, None) if heads.per_channel else (x.q if queries else None, x.k)
        inputs = self.tiled(q, heads.BK), self.tiled(k, heads.BK), self.tiled(values, tiling.BV)
        return (
            *inputs,
            work.mixers,
            work.inverses,
            work.scales,
            self.blocks(work.tiles, CHUNK),
        )

    def empty_states(self, *count: int, dtype: torch.dtype = torch.float32, zeros: bool = False) -> torch.Tensor:
        heads = self.plan.heads
        sizes = (heads.V, heads.K) if self.v_first else (heads.K, heads.V)
        return empty(self.x.q, *count, heads.HV, *sizes, dtype=dtype, zeros=zeros)


def channels_last(x: torch.Tensor) -> torch.Tensor:
    return x if x.ndim == 3 or x.stride(3) == 1 else x.contiguous()


def dense_state(state: torch.Tensor | None) -> torch.Tensor | None:
    """Contiguous float32, and aligned like the states that we allocate, from which the scan cannot tell it."""
    if state is None:
        return None
    state = state.float().contiguous()
    return state.clone() if state.data_ptr() & 15 else state


def dense_where_needed(x: Inputs, options: Options) -> Inputs:
    """The kernels take any strides between tokens, heads and batches, and nowhere else."""
    activated = options.gate_activation
    q, k, v, g, beta = map(channels_last, x[:5])
    return Inputs(
        q,
        k,
        v,
        g,
        beta,
        x.A_log.contiguous() if activated and x.A_log is not None else None,
        x.dt_bias.contiguous() if activated and x.dt_bias is not None else None,
        dense_state(x.initial_state),
        None if x.cu_seqlens is None else x.cu_seqlens.contiguous(),
    )


def prepare_call(x: Inputs, options: Options, plan: Plan) -> Prepared:
    """`x` is as `dense_where_needed` returns it. A fused plan leaves the workspace for its forward scan to fill."""
    tables, scale = make_tables(plan, x.cu_seqlens, x.q.shape[1]), float(options.scale)
    work = ws.allocate(plan, x.q) if plan.fused else prepare(x, scale, plan, tables)
    return Prepared(x, plan, tables, work, scale, options.state_v_first)


def prepare_summaries(x: Inputs, options: Options, hardware: Hardware, backward: bool) -> Prepared:
    """For sequences of one length that are summarised, and not scanned."""
    assert x.cu_seqlens is None
    x, options = float16.with_unit_keys(dense_where_needed(x._replace(initial_state=None), options), options)
    return prepare_call(x, options, make_plan(x, options, hardware, backward)._replace(fused=False))


@triton.jit(do_not_specialize=["T", "span", "has_start", "has_end"])
def scan(
    Q,
    K,
    V,
    Mixers,
    Inverses,
    Scales,
    Tiles,
    O,
    States,
    Errors,
    Start,
    SegmentStarts,
    End,
    Segments,
    T,
    span,
    has_start,
    has_end,
    HEADS: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    V_FIRST: tl.constexpr,
    REVERSE: tl.constexpr,
):
    """Start and End have a state for each sequence, and SegmentStarts for each segment of a split one. Whether they are
    used is decided at run time, so that neither an initial state nor the time split costs a compilation. In reverse, V
    is dO and O is dV."""
    BLOCKS: tl.constexpr = HEADS.VP // BV
    index, row = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BV
    hv = index % HEADS.HV
    sequence, at, first_chunk, place = find_segment(Segments, index // HEADS.HV, T, span)
    if place < 0:
        return
    segment = at, first_chunk, tl.minimum(tl.cdiv(at[2], 64), span), hv, row
    is_split = (place > 0) | (at[2] > span * 64)
    source, source_index = tl.where(is_split, SegmentStarts, Start), tl.where(is_split, index, sequence * HEADS.HV + hv)
    p_state, m_state = state_tile(tl.multiple_of(source, 16), source_index, row, BV, V_FIRST, HEADS)
    s = tl.load(p_state, m_state & (is_split | (has_start != 0)), 0.0)
    if REVERSE:
        s = walk_backward(s, segment, Q, K, V, Mixers, Inverses, Scales, Tiles, O, States, HEADS, STAGES)
        ends = place == 0
    else:
        s = walk_forward(
            s, segment, Q, K, V, Mixers, Inverses, Scales, Tiles, O, States, Errors, HEADS, STAGES, V_FIRST
        )
        ends = at[2] <= span * 64
    if ends & (has_end != 0):
        p_state, m_state = state_tile(End, sequence * HEADS.HV + hv, row, BV, V_FIRST, HEADS)
        tl.store(p_state, s, m_state)


def run_scan(
    call: Prepared,
    values: torch.Tensor,
    start: torch.Tensor | None,
    segment_starts: torch.Tensor | None,
    *,
    end: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    states: torch.Tensor | None = None,
    errors: torch.Tensor | None = None,
    reverse: bool = False,
) -> None:
    plan, heads, unused = call.plan, call.plan.heads, call.work.scales
    if plan.fused and not reverse:
        from .sm90.gdn_scan import run_fused

        return run_fused(call, start, end, out, states, errors)
    backward = reverse or errors is not None
    if states is not None and not backward:  # Only the portable scan stores states in the caller's layout.
        call = call._replace(plan=plan._replace(gluon=False))
    if call.plan.gluon_walks:
        from .sm90.gdn_walk import scan_sm90 as kernel

        tiling = plan.gluon_tiling(plan.crowded, out is not None)
    else:
        kernel, tiling = scan, plan.scan_tiling(1 + (out is not None) + heads.per_channel, states is not None)
    launch(
        kernel,
        values.device,
        (plan.segments * heads.HV * (heads.VP // tiling.BV),),
        *call.operands(values, out is not None, tiling),
        call.tiled(out, tiling.BV),
        call.state_blocks(states, tiling.BV) if backward else states,
        call.state_blocks(errors, tiling.BV),
        unused if start is None else start,
        unused if segment_starts is None else segment_starts,
        unused if end is None else end,
        call.tables.segments,
        values.shape[1],
        plan.span,
        int(start is not None),
        int(end is not None),
        HEADS=heads,
        BV=tiling.BV,
        STAGES=tiling.stages,
        V_FIRST=call.v_first,
        REVERSE=reverse,
        **tiling.launch_options(),
    )
