"""The chunked delta rule on tokens that are divided among ranks.

A slot's last sequence takes a state S to C + M S. The forward gathers every slot's C and M, and chains them into the
state that enters each of this rank's parts. The backward gathers D, the gradient of a slot's entering state from that
slot's own outputs, and chains dS = D + Mᵀ dS' the other way. The rest is an ordinary call on each rank.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..hardware import describe
from . import routes
from .call import Call, Inputs, Options, Result, sequence_count, state_shape
from .cp_context import CPContext
from .torch_route import without_autocast


def _sequence(call: Call, context: CPContext, index: int) -> tuple[Call, slice]:
    """The call for one of this rank's sequences alone, and its tokens."""
    tokens = slice(*context.cu_seqlens_cpu[index : index + 2].tolist())
    q, k, v, g, beta = (tensor[:, tokens] for tensor in call.x[:5])
    return call._replace(x=Inputs(q, k, v, g, beta, call.x.A_log, call.x.dt_bias)), tokens


def _joined(context: CPContext, slot: int) -> bool:
    """Whether a sequence runs from the previous slot into this one."""
    return context.tokens_before(slot) > 0  # also false for the slot after the last


def _passes_through(context: CPContext, slot: int) -> bool:
    """Whether one sequence enters the slot and leaves it again."""
    return context.tokens_before(slot + 1) > context.part_len


def _gather(context: CPContext, mine: Tensor) -> dict[int, Tensor]:
    """Every slot's entry, from each rank's tensor of one entry for each part."""
    everyone = [torch.empty_like(mine) for _ in range(context.world_size)]
    dist.all_gather(everyone, mine, group=context.group)
    return {
        slot: entry
        for rank, entries in enumerate(everyone)
        for slot, entry in zip(context.slots_of(rank), entries, strict=True)
    }


def _chain(steps: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Applies each S → C + M S in turn, from 0."""
    state = steps[0][0]
    with without_autocast(state.device):
        for constant, matrix in steps[1:]:
            state = torch.baddbmm(constant, matrix, state)
    return state


def _zeros(call: Call, *shape: int) -> Tensor:
    return call.x.v.new_zeros(shape, dtype=torch.promote_types(call.x.v.dtype, torch.float32))


def _states(call: Call, known: dict[int, Tensor]) -> Tensor:
    """A state for each sequence in the call's layout: zero, but for the K-first ones in `known`."""
    states = _zeros(call, sequence_count(call.x), *state_shape(call.x, call.options))
    for index, state in known.items():
        states[index] = state.mT if call.options.state_v_first else state
    return states


def _entering_states(route: str, call: Call, context: CPContext) -> tuple[Tensor, dict[int, Tensor]]:
    """This rank's initial states, and the M of every slot."""
    K, (HV, V) = call.x.k.shape[3], call.x.v.shape[2:]
    mine = _zeros(call, len(context.parts), HV, K, V + K)
    for entry, part in zip(mine, context.parts, strict=True):
        if _joined(context, part.slot + 1):
            constant, matrix = routes.maps(route, _sequence(call, context, part.last)[0])
            entry[..., :V], entry[..., V:] = constant[0], matrix[0]
    maps = _gather(context, mine)
    entering = {}
    for part in context.parts:
        if _joined(context, part.slot):
            origin = part.slot - 1
            while _passes_through(context, origin):
                origin -= 1
            entering[part.first] = _chain([(maps[s][..., :V], maps[s][..., V:]) for s in range(origin, part.slot)])
    return _states(call, entering), {slot: entry[..., V:] for slot, entry in maps.items()}


def _leaving_gradients(route: str, call: Call, context: CPContext, matrices: dict[int, Tensor], d_o: Tensor) -> Tensor:
    """The gradients of this rank's final states, from the outputs of later slots."""
    mine = _zeros(call, len(context.parts), call.x.v.shape[2], call.x.k.shape[3], call.x.v.shape[3])
    for entry, part in zip(mine, context.parts, strict=True):
        if _joined(context, part.slot):
            sequence, tokens = _sequence(call, context, part.first)
            entry.copy_(routes.state_gradient(route, sequence, d_o[:, tokens])[0])
    own = _gather(context, mine)
    leaving = {}
    for part in context.parts:
        if _joined(context, part.slot + 1):
            end = part.slot + 1
            while _passes_through(context, end):
                end += 1
            leaving[part.last] = _chain([(own[s], matrices[s].mT) for s in range(end, part.slot, -1)])
    return _states(call, leaving)


class _ContextParallel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: str, call: Call, context: CPContext, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        initial_state, matrices = _entering_states(route, call, context)
        call = call._replace(x=call.x._replace(initial_state=initial_state))
        ctx.save_for_backward(*call.x, *(matrices[slot] for slot in range(len(matrices))))
        ctx.route, ctx.context, ctx.op, ctx.options = route, context, call.op, call.options
        return tuple(routes.forward(route, call))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_o: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(Inputs._fields)
        x, matrices = Inputs(*saved[:count]), dict(enumerate(saved[count:]))
        call = Call(ctx.op, x, replace(ctx.options, output_final_state=True), describe(d_o.device))
        d_final = _leaving_gradients(ctx.route, call, ctx.context, matrices, d_o)
        return None, None, None, *routes.backward(ctx.route, call, d_o, d_final)._replace(initial_state=None)


def forward(op: str, x: Inputs, options: Options, backend: str, context: CPContext) -> Result:
    """`x.cu_seqlens` is the context's. Whatever can be refused is refused before the first collective."""
    if x.initial_state is not None:
        raise ValueError(f"{op}: initial_state cannot be used with cp_context")
    if options.output_final_state:
        raise ValueError(f"{op}: output_final_state=True cannot be used with cp_context")
    tokens = context.part_len * len(context.parts)
    if x.q.shape[1] != tokens:
        raise ValueError(f"{op}: with this cp_context, q must hold this rank's {tokens} tokens, got {x.q.shape[1]}")
    call = Call(op, x, options, describe(x.q.device), context_parallel=True)
    return Result(*_ContextParallel.apply(routes.pick(call, backend), call, context, *x))
