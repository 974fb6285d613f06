"""Hopper's kernel set. A stage for which it has no kernel of its own is the portable one."""

import functools
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl

from ....runtime.launch import Descriptor, launch
from ..arguments import is_addressable, row_blocks, strided, token_tiles
from ..common.states import Scanned
from ..gluon.launchers import launch_gradients, prepare_kda
from ..kernel_set import Gradients, Job, KernelSet, Scan, Summary, Tiling, launch_scan, launch_summary
from ..plan import Plan
from ..portable import launchers as portable
from ..sm80 import launchers as sm80
from ..tables import Tables
from .copies import HEAD
from .fused.kernel import fused_scan_sm90
from .gdn_gradients import gdn_gradients_sm90
from .gdn_walk import scan_sm90, summarise_sm90
from .kda_gradients import kda_gradients_sm90


def _for_gluon(descriptor: Descriptor) -> Descriptor:
    layout = gl.NVMMASharedLayout(128, 8 * descriptor.base.itemsize, rank=len(descriptor.shape))
    return descriptor._replace(gluon_layout=layout)


def _tiles(job: Job, tensor: Tensor | None, width: int = HEAD.value) -> Descriptor | None:
    """For `load_chunk` and `store_chunk`. An input that is not aligned is copied."""
    if tensor is None:
        return None
    aligned = tensor if is_addressable(tensor) else tensor.clone(memory_format=torch.contiguous_format)
    return _for_gluon(token_tiles(aligned, width, job.plan.is_packed))


def _rows(matrix: Tensor | None, rows: int = HEAD.value) -> Descriptor | None:
    """For `load_rows` and `store_rows`."""
    return None if matrix is None else _for_gluon(row_blocks(matrix, rows))


def _walk_tiling(is_wide: bool, reads_queries: bool) -> tuple[Tiling, dict[str, Any]]:
    """Two stages already overlap. Four more warps feed the walk, and leave it most of their registers."""
    if is_wide:
        return Tiling(128, 2 if reads_queries else 3, 8), {"maxnreg": 168, "launch_pdl": True}
    return Tiling(64, 3, 4), {"maxnreg": 144, "launch_pdl": True}


def _operands(job: Job, values: Tensor, reads_queries: bool, tiling: Tiling) -> tuple[Any, ...]:
    q, k, v = _tiles(job, job.x.q if reads_queries else None), _tiles(job, job.x.k), _tiles(job, values, tiling.rows)
    return q, k, v, *job.work


def _summarise_gdn(job: Job, summary: Summary) -> None:
    if job.plan.dtype == torch.float16 and summary.d_o is None:
        return portable.summarise(job, summary)
    tiling, options = _walk_tiling(True, summary.d_o is not None)
    operands = _operands(job, job.x.v if summary.d_o is None else summary.d_o, summary.d_o is not None, tiling)
    launch_summary(summarise_sm90, job, summary, tiling, operands, **options)


def _scan_gdn(job: Job, scan: Scan) -> None:
    if scan.states is not None and not scan.is_backward:  # Only that one stores states in the caller's layout.
        return portable.scan(job, scan)
    is_wide = job.plan.fills_gpu and job.plan.heads.padded_value_size % 128 == 0
    tiling, options = _walk_tiling(is_wide, scan.out is not None)
    results = _tiles(job, scan.out, tiling.rows), _rows(scan.states, tiling.rows), _rows(scan.errors, tiling.rows)
    operands = _operands(job, scan.values, scan.out is not None, tiling)
    launch_scan(scan_sm90, job, scan, tiling, (*operands, *results), JOINS=scan.joins_replay, **options)


KNOBS = {"rows": 128, "registers": None, "fuse": None}


def _prepare_and_scan(job: Job, scan: Scan) -> None:
    x, plan, unused = job.x, job.plan, job.work.scales
    rows = 64 if plan.heads.per_channel else KNOBS["rows"]
    g, *gate_arguments = job.gate_arguments()
    launch(
        fused_scan_sm90,
        x.q.device,
        (plan.sequences * (plan.heads.HV * plan.heads.padded_value_size // rows),),
        _tiles(job, None if scan.out is None else x.q),
        _tiles(job, x.k),
        _tiles(job, scan.values, rows),
        _tiles(job, x.g) if plan.heads.per_channel else g,
        *gate_arguments,
        _tiles(job, scan.out, rows),
        scan.states,
        _rows(scan.errors, rows),
        job.work.scales if scan.reverse else None,
        *(unused if states is None else states for states in (scan.start, scan.end)),
        job.pool,
        job.tables.segments,
        job.tokens,
        plan.span,
        int(scan.start is not None),
        int(scan.end is not None),
        job.scale,
        HEADS=plan.heads,
        ACT=plan.activations,
        BV=rows,
        V_FIRST=job.v_first,
        REVERSE=scan.reverse,
        JOINS=scan.joins_replay,
        REGISTERS=KNOBS["registers"] or (152 if plan.heads.per_channel else 136),
        num_warps=rows // 16,
        maxnreg=128 if rows == 128 or plan.heads.per_channel else 168,
        launch_pdl=True,
    )


def _scanned(job: Job, scanned: Scanned) -> tuple[Any, ...]:
    """With q and k, as the gradients' kernels read them."""
    by_token = [_tiles(job, tensor) for tensor in (scanned.d_o, scanned.d_v, job.x.q, job.x.k)]
    return *by_token[:2], *map(_rows, scanned[2:]), *by_token[2:]


def _gdn_gradients(job: Job, scanned: Scanned, found: Gradients) -> None:
    read = *_scanned(job, scanned), strided(job.x.g)
    launch_gradients(gdn_gradients_sm90, job, read, (_tiles(job, found.d_q), _tiles(job, found.d_k)), found)


def _kda_gradients(job: Job, scanned: Scanned, found: Gradients) -> None:
    """The kernel has no room for a group's sums, so it gives each value head's share of dq and dk."""
    heads, totals = job.plan.heads, (found.d_q, found.d_k)
    shares = [total if heads.HV == heads.H else total.new_empty(job.x.g.shape) for total in totals]
    read = *_scanned(job, scanned), _tiles(job, job.x.g)
    launch_gradients(kda_gradients_sm90, job, read, [_tiles(job, share) for share in shares], found)
    for total, share in zip(totals, shares, strict=True):
        if share is not total:
            total.copy_(share.unflatten(2, (heads.H, -1)).sum(3))


def kernel_set(plan: Plan) -> KernelSet:
    fuses = plan.may_fuse if KNOBS["fuse"] is None else KNOBS["fuse"]
    if plan.heads.per_channel:
        if fuses:
            return KernelSet(None, portable.summarise, _prepare_and_scan, _kda_gradients)
        return KernelSet(functools.partial(prepare_kda, True), portable.summarise, portable.scan, _kda_gradients)
    if plan.heads.padded_value_size != HEAD.value:  # Only the scan takes other sizes.
        return KernelSet(portable.prepare, portable.summarise, _scan_gdn, sm80.kernel_set(plan).gradients)
    if fuses:
        return KernelSet(None, _summarise_gdn, _prepare_and_scan, _gdn_gradients)
    return KernelSet(portable.prepare, _summarise_gdn, _scan_gdn, _gdn_gradients)
