"""The kernel set for `mma.sync`. A stage for which it has no kernel of its own is the portable one."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..arguments import Strided, is_addressable, strided
from ..common.states import Scanned
from ..gluon.launchers import launch_gradients, prepare_kda
from ..kernel_set import Gradients, Job, KernelSet, Scan, Summary, launch_scan, launch_summary
from ..plan import Plan
from ..portable import launchers as portable
from .gdn_gradients import gdn_gradients_sm80
from .scan import scan_sm80, summarise_sm80
from .tiling import scan_tiling, summary_tiling


def _aligned(tensor: Tensor | None) -> Strided | None:
    """`cp.async` takes 16 bytes at a time, so an input that is not aligned is copied."""
    if tensor is None:
        return None
    return strided(tensor if is_addressable(tensor) else tensor.clone(memory_format=torch.contiguous_format))


def _sources(job: Job, values: Tensor, reads_queries: bool) -> tuple[Any, ...]:
    q, k = (None, None) if job.plan.heads.per_channel else (job.x.q if reads_queries else None, job.x.k)
    return _aligned(q), _aligned(k), _aligned(values), *job.work


def _summarise(job: Job, summary: Summary) -> None:
    sources = _sources(job, job.x.v if summary.d_o is None else summary.d_o, summary.d_o is not None)
    launch_summary(summarise_sm80, job, summary, summary_tiling(job.plan), sources)


def _scan(job: Job, scan: Scan) -> None:
    if scan.states is not None and not scan.is_backward:  # Only that one stores states in the caller's layout.
        return portable.scan(job, scan)
    results = None if scan.out is None else strided(scan.out), scan.states, scan.errors
    tensors = *_sources(job, scan.values, scan.out is not None), *results
    launch_scan(scan_sm80, job, scan, scan_tiling(job.plan), tensors)


def _gdn_gradients(job: Job, scanned: Scanned, found: Gradients) -> None:
    read = *map(_aligned, scanned[:2]), *scanned[2:], _aligned(job.x.q), _aligned(job.x.k), strided(job.x.g)
    written = strided(found.d_q), strided(found.d_k)
    two_ways = job.plan.fuses and job.plan.dtype == torch.bfloat16
    launch_gradients(gdn_gradients_sm80, job, read, written, found, TWO_WAYS=two_ways)


def kernel_set(plan: Plan) -> KernelSet:
    if plan.heads.per_channel:
        return KernelSet(functools.partial(prepare_kda, False), _summarise, _scan, portable.gradients)
    return KernelSet(portable.prepare, _summarise, _scan, _gdn_gradients)
