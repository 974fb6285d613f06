"""Taking a batch through the backward in two rounds, which share the buffers of the scans' states and errors.

Those buffers are most of a backward's memory. The two fused scans of a round run at once, so half of a batch
that fills the GPU still does. Packed sequences take one round, as the host cannot see where to divide them.
"""

from collections.abc import Sequence
from typing import Any

from ...runtime.arithmetic import cdiv
from .kernel_set import Job
from .plan import Plan

_FEWEST_RECORDS = 4096  # Their buffers have 335 MB. Below that, the extra launches cost more than the memory is worth.


def round_sizes(plan: Plan) -> list[int]:
    """How many sequences each round has."""
    heads, batch = plan.heads, plan.sequences
    # With other head counts, the second round's beta would be unaligned at some lengths, and compile again.
    if not plan.fuses or plan.is_packed or plan.may_split or heads.HV % 8 or plan.chunks * heads.HV < _FEWEST_RECORDS:
        return [batch]

    def waves(sequences: int) -> int:
        return cdiv(sequences * (2 * heads.HV * cdiv(heads.padded_value_size, 128)), plan.hardware.sm_count)

    first, second = batch - batch // 2, batch // 2
    return [first, second] if second > 0 and waves(first) + waves(second) <= waves(batch) else [batch]


def divided(tensors: Sequence[Any], sizes: list[int]) -> list[tuple[Any, ...]]:
    """For each round, its rows of each tensor. None stays None."""
    if len(sizes) == 1:
        return [tuple(tensors)]
    return list(zip(*([None] * len(sizes) if x is None else x.split_with_sizes(sizes) for x in tensors), strict=True))


def jobs_of(job: Job, sizes: list[int]) -> list[Job]:
    if len(sizes) == 1:
        return [job]
    jobs = []
    for size, (q, k, v, g, beta, state) in zip(
        sizes, divided((*job.x.by_token, job.x.initial_state), sizes), strict=True
    ):
        plan = job.plan._replace(sequences=size, segments=size, chunks=size * job.plan.span)
        jobs.append(job._replace(x=job.x._replace(q=q, k=k, v=v, g=g, beta=beta, initial_state=state), plan=plan))
    return jobs
