"""Programmatic dependent launch: from Hopper on, a kernel can start while the one before it ends."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .hardware import Hardware


def overlaps(hardware: Hardware) -> bool:
    return hardware.capability >= 90


def launch_options(overlap: bool) -> dict[str, bool]:
    return {"launch_pdl": True} if overlap else {}


@triton.jit
def follow_previous_kernel(OVERLAP: tl.constexpr):
    """Nothing may be read or written before this."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
