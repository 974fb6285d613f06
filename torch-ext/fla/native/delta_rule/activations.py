"""The gate's and beta's activations inside a kernel. Everything is float32, and the arguments broadcast."""

import triton
import triton.language as tl


@triton.jit
def softplus(x):
    """log(1 + exp(x)), to float32's relative precision for any x."""
    small = tl.exp(-tl.abs(x))
    # 1 + small rounds away a long memory's whole gate, so the series takes over there.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def sigmoid(x):
    """1 / (1 + exp(-x)), with no overflow on the way."""
    small = tl.exp(-tl.abs(x))
    return tl.where(x >= 0, 1, small) / (1 + small)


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
    """The derivative of `write_strength` by the raw beta."""
    if BETA_SIGMOID != 0:
        slope = BETA_SIGMOID * sigmoid(beta) * sigmoid(-beta)
    else:
        slope = tl.full(beta.shape, 1, tl.float32)
    return slope
