"""The convolution over tokens that are dealt out to ranks: each part needs the last few inputs before it."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..delta_rule.cp_context import CPContext


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        gathered = x.new_empty(dist.get_world_size(group), *x.shape)
        dist.all_gather(list(gathered.unbind()), x.contiguous(), group=group)
        return gathered

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[dist.get_rank(ctx.group)], None


def check(op: str, context: CPContext, x: Tensor) -> None:
    if not isinstance(context, CPContext):
        raise ValueError(f"{op}: cp_context must come from build_cp_context, got {type(context).__name__}")
    if x.shape[2] != (tokens := context.part_len * len(context.parts)):
        raise ValueError(f"{op}: with this cp_context, x must hold this rank's {tokens} tokens, got {x.shape[2]}")


def _fetch_history(x: Tensor, span: int, context: CPContext) -> Tensor:
    tails = _AllGather.apply(x[:, :, -span:], context.group)  # [ranks, parts, D, kept]
    by_slot = {slot: tails[rank, i] for rank in range(len(tails)) for i, slot in enumerate(context.slots_of(rank))}
    # A part shorter than `span` is kept whole, so a history may come from several parts.
    joined, kept = F.pad(torch.cat([by_slot[slot] for slot in sorted(by_slot)], 1), (span, 0)), tails.shape[3]
    distance = torch.arange(span, 0, -1, device=x.device)
    # Masked, never skipped: every rank must take part in the backward exchange.
    histories = [
        torch.where(distance <= context.tokens_before(part.slot), joined.narrow(1, part.slot * kept, span), 0)
        for part in context.parts
    ]
    return torch.stack(histories)


def fetch_history(x: Tensor, span: int, context: CPContext) -> Tensor:
    """For this rank's parts `x` [parts, D, T], the `span` inputs before each: zeros where their sequence is another."""
    fetch = torch.compiler.disable(_fetch_history) if torch.compiler.is_compiling() else _fetch_history
    return fetch(x, span, context)
