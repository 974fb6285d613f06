"""The chunked forward and backward, in the order of their launches. Each needs at least one token.

The backward recomputes the states, and adds nothing up with atomics, so its bits repeat.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...runtime.eager import dense
from ...runtime.rehearsal import rehearse_once
from ...runtime.tracing import trace_of
from ..call import DeltaCall, Inputs, Result, Variant
from . import float16, rounds, split, workspace
from .arguments import is_addressable
from .common.pool import Pool
from .common.states import Scanned
from .kernel_set import Gradients, Job, KernelSet, Scan, is_read_in_place
from .plan import CHUNK, Plan, make_plan
from .portable import launchers as portable
from .support import takes_hoppers_set
from .tables import Tables, clear_padding, make_tables
from .workspace import Workspace

Returned = TypeVar("Returned")


class Saved(NamedTuple):
    """What a forward pass can leave for the backward, which otherwise finds it again."""

    chunk_table: Tensor | None
    segment_table: Tensor | None
    mixers: Tensor
    inverses: Tensor | None
    scales: Tensor
    tiles: Tensor | None
    starts: Tensor | None  # The state at which each segment of a split sequence starts.
    maps: Tensor | None  # Each segment's M.


def kernels_for(call: DeltaCall, plan: Plan) -> KernelSet:
    if call.route != "gluon":
        return portable.kernel_set(plan)
    # Importing Gluon needs a Triton that we know.
    if not takes_hoppers_set(call):
        from .sm80 import launchers as sm80

        return sm80.kernel_set(plan)
    from .sm90 import launchers as sm90

    return sm90.kernel_set(plan)


def _rehearsed(function: Callable[..., Returned]) -> Callable[..., Returned]:
    """The first call with a plan of some kind compiles its kernels side by side."""

    @functools.wraps(function)
    def run(call: DeltaCall, *more: Any) -> Returned:
        if call.inputs.q.device.type == "cuda" and trace_of(call.inputs) is None:
            plan = make_plan(call)
            kind = plan.heads, plan.activations, plan.dtype, plan.may_split, plan.fuses, plan.leads, plan.is_packed
            rehearse_once((function, call.route, call.inputs.q.device, kind), function, call, *more)
        return function(call, *more)

    return run


def _channels_last(x: Tensor) -> Tensor:
    return x if x.ndim == 3 or x.stride(3) == 1 else x.contiguous()


def dense_state(state: Tensor | None) -> Tensor | None:
    """Contiguous float32, and aligned like the states that we allocate, from which the scan cannot tell it."""
    if state is None:
        return None
    state = (state if state.dtype == torch.float32 else state.float()).contiguous()
    return state.clone() if state.data_ptr() & 15 else state


def dense_where_needed(x: Inputs) -> Inputs:
    """The kernels take any strides between tokens, heads and batches, and nowhere else."""
    q, k, v, g, beta = map(_channels_last, x.by_token)
    A_log, dt_bias, cu_seqlens = map(dense, (x.A_log, x.dt_bias, x.cu_seqlens))
    return Inputs(q, k, v, g, beta, A_log, dt_bias, dense_state(x.initial_state), cu_seqlens)


def new_job(call: DeltaCall, x: Inputs, plan: Plan, tables: Tables, work: Workspace) -> Job:
    assert call.options.scale is not None
    return Job(x, plan, tables, work, call.options.scale * plan.output_gain, call.options.state_v_first)


def prepared(kernels: KernelSet, call: DeltaCall, x: Inputs, plan: Plan, pool: Pool | None = None) -> Job:
    work = workspace.allocate(plan, x.q)
    tables = make_tables(plan, x.cu_seqlens, x.q.shape[1], None if pool is None else pool.handover)
    job = new_job(call, x, plan, tables, work)._replace(pool=pool)
    if kernels.prepare is not None:
        kernels.prepare(job)
    return job


def _forward(call: DeltaCall, may_save: bool) -> tuple[Result, tuple[Tensor | None, ...]]:
    options, plan = call.options, make_plan(call)
    kernels, x = kernels_for(call, plan), float16.with_unit_keys(dense_where_needed(call.inputs), plan)
    saves = may_save and (plan.may_split or not plan.fuses)  # A fused scan leaves nothing but the time split's states.
    job = prepared(kernels, call, x, plan._replace(backward=saves))
    o, batch, states = x.v.new_empty(x.v.shape), x.v.shape[0], None
    final = job.new_states(plan.sequences) if options.output_final_state else None
    if options.return_intermediate_states:  # Packing leaves slots unused.
        states = job.new_states(batch, plan.chunks // batch, dtype=plan.dtype, zeros=job.plan.is_packed)
    scan, maps = split.ready_for(kernels, job, Scan(x.v, x.initial_state, None, end=final, out=o, states=states))
    kernels.scan(job, scan)
    clear_padding(plan, x.cu_seqlens, (o,), final, states)
    saved = Saved(job.tables.chunks, job.tables.segments, *job.work, scan.segment_starts, maps)
    return Result(o, final, states), saved if saves else ()


@_rehearsed
def forward(call: DeltaCall) -> Result:
    return _forward(call, may_save=False)[0]


def is_worth_saving(call: DeltaCall) -> bool:
    """With heads of 128 channels, GDN's workspace is about v's size, and KDA's almost four times that. A fused scan has
    none. In float16 the backward scales the inputs, and so cannot use it. The results have the same bits either way."""
    is_wanted = call.options.variant is Variant.GDN or call.options.disable_recompute or make_plan(call).fuses
    return is_wanted and call.inputs.q.dtype != torch.float16


@_rehearsed
def forward_saving(call: DeltaCall) -> tuple[Result, tuple[Tensor | None, ...]]:
    return _forward(call, may_save=is_worth_saving(call))


@_rehearsed
def in_place(call: DeltaCall, handover: Tensor, o: Tensor) -> None:
    """For the sequences that the decode kernel has handed over. The call's initial state is the pool."""
    plan, pool = make_plan(call, in_place=True), call.inputs.initial_state
    assert pool is not None
    kernels, x = kernels_for(call, plan), dense_where_needed(call.inputs._replace(initial_state=None))
    x = float16.with_unit_keys(x, plan)._replace(initial_state=pool)
    job = prepared(kernels, call, x, plan, Pool(handover, pool.stride(0)))
    kernels.scan(job, split.ready_for(kernels, job, Scan(x.v, pool, None, end=pool, out=o))[0])


def new_blocks(job: Job, columns: int) -> Tensor:
    """A block of rows for each record, one for each value."""
    heads = job.plan.heads
    return job.x.v.new_empty((job.plan.chunks * (heads.HV * heads.padded_value_size), columns))


def replaying(job: Job, starts: Tensor | None) -> Scan:
    states, errors = new_blocks(job, job.plan.heads.padded_key_size), new_blocks(job, CHUNK)
    return Scan(job.x.v, job.x.initial_state, starts, states=states, errors=errors)


def new_gradients(job: Job) -> float16.Found:
    x, plan, heads, sums = job.x, job.plan, job.plan.heads, None
    if plan.activations.gate:  # Packing leaves slots unused.
        shape = plan.chunks, heads.HV, 2, heads.padded_key_size if heads.per_channel else 1
        sums = (x.v.new_zeros if job.plan.is_packed else x.v.new_empty)(shape, dtype=torch.float32)
    d_q, d_k, d_v, d_g, d_beta = (tensor.new_empty(tensor.shape) for tensor in x.by_token)
    return (
        Gradients(d_q, d_k, d_g, d_beta, sums),
        d_v,
        None if x.initial_state is None else job.new_states(plan.sequences),
    )


def _backward(
    call: DeltaCall, plan: Plan, saved: Saved | None, x: Inputs, d_o: Tensor, d_final: Tensor | None
) -> float16.Found:
    kernels = kernels_for(call, plan)
    if saved is None:
        job = prepared(kernels, call, x, plan)
        starts, maps = split.forward_starts(kernels, job)
    else:
        work = Workspace(saved.mixers, saved.inverses, saved.scales, saved.tiles)
        job = new_job(call, x, plan, Tables(saved.chunk_table, saved.segment_table), work)
        starts, maps = saved.starts, saved.maps
    found, d_v, d_initial = new_gradients(job)
    sizes = rounds.round_sizes(plan)
    jobs, by_sequence = rounds.jobs_of(job, sizes), rounds.divided((d_o, d_final, d_v, d_initial, *found[:4]), sizes)
    by_chunk = rounds.divided((found.parameter_sums,), [each.plan.chunks for each in jobs])
    replay, d_states = replaying(jobs[0], starts), new_blocks(jobs[0], plan.heads.padded_key_size)
    copies_nothing = is_read_in_place(x) and is_addressable(d_o)
    for own, (own_d_o, own_d_final, own_d_v, own_d_initial, *others), sums in zip(
        jobs, by_sequence, by_chunk, strict=True
    ):
        reverse = Scan(own_d_o, own_d_final, None, end=own_d_initial, out=own_d_v, states=d_states, reverse=True)
        reverse = split.ready_for(kernels, own, reverse, maps)[0]
        kernels.scan(own, replay._replace(values=own.x.v, start=own.x.initial_state))
        kernels.scan(own, reverse._replace(joins=copies_nothing))
        scanned = Scanned(own_d_o, own_d_v, replay.errors, replay.states, d_states)
        kernels.gradients(own, scanned, Gradients(*others, *sums))
    by_token = found.d_q, found.d_k, d_v, found.d_g, found.d_beta
    clear_padding(plan, x.cu_seqlens, by_token, d_initial, found.parameter_sums)
    return found, d_v, d_initial


def output_gradient(d_o: Tensor | None, v: Tensor) -> Tensor:
    return v.new_zeros(v.shape) if d_o is None else _channels_last(d_o if d_o.dtype == v.dtype else d_o.to(v.dtype))


@_rehearsed
def backward(call: DeltaCall, d_o: Tensor | None, d_final: Tensor | None, _: None, *saved: Any) -> tuple[Any, ...]:
    """The gradient of each input."""
    x, plan = dense_where_needed(call.inputs), make_plan(call, backward=True)
    run = functools.partial(_backward, call, plan, Saved(*saved) if saved else None)
    if plan.dtype == torch.float16:
        run = functools.partial(float16.in_range, run, plan)
    return by_input(x, plan, *run(x, output_gradient(d_o, x.v), dense_state(d_final)))


def by_input(x: Inputs, plan: Plan, found: Gradients, d_v: Tensor | None, d_initial: Tensor | None) -> tuple[Any, ...]:
    d_a_log = d_bias = None
    if found.parameter_sums is not None:
        totals, channels = found.parameter_sums.sum(0), plan.heads.key_size
        d_a_log = None if x.A_log is None else totals[:, 0, :channels].sum(1)
        d_bias = None if x.dt_bias is None else totals[:, 1, :channels].contiguous().view(-1)
    return found.d_q, found.d_k, d_v, found.d_g, found.d_beta, d_a_log, d_bias, d_initial, None
