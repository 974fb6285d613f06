"""Arithmetic that several of the chunked kernels share.

Log-gates are in base 2 inside the kernels.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ....device.activations import LOG2_E, log_gate, write_strength
from ....runtime import compat
from .places import CHUNK
from .tokens import load_raw_scalars, load_scalars, load_tile

# Float32 operands are split into three bfloat16 products. TF32 truncates, and its bias builds up along a sequence.
_PRECISION = tl.constexpr("ieee" if compat.is_interpreting() else "bf16x3")
# 2^-60 is zero to any sum in float32. Stronger gates, -inf too, are held here so that sums of gates keep their digits.
GATE_FLOOR = tl.constexpr(-60.0)
# Beta is multiplied by this where it enters a float16 operand, so that 1e-7 keeps its digits there and 2 still fits.
BETA_GAIN = tl.constexpr(4096.0)


class Gates(NamedTuple):
    """The gate's tensors, as the kernel got them. A parameter that is None stands for 0."""

    g: Any
    a_log: Any
    dt_bias: Any


class RawGate(NamedTuple):
    """A chunk's gate before its activation, in float32."""

    g: Any
    rate: Any  # exp(A_log)
    bias: Any
    is_real: Any  # False for the tokens past the sequence's end.


@triton.jit
def dot(a, b, acc=None):
    if a.dtype == tl.float32:
        acc = tl.dot(a, b, acc, input_precision=_PRECISION)
    else:
        acc = tl.dot(a, b, acc)
    return acc


@triton.jit
def halves(x, DTYPE: tl.constexpr = tl.bfloat16):
    """Two bfloat16 numbers whose sum is `x` to 16 bits. Rounding by hand lets both casts go two at a time."""
    high = ((x.to(tl.uint32, bitcast=True) + 0x8000) & 0xFFFF0000).to(tl.float32, bitcast=True)
    return high.to(DTYPE), (x - high).to(DTYPE)


@triton.jit
def two_terms(x, DTYPE: tl.constexpr):
    """`x` rounded to a 16-bit DTYPE, and what the rounding took from it."""
    if DTYPE.is_bf16():
        high, low = halves(x)
    else:
        high = x.to(DTYPE)
        low = (x - high).to(DTYPE)
    return high, low


@triton.jit
def with_gain(beta):
    """beta times its gain. With a plain product, LLVM would cast a bfloat16 beta to float16 first."""
    return tl.fma(beta, BETA_GAIN, 0.0)


@triton.jit
def inverse_norm(squares, ACT: tl.constexpr):
    if ACT.l2norm:
        inverse = tl.rsqrt(squares + 1e-6)
    else:
        inverse = tl.where(squares == squares, 1.0, 1.0)  # Gluon would need a layout for `full`.
    return inverse


@triton.jit
def activate_beta(raw, at, o_token, ACT: tl.constexpr):
    return tl.where(o_token < at.left, write_strength(raw.to(tl.float32), ACT.beta_sigmoid), 0.0)


@triton.jit
def load_beta(Beta, at, hv, ACT: tl.constexpr):
    o_token = tl.arange(0, CHUNK)
    return activate_beta(load_raw_scalars(Beta, at, hv, o_token), at, o_token, ACT)


@triton.jit
def gate_parameters(ALog, DtBias, hv, o_key, HEADS: tl.constexpr):
    """exp(A_log) and dt_bias in float32. Only KDA has a bias for each of the channels `o_key`."""
    rate, bias = 1.0, 0.0
    if ALog is not None:
        rate = tl.exp(tl.load(ALog + hv).to(tl.float32))
    if DtBias is not None:
        if HEADS.per_channel:
            bias = tl.load(DtBias + hv * HEADS.key_size + o_key, o_key < HEADS.key_size, 0.0).to(tl.float32)
        else:
            bias = tl.load(DtBias + hv).to(tl.float32)
    return rate, bias


@triton.jit
def load_raw_gate(gates, at, hv, column, WIDTH: tl.constexpr, HEADS: tl.constexpr):
    """Its g is [64] for GDN and [64, WIDTH] for KDA."""
    rate, bias = gate_parameters(gates.a_log, gates.dt_bias, hv, column + tl.arange(0, WIDTH)[None, :], HEADS)
    real = tl.arange(0, CHUNK) < at.left
    if HEADS.per_channel:
        g, real = load_tile(gates.g, at, hv, column, HEADS.key_size, WIDTH).to(tl.float32), real[:, None]
    else:
        g = load_scalars(gates.g, at, hv)
    return RawGate(g, rate, bias, real)


@triton.jit
def gate_in_base_2(raw, ACT: tl.constexpr):
    """The log-gate from a `RawGate`; 0 past the sequence's end."""
    g, rate, bias, real = raw
    if ACT.gate:
        g = tl.where(real, log_gate(g, rate, bias, ACT.lower_bound), 0.0)
    return g * LOG2_E


@triton.jit
def activate_gate(raw, ACT: tl.constexpr):
    """The same, held at its floor."""
    return tl.maximum(gate_in_base_2(raw, ACT), GATE_FLOOR, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def load_raw_gates(G, Beta, at, hv, o_token):
    """GDN's g and beta. Nothing waits for them before `activate_gates`."""
    return load_raw_scalars(G, at, hv, o_token), load_raw_scalars(Beta, at, hv, o_token)


@triton.jit
def activate_gates(raw, ALog, DtBias, at, hv, o_token, HEADS: tl.constexpr, ACT: tl.constexpr):
    """The log-gate and beta; both 0 past the sequence's end."""
    rate, bias = gate_parameters(ALog, DtBias, hv, 0, HEADS)
    g = activate_gate(RawGate(raw[0].to(tl.float32), rate, bias, o_token < at.left), ACT)
    return g, activate_beta(raw[1], at, o_token, ACT)


@triton.jit
def running_gate(g):
    """G and G_last, from GDN's [64] log-gates."""
    gate = tl.cumsum(g)
    return gate, tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, gate, 0.0))


@triton.constexpr_function
def headroom(dtype, is_replay):
    """What a forward scan divides its state and values by. An error times beta can be four times the largest value, so
    float16 holds a quarter of everything. The backward has scaled its values to fit."""
    return 4.0 if dtype == tl.float16 and not is_replay else 1.0


@triton.constexpr_function
def map_gain(dtype):
    """A segment's map is found from this multiple of I. What a token with a tiny beta writes then keeps its digits in
    float16, and a map may still grow 30 times within a segment."""
    return 1024.0 if dtype == tl.float16 else 1.0
