"""Hopper's kernel set. A stage for which it has no kernel of its own is the portable one."""

import functools
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl

from ....runtime.arithmetic import cdiv
from ....runtime.launch import Descriptor, launch
from ..arguments import is_addressable, row_blocks, strided, token_tiles
from ..common.places import ONLY_LEADS
from ..common.states import Scanned
from ..gluon.launchers import launch_gradients, prepare_kda
from ..kernel_set import Gradients, Job, KernelSet, Scan, Summary, Tiling, is_read_in_place, launch_scan
from ..plan import CHUNK, Plan
from ..portable import launchers as portable
from ..sm80 import launchers as sm80
from .copies import HEAD
from .fused.kernel import fused_scan_sm90, fused_summarise_sm90
from .fused.layouts import HALF
from .gdn_gradients import gdn_gradients_sm90
from .kda_gradients import kda_gradients_sm90
from .staged.scan import scan_sm90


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


def _inputs(job: Job, values: Tensor, reads_queries: bool, rows: int) -> tuple[Any, ...]:
    """A fused kernel's Q, K, V (or dO), G, ALog, DtBias and Beta."""
    x, (g, *others) = job.x, job.gate_arguments()
    keys = _tiles(job, x.q if reads_queries else None, HALF.value), _tiles(job, x.k, HALF.value)
    return *keys, _tiles(job, values, rows), _tiles(job, x.g, HALF.value) if job.plan.heads.per_channel else g, *others


def _settings(plan: Plan, rows: int, finds_map: bool = False) -> dict[str, Any]:
    """The walking warps get the registers that the preparing and the feeding ones leave."""
    if rows < HEAD.value:
        registers = 232
    elif plan.heads.per_channel:
        registers = 136 if finds_map else 168
    else:
        registers = 88 if finds_map else 136
    sizes = {"num_warps": rows // 16, "maxnreg": 128 if rows == HEAD.value else 168, "REGISTERS": registers}
    return {"HEADS": plan.heads, "ACT": plan.activations, "launch_pdl": True, **sizes}


def _fused_summary(job: Job, summary: Summary) -> None:
    heads, finds_map = job.plan.heads, summary.d_o is None
    joins = summary.follows_leads and is_read_in_place(job.x) and (summary.d_o is None or is_addressable(summary.d_o))
    launch(
        fused_summarise_sm90,
        summary.offsets.device,
        (summary.offsets.shape[0] * (heads.HV * cdiv(heads.padded_value_size, HEAD.value)),),
        *_inputs(job, job.x.v if summary.d_o is None else summary.d_o, not finds_map, HEAD.value),
        summary.offsets,
        summary.maps,
        job.tables.segments,
        job.tokens,
        job.plan.span,
        summary.ends_from,
        int(summary.follows_leads),
        int(joins),
        job.scale,
        **_settings(job.plan, HEAD.value, finds_map),
    )


def _errors(job: Job, errors: Tensor | None, rows: int) -> Descriptor | None:
    """By record, so that TMA leaves out a program's rows beyond the values."""
    if errors is None:
        return None
    values = job.plan.heads.padded_value_size
    shape, strides = (errors.shape[0] // values, values, CHUNK), (values * CHUNK, CHUNK, 1)
    return _for_gluon(Descriptor(errors, shape, strides, [1, rows, CHUNK]))


def _launch_fused_scan(job: Job, scan: Scan, rows: int, segments: Tensor | None, slots: int) -> None:
    plan, unused = job.plan, job.work.scales
    launch(
        fused_scan_sm90,
        unused.device,
        (slots * (plan.heads.HV * cdiv(plan.heads.padded_value_size, rows)),),
        *_inputs(job, scan.values, scan.out is not None, rows),
        _tiles(job, scan.out, rows),
        scan.states,
        _errors(job, scan.errors, rows),
        job.work.scales if scan.reverse else None,
        *(unused if states is None else states for states in (scan.start, scan.segment_starts, scan.end)),
        job.pool,
        segments,
        job.tokens,
        plan.span,
        int(scan.start is not None),
        int(scan.end is not None),
        scan.takes,
        int(scan.joins),
        job.scale,
        BV=rows,
        V_FIRST=job.v_first,
        REVERSE=scan.reverse,
        GAIN=plan.output_gain,
        **_settings(plan, rows),
    )


def _fused_scan(job: Job, scan: Scan) -> None:
    """Narrow programs each prepare the same chunks, but their steps are quicker. The results have the same bits."""
    plan, tables = job.plan, job.tables
    if tables.stragglers is not None:  # Only the device knows whether there are any. If not, this ends at once.
        _launch_fused_scan(job, scan, HALF.value, tables.stragglers, plan.most_stragglers)
        scan = scan._replace(joins=is_read_in_place(job.x))
    is_wide = plan.fills_gpu and plan.heads.padded_value_size > HALF.value
    slots = plan.summaries if scan.takes == ONLY_LEADS.value else plan.segments
    _launch_fused_scan(job, scan, HEAD.value if is_wide else HALF.value, tables.segments, slots)


def _staged_scan(job: Job, scan: Scan) -> None:
    if scan.states is not None and not scan.is_backward:  # Only that one stores states in the caller's layout.
        return portable.scan(job, scan)
    x, heads, reads_queries = job.x, job.plan.heads, scan.out is not None
    # Two stages already overlap. Four more warps feed the walk, and leave it most of their registers.
    is_wide = job.plan.fills_gpu and heads.padded_value_size % HEAD.value == 0
    tiling, registers = (Tiling(128, 2 if reads_queries else 3, 8), 168) if is_wide else (Tiling(64, 3, 4), 144)
    q, k = (None, None) if heads.per_channel else (x.q if reads_queries else None, x.k)
    inputs = _tiles(job, q), _tiles(job, k), _tiles(job, scan.values, tiling.rows)
    results = _tiles(job, scan.out, tiling.rows), _rows(scan.states, tiling.rows), _rows(scan.errors, tiling.rows)
    tensors = *inputs, *job.work[:3], _rows(job.work.tiles, CHUNK), *results
    launch_scan(scan_sm90, job, scan, tiling, tensors, JOINS=scan.joins, maxnreg=registers, launch_pdl=True)


def _scanned(job: Job, scanned: Scanned) -> tuple[Any, ...]:
    """With q and k, as the gradients' kernels read them."""
    by_token = [_tiles(job, tensor) for tensor in (scanned.d_o, scanned.d_v, job.x.q, job.x.k)]
    return *by_token[:2], *map(_rows, scanned[2:]), *by_token[2:]


def _gdn_gradients(job: Job, scanned: Scanned, found: Gradients) -> None:
    read = *_scanned(job, scanned), strided(job.x.g)
    written = _tiles(job, found.d_q), _tiles(job, found.d_k)
    launch_gradients(gdn_gradients_sm90, job, read, written, found, launch_pdl=True)


def _kda_gradients(job: Job, scanned: Scanned, found: Gradients) -> None:
    """The kernel has no room for a group's sums, so it gives each value head's share of dq and dk."""
    heads, totals = job.plan.heads, (found.d_q, found.d_k)
    shares = [total if heads.HV == heads.H else total.new_empty(job.x.g.shape) for total in totals]
    read = *_scanned(job, scanned), _tiles(job, job.x.g)
    launch_gradients(kda_gradients_sm90, job, read, [_tiles(job, share) for share in shares], found, launch_pdl=True)
    for total, share in zip(totals, shares, strict=True):
        if share is not total:
            total.copy_(share.unflatten(2, (heads.H, -1)).sum(3))


def kernel_set(plan: Plan) -> KernelSet:
    if plan.heads.padded_value_size != HEAD.value:
        gradients = sm80.kernel_set(plan).gradients
    else:
        gradients = _kda_gradients if plan.heads.per_channel else _gdn_gradients
    if plan.fuses:
        return KernelSet(None, _fused_summary, _fused_scan, gradients)
    prepare = functools.partial(prepare_kda, True) if plan.heads.per_channel else portable.prepare
    return KernelSet(prepare, portable.summarise, _staged_scan, gradients)
