"""The chunked forward and backward, in the order of their launches. Each needs at least one token.

The backward recomputes the states, and adds nothing up with atomics, so its bits repeat.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.eager import dense
from ..call import DeltaCall, Inputs, Result, Variant
from . import float16, split, workspace
from .common.pool import Pool
from .common.states import Scanned
from .kernel_set import Gradients, Job, KernelSet, Scan
from .plan import CHUNK, Plan, make_plan
from .portable import launchers as portable
from .support import takes_hoppers_set
from .tables import Tables, clear_padding, make_tables
from .workspace import Workspace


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


def _kernel_set(call: DeltaCall, plan: Plan) -> KernelSet:
    if call.route != "gluon":
        return portable.kernel_set(plan)
    # Importing Gluon needs a Triton that we know.
    if not takes_hoppers_set(call):
        from .sm80 import launchers as sm80

        return sm80.kernel_set(plan)
    from .sm90 import launchers as sm90

    return sm90.kernel_set(plan)


def _channels_last(x: Tensor) -> Tensor:
    return x if x.ndim == 3 or x.stride(3) == 1 else x.contiguous()


def _dense_state(state: Tensor | None) -> Tensor | None:
    """Contiguous float32, and aligned like the states that we allocate, from which the scan cannot tell it."""
    if state is None:
        return None
    state = (state if state.dtype == torch.float32 else state.float()).contiguous()
    return state.clone() if state.data_ptr() & 15 else state


def _dense_where_needed(x: Inputs) -> Inputs:
    """The kernels take any strides between tokens, heads and batches, and nowhere else."""
    q, k, v, g, beta = map(_channels_last, x.by_token)
    A_log, dt_bias, cu_seqlens = map(dense, (x.A_log, x.dt_bias, x.cu_seqlens))
    return Inputs(q, k, v, g, beta, A_log, dt_bias, _dense_state(x.initial_state), cu_seqlens)


def _job(call: DeltaCall, x: Inputs, plan: Plan, tables: Tables, work: Workspace) -> Job:
    assert call.options.scale is not None
    return Job(x, plan, tables, work, call.options.scale, call.options.state_v_first)


def _prepared(kernels: KernelSet, call: DeltaCall, x: Inputs, plan: Plan, pool: Pool | None = None) -> Job:
    work = workspace.allocate(plan, x.q, is_used=kernels.prepare is not None or plan.backward)
    tables = make_tables(plan, x.cu_seqlens, x.q.shape[1], None if pool is None else pool.handover)
    job = _job(call, x, plan, tables, work)._replace(pool=pool)
    if kernels.prepare is not None:
        kernels.prepare(job)
    return job


def _forward(call: DeltaCall, may_save: bool) -> tuple[Result, tuple[Tensor | None, ...]]:
    options, plan = call.options, make_plan(call)
    kernels, x = _kernel_set(call, plan), float16.with_unit_keys(_dense_where_needed(call.inputs), plan)
    saves = may_save and kernels.prepare is not None  # A fused replay prepares while it waits for memory.
    job = _prepared(kernels, call, x, plan._replace(backward=saves))
    starts, maps = split.forward_starts(kernels, job)
    o, batch, states = x.v.new_empty(x.v.shape), x.v.shape[0], None
    final = job.new_states(plan.sequences) if options.output_final_state else None
    if options.return_intermediate_states:  # Packing leaves slots unused.
        states = job.new_states(batch, plan.chunks // batch, dtype=plan.dtype, zeros=job.is_packed)
    kernels.scan(job, Scan(x.v, x.initial_state, starts, end=final, out=o, states=states))
    clear_padding(plan, x.cu_seqlens, (o,), final, states)
    return Result(o, final, states), Saved(*job.tables, *job.work, starts, maps) if saves else ()


def forward(call: DeltaCall) -> Result:
    return _forward(call, may_save=False)[0]


def forward_saving(call: DeltaCall) -> tuple[Result, tuple[Tensor | None, ...]]:
    """With heads of 128 channels, GDN saves about v's size, and KDA almost four times that. In float16 the backward
    scales the inputs, and so cannot use what the forward found. The results have the same bits either way."""
    is_worth_it = call.options.variant is Variant.GDN or call.options.disable_recompute
    return _forward(call, may_save=is_worth_it and call.inputs.q.dtype != torch.float16)


def in_place(call: DeltaCall, handover: Tensor, o: Tensor) -> None:
    """For the sequences that the decode kernel has handed over. The call's initial state is the pool."""
    plan, pool = make_plan(call, in_place=True), call.inputs.initial_state
    assert pool is not None
    kernels, x = _kernel_set(call, plan), _dense_where_needed(call.inputs._replace(initial_state=None))
    x = float16.with_unit_keys(x, plan)._replace(initial_state=pool)
    job = _prepared(kernels, call, x, plan, Pool(handover, pool.stride(0)))
    kernels.scan(job, Scan(x.v, pool, split.forward_starts(kernels, job)[0], end=pool, out=o))


def _backward(
    call: DeltaCall, plan: Plan, saved: Saved | None, x: Inputs, d_o: Tensor, d_final: Tensor | None
) -> tuple[Gradients, Tensor, Tensor | None]:
    """Beside those, the gradients of v and of the initial state."""
    kernels, heads = _kernel_set(call, plan), plan.heads
    if saved is None:
        job = _prepared(kernels, call, x, plan)
        starts, maps = split.forward_starts(kernels, job)
    else:
        work = Workspace(saved.mixers, saved.inverses, saved.scales, saved.tiles)
        job, starts, maps = (
            _job(call, x, plan, Tables(saved.chunk_table, saved.segment_table), work),
            saved.starts,
            saved.maps,
        )
    d_starts = split.reverse_starts(kernels, job, maps, d_o, d_final)

    rows = plan.chunks * (heads.HV * heads.padded_value_size)
    states, d_states = (d_o.new_empty((rows, heads.padded_key_size)) for _ in range(2))
    errors, d_v = d_o.new_empty((rows, CHUNK)), d_o.new_empty(d_o.shape)
    d_initial = None if x.initial_state is None else job.new_states(plan.sequences)
    kernels.scan(job, Scan(x.v, x.initial_state, starts, states=states, errors=errors))
    kernels.scan(job, Scan(d_o, d_final, d_starts, end=d_initial, out=d_v, states=d_states, reverse=True))

    d_q, d_k, d_g, d_beta = (tensor.new_empty(tensor.shape) for tensor in (x.q, x.k, x.g, x.beta))
    sums = None
    if plan.activations.gate:  # Packing leaves slots unused.
        shape = plan.chunks, heads.HV, 2, heads.padded_key_size if heads.per_channel else 1
        sums = (d_o.new_zeros if job.is_packed else d_o.new_empty)(shape, dtype=torch.float32)
    found = Gradients(d_q, d_k, d_g, d_beta, sums)
    kernels.gradients(job, Scanned(d_o, d_v, errors, states, d_states), found)
    clear_padding(plan, x.cu_seqlens, (d_q, d_k, d_v, d_g, d_beta), d_initial, sums)
    return found, d_v, d_initial


def _output_gradient(d_o: Tensor | None, v: Tensor) -> Tensor:
    return v.new_zeros(v.shape) if d_o is None else _channels_last(d_o if d_o.dtype == v.dtype else d_o.to(v.dtype))


def backward(call: DeltaCall, d_o: Tensor | None, d_final: Tensor | None, _: None, *saved: Any) -> tuple[Any, ...]:
    """The gradient of each input."""
    x, plan = _dense_where_needed(call.inputs), make_plan(call, backward=True)
    run = functools.partial(_backward, call, plan, Saved(*saved) if saved else None)
    if plan.dtype == torch.float16:
        run = functools.partial(float16.in_range, run, plan)
    found, d_v, d_initial = run(x, _output_gradient(d_o, x.v), _dense_state(d_final))
    d_a_log = d_bias = None
    if found.parameter_sums is not None:
        totals, channels = found.parameter_sums.sum(0), plan.heads.key_size
        d_a_log = None if x.A_log is None else totals[:, 0, :channels].sum(1)
        d_bias = None if x.dt_bias is None else totals[:, 1, :channels].contiguous().view(-1)
    return found.d_q, found.d_k, d_v, found.d_g, found.d_beta, d_a_log, d_bias, d_initial, None


def _for_summaries(call: DeltaCall, backward: bool) -> tuple[KernelSet, Job]:
    """For sequences of one length that are summarised, and not scanned."""
    plan = make_plan(call, backward)._replace(may_fuse=False)
    kernels = _kernel_set(call, plan)
    return kernels, _prepared(kernels, call, float16.with_unit_keys(_dense_where_needed(call.inputs), plan), plan)


def maps(call: DeltaCall) -> tuple[Tensor, Tensor]:
    """C [N, HV, K, V] and M [N, HV, K, K], such that each sequence takes the state S to C + M S."""
    kernels, job = _for_summaries(call, backward=False)
    (constant, matrix), keys, values = (
        split.sequence_maps(kernels, job),
        job.plan.heads.key_size,
        job.plan.heads.value_size,
    )
    return constant[..., :keys, :values], matrix[..., :keys, :keys]


def state_gradient(call: DeltaCall, d_o: Tensor) -> Tensor:
    """[N, HV, K, V]: the gradient of each sequence's initial state, through its outputs alone."""
    kernels, job = _for_summaries(call, backward=True)
    run = functools.partial(split.sequence_gradients, kernels, job)
    d_o, heads = _output_gradient(d_o, job.x.v), job.plan.heads
    totals = float16.linear_in_range(run, d_o) if d_o.dtype == torch.float16 else run(d_o)
    return totals.mT[..., : heads.key_size, : heads.value_size]
