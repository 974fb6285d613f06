"""A kernel with one argument of each kind that ours take."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def small_kernel(pair, Tiles, rows, scale, SIZE: tl.constexpr):
    total = rows * scale * pair.count
    if Tiles is not None:
        total += tl.sum(Tiles.load([0, 0]).to(tl.float32))
    tl.store(pair.base + tl.arange(0, SIZE) * pair.step, total)
