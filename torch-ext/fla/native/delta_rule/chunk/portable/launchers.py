"""The portable kernel set."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ....runtime.launch import dependent_launch, launch
from ..arguments import blocks_for, is_addressable, strided, token_tiles
from ..common import levels
from ..common.states import Scanned
from ..kernel_set import Gradients, Job, KernelSet, Scan, Summary, Tiling, launch_scan, launch_summary
from ..plan import CHUNK, Plan
from . import gradients as gradient_kernels
from . import scan as scan_kernels
from .prepare import prepare_gdn, prepare_kda
from .prepare_warp import prepare_gdn_in_a_warp
from .tiling import gradient_tiling, scan_tiling, summary_tiling


def _levels_table(job: Job) -> Tensor:
    # Float16 is enough for sums of gates: a relative error e in an exponent moves the decay by less than e / 2.
    dtype = torch.float32 if job.plan.dtype == torch.float32 else torch.float16
    table = job.x.q.new_empty((levels.PLANES, CHUNK, CHUNK), dtype=dtype)
    launch(levels.fill_levels, table.device, (levels.PLANES,), table)
    return table


def launch_preparation(kernel: Any, job: Job, programs: int, outputs: Sequence[Any], **settings: Any) -> None:
    x, plan = job.x, job.plan
    inputs, numbers = (strided(x.q), strided(x.k), *job.gate_arguments()), (job.tokens, job.scale)
    constants = {"HEADS": plan.heads, "ACT": plan.activations, "num_stages": 1, **settings}
    launch(kernel, x.q.device, (programs,), *inputs, *outputs, job.tables.chunks, *numbers, **constants)


def new_irregular(job: Job) -> Tensor | None:
    """For a preparation in float16 to count the tokens that it cannot take: see `common/ordinary.py`."""
    plan = job.plan
    return None if plan.unit_keys else job.x.q.new_empty((plan.chunks * plan.heads.HV,), dtype=torch.int32)


def prepare_in_float32(job: Job, irregular: Tensor) -> None:
    """The tokens that a preparation in float16 has left."""
    _prepare_in_a_block(job, tl.float32, irregular)


def _prepare_in_a_block(job: Job, solve: tl.dtype, irregular: Tensor | None) -> None:
    plan, heads, work = job.plan, job.plan.heads, job.work
    records = plan.chunks * heads.HV
    programs, rest = records if irregular is None else 2 * plan.hardware.sm_count, (irregular, records)
    if heads.per_channel:
        has_room = solve.is_fp16() and plan.hardware.capability == 90
        width, stages = (min(heads.padded_key_size, 128), 3) if has_room else (64, 1)
        tensors = *work, _levels_table(job), *rest
        launch_preparation(prepare_kda, job, programs, tensors, SOLVE=solve, WIDTH=width, STAGES=stages)
    else:
        outputs = work.mixers, work.inverses, work.scales, *rest
        launch_preparation(prepare_gdn, job, programs, outputs, BACKWARD=plan.backward, SOLVE=solve)


def prepare(job: Job) -> None:
    plan, heads, work = job.plan, job.plan.heads, job.work
    has_16_bits = plan.dtype != torch.float32
    if heads.per_channel or not has_16_bits or plan.hardware.kind == "rocm":
        # Unit keys keep A, P and the inverse in float16's range, which has the digits that repeated keys need.
        return _prepare_in_a_block(job, tl.float16 if plan.unit_keys and has_16_bits else tl.float32, None)
    irregular = new_irregular(job)
    outputs = work.mixers, work.inverses, work.scales, irregular
    settings = {"BACKWARD": plan.backward, "num_warps": 1, **dependent_launch(plan.hardware)}
    launch_preparation(prepare_gdn_in_a_warp, job, plan.chunks * heads.H, outputs, **settings)
    if irregular is not None:
        prepare_in_float32(job, irregular)


def _tiles(job: Job, tensor: Tensor | None, width: int) -> Any:
    if tensor is None:
        return None
    has_tma = job.plan.hardware.has_tma and is_addressable(tensor)
    return token_tiles(tensor, width, job.plan.is_packed) if has_tma else strided(tensor)


def _operands(job: Job, values: Tensor, reads_queries: bool, tiling: Tiling) -> tuple[Any, ...]:
    """What a walk reads: Q, K, V (or dO), Mixers, Inverses, Scales and Tiles, which has KDA's q and k."""
    x, heads, work = job.x, job.plan.heads, job.work
    q, k = (None, None) if heads.per_channel else (x.q if reads_queries else None, x.k)
    inputs = (
        _tiles(job, q, heads.padded_key_size),
        _tiles(job, k, heads.padded_key_size),
        _tiles(job, values, tiling.rows),
    )
    return *inputs, work.mixers, work.inverses, work.scales, blocks_for(job.plan.hardware, work.tiles, CHUNK)


def summarise(job: Job, summary: Summary) -> None:
    is_reverse = summary.d_o is not None
    tiling = summary_tiling(job.plan, 1 + is_reverse + job.plan.heads.per_channel)
    operands = _operands(job, job.x.v if summary.d_o is None else summary.d_o, is_reverse, tiling)
    launch_summary(scan_kernels.summarise, job, summary, tiling, operands, num_stages=1)


def scan(job: Job, scan: Scan) -> None:
    card, reads_queries = job.plan.hardware, scan.out is not None
    tiling = scan_tiling(job.plan, 1 + reads_queries + job.plan.heads.per_channel, scan.states is not None)
    states = blocks_for(card, scan.states, tiling.rows) if scan.is_backward else scan.states
    results = _tiles(job, scan.out, tiling.rows), states, blocks_for(card, scan.errors, tiling.rows)
    operands = _operands(job, scan.values, reads_queries, tiling)
    overlap = {"JOINS": scan.joins and card.has_dependent_launch, **dependent_launch(card)}
    launch_scan(scan_kernels.scan, job, scan, tiling, (*operands, *results), num_stages=1, **overlap)


def gradients(job: Job, scanned: Scanned, found: Gradients) -> None:
    x, plan, heads = job.x, job.plan, job.plan.heads
    tiling = gradient_tiling(plan)
    running = [found.d_q, found.d_k]
    if heads.HV > 4 * heads.H and plan.dtype != torch.float32:  # That would be too many roundings for 16 bits.
        running = [gradient.new_empty(gradient.shape, dtype=torch.float32) for gradient in running]
    launch(
        gradient_kernels.gradients,
        x.q.device,
        (plan.chunks * heads.H,),
        strided(scanned.d_o),
        strided(scanned.d_v),
        scanned.errors,
        scanned.states,
        scanned.d_states,
        strided(x.q),
        strided(x.k),
        *job.gate_arguments(),
        job.work.scales,
        _levels_table(job) if heads.per_channel else None,
        *map(strided, (*running, found.d_q, found.d_k, found.d_g, found.d_beta)),
        found.parameter_sums,
        job.tables.chunks,
        job.tokens,
        job.scale,
        HEADS=heads,
        ACT=plan.activations,
        BV=tiling.values,
        KB=tiling.keys,
        num_warps=tiling.warps,
        num_stages=1,
    )


def kernel_set(plan: Plan) -> KernelSet:
    return KernelSet(prepare, summarise, scan, gradients)
