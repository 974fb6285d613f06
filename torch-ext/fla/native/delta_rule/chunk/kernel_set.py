"""What a set of kernels must do for `pipeline.py`, and what it is given."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.launch import launch
from ..call import Inputs
from .arguments import is_addressable, strided
from .common.places import EVERY_SEGMENT
from .common.pool import Pool
from .common.states import Scanned
from .plan import Plan
from .tables import Tables
from .workspace import Workspace


class Job(NamedTuple):
    """A planned call. Its inputs have contiguous channels, and its states are dense float32."""

    x: Inputs
    plan: Plan
    tables: Tables
    work: Workspace
    scale: float  # With the plan's `output_gain`.
    v_first: bool
    pool: Pool | None = None  # With this, the initial state is a pool of any type, and is also a scan's end.

    @property
    def tokens(self) -> int:
        return self.x.q.shape[1]

    def new_states(self, *count: int, dtype: torch.dtype = torch.float32, zeros: bool = False) -> Tensor:
        """In the caller's layout."""
        heads, like = self.plan.heads, self.x.q
        sizes = (heads.value_size, heads.key_size) if self.v_first else (heads.key_size, heads.value_size)
        return (like.new_zeros if zeros else like.new_empty)((*count, heads.HV, *sizes), dtype=dtype)

    def gate_arguments(self) -> tuple[Any, ...]:
        """A kernel's G, ALog, DtBias and Beta."""
        return strided(self.x.g), self.x.A_log, self.x.dt_bias, strided(self.x.beta)


class Scan(NamedTuple):
    """One pass of a state through the chunks, or in reverse of its gradient. A result that is None is not written."""

    values: Tensor  # v, or in reverse dO.
    start: Tensor | None  # A state for each sequence.
    segment_starts: Tensor | None  # A state for each segment of a split sequence.
    end: Tensor | None = None  # A state for each sequence.
    out: Tensor | None = None  # o, or in reverse dV.
    states: Tensor | None = None  # One for each chunk: in the caller's layout, or in a backward pass as dense blocks.
    errors: Tensor | None = None  # Z^T, from the backward's replay.
    reverse: bool = False
    joins: bool = False  # The last launch was a scan whose results this one does not need, so the two may run at once.
    takes: int = EVERY_SEGMENT.value  # A lead that is taken alone leaves its last state among the `segment_starts`.

    @property
    def is_backward(self) -> bool:
        return self.reverse or self.errors is not None


class Summary(NamedTuple):
    """What each segment does to a state; or given `d_o`, to its gradient. See `common/chain.py`."""

    offsets: Tensor
    maps: Tensor | None
    d_o: Tensor | None
    ends_from: int  # The segment at which a walk would end is left out, unless its place is this or later.
    follows_leads: bool = False  # The last launch scans the leads, which so need no summary.


class Gradients(NamedTuple):
    d_q: Tensor
    d_k: Tensor
    d_g: Tensor
    d_beta: Tensor
    parameter_sums: Tensor | None  # Each chunk's share of the gradients of A_log and dt_bias.


class KernelSet(NamedTuple):
    """Each stage launches kernels that write into the tensors which it is given."""

    prepare: Callable[[Job], None] | None  # None where the scans prepare as they go.
    summarise: Callable[[Job, Summary], None]
    scan: Callable[[Job, Scan], None]
    gradients: Callable[[Job, Scanned, Gradients], None]


class Tiling(NamedTuple):
    """How a kernel that walks through chunks is compiled."""

    rows: int  # Of the state, in one program.
    stages: int
    warps: int


def is_read_in_place(x: Inputs) -> bool:
    """Whether a scan copies none of these first. A copy's launch would come between two scans that are to join."""
    return all(is_addressable(tensor) for tensor in x.by_token if tensor.ndim == 4)


def launch_scan(kernel: Any, job: Job, scan: Scan, tiling: Tiling, tensors: Sequence[Any], **options: Any) -> None:
    """For any kernel with the parameters of the portable `scan`. `tensors` are its first ten."""
    plan, unused = job.plan, job.work.scales
    launch(
        kernel,
        unused.device,
        (plan.segments * (plan.heads.HV * plan.heads.padded_value_size // tiling.rows),),
        *tensors,
        *(unused if states is None else states for states in (scan.start, scan.segment_starts, scan.end)),
        job.pool,
        job.tables.segments,
        job.tokens,
        plan.span,
        int(scan.start is not None),
        int(scan.end is not None),
        HEADS=plan.heads,
        BV=tiling.rows,
        STAGES=tiling.stages,
        V_FIRST=job.v_first,
        REVERSE=scan.reverse,
        GAIN=plan.output_gain,
        num_warps=tiling.warps,
        **options,
    )


def launch_summary(
    kernel: Any, job: Job, summary: Summary, tiling: Tiling, tensors: Sequence[Any], **options: Any
) -> None:
    """For any kernel with the parameters of the portable `summarise`. `tensors` are its first seven."""
    heads = job.plan.heads
    blocks = (
        heads.padded_value_size // tiling.rows * (1 if summary.maps is None else heads.padded_key_size // tiling.rows)
    )
    launch(
        kernel,
        summary.offsets.device,
        (summary.offsets.shape[0] * (heads.HV * blocks),),
        *tensors,
        summary.offsets,
        summary.maps,
        job.tables.segments,
        job.tokens,
        job.plan.span,
        summary.ends_from,
        HEADS=heads,
        BV=tiling.rows,
        STAGES=tiling.stages,
        num_warps=tiling.warps,
        **options,
    )
