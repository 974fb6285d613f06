"""An FP8 cache is widened, exactly: weights rounded to FP8 would cost more accuracy than the cache's own rounding does.

With a query of 8 or 16 bits the products are taken in float16, to which FP8 converts several times faster than to
bfloat16. Powers of two fit the other operands into its range.
"""

import triton
import triton.language as tl


@triton.jit
def upcast(x, DTYPE: tl.constexpr):
    """uint8 stands for e4m3fn and int8 for e4m3fnuz. Moved into a float16, their bits lack only the exponent's bias."""
    if x.dtype.is_int():
        bits = x.to(tl.uint8, bitcast=True).to(tl.uint16)
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)
        if x.dtype == tl.uint8:
            x = tl.where(bits & 0x7F == 0x7F, float("nan"), half * 256)
        else:
            x = tl.where(bits == 0x80, float("nan"), half * 128)
    return x.to(DTYPE)


@triton.jit
def to_bytes(x, DTYPE: tl.constexpr):
    """The way back from float32, to the nearest even value and at most the largest. Few cards have a cast for it."""
    HAS_ONE_ZERO: tl.constexpr = DTYPE.is_int_signed()
    LEAST_EXPONENT: tl.constexpr = 120 if HAS_ONE_ZERO else 121  # Of a normal number, with float32's bias.
    size = tl.minimum(tl.abs(x), 240.0 if HAS_ONE_ZERO else 448.0)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, LEAST_EXPONENT)
    anchor = exponent + 20 << 23  # In a sum with this number, float32 keeps the three bits that FP8 has.
    steps = (size + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
    code, sign = (exponent - LEAST_EXPONENT << 3) + steps, x.to(tl.int32, bitcast=True) >> 24 & 0x80
    if HAS_ONE_ZERO:
        sign = tl.where(code == 0, 0, sign)
    return tl.where(x == x, code | sign, 0x80 if HAS_ONE_ZERO else 0x7F).to(DTYPE)


@triton.jit
def largest_of(latent, rope):
    """In each of some rows of q."""
    return tl.maximum(tl.max(tl.abs(latent.to(tl.float32)), 1), tl.max(tl.abs(rope.to(tl.float32)), 1))


@triton.jit
def range_factors(largest):
    """For rows of q in bfloat16, and for their scores. A row's largest value goes to between 2¹⁴ and 2¹⁵, so all within
    2³¹ of it keep every bit in float16."""
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 15)[:, None]
    return ((268 - exponent) << 23).to(tl.float32, bitcast=True), ((exponent - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def fit_query(latent, rope, CACHE: tl.constexpr):
    """Both parts of some rows of q in the products' type, and each row's factor for its scores."""
    if CACHE.primitive_bitwidth == 8 and latent.dtype == tl.bfloat16:
        up, factor = range_factors(largest_of(latent, rope))
        latent, rope = (latent * up).to(tl.float16), (rope * up).to(tl.float16)
    else:
        DTYPE: tl.constexpr = tl.float16 if latent.dtype.primitive_bitwidth == 8 else latent.dtype
        latent, rope, factor = upcast(latent, DTYPE), upcast(rope, DTYPE), 1.0
    return latent, rope, factor
