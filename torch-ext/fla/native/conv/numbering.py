"""`sequences.number_sequences` in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..delta_rule.bounds import bounds_are_valid
from ..launch import launch
from .sequences import INVALID, PADDING

_BLOCK, _PADDING, _INVALID = map(tl.constexpr, (256, PADDING, INVALID))


@triton.jit(do_not_specialize=["sequences", "tokens"])
def number_tokens(CuSeqlens, SeqIdx, sequences, tokens):
    """One program for each block of tokens. A binary search counts the bounds that each token has passed."""
    token = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    passed, unknown = tl.zeros_like(token), sequences + 1
    while unknown > 0:
        probe = passed + (unknown + 1) // 2
        exists = probe <= sequences + 1
        passed = tl.where(exists & (tl.load(CuSeqlens + probe - 1, exists) <= token), probe, passed)
        unknown //= 2
    number = tl.where((passed == 0) | (passed > sequences), _PADDING, passed)
    number = tl.where(bounds_are_valid(CuSeqlens, sequences, tokens, _BLOCK), number, _INVALID)
    tl.store(SeqIdx + token, number, token < tokens)


def number(cu_seqlens: Tensor, tokens: int) -> Tensor:
    seq_idx, grid = cu_seqlens.new_empty((1, tokens), dtype=torch.int32), (-(-tokens // _BLOCK.value),)
    launch(number_tokens, seq_idx.device, grid, cu_seqlens.contiguous(), seq_idx, cu_seqlens.shape[0] - 1, tokens)
    return seq_idx
