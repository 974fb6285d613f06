"""What a route with only a differentiable forward can do besides. Our own routes have kernels for each."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import compat
from ..runtime.eager import without_autocast
from .call import DeltaCall, Result, sequence_count, state_shape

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
