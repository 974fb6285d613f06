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
