"""Activations and their derivatives. Everything is float32, and the arguments broadcast."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def softplus(x):
    """log(1 + exp(x)), to float32's relative precision for any x."""
    small = tl.exp2(tl.abs(x) * -LOG2_E)
    # A polynomial fitted to log(1 + small) / small on [0, 1]. The sum itself would round away a long memory's gate.
    ratio = -0.13848960 + small * (0.080318285 + small * (-0.030744778 + small * 0.0055331017))
    ratio = -0.49999709 + small * (0.33322740 + small * (-0.24868665 + small * (0.19198653 + small * ratio)))
    return tl.maximum(x, 0) + small * (1 + small * ratio)


@triton.jit
def sigmoid(x):
    """1 / (1 + exp(-x)), with no overflow on the way. A division would take twice the instructions."""
    small = tl.exp2(tl.abs(x) * -LOG2_E)
    root = tl.rsqrt(1 + small)
    return tl.where(x >= 0, 1, small) * (root * root)


@triton.jit
def log_gate(g, rate, bias, lower_bound):
    """The log-gate from the raw `g`. `rate` is exp(A_log), `bias` is dt_bias, and `lower_bound` may be None."""
    if lower_bound is None:
        gate = -rate * softplus(g + bias)
    else:
        gate = lower_bound * sigmoid(rate * (g + bias))
    return gate


@triton.jit
def log_gate_slopes(g, rate, bias, lower_bound):
    """The derivatives of `log_gate` by `g` (which is also that by dt_bias) and by A_log."""
    x = g + bias
    if lower_bound is None:
        by_g = -rate * sigmoid(x)
        by_a_log = -rate * softplus(x)
    else:
        by_g = lower_bound * rate * sigmoid(rate * x) * sigmoid(-rate * x)
        by_a_log = by_g * x
    return by_g, by_a_log


@triton.jit
def write_strength(beta, BETA_SIGMOID: tl.constexpr):
    """beta from the raw one. `BETA_SIGMOID` is `Options.beta_sigmoid`."""
    if BETA_SIGMOID != 0:
        beta = BETA_SIGMOID * sigmoid(beta)
    return beta


@triton.jit
def write_strength_slope(beta, BETA_SIGMOID: tl.constexpr):
    """The derivative of `write_strength` by the raw beta, where there is a sigmoid."""
    return BETA_SIGMOID * sigmoid(beta) * sigmoid(-beta)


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
