"""Holding the compiler to the order of the source, where its own would spill registers or make a warp wait."""

import triton
import triton.language as tl

from ..runtime import compat

_INTERPRETED = tl.constexpr(compat.is_interpreting())
_SIGNAL = tl.constexpr("pmevent 0; mov.b32 $0, 0;")


@triton.jit
def keep_order():
    """ptxas moves no instruction across this one, which only signals to a profiler and takes one cycle."""
    if not _INTERPRETED:
        tl.inline_asm_elementwise(_SIGNAL, "=r,r,~{memory}", [tl.cast(0, tl.int32)], tl.int32, False, 1)


@triton.jit
def to_float16_now(x):
    """LLVM would put off a plain cast, and keep the float32 numbers until then."""
    if _INTERPRETED:
        x = x.to(tl.float16)
    else:
        x = tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.float16, False, 2)
    return x
