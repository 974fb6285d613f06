"""Turning `cu_seqlens` into `seq_idx`."""

import triton
import triton.language as tl

from ...device.bounds import bounds_are_valid
from ..call import INVALID, PADDING

NUMBERING_BLOCK, _PADDING, _INVALID = map(tl.constexpr, (256, PADDING, INVALID))


@triton.jit(do_not_specialize=["sequences", "tokens"])
def number_tokens(CuSeqlens, SeqIdx, sequences, tokens):
    """Grid: one program for each block of tokens. CuSeqlens is [sequences + 1], and SeqIdx [tokens].

    A binary search counts the bounds that each token has passed.
    """
    token = tl.program_id(0) * NUMBERING_BLOCK + tl.arange(0, NUMBERING_BLOCK)
    passed, unknown = tl.zeros_like(token), sequences + 1
    while unknown > 0:
        probe = passed + (unknown + 1) // 2
        exists = probe <= sequences + 1
        passed = tl.where(exists & (tl.load(CuSeqlens + probe - 1, exists) <= token), probe, passed)
        unknown //= 2
    number = tl.where((passed == 0) | (passed > sequences), _PADDING, passed)
    number = tl.where(bounds_are_valid(CuSeqlens, sequences, tokens, NUMBERING_BLOCK), number, _INVALID)
    tl.store(SeqIdx + token, number, token < tokens)
