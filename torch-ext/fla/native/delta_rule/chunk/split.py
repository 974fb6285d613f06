"""The exact time split, for calls with too few heads to fill the GPU, and the same algebra for whole sequences.

The segment at which a walk begins has its starting state from the outset. Where the plan `leads`, it is scanned while
the others are summarised, so that a GPU with room for n segments at once takes n + 1 in its two phases.

A call that is too short to be split launches these kernels on an empty grid, so that a longer one has nothing left to
compile. A replay leaves those launches out.
"""

import torch
from torch import Tensor

from ...runtime.hardware import Hardware
from ...runtime.launch import dependent_launch, launch
from .arguments import blocks_for
from .common.chain import CHAIN_ROWS, chain
from .common.places import NO_LEADS, ONLY_LEADS
from .kernel_set import Job, KernelSet, Scan, Summary


def map_dtype(card: Hardware) -> torch.dtype:
    return torch.float32 if card.kind == "interpreter" else torch.bfloat16


def chain_stages(card: Hardware) -> int:
    return 3 if card.shared_bytes >= 200 * 1024 else 1


def new_maps(job: Job, count: int) -> Tensor:
    heads, dtype = job.plan.heads, map_dtype(job.plan.hardware)
    rows = (count or 1) * (heads.HV * 2 * heads.padded_key_size)  # TMA takes no empty tensor.
    return job.x.q.new_empty((rows, heads.padded_key_size), dtype=dtype)


def summarise(
    kernels: KernelSet, job: Job, d_o: Tensor | None, is_whole: bool = False, follows_leads: bool = False
) -> Summary:
    """Unless `is_whole`, the segments that no scan needs are left out."""
    plan, heads = job.plan, job.plan.heads
    count = plan.segments if is_whole else plan.summaries
    offsets = job.work.scales.new_empty((count, heads.HV, heads.padded_value_size, heads.padded_key_size))
    # The backward chains in both directions, so without leads it needs the last segment's map as well.
    ends_from = 0 if is_whole else 1 if plan.backward and not plan.leads else plan.segments
    summary = Summary(offsets, new_maps(job, count) if d_o is None else None, d_o, ends_from, follows_leads)
    kernels.summarise(job, summary)
    return summary


def _chain(
    job: Job, summary: Summary, maps: Tensor | None, start: Tensor | None, starts: Tensor | None, totals: Tensor | None
) -> None:
    plan, heads = job.plan, job.plan.heads
    rows = heads.padded_value_size if totals is None else totals.shape[2]
    chains = plan.sequences if plan.split and (not plan.is_packed or plan.sequences == 1) else plan.summaries
    launch(
        chain,
        summary.offsets.device,
        (chains * (heads.HV * rows // CHAIN_ROWS.value),),
        summary.offsets,
        blocks_for(plan.hardware, new_maps(job, 0) if maps is None else maps, heads.padded_key_size),
        summary.offsets if start is None else start,
        job.pool,
        starts,
        totals,
        job.tables.segments,
        job.tokens,
        plan.span,
        int(start is not None),
        int(summary.follows_leads),
        HEADS=heads,
        STAGES=chain_stages(plan.hardware),
        V_FIRST=job.v_first,
        REVERSE=summary.d_o is not None,
        num_warps=8 if heads.padded_key_size > 64 else 4,
        num_stages=1,
        **dependent_launch(plan.hardware),
    )


def starts_of(job: Job, summary: Summary, maps: Tensor | None, d_final: Tensor | None = None) -> Tensor | None:
    """If the call is split: the state at which each segment of a split sequence starts, or from the summaries of a
    backward pass, the gradient of the state that leaves it."""
    if not job.plan.may_split:
        return None
    starts = job.new_states(job.plan.summaries)
    _chain(job, summary, maps, job.x.initial_state if summary.d_o is None else d_final, starts, None)
    return starts if job.plan.split else None


def forward_starts(kernels: KernelSet, job: Job) -> tuple[Tensor | None, Tensor | None]:
    """Those states and the segments' maps, for a backward whose forward has not saved them."""
    if not job.plan.may_split:
        return None, None
    summary = summarise(kernels, job, None)
    return starts_of(job, summary, summary.maps), summary.maps if job.plan.split else None


def ready_for(kernels: KernelSet, job: Job, scan: Scan, maps: Tensor | None = None) -> tuple[Scan, Tensor | None]:
    """Does all that must come before `scan`, and returns what is left of it, with the segments' maps. A reverse scan is
    given those of the forward."""
    plan = job.plan
    if not plan.may_split:
        return scan, None
    starts = job.new_states(plan.summaries)
    if plan.leads:
        kernels.scan(job, scan._replace(segment_starts=starts, takes=ONLY_LEADS.value))
        scan = scan._replace(takes=NO_LEADS.value)
    summary = summarise(kernels, job, scan.values if scan.reverse else None, follows_leads=plan.leads)
    maps = maps if scan.reverse else summary.maps
    _chain(job, summary, maps, scan.start, starts, None)
    return (scan._replace(segment_starts=starts), maps) if plan.split else (scan, None)


def _totals(job: Job, summary: Summary, maps: Tensor | None) -> Tensor:
    """Each sequence's [C^T; M^T], or in reverse its D^T."""
    heads = job.plan.heads
    rows = heads.padded_value_size + (heads.padded_key_size if summary.d_o is None else 0)
    totals = summary.offsets.new_empty((job.plan.sequences, heads.HV, rows, heads.padded_key_size))
    _chain(job, summary, maps, None, None, totals)
    return totals


def sequence_maps(job: Job, summary: Summary) -> tuple[Tensor, Tensor]:
    """Each whole sequence's C and M, padded as the kernels hold them."""
    heads = job.plan.heads
    if job.plan.may_split:
        totals = _totals(job, summary, summary.maps).mT
        if job.plan.split:
            return totals[..., : heads.padded_value_size], totals[..., heads.padded_value_size :]
    assert summary.maps is not None
    halves = summary.maps.view(-1, heads.HV, 2, heads.padded_key_size, heads.padded_key_size)
    return summary.offsets.mT, halves.sum(2, dtype=torch.float32)


def sequence_gradients(job: Job, summary: Summary, maps: Tensor) -> Tensor:
    """Each whole sequence's D^T, padded likewise."""
    if job.plan.may_split:
        totals = _totals(job, summary, maps)
        if job.plan.split:
            return totals
    return summary.offsets
