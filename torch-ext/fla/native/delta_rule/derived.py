"""What a route with only a differentiable forward can do besides. Our Triton route has kernels for each."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .call import Call, Inputs, Pool, Result, sequence_count, state_shape
from .checks import check_boundaries
from .torch_route import without_autocast

Forward = Callable[[Call], Result]


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """Turns autograd back on, inside a custom op too: there the dispatcher has excluded it."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with contextlib.ExitStack() as stack, torch.enable_grad():
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            stack.enter_context(exclude(key, False))
        yield


def backward(forward: Forward, call: Call, d_o: Tensor, d_final: Tensor | None) -> Inputs:
    """The gradients of all inputs, by running the forward again under autograd."""
    options = replace(call.options, output_final_state=d_final is not None, return_intermediate_states=False)
    with _recording(), without_autocast(d_o.device):
        leaves = {
            name: tensor.detach().requires_grad_()
            for name, tensor in call.x._asdict().items()
            if tensor is not None and tensor.is_floating_point()
        }
        o, final, _ = forward(call._replace(x=call.x._replace(**leaves), options=options))
        outputs, seeds = ([o], [d_o]) if final is None or d_final is None else ([o, final], [d_o, d_final])
        gradients = torch.autograd.grad(outputs, list(leaves.values()), seeds, materialize_grads=True)
    return Inputs(**{name: gradient.contiguous() for name, gradient in zip(leaves, gradients, strict=True)})


def _from_zero(call: Call) -> Call:
    """The call with a zero state, K first."""
    options = replace(call.options, state_v_first=False, output_final_state=True, return_intermediate_states=False)
    dtype = torch.promote_types(call.x.q.dtype, torch.float32)
    zero = call.x.v.new_zeros(sequence_count(call.x), *state_shape(call.x, options), dtype=dtype)
    return call._replace(x=call.x._replace(initial_state=zero), options=options)


def maps(forward: Forward, call: Call) -> tuple[Tensor, Tensor]:
    """C and M of each sequence's map from S to C + M S. M is where K more channels of value 0 take the identity."""
    K, V = call.x.k.shape[3], call.x.v.shape[3]
    call = _from_zero(call._replace(x=call.x._replace(v=F.pad(call.x.v, (0, K)))))
    assert call.x.initial_state is not None
    call.x.initial_state.diagonal(V, 2, 3).fill_(1)
    final = forward(call).final_state
    assert final is not None
    return final[..., :V], final[..., V:]


def state_gradient(forward: Forward, call: Call, d_o: Tensor) -> Tensor:
    """The gradient of each sequence's initial state from its outputs alone, K first."""
    call = _from_zero(call)
    assert call.x.initial_state is not None
    with _recording(), without_autocast(d_o.device):
        state = call.x.initial_state.requires_grad_()
        return torch.autograd.grad(forward(call).o, state, d_o)[0]


def update(forward: Forward, call: Call, pool: Pool) -> Tensor:
    """A serving update as a gather, a forward and a scatter for each token. It reads the indices on the host."""
    x, state = call.x, call.x.initial_state
    assert state is not None
    B, T = x.q.shape[:2]
    if x.cu_seqlens is not None:
        check_boundaries(call.op, "cu_seqlens", x.cu_seqlens.tolist(), T)
    order = torch.arange(sequence_count(x) + 1, device=state.device)
    bounds = order * T if x.cu_seqlens is None else x.cu_seqlens.long()
    rows = order[:-1] if pool.state_indices is None else pool.state_indices.long()
    live = (rows >= 0) & (rows < len(state)) & (bounds[1:] > bounds[:-1])
    rows, tokens, ends = rows[live], bounds[:-1][live], bounds[1:][live]

    options = replace(call.options, output_final_state=True)
    flat = [tensor.flatten(0, 1) for tensor in x[:5]]
    o, current = x.v.new_zeros(B * T, *x.v.shape[2:]), state[rows]
    while len(rows):
        q, k, v, g, beta = (tensor[tokens, None] for tensor in flat)
        step = forward(call._replace(x=Inputs(q, k, v, g, beta, x.A_log, x.dt_bias, current), options=options))
        assert step.final_state is not None
        o[tokens], current = step.o[:, 0], step.final_state
        targets = rows if pool.token_state_indices is None else pool.token_state_indices.flatten()[tokens].long()
        written = (targets >= 0) & (targets < len(state))
        state[targets[written]] = current[written].to(state.dtype)
        going = tokens + 1 < ends
        rows, tokens, ends, current = rows[going], tokens[going] + 1, ends[going], current[going]
    return o.view(x.v.shape)
