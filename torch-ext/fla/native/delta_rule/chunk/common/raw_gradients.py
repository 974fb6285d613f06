"""From the gradients of the log-gate and of beta to those of their raw forms."""

import triton
import triton.language as tl

from ....device.activations import log_gate_slopes, write_strength_slope
from .places import CHUNK
from .steps import GATE_FLOOR, activate_gate
from .tokens import store_scalars


@triton.jit
def through_gate(Sums, record, o_key, raw, dg, HEADS: tl.constexpr, ACT: tl.constexpr):
    """`raw` is a `RawGate`. Sums gets the chunk's share of the gradients of A_log and dt_bias."""
    if ACT.gate:
        by_g, by_a_log = log_gate_slopes(raw.g, raw.rate, raw.bias, ACT.lower_bound)
        live = raw.is_real & (activate_gate(raw, ACT) != GATE_FLOOR)
        WIDTH: tl.constexpr = HEADS.padded_key_size if HEADS.per_channel else 1
        p_sums = Sums + tl.cast(record, tl.int64) * (2 * WIDTH) + o_key
        tl.store(p_sums, tl.sum(tl.where(live, dg * by_a_log, 0.0), 0))
        dg = tl.where(live, dg * by_g, 0.0)
        tl.store(p_sums + WIDTH, tl.sum(dg, 0))
    return dg


@triton.jit
def store_beta_gradient(DBeta, at, hv, o_token, raw, dbeta, ACT: tl.constexpr):
    if ACT.beta_sigmoid != 0:
        dbeta *= write_strength_slope(raw, ACT.beta_sigmoid)
    store_scalars(DBeta, at, hv, dbeta, o_token)


@triton.jit
def frexp(x):
    """x as a number of size 1 to 2, times a power of two or zero."""
    bits = x.to(tl.uint32, bitcast=True)
    power = bits & 0x7F800000
    fraction = (bits ^ power) | 0x3F800000
    return fraction.to(tl.float32, bitcast=True), power.to(tl.float32, bitcast=True)


@triton.jit
def is_found_from_values(beta, decay, at):
    """Whether, in bfloat16, beta's gradient is taken as z dv / beta. The diagonal of dV Z^T has those products.

    From the key's gradient it has fewer roundings, but with a long memory and a repeated token its terms all but
    cancel. That needs a dV that was found from the stored dS, and a fused scan rounds dS anew for each tile. A memory
    is long if the chunk's mildest `decay` takes over eight tokens to halve the state. float16 is fine enough for the
    keys' way everywhere, and has not the range for a small beta's dv.
    """
    return tl.abs(beta) > tl.where(decay > tl.exp2(tl.minimum(at.left, CHUNK) * -0.125), 1 / 256, float("inf"))


@triton.jit
def gdn_beta_gradient(by_writing, fraction, z_times_dv, beta, total, at):
    from_values = is_found_from_values(beta, tl.exp2(total), at)
    return tl.where(from_values, z_times_dv, by_writing) / tl.where(from_values, beta, fraction)
