"""The chunked backward. It recomputes the states, and uses no atomics, so its bits repeat."""

import torch
from torch import Tensor

from ...hardware import Hardware
from ..call import Inputs, Options
from . import split
from .forward import Kept
from .gradients.launch import Scanned, input_gradients
from .pieces import clear_padding
from .plan import CHUNK, make_plan
from .scan import Prepared, channels_last, dense_where_needed, prepare_call, run_scan


def backward(
    x: Inputs, options: Options, hardware: Hardware, d_o: Tensor, d_final: Tensor | None, kept: Kept | None = None
) -> Inputs:
    """The gradient of each input, in its shape and type. Needs at least one token."""
    if kept is None:
        call = prepare_call(x, options, hardware, backward=True)
        start, maps = split.forward_starts(call)
    else:
        plan, start, maps = make_plan(x, options, hardware, backward=True), kept.starts, kept.maps
        call = Prepared(dense_where_needed(x, options), plan, kept.tables, kept.work, options.state_v_first)
    plan, heads = call.plan, call.plan.heads
    d_o = channels_last(d_o.to(plan.dtype))
    d_start = split.reverse_starts(call, maps, d_o, None if d_final is None else d_final.float().contiguous())

    rows = plan.chunks * heads.HV * heads.VP
    states, errors = d_o.new_empty(rows, heads.BK), d_o.new_empty(rows, CHUNK)
    run_scan(call, call.x.v, start, states=states, errors=errors)
    d_states, d_v = torch.empty_like(states), d_o.new_empty(d_o.shape)
    d_initial = None if x.initial_state is None else call.empty_states(plan.sequences)
    run_scan(call, d_o, d_start, end=d_initial, out=d_v, states=d_states, reverse=True)

    grads = input_gradients(call, float(options.scale), Scanned(d_o, d_v, errors, states, d_states))
    clear_padding(plan, call.x.cu_seqlens, *grads[:5])
    return Inputs(*grads[:5], *map(_like, (grads.A_log, grads.dt_bias, d_initial), x[5:8]))


def _like(gradient: Tensor | None, like: Tensor | None) -> Tensor | None:
    if like is None:
        return None
    return like.new_zeros(like.shape) if gradient is None else gradient.to(like.dtype).reshape(like.shape).contiguous()


def state_gradient(x: Inputs, options: Options, hardware: Hardware, d_o: Tensor) -> Tensor:
    """[N, HV, K, V]: the gradient of each sequence's initial state, through its outputs alone."""
    call = prepare_call(x._replace(initial_state=None), options, hardware, backward=True)
    totals = split.sequence_summaries(call, channels_last(d_o.to(call.plan.dtype)))
    return totals.mT[:, :, : call.plan.heads.K, : call.plan.heads.V].contiguous()
