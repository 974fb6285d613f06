"""Causal softmax attention over tokens that are divided among ranks.

The ranks trade tokens for heads, so that each has the whole batch for a few heads. It attends within each sequence, and
they trade back. The work is equal in either layout, and no mask has the size of the batch.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .context import CPContext


class _AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to each rank r, and gets `received[r]` from it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.reverse = received, sent, group
        result = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *ctx.reverse), None, None, None


def _slots_in_rank_order(context: CPContext) -> list[int]:
    return [slot for rank in range(context.world_size) for slot in context.slots_of(rank)]


def _whole_batch(x: Tensor, counts: list[int], context: CPContext) -> Tensor:
    """From `counts[r]` heads for each rank r, with our tokens, to our heads with every token in order."""
    ranks, heads, slots = context.world_size, counts[context.rank], _slots_in_rank_order(context)
    x = _AllToAll.apply(x, counts, [heads] * ranks, context.group)
    by_slot = x.view(ranks, heads, len(context.parts), context.part_len, x.shape[2]).transpose(1, 2).flatten(0, 1)
    pieces = dict(zip(slots, by_slot.unbind(), strict=True))
    return torch.cat([pieces[slot] for slot in range(len(slots))], 1)


def _own_tokens(x: Tensor, counts: list[int], context: CPContext) -> Tensor:
    """The reverse of `_whole_batch`."""
    pieces = x.split(context.part_len, 1)
    by_rank = [torch.cat([pieces[slot] for slot in context.slots_of(rank)], 1) for rank in range(context.world_size)]
    return _AllToAll.apply(torch.cat(by_rank), [x.shape[0]] * context.world_size, counts, context.group)


def _attend(q: Tensor, k: Tensor, v: Tensor, window: int | None, **options: Any) -> Tensor:
    """For one sequence, as [1, heads, tokens, channels]."""
    if window is None or q.shape[2] <= window:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, **options)
    # A block of `window` queries sees only its own keys and those of the block before it.
    queries, keys, values = (x.split(window, 2) for x in (q, k, v))
    band = torch.ones(window, 2 * window, dtype=torch.bool, device=q.device).tril(window).triu(1)
    outputs = [_attend(queries[0], keys[0], values[0], None, **options)]
    for n, block in enumerate(queries[1:]):
        near_keys, near_values = (torch.cat(x[n : n + 2], 2) for x in (keys, values))
        seen = band[: block.shape[2], : near_keys.shape[2]]
        outputs.append(F.scaled_dot_product_attention(block, near_keys, near_values, seen, **options))
    return torch.cat(outputs, 2)


def attend_across_ranks(
    q: Tensor, k: Tensor, v: Tensor, context: CPContext, scale: float, window: int | None = None, dropout: float = 0.0
) -> Tensor:
    """All are [heads, this rank's tokens, channels], and several query heads may share one of k and v.

    With a `window`, a query sees that many keys, its own included.
    """
    ranks, group, value_size = context.world_size, q.shape[0] // k.shape[0], v.shape[2]
    # With one width they travel together, and torch has attention kernels that keep no scores.
    q, k, v = (F.pad(x, (0, max(q.shape[2], value_size) - x.shape[2])) for x in (q, k, v))
    shares = [range(q.shape[0] * rank // ranks, q.shape[0] * (rank + 1) // ranks) for rank in range(ranks)]
    key_shares = [range(share[0] // group, share[-1] // group + 1) if share else range(0) for share in shares]
    sent = [
        x[heads.start : heads.stop]
        for share, key_share in zip(shares, key_shares, strict=True)
        for x, heads in ((q, share), (k, key_share), (v, key_share))
    ]
    counts = [len(share) + 2 * len(key_share) for share, key_share in zip(shares, key_shares, strict=True)]
    mine, my_keys = shares[context.rank], key_shares[context.rank]
    q, k, v = _whole_batch(torch.cat(sent), counts, context).split([len(mine), len(my_keys), len(my_keys)])
    output = q  # A rank that has no head must still take part in both exchanges of the backward pass.
    if mine:
        if group > 1:
            k, v = (x[[head // group - my_keys.start for head in mine]] for x in (k, v))
        lengths = [end - start for start, end in pairwise(context.global_cu_seqlens) if end > start]
        sequences = zip(*(x[None].split(lengths, 2) for x in (q, k, v)), strict=True)
        output = torch.cat([_attend(a, b, c, window, scale=scale, dropout_p=dropout) for a, b, c in sequences], 2)[0]
    return _own_tokens(output[..., :value_size], list(map(len, shares)), context)
