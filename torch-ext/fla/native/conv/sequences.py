"""Telling the convolution which sequence each token belongs to, when `cu_seqlens` says so."""

import torch
from torch import Tensor

from ..delta_rule.checks import check_boundaries
from ..eager import is_plain_eager

# Two values of `seq_idx` that stand for no sequence. Padding gets zeros, and has no effect on anything else.
PADDING = -(2**31)
INVALID = PADDING + 1  # It gets NaN.


def number_sequences(op: str, cu_seqlens: Tensor, tokens: int, with_triton: bool) -> Tensor:
    """`seq_idx` as [1, tokens], worked out on the device."""
    is_compiling = torch.compiler.is_compiling()
    if cu_seqlens.is_cpu and not is_compiling:
        check_boundaries(op, "cu_seqlens", cu_seqlens.tolist(), tokens)
    if with_triton and is_plain_eager(cu_seqlens):
        from .numbering import number

        return number(cu_seqlens, tokens)
    token = torch.arange(tokens, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    if is_compiling:  # On a GPU, torch 2.11's Inductor searches a slice from its base's start.
        passed = (cu_seqlens <= token[:, None]).sum(1, dtype=torch.int32)
    else:
        passed = torch.searchsorted(cu_seqlens.contiguous(), token, right=True, out_int32=True)
    seq_idx = passed.masked_fill_(passed % cu_seqlens.shape[0] == 0, PADDING)
    # Valid bounds are their own running maximum, and need no clamping.
    return seq_idx.masked_fill_((cu_seqlens.cummax(0).values.clamp_(0, tokens) != cu_seqlens).any(), INVALID)[None]
