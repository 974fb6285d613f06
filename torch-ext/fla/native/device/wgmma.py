"""Making the operands of Hopper's matrix products: casts, masks and layouts."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma


@gluon.jit
def _add(a, b):
    return a + b


@gluon.jit
def running_sum(x):
    return gl.associative_scan(x, 0, _add)


@gluon.jit
def as_left_operand(x, LAYOUT: gl.constexpr):
    """One product's result as the left operand of another, which has LAYOUT. No register moves."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)


@gluon.jit
def product(a, b, LAYOUT: gl.constexpr, is_async: gl.constexpr = False):
    zeros = gl.full([a.shape[0], b.shape[1]], 0, gl.float32, LAYOUT)
    return warpgroup_mma(a, b, zeros, use_acc=False, is_async=is_async)


@gluon.constexpr_function
def _splits_columns(layout):
    return getattr(layout, "warps_per_cta", [1, 1])[1] == 2


@gluon.jit
def mask_columns(x, COMPARISON: gl.constexpr, bound):
    """Zeros the entries of a 16-bit [64, 64] `x`, infinite or not, unless their column is "lt" or "ge" the row's bound.

    It takes one instruction for each entry, and `gl.where` four.
    """
    column = gl.arange(0, 64, gl.SliceLayout(0, x.type.layout))[None, :]
    own = column & (0b100110 if _splits_columns(x.type.layout) else 0b110)  # the thread's part: the rest is a constant
    return gl.inline_asm_elementwise(
        "{ .reg .b32 mask; set." + COMPARISON + ".u32.f16x2 mask, $2, $3; and.b32 $0, $1, mask; }",
        "=r,r,r,r",
        [x, (column ^ own).to(gl.float16), (bound[:, None] - own).to(gl.float16)],
        x.dtype,
        is_pure=False,
        pack=2,
    )


@gluon.jit
def select(condition, x, y):
    """`gl.where` for a condition that is the same along a row. It leaves two 16-bit entries in their one register."""
    if x.dtype == gl.float32:
        chosen = gl.where(condition, x, y)
    else:
        ASSEMBLY: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $1, 0; selp.b32 $0, $3, $4, p; }"
        chosen = gl.inline_asm_elementwise(ASSEMBLY, "=r,r,r,r,r", [condition.to(gl.int32), x, y], x.dtype, True, 2)
    return chosen


@gluon.jit
def tokens_before(bound, DTYPE: gl.constexpr, LEFT: gl.constexpr):
    """A left operand whose rows sum over the tokens before their `bound`."""
    return mask_columns(gl.full([64, 64], 1, DTYPE, LEFT), "lt", bound)


@gluon.jit
def tokens_from(bound, DTYPE: gl.constexpr, LEFT: gl.constexpr):
    return mask_columns(gl.full([64, 64], 1, DTYPE, LEFT), "ge", bound)


@gluon.jit
def to_16_bits(x, HALF: gl.constexpr = False):
    """To bfloat16 or float16. If a plain cast is widened again, LLVM casts and keeps each entry on its own."""
    if HALF:
        x = gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.float16, True, pack=2)
    else:
        x = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.bfloat16, True, pack=2)
    return x


@gluon.jit
def to_float32(x):
    """From 16 bits. Being impure, it is done again at each use, and so `x` stays in half the registers."""
    if x.dtype == gl.bfloat16:
        ASSEMBLY: gl.constexpr = (
            "{ .reg .b32 both; mov.b32 both, $2; shl.b32 $0, both, 16; and.b32 $1, both, 0xffff0000; }"
        )
    else:
        ASSEMBLY: gl.constexpr = "{ .reg .f16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    return gl.inline_asm_elementwise(ASSEMBLY, "=r,=r,r", [x], gl.float32, is_pure=False, pack=2)
