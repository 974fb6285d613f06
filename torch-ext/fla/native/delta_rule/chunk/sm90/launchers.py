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
from ..kernel_set import Gradients, Job, KernelSet, Scan, Summary, Tiling, is_read_in_place, launch_scan, launch_summary
from ..plan import CHUNK, Plan
from ..portable import launchers as portable
from ..sm80 import launchers as sm80
from .copies import HEAD
from .fused.kernel import fused_scan_sm90
from .fused.layouts import HALF
from .gdn_gradients import gdn_gradients_sm90
from .kda_gradients import kda_gradients_sm90
from .scan import scan_sm90, summarise_sm90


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
    q, k = (None, None) if job.plan.heads.per_channel else (job.x.q if reads_queries else None, job.x.k)
    return _tiles(job, q), _tiles(job, k), _tiles(job, values, tiling.rows), *job.work[:3], _rows(job.work.tiles, CHUNK)


def _summarise_gdn(job: Job, summary: Summary) -> None:
    if job.plan.dtype == torch.float16 and summary.d_o is None:
        return portable.summarise(job, summary)
    tiling, options = _walk_tiling(True, summary.d_o is not None)
    operands = _operands(job, job.x.v if summary.d_o is None else summary.d_o, summary.d_o is not None, tiling)
    launch_summary(summarise_sm90, job, summary, tiling, operands, **options)


def _scan(job: Job, scan: Scan) -> None:
    if scan.states is not None and not scan.is_backward:  # Only that one stores states in the caller's layout.
        return portable.scan(job, scan)
    is_wide = job.plan.fills_gpu and job.plan.heads.padded_value_size % 128 == 0
    tiling, options = _walk_tiling(is_wide, scan.out is not None)
    results = _tiles(job, scan.out, tiling.rows), _rows(scan.states, tiling.rows), _rows(scan.errors, tiling.rows)
    operands = _operands(job, scan.values, scan.out is not None, tiling)
    launch_scan(scan_sm90, job, scan, tiling, (*operands, *results), JOINS=scan.joins, **options)


def _fused_tiling(plan: Plan, rows: int) -> dict[str, Any]:
    """The scan's warps get the registers that the four preparing warps and the feeding one leave."""
    if rows < HEAD.value:
        return {"BV": rows, "num_warps": 4, "maxnreg": 168, "REGISTERS": 232}
    return {"BV": rows, "num_warps": 8, "maxnreg": 128, "REGISTERS": 168 if plan.heads.per_channel else 136}


def _fused_scan(job: Job, scan: Scan, rows: int, segments: Tensor | None, slots: int) -> None:
    x, plan, unused = job.x, job.plan, job.work.scales
    g, *gate_arguments = job.gate_arguments()
    launch(
        fused_scan_sm90,
        x.q.device,
        (slots * (plan.heads.HV * HEAD.value // rows),),
        _tiles(job, None if scan.out is None else x.q, HALF.value),
        _tiles(job, x.k, HALF.value),
        _tiles(job, scan.values, rows),
        _tiles(job, x.g, HALF.value) if plan.heads.per_channel else g,
        *gate_arguments,
        _tiles(job, scan.out, rows),
        scan.states,
        _rows(scan.errors, rows),
        job.work.scales if scan.reverse else None,
        *(unused if states is None else states for states in (scan.start, scan.end)),
        job.pool,
        segments,
        job.tokens,
        plan.span,
        int(scan.start is not None),
        int(scan.end is not None),
        job.scale,
        HEADS=plan.heads,
        ACT=plan.activations,
        V_FIRST=job.v_first,
        REVERSE=scan.reverse,
        JOINS=scan.joins,
        launch_pdl=True,
        **_fused_tiling(plan, rows),
    )


def _prepare_and_scan(rows: int, job: Job, scan: Scan) -> None:
    """Only the device knows whether there are stragglers. Their launch comes first, and ends at once if there are none."""
    plan, tables = job.plan, job.tables
    if tables.stragglers is not None:
        _fused_scan(job, scan, HALF.value, tables.stragglers, int(1 / plan.straggler_share))
        scan = scan._replace(joins=is_read_in_place(job.x))
    _fused_scan(job, scan, rows, tables.segments, plan.sequences)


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
    heads = plan.heads
    if heads.padded_value_size != HEAD.value:  # Only GDN's scan takes other sizes.
        return KernelSet(portable.prepare, portable.summarise, _scan, sm80.kernel_set(plan).gradients)
    if heads.per_channel:
        staged = KernelSet(functools.partial(prepare_kda, True), portable.summarise, _scan, _kda_gradients)
    else:
        staged = KernelSet(portable.prepare, _summarise_gdn, _scan, _gdn_gradients)
    if not plan.may_fuse:
        return staged
    rows = HEAD.value if plan.fills_gpu or plan.backward else HALF.value  # The backward's two scans run at once.
    sets_apart = plan.is_packed and plan.fills_gpu and not plan.backward and plan.straggler_share < 1
    scan = functools.partial(_prepare_and_scan, rows)
    return staged._replace(prepare=None, scan=scan, sets_apart=sets_apart)
