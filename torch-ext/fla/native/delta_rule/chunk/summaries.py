"""What each segment does to a state, found for all segments at once.

A segment maps the state S to C + M S, and the gradient of the state after it to D + M^T dS. An *offset* is C^T or D^T,
as [VP, BK] in float32. A *map* is M as [2 * BK, BK]: two bfloat16 `halves`, which a product takes as they are.
"""

import torch
import triton
import triton.language as tl

from ...launch import launch
from ...replay import empty
from .pieces import find_segment
from .scan import Prepared
from .steps import halves
from .walk import walk_backward, walk_map


@triton.jit
def entries(Matrices, index, o_row, o_key, HEIGHT: tl.constexpr, HEADS: tl.constexpr):
    """Pointers into one of some [HEIGHT, BK] matrices."""
    o_entry = o_row * HEADS.BK + o_key
    return Matrices + tl.cast(index, tl.int64) * (HEIGHT * HEADS.BK) + o_entry


@triton.jit(do_not_specialize=["T", "span", "ends_from"])
def summarise(
    Q,
    K,
    V,
    Mixers,
    Inverses,
    Scales,
    Tiles,
    Offsets,
    Maps,
    Segments,
    T,
    span,
    ends_from,
    HEADS: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
):
    """One program for each segment, value head and [BV, BV] block of C. Without Maps, V is dO, and a program finds BV
    rows of D^T. The segment at which a walk would end is left out unless its place is `ends_from` or later."""
    BK: tl.constexpr = HEADS.BK
    ACROSS: tl.constexpr = HEADS.VP // BV
    BLOCKS: tl.constexpr = ACROSS if Maps is None else ACROSS * (BK // BV)
    index, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    _, at, first_chunk, place = find_segment(Segments, index // HEADS.HV, T, span)
    ends = place == 0 if Maps is None else at[2] <= span * 64
    if (place < 0) | (ends & (place < ends_from)):
        return
    segment = at, first_chunk, tl.minimum(tl.cdiv(at[2], 64), span), index % HEADS.HV, block % ACROSS * BV
    o_value, o_key = segment[4] + tl.arange(0, BV), tl.arange(0, BK)[None, :]
    if Maps is None:
        d = tl.zeros((BV, BK), tl.float32)
        d = walk_backward(d, segment, Q, K, V, Mixers, Inverses, Scales, Tiles, None, None, HEADS, STAGES)
        tl.store(entries(Offsets, index, o_value[:, None], o_key, HEADS.VP, HEADS), d)
    else:
        o_row = block // ACROSS * BV + tl.arange(0, BV)[:, None]
        m, c = walk_map((o_row == o_key).to(tl.float32), segment, K, V, Inverses, Scales, Tiles, HEADS, STAGES)
        tl.store(entries(Offsets, index, o_value[None, :], o_row, HEADS.VP, HEADS), c)
        if block % ACROSS == 0:
            p_map = Maps + tl.cast(index, tl.int64) * (2 * BK * BK) + (o_row * BK + o_key)
            high, low = halves(m, Maps.dtype.element_ty)
            tl.store(p_map, high)
            tl.store(p_map + BK * BK, low)


def _summarise(call: Prepared, d_o: torch.Tensor | None, maps: torch.Tensor | None, whole: bool) -> torch.Tensor:
    plan, heads, reverse = call.plan, call.plan.heads, d_o is not None
    if plan.gluon_walks:
        from .sm90.gdn_walk import summarise_sm90 as kernel

        tiling = plan.gluon_tiling(True, reverse)
    else:
        kernel, tiling = summarise, plan.summary_tiling(1 + reverse + heads.per_channel)
    offsets = empty(call.work.scales, _count(call, whole), heads.HV, heads.VP, heads.BK)
    # The backward chains in both directions, so it needs the last segment's M as well.
    ends_from = 0 if whole else 1 if plan.backward else plan.segments
    launch(
        kernel,
        offsets.device,
        (offsets.numel() // (tiling.BV * (heads.BK if reverse else tiling.BV)),),
        *call.operands(call.x.v if d_o is None else d_o, reverse, tiling),
        offsets,
        maps,
        call.tables.segments,
        call.x.q.shape[1],
        plan.span,
        ends_from,
        HEADS=heads,
        BV=tiling.BV,
        STAGES=tiling.stages,
        **tiling.launch_options(),
    )
    return offsets


def _count(call: Prepared, whole: bool) -> int:
    return call.plan.segments if whole else call.plan.summaries


def empty_maps(call: Prepared, count: int) -> torch.Tensor:
    heads = call.plan.heads
    dtype = torch.float32 if call.plan.hardware.kind == "interpreter" else torch.bfloat16
    return empty(call.x.q, max(count, 1) * heads.HV * 2 * heads.BK, heads.BK, dtype=dtype)  # TMA takes no empty tensor


def of_states(call: Prepared, *, whole: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """Each segment's C^T and M. Unless `whole`, those that no scan needs are left out."""
    maps = empty_maps(call, _count(call, whole))
    return _summarise(call, None, maps, whole), maps


def of_gradients(call: Prepared, d_o: torch.Tensor, *, whole: bool = False) -> torch.Tensor:
    """Each segment's D^T."""
    return _summarise(call, d_o, None, whole)
