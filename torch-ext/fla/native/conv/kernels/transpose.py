"""Bringing the channels together, for the few tensors that arrive with their tokens contiguous instead.

transformers makes them when it puts a cached state before new tokens, and in the gradient of slicing that off again.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["stride_b", "stride_d", "T"])
def conv_transpose_kernel(
    x: tl.tensor,
    y: tl.tensor,
    stride_b: tl.tensor,
    stride_d: tl.tensor,
    T: tl.tensor,
    D: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """x: [B, D, T], tokens contiguous. y: [B, T, D]. One program for each square tile."""
    t_blocks, d_blocks = tl.cdiv(T, BLOCK), tl.cdiv(D, BLOCK)
    program = tl.program_id(0)
    row = (program // (t_blocks * d_blocks)).to(tl.int64)
    o_t = program % t_blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    o_d = program // t_blocks % d_blocks * BLOCK + tl.arange(0, BLOCK)[:, None]
    mask = (o_t < T) & (o_d < D)
    b_x = tl.load(x + row * stride_b + o_d.to(tl.int64) * stride_d + o_t, mask)
    tl.store(y + (row * T + o_t) * D + o_d, b_x, mask)
