"""Programmatic dependent launch: from Hopper on, a kernel can start while the one before it ends."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_previous_kernel(OVERLAP: tl.constexpr):
    """Before this, nothing may be written, nor read if the kernel before may have written it."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def wait_unless_joining(joins):
    """A kernel that `joins` the one before it needs none of its results, but must outlast it."""
    if joins == 0:
        gdc_wait()
    gdc_launch_dependents()


@triton.jit
def outlast_previous_kernel(joins):
    """One program is enough for that. If each waited, it would keep its SM from the next."""
    if (joins != 0) & (tl.program_id(0) == tl.num_programs(0) - 1):
        gdc_wait()
