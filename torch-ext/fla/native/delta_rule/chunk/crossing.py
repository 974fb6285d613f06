"""`pipeline.py` for one sequence that crosses ranks, in stages between which the ranks exchange summaries.

The stages share one preparation. The segments that are summarised for the exchange also let the scans fill the GPU.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.arithmetic import cdiv
from ...runtime.hardware import Hardware
from ...runtime.launch import launch
from ..call import DeltaCall
from . import float16, pipeline, split
from .arguments import blocks_for
from .common import chain
from .common.states import Scanned
from .kernel_set import Job, KernelSet, Scan, Summary
from .plan import make_plan, padded_keys
from .tables import Tables
from .workspace import Workspace


class _Kept(NamedTuple):
    """What the backward's stages get. Until `prepare`, the last four may be None."""

    starts: Any
    maps: Any
    mixers: Any
    inverses: Any
    scales: Any
    tiles: Any


def _resumed(call: DeltaCall, backward: bool, work: Workspace | None = None) -> tuple[KernelSet, Job]:
    """Without `work`, it prepares."""
    plan = make_plan(call, backward, crosses=True)
    kernels, x = pipeline.kernels_for(call, plan), pipeline.dense_where_needed(call.inputs)
    if work is None:
        return kernels, pipeline.prepared(kernels, call, float16.with_unit_keys(x, plan), plan)
    return kernels, pipeline.new_job(call, float16.with_unit_keys(x, plan), plan, Tables(), work)


def _saves(call: DeltaCall) -> bool:
    return call.needs_grad and pipeline.is_worth_saving(call)


def begin(call: DeltaCall) -> tuple[Tensor | None, ...]:
    """C [1, HV, K, V] and M [1, HV, K, K], such that it takes the state S to C + M S; then what `finish` needs."""
    kernels, job = _resumed(call, _saves(call))
    summary, heads = split.summarise(kernels, job, None, is_whole=True), job.plan.heads
    constant, matrix = split.sequence_maps(job, summary)
    keys, values = heads.key_size, heads.value_size
    return constant[..., :keys, :values], matrix[..., :keys, :keys], summary.offsets, summary.maps, *job.work


def finish(call: DeltaCall, offsets: Tensor, maps: Tensor, *work: Any) -> tuple[Tensor | None, ...]:
    """The output, and then what `prepare` needs."""
    kernels, job = _resumed(call, _saves(call), Workspace(*work))
    starts, o = split.starts_of(job, Summary(offsets, maps, None, 0), maps), job.x.v.new_empty(job.x.v.shape)
    kernels.scan(job, Scan(job.x.v, job.x.initial_state, starts, out=o))
    return o, starts, maps, *(work if _saves(call) else [None] * len(work))


def prepare(call: DeltaCall, *saved: Any) -> tuple[Tensor | None, ...]:
    kept = _Kept(*saved)
    return kept if kept.mixers is not None else (kept.starts, kept.maps, *_resumed(call, True)[1].work)


def _with(call: DeltaCall, saved: tuple[Any, ...]) -> tuple[KernelSet, Job, _Kept]:
    return *_resumed(call, True, Workspace(*saved[2:])), _Kept(*saved)


def begin_backward(call: DeltaCall, d_o: Tensor, *saved: Any) -> tuple[Tensor, Tensor | None]:
    """[1, HV, K, V], the gradient of its initial state through its outputs alone; and each segment's."""
    kernels, job, kept = _with(call, saved)
    summarise = functools.partial(split.summarise, kernels, job, is_whole=True)
    d_o, heads, offsets = pipeline.output_gradient(d_o, job.x.v), job.plan.heads, None
    if d_o.dtype == torch.float16:
        total = float16.linear_in_range(lambda fitted: split.sequence_gradients(job, summarise(fitted), kept.maps), d_o)
    else:
        summary = summarise(d_o)
        total, offsets = split.sequence_gradients(job, summary, kept.maps), summary.offsets
    return total.mT[..., : heads.key_size, : heads.value_size], offsets


def replay(call: DeltaCall, *saved: Any) -> tuple[Tensor | None, Tensor | None]:
    """Each chunk's state and errors. In float16 these have to wait, as their scale depends on the state's gradient."""
    if call.inputs.q.dtype == torch.float16:
        return None, None
    kernels, job, kept = _with(call, saved)
    scan = pipeline.replaying(job, kept.starts)
    kernels.scan(job, scan)
    return scan.states, scan.errors


def finish_backward(
    call: DeltaCall, d_o: Tensor, d_final: Tensor | None, offsets: Any, states: Any, errors: Any, *saved: Any
) -> tuple[Any, ...]:
    """The gradient of each input."""
    if states is None:
        return pipeline.backward(call, d_o, d_final, None)
    kernels, job, kept = _with(call, saved)
    d_o, d_final = pipeline.output_gradient(d_o, job.x.v), pipeline.dense_state(d_final)
    d_starts = split.starts_of(job, Summary(offsets, None, d_o, 0), kept.maps, d_final)
    (found, d_v, _), d_states = pipeline.new_gradients(job), pipeline.new_blocks(job, job.plan.heads.padded_key_size)
    kernels.scan(job, Scan(d_o, d_final, d_starts, out=d_v, states=d_states, reverse=True))
    kernels.gradients(job, Scanned(d_o, d_v, errors, states, d_states), found)
    return pipeline.by_input(job.x, job.plan, found, d_v, None)


def chain_slots(card: Hardware, constants: Tensor, maps: Tensor, states: Tensor, reverse: bool) -> None:
    """For `exchange.chain`."""
    ranks, heads, parts, K, V = states.shape
    count, keys = ranks * heads * parts, padded_keys(K)
    halves = maps.new_empty((count * 2 * keys, keys), dtype=split.map_dtype(card))
    passes, warps = maps.new_empty(count, dtype=torch.int32), 8 if K > 64 else 4
    launch(
        chain.halve_maps,
        maps.device,
        (count,),
        maps,
        halves,
        passes,
        K=K,
        BK=keys,
        MAPS_STRIDE=maps.stride(3),
        num_warps=warps,
    )
    launch(
        chain.chain_slots,
        states.device,
        (heads * cdiv(V, chain.CHAIN_ROWS.value),),
        constants,
        blocks_for(card, halves, keys),
        passes,
        states,
        ranks,
        heads,
        PARTS=parts,
        K=K,
        V=V,
        BK=keys,
        CONSTANTS_STRIDE=constants.stride(3),
        STAGES=split.chain_stages(card),
        REVERSE=reverse,
        num_warps=warps,
        num_stages=1,
    )
