"""The launches that both Gluon sets make."""

from collections.abc import Sequence
from typing import Any

from ....runtime.launch import launch
from ..arguments import strided
from ..kernel_set import Gradients, Job
from ..portable import launchers as portable
from .kda_prepare import prepare_kda_gluon


def prepare_kda(has_wgmma: bool, job: Job) -> None:
    irregular, records = portable.new_irregular(job), job.plan.chunks * job.plan.heads.HV
    portable.launch_preparation(prepare_kda_gluon, job, records, (*job.work, irregular), WGMMA=has_wgmma)
    if irregular is not None:
        portable.prepare_in_float32(job, irregular)


def launch_gradients(
    kernel: Any, job: Job, read: Sequence[Any], written: Sequence[Any], found: Gradients, **options: Any
) -> None:
    """`read` is a `Scanned` and then q, k and g. Like `written`, dq and dk, it has the form that the kernel takes."""
    plan, heads = job.plan, job.plan.heads
    items = plan.chunks * (heads.HV if heads.per_channel else heads.H)
    launch(
        kernel,
        job.x.q.device,
        (min(items, plan.hardware.sm_count),),
        *read,
        *job.gate_arguments()[1:],
        job.work.scales,
        *written,
        strided(found.d_g),
        strided(found.d_beta),
        found.parameter_sums,
        job.tables.chunks,
        job.tokens,
        items,
        job.scale,
        HEADS=plan.heads,
        ACT=plan.activations,
        num_warps=8,
        **options,
    )
