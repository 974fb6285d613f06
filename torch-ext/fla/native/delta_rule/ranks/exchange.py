"""Chaining all slots' maps, so that what a rank sends and receives does not grow with the number of ranks.

Each rank owns some value heads. It gets every slot's entry for those, chains them, and hands each slot its state. An M
of zeros cuts the chain, so that not even a NaN passes from one sequence to the next.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from ...context import CPContext
from ...runtime.arithmetic import cdiv
from ...runtime.eager import without_autocast
from ...runtime.op import lazily
from ..call import DeltaCall
from ..chunk.plan import holds_a_map

_chain_on_kernels = lazily(__package__, "..chunk.crossing", "chain_slots")


def _heads_owned(context: CPContext, heads: int) -> list[int]:
    """By each rank. With more ranks than heads, some own none."""
    ranks = context.world_size
    return [cdiv(heads * (rank + 1), ranks) - cdiv(heads * rank, ranks) for rank in range(ranks)]


def to_owners(context: CPContext, mine: Tensor) -> Tensor:
    """From this rank's [heads, parts, ...], every rank's entries for the heads that this one owns."""
    owned, ranks = _heads_owned(context, len(mine)), context.world_size
    everyone = mine.new_empty(ranks, owned[context.rank], *mine.shape[1:])
    dist.all_to_all_single(everyone.flatten(0, 1), mine, [owned[context.rank]] * ranks, owned, group=context.group)
    return everyone


def from_owners(context: CPContext, everyone: Tensor, heads: int) -> Tensor:
    """The way back."""
    owned, mine = _heads_owned(context, heads), everyone.new_empty(heads, *everyone.shape[2:])
    sent = [owned[context.rank]] * context.world_size
    dist.all_to_all_single(mine, everyone.flatten(0, 1), owned, sent, group=context.group)
    return mine


def chain(call: DeltaCall, context: CPContext, constants: Tensor, maps: Tensor, reverse: bool = False) -> Tensor:
    """The state that enters each slot, or in reverse the gradient of the state that leaves it.

    Like the result, `constants` is [ranks, heads, parts, K, V]. `maps` is [ranks, heads, parts, K, K]."""
    states = constants.new_empty(constants.shape)
    if not states.numel():
        return states
    if call.route != "torch" and holds_a_map(call.hardware, maps.shape[-1]):
        _chain_on_kernels(call.hardware, constants, maps, states, reverse)
        return states
    places = [(slot, rank, n) for rank in range(context.world_size) for n, slot in enumerate(context.slots_of(rank))]
    state = constants.new_zeros(constants[0, :, 0].shape)
    with without_autocast(states.device):
        for _, rank, part in sorted(places, reverse=reverse):
            states[rank, :, part], matrix = state, maps[rank, :, part]
            passes = (matrix != 0).flatten(1).any(1)[:, None, None]
            state = constants[rank, :, part] + torch.where(passes, (matrix.mT if reverse else matrix) @ state, 0)
    return states
