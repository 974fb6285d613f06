"""The chunked delta rule on tokens that are divided among ranks.

A slot's last sequence takes a state S to C + M S. The forward gathers every slot's C and M, and chains them into the
state that enters each of this rank's parts. The backward gathers D, the gradient of a slot's entering state from that
slot's own outputs, and chains dS = D + Mᵀ dS' the other way. The rest is an ordinary call on each rank.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..context import CPContext, check_context, gather_slots
from ..runtime import hardware
from ..runtime.autograd import differentiable, gradients
from ..runtime.checks import Checks
from ..runtime.eager import needs_grad, without_autocast
from ..runtime.replay import run_kernels
from ..runtime.routing import Call, Route, choose, takes_anything
from . import derived, torch_route
from .call import DeltaCall, Inputs, Options, Result, sequence_count, state_shape
from .checks import check, check_qkv
from .ops import CHUNKED, chunk_pipeline

_KERNEL_STAGES = {stage: chunk_pipeline(stage) for stage in ("maps", "state_gradient")}
_ROUTES = [
    replace(route, unsupported=lambda _: "does not take a cp_context") if route.name == "upstream" else route
    for route in CHUNKED.routes
]


def _sequence(call: DeltaCall, context: CPContext, index: int) -> tuple[DeltaCall, slice]:
    """The call for one of this rank's sequences alone, and its tokens."""
    tokens = slice(*context.cu_seqlens_cpu[index : index + 2].tolist())
    q, k, v, g, beta = (tensor[:, tokens] for tensor in call.inputs.by_token)
    return replace(call, inputs=Inputs(q, k, v, g, beta, call.inputs.A_log, call.inputs.dt_bias)), tokens


def _on_route(stage: str, call: DeltaCall, *tensors: Tensor) -> Any:
    if call.route == "torch":
        return getattr(derived, stage)(torch_route.forward, call, *tensors)
    return run_kernels(_KERNEL_STAGES[stage], call, *tensors)


def _joined(context: CPContext, slot: int) -> bool:
    """Whether a sequence runs from the previous slot into this one."""
    return context.tokens_before(slot) > 0  # also false for the slot after the last


def _passes_through(context: CPContext, slot: int) -> bool:
    """Whether one sequence enters the slot and leaves it again."""
    return context.tokens_before(slot + 1) > context.part_len


def _chain(steps: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Applies each S → C + M S in turn, from 0."""
    state = steps[0][0]
    with without_autocast(state.device):
        for constant, matrix in steps[1:]:
            state = torch.baddbmm(constant, matrix, state)
    return state


def _zeros(call: DeltaCall, *shape: int) -> Tensor:
    return call.inputs.v.new_zeros(shape, dtype=torch.promote_types(call.inputs.v.dtype, torch.float32))


def _states(call: DeltaCall, known: dict[int, Tensor]) -> Tensor:
    """A state for each sequence in the call's layout: zero, but for the K-first ones in `known`."""
    states = _zeros(call, sequence_count(call.inputs), *state_shape(call.inputs, call.options))
    for index, state in known.items():
        states[index] = state.mT if call.options.state_v_first else state
    return states


def _entering_states(call: DeltaCall, context: CPContext) -> tuple[Tensor, dict[int, Tensor]]:
    """This rank's initial states, and the M of every slot."""
    K, (HV, V) = call.inputs.k.shape[3], call.inputs.v.shape[2:]
    mine = _zeros(call, len(context.parts), HV, K, V + K)
    for entry, part in zip(mine, context.parts, strict=True):
        if _joined(context, part.slot + 1):
            constant, matrix = _on_route("maps", _sequence(call, context, part.last)[0])
            entry[..., :V], entry[..., V:] = constant[0], matrix[0]
    maps = gather_slots(context, mine)
    entering = {}
    for part in context.parts:
        if _joined(context, part.slot):
            origin = part.slot - 1
            while _passes_through(context, origin):
                origin -= 1
            entering[part.first] = _chain([(maps[s][..., :V], maps[s][..., V:]) for s in range(origin, part.slot)])
    return _states(call, entering), {slot: entry[..., V:] for slot, entry in maps.items()}


def _leaving_gradients(call: DeltaCall, context: CPContext, matrices: dict[int, Tensor], d_o: Tensor) -> Tensor:
    """The gradients of this rank's final states, from the outputs of later slots."""
    mine = _zeros(call, len(context.parts), call.inputs.v.shape[2], call.inputs.k.shape[3], call.inputs.v.shape[3])
    for entry, part in zip(mine, context.parts, strict=True):
        if _joined(context, part.slot):
            sequence, tokens = _sequence(call, context, part.first)
            entry.copy_(_on_route("state_gradient", sequence, d_o[:, tokens])[0])
    own = gather_slots(context, mine)
    leaving = {}
    for part in context.parts:
        if _joined(context, part.slot + 1):
            end = part.slot + 1
            while _passes_through(context, end):
                end += 1
            leaving[part.last] = _chain([(own[s], matrices[s].mT) for s in range(end, part.slot, -1)])
    return _states(call, leaving)


def _across_ranks(local: Route, context: CPContext) -> Route:
    """`local` on each rank, between the exchanges."""

    def forward_saving(call: DeltaCall) -> tuple[Result, tuple[Tensor, ...]]:
        initial_state, matrices = _entering_states(call, context)
        call = replace(call, inputs=call.inputs._replace(initial_state=initial_state))
        results = run_kernels(local.forward, call) if local.has_kernels else local.forward(call)
        return results, (initial_state, *(matrices[slot] for slot in range(len(matrices))))

    def backward(call: DeltaCall, d_o: Tensor, _: None, __: None, initial_state: Tensor, *matrices: Tensor) -> Inputs:
        inputs, options = (
            call.inputs._replace(initial_state=initial_state),
            call.options._replace(output_final_state=True),
        )
        call = replace(call, inputs=inputs, options=options)
        d_final = _leaving_gradients(call, context, dict(enumerate(matrices)), d_o)
        return Inputs._make(gradients(local, call, (d_o, d_final, None)))._replace(initial_state=None)

    return Route("context parallel", takes_anything, local.forward, backward, forward_saving)


def forward(x: Inputs, options: Options, context: CPContext) -> Result:
    """Whatever can be refused is refused before the first collective."""
    checks, wants_gradients = Checks(options.function), needs_grad(*x)
    check_qkv(checks, x.q, x.k, x.v)
    check_context(checks, context, "q", x.q.shape[1])
    if x.initial_state is not None:
        checks.fail("initial_state cannot be used with cp_context")
    if options.output_final_state:
        checks.fail("output_final_state=True cannot be used with cp_context")
    x, options = check(x._replace(cu_seqlens=context.cu_seqlens), options, wants_gradients)
    call = Call(x, options, hardware.describe(x.q.device), wants_gradients)
    local = choose(_ROUTES, call)
    return Result(*differentiable(_across_ranks(local, context), replace(call, route=local.name)))
