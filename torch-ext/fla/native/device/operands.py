"""Making the operands of NVIDIA's matrix products in Gluon: shared memory, casts, masks and layouts."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..runtime.compat import gluon_copies

_, _, cp_async = gluon_copies()
MATRIX = gl.constexpr(gl.NVMMASharedLayout(128, 16))
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def doublings(start, stop):
    """The bases of a linear layout that go from `start` to `stop`."""
    return [start << i for i in range((stop // start).bit_length() - 1)]


@gluon.constexpr_function
def in_every_warp(warps):
    """A layout of 64 numbers whose sums need no barrier."""
    return gl.BlockedLayout([2], [32], [warps], [0])


@gluon.jit
def to_shared(x):
    """`x` in shared memory, which is free again after its last use."""
    return gl.allocate_shared_memory(x.dtype, x.shape, MATRIX, x)


@gluon.jit
def prefetch(pointers):
    """Starts bringing those lines into L2."""
    ASSEMBLY: gl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(ASSEMBLY, "=r,l", [pointers.to(gl.int64)], gl.int32, False, 1)


@gluon.jit
def _add(a, b):
    return a + b


@gluon.jit
def running_sum(x, AXIS: gl.constexpr = 0):
    return gl.associative_scan(x, AXIS, _add)


@gluon.jit
def as_left_operand(x, LAYOUT: gl.constexpr):
    """One product's result as the left operand of another, which has LAYOUT. No register moves."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)


@gluon.jit
def quarters(x):
    """Of the 64 columns of a product's result. No register moves."""
    even, odd = gl.split(x.reshape([x.shape[0], 2, 2, 16]).permute((0, 3, 1, 2)))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return first, second, third, fourth


@gluon.jit
def joined(parts):
    """From its `quarters`."""
    x = gl.join(gl.join(parts[0], parts[2]), gl.join(parts[1], parts[3]))
    return x.permute((0, 2, 3, 1)).reshape([x.shape[0], 64])


@gluon.jit
def stacked(upper, lower):
    """Of [tiles, rows, columns]: each tile of one above that of the other."""
    return gl.join(upper, lower).permute((0, 3, 1, 2)).reshape([upper.shape[0], 2 * upper.shape[1], upper.shape[2]])


@gluon.jit
def unstacked(x):
    return gl.split(x.reshape([x.shape[0], 2, x.shape[1] // 2, x.shape[2]]).permute((0, 2, 3, 1)))


@gluon.jit
def side_by_side(left, right):
    return gl.join(left, right).permute((0, 2, 1)).reshape([left.shape[0], 2 * left.shape[1]])


@gluon.jit
def left_and_right(x):
    return gl.split(x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute((0, 2, 1)))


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
def rounded(x, DTYPE: gl.constexpr):
    return to_16_bits(x, gl.float16 == DTYPE)


@gluon.jit
def to_float32(x, ONCE: gl.constexpr = False):
    """From 16 bits. Unless ONCE, it is done again at each use, and so `x` stays in half the registers."""
    if x.dtype == gl.bfloat16:
        ASSEMBLY: gl.constexpr = (
            "{ .reg .b32 both; mov.b32 both, $2; shl.b32 $0, both, 16; and.b32 $1, both, 0xffff0000; }"
        )
    else:
        ASSEMBLY: gl.constexpr = "{ .reg .f16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    return gl.inline_asm_elementwise(ASSEMBLY, "=r,=r,r", [x], gl.float32, is_pure=ONCE, pack=2)
