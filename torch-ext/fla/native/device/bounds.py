"""Checking `cu_seqlens` inside a kernel, since the host may not wait for its values."""

import triton
import triton.language as tl


@triton.jit
def bounds_are_valid(CuSeqlens, sequences, T, BLOCK: tl.constexpr):
    """Whether they never decrease and lie between 0 and T. One fault spoils all: other sequences may overlap."""
    faults = tl.zeros((BLOCK,), tl.int32)
    for block in range(0, sequences, BLOCK):
        sequence = block + tl.arange(0, BLOCK)
        start = tl.load(CuSeqlens + sequence, sequence < sequences, 0)
        end = tl.load(CuSeqlens + sequence + 1, sequence < sequences, 0)
        faults |= ((start < 0) | (end < start) | (end > T)).to(tl.int32)
    return tl.max(faults) == 0
