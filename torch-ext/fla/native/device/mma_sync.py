"""Products with `mma.sync`, whose operands all pass through registers, and moving their results within a warp."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2


@gluon.constexpr_function
def accumulator(warps_down, warps_across=1):
    return gl.NVMMADistributedLayout([2, 0], [warps_down, warps_across], [16, 8])


@gluon.jit
def multiply(a, b, acc=None):
    """acc + a b. Each warp holds 16 rows of `a` as a product leaves them, and reads all of `b` from shared memory."""
    LAYOUT: gl.constexpr = accumulator(a.shape[0] // 16)
    if acc is None:
        acc = gl.full([a.shape[0], b.shape[1]], 0, gl.float32, LAYOUT)
    left = gl.convert_layout(a, gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)
    right = b.load(gl.DotOperandLayout(1, LAYOUT, 2))
    return mma_v2(left, right, gl.convert_layout(acc, LAYOUT, assert_trivial=True))


@gluon.jit
def transposed(x):
    """Of 16-bit numbers that a warp holds as a product leaves them. It holds the result in the same way."""
    ASSEMBLY: gl.constexpr = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    blocks = gl.inline_asm_elementwise(ASSEMBLY, "=r,r", [x], x.dtype, is_pure=False, pack=2)
    blocks = blocks.reshape([x.shape[0] // 8, 8, x.shape[1] // 8, 8])
    return blocks.permute((2, 1, 0, 3)).reshape([x.shape[1], x.shape[0]])
