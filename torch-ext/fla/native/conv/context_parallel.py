"""The convolution over tokens that are dealt out to ranks: each part needs the last few inputs before it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..context import AllGather, CPContext, check_context
from ..runtime.checks import Checks
from .call import Inputs, Options, check, span_of
from .ops import CONVOLVE
from .torch_route import number_sequences


def _fetch_history(x: Tensor, span: int, context: CPContext) -> Tensor:
    """For this rank's parts `x` [parts, D, T], the `span` inputs before each: zeros where their sequence is another."""
    tails = AllGather.apply(x[:, :, -span:], context.group)  # [ranks, parts, D, kept]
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


def convolve(inputs: Inputs, options: Options, context: CPContext) -> Tensor:
    """Whatever can be refused is refused before the first collective."""
    check(inputs, options, needs_grad=False)
    x, weight, bias = inputs[:3]
    check_context(Checks(options.function), context, "x", x.shape[2])
    check(Inputs(x, weight, bias, cu_seqlens=context.cu_seqlens), options, needs_grad=False)
    seq_idx = number_sequences(context.cu_seqlens, x.shape[2]) if context.cu_seqlens.shape[0] > 2 else None
    span, parts = span_of(inputs, options), len(context.parts)
    if span == 0:
        return CONVOLVE(Inputs(x, weight, bias, seq_idx=seq_idx), options)[0]  # type: ignore[no-any-return]
    rows = x.mT.reshape(parts, -1, x.shape[1]).mT
    fetch = torch.compiler.disable(_fetch_history) if torch.compiler.is_compiling() else _fetch_history
    seq_idx = None if seq_idx is None else seq_idx.view(parts, -1)
    y = CONVOLVE(Inputs(rows, weight, bias, fetch(rows, span, context), seq_idx=seq_idx), options)[0]
    return y.mT.reshape(1, -1, x.shape[1]).mT  # type: ignore[no-any-return]
