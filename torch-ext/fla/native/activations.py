"""Activations for Triton kernels, each with its derivative."""

import triton
import triton.language as tl


@triton.jit
def activate(b_z: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """f(z) and f'(z) in float32, where f is "silu", "sigmoid" or "none"."""
    if ACTIVATION == "none":
        b_value, b_slope = b_z, 1.0
    else:
        # exp2 and rsqrt are one instruction each; exp and a division also rescale subnormals, which cannot matter here.
        b_root = tl.rsqrt(1 + tl.exp2(b_z * -1.4426950408889634))
        b_sigmoid = b_root * b_root
        if ACTIVATION == "silu":
            b_value = b_z * b_sigmoid
            b_slope = b_sigmoid + b_value * (1 - b_sigmoid)
        else:
            b_value, b_slope = b_sigmoid, b_sigmoid * (1 - b_sigmoid)
    return b_value, b_slope
