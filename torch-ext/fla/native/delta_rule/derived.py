"""What a route with only a differentiable forward can do besides. Our own routes have kernels for each."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import compat
from ..runtime.checks import Checks
from ..runtime.eager import without_autocast
from .call import DeltaCall, Inputs, Result, sequence_count, state_shape

Forward = Callable[[DeltaCall], Result]


def _from_zero(call: DeltaCall) -> DeltaCall:
    """The call with a zero state, K first."""
    options = call.options._replace(state_v_first=False, output_final_state=True, return_intermediate_states=False)
    dtype = torch.promote_types(call.inputs.q.dtype, torch.float32)
    zero = call.inputs.v.new_zeros(sequence_count(call.inputs), *state_shape(call.inputs, options), dtype=dtype)
    return replace(call, inputs=call.inputs._replace(initial_state=zero), options=options)


def maps(forward: Forward, call: DeltaCall) -> tuple[Tensor, Tensor]:
    """C and M of each sequence's map from S to C + M S. M is where K more channels of value 0 take the identity."""
    K, V = call.inputs.k.shape[3], call.inputs.v.shape[3]
    call = _from_zero(replace(call, inputs=call.inputs._replace(v=F.pad(call.inputs.v, (0, K)))))
    assert call.inputs.initial_state is not None
    call.inputs.initial_state.diagonal(V, 2, 3).fill_(1)
    final = forward(call).final_state
    assert final is not None
    return final[..., :V], final[..., V:]


def state_gradient(forward: Forward, call: DeltaCall, d_o: Tensor) -> Tensor:
    """The gradient of each sequence's initial state from its outputs alone, K first."""
    call = _from_zero(call)
    assert call.inputs.initial_state is not None
    with compat.autograd_enabled(), without_autocast(d_o.device):
        state = call.inputs.initial_state.requires_grad_()
        return torch.autograd.grad(forward(call).o, state, d_o)[0]


def update(forward: Forward, call: DeltaCall) -> tuple[Tensor]:
    """A serving update as a gather, a forward and a scatter for each token. It reads the indices on the host."""
    x, state = call.inputs, call.inputs.initial_state
    assert state is not None
    B, T = x.q.shape[:2]
    if x.cu_seqlens is not None:
        Checks(call.options.function).bounds(x.cu_seqlens.tolist(), T)
    order = torch.arange(sequence_count(x) + 1, device=state.device)
    bounds = order * T if x.cu_seqlens is None else x.cu_seqlens.long()
    rows = order[:-1] if x.state_indices is None else x.state_indices.long()
    live = (rows >= 0) & (rows < len(state)) & (bounds[1:] > bounds[:-1])
    rows, tokens, ends = rows[live], bounds[:-1][live], bounds[1:][live]

    options = call.options._replace(output_final_state=True)
    flat = [tensor.flatten(0, 1) for tensor in x.by_token]
    o, current = x.v.new_zeros(B * T, *x.v.shape[2:]), state[rows]
    while len(rows):
        q, k, v, g, beta = (tensor[tokens, None] for tensor in flat)
        step = forward(replace(call, inputs=Inputs(q, k, v, g, beta, x.A_log, x.dt_bias, current), options=options))
        assert step.final_state is not None
        o[tokens], current = step.o[:, 0], step.final_state
        targets = rows if x.token_state_indices is None else x.token_state_indices.flatten()[tokens].long()
        written = (targets >= 0) & (targets < len(state))
        state[targets[written]] = current[written].to(state.dtype)
        going = tokens + 1 < ends
        rows, tokens, ends, current = rows[going], tokens[going] + 1, ends[going], current[going]
    return (o.view(x.v.shape),)
