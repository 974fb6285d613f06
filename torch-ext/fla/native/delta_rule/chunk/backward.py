"""The chunked backward. It recomputes the states, and uses no atomics, so its bits repeat."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...hardware import Hardware
from ...replay import empty, replayed
from ..call import Inputs, Options
from . import float16, split
from .forward import Kept
from .gradients.launch import Scanned, input_gradients
from .pieces import clear_padding
from .plan import CHUNK, make_plan
from .scan import Prepared, channels_last, dense_state, dense_where_needed, prepare_call, prepare_summaries, run_scan


def _launches(tensors: Sequence[Any], options: Options, hardware: Hardware) -> tuple[Tensor | None, ...]:
    count = len(Inputs._fields)
    x, (d_o, d_final, *saved) = Inputs(*tensors[:count]), tensors[count:]
    plan = make_plan(x, options, hardware, backward=True)
    if saved:
        tables, work, start, maps = Kept.unflatten(saved)
        call = Prepared(x, plan, tables, work, float(options.scale), options.state_v_first)
    else:
        call = prepare_call(x, options, plan)
        start, maps = split.forward_starts(call)
    heads = plan.heads
    d_start = split.reverse_starts(call, maps, d_o, d_final)

    rows = plan.chunks * heads.HV * heads.VP
    states, errors = empty(d_o, rows, heads.BK), empty(d_o, rows, CHUNK)
    run_scan(call, x.v, x.initial_state, start, states=states, errors=errors)
    d_states, d_v = empty(d_o, rows, heads.BK), empty(d_o, *d_o.shape)
    d_initial = None if x.initial_state is None else call.empty_states(plan.sequences)
    run_scan(call, d_o, d_final, d_start, end=d_initial, out=d_v, states=d_states, reverse=True)

    dq, dk, dg, dbeta, sums = input_gradients(call, Scanned(d_o, d_v, errors, states, d_states))
    clear_padding(plan, x.cu_seqlens, (dq, dk, d_v, dg, dbeta), d_initial, sums)
    return dq, dk, d_v, dg, dbeta, sums, d_initial


def backward(
    x: Inputs, options: Options, hardware: Hardware, d_o: Tensor, d_final: Tensor | None, kept: Sequence[Any] = ()
) -> Inputs:
    """The gradient of each input, in its shape and type. `kept` is the forward's. Needs at least one token."""
    d_o, d_final, dense = channels_last(d_o.to(x.q.dtype)), dense_state(d_final), dense_where_needed(x, options)

    def run(x: Inputs, options: Options, d_o: Tensor, d_final: Tensor | None) -> Inputs:
        found: Sequence[Any] = replayed(_launches, (*x, d_o, d_final, *kept), options, hardware)
        sums, d_initial = found[5:]
        d_a_log = d_bias = None
        if sums is not None:
            d_a_log, d_bias = sums.sum(0)[..., : x.k.shape[3]].unbind(1)
            d_a_log = d_a_log.sum(1)
        return Inputs(*found[:5])._replace(A_log=d_a_log, dt_bias=d_bias, initial_state=d_initial)

    if x.q.dtype == torch.float16:
        gradients = float16.in_range(run, dense, options, d_o, d_final)
    else:
        gradients = run(dense, options, d_o, d_final)
    return Inputs(*gradients[:5], *map(_like, gradients[5:8], x[5:8]))


def _like(gradient: Tensor | None, like: Tensor | None) -> Tensor | None:
    if like is None:
        return None
    return like.new_zeros(like.shape) if gradient is None else gradient.to(like.dtype).reshape(like.shape).contiguous()


def state_gradient(x: Inputs, options: Options, hardware: Hardware, d_o: Tensor) -> Tensor:
    """[N, HV, K, V]: the gradient of each sequence's initial state, through its outputs alone."""
    call = prepare_summaries(x, options, hardware, backward=True)
    d_o = channels_last(d_o.to(call.plan.dtype))
    if d_o.dtype == torch.float16:
        factor = float16.gradient_factor(x, d_o, None)
        totals = split.sequence_gradients(call, float16.times(d_o, factor)) / factor
    else:
        totals = split.sequence_gradients(call, d_o)
    return totals[..., : call.plan.heads.K, : call.plan.heads.V].contiguous()
