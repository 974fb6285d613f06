"""The kernels with which `float16.py` fits a call into that type's range."""

import triton
import triton.language as tl

from ....device.activations import write_strength
from .places import CHUNK, find_chunk
from .tokens import load_scalars, load_tile, store_tile

SLOTS = 8
# The slots of the tensors' sizes, and those of the factors.
QUERY, KEY, VALUE, BETA, STATE, D_OUTPUT, D_STATE = map(tl.constexpr, range(7))
FOR_QUERY, FOR_VALUE, FOR_D_OUTPUT, FOR_D_STATE, FOR_D_QUERY, FOR_D_VALUE, FOR_D_OTHER = map(tl.constexpr, range(7))
# These are exponents of two. A tensor's largest entry is raised to the first, 12 above the subnormal numbers.
_LEAST, _MOST_QUERY, _MOST_VALUE, _MOST_GRADIENT = map(tl.constexpr, (-2.0, 3.0, 6.0, 5.0))
_MOST_PRODUCT = tl.constexpr(11.0)  # An operand holds the sum of up to 256 values times gradients, times `scale`.


@triton.jit(do_not_specialize=["n_tokens"])
def normalise(X, DUnit, Factors, Out, n_tokens, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr):
    """Out gets X's unit rows; or given their gradient DUnit, X's gradient times its factor.

    All three are [B, T, H, K]. One program for each 64 tokens of a head.
    """
    at, h = find_chunk(None, tl.program_id(0) // H, n_tokens), tl.program_id(0) % H
    x = load_tile(X, at, h, 0, K, BK).to(tl.float32)
    inverse_norm = tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]
    out = x * inverse_norm
    if DUnit is not None:
        d_unit = load_tile(DUnit, at, h, 0, K, BK).to(tl.float32)
        out = (d_unit - out * tl.sum(out * d_unit, 1)[:, None]) * (inverse_norm * tl.load(Factors + FOR_D_OTHER))
        out = tl.where(tl.sum(tl.abs(d_unit), 1)[:, None] == 0, 0.0, out)  # Padding may hold NaN.
    store_tile(Out, at, h, 0, K, out)


@triton.jit(do_not_specialize=["sequences", "n_tokens", "slot"])
def measure(
    X,
    CuSeqlens,
    Sizes,
    sequences,
    n_tokens,
    slot,
    H: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BETA_SIGMOID: tl.constexpr,
):
    """Raises Sizes[slot] to X's largest finite entry. One program for each 64 tokens of a head.

    X is [B, T, H, SIZE], or with a SIZE of 0 beta's [B, T, H]. Tokens outside CuSeqlens do not count.
    """
    at, h = find_chunk(None, tl.program_id(0) // H, n_tokens), tl.program_id(0) % H
    if SIZE:
        x = load_tile(X, at, h, 0, SIZE, WIDTH).to(tl.float32)
    else:
        x = write_strength(load_scalars(X, at, h), BETA_SIGMOID)[:, None]
    token = at.first + tl.arange(0, CHUNK)[:, None]
    counts = (tl.abs(x) < float("inf")) & (token < n_tokens)
    if CuSeqlens is not None:
        counts &= (token >= tl.load(CuSeqlens)) & (token < tl.load(CuSeqlens + sequences))
    tl.atomic_max(Sizes + slot, tl.max(tl.where(counts, tl.abs(x), 0.0)), sem="relaxed")


@triton.jit
def _log_size(Sizes, slot):
    return tl.log2(tl.maximum(tl.load(Sizes + slot), 1e-30))


@triton.jit
def _exponent(least, most):
    """An integer near the number between `least` and `most` that is closest to 0. `most` prevails."""
    return tl.minimum(tl.maximum(tl.floor(tl.minimum(tl.maximum(least, 0.0), most)), -60.0), 60.0)


@triton.jit
def _store_power(Factors, slot, exponent):
    bits = (tl.minimum(tl.maximum(exponent, -126.0), 127.0).to(tl.int32) + 127) << 23
    tl.store(Factors + slot, bits.to(tl.float32, bitcast=True))


@triton.jit
def choose_factors(Sizes, Factors, UNIT_KEYS: tl.constexpr):
    """From the sizes that `measure` found, in one program."""
    value, start = _log_size(Sizes, VALUE), _log_size(Sizes, STATE)
    # A small beta, or short keys, make the state much smaller than the values, and both must fit.
    written, by_query = value + _log_size(Sizes, BETA), tl.zeros_like(value)
    if not UNIT_KEYS:  # Only the product of q and the output's gradient counts.
        written += _log_size(Sizes, KEY)
        by_query = _exponent(_LEAST - _log_size(Sizes, QUERY), _MOST_QUERY - _log_size(Sizes, QUERY))
    value, state = tl.maximum(value, start), tl.maximum(written, start)
    by_value = _exponent(_LEAST - state, tl.minimum(_MOST_VALUE - state, _MOST_PRODUCT - value))
    gradient = tl.maximum(_log_size(Sizes, D_OUTPUT), _log_size(Sizes, D_STATE) + by_query)
    by_gradient = _exponent(_LEAST - gradient, tl.minimum(_MOST_PRODUCT - value - by_value, _MOST_GRADIENT) - gradient)
    _store_power(Factors, FOR_QUERY, by_query)
    _store_power(Factors, FOR_VALUE, by_value)
    _store_power(Factors, FOR_D_OUTPUT, by_gradient)
    _store_power(Factors, FOR_D_STATE, by_gradient + by_query)
    _store_power(Factors, FOR_D_QUERY, -by_gradient - by_value)
    _store_power(Factors, FOR_D_VALUE, -by_gradient - by_query)
    _store_power(Factors, FOR_D_OTHER, -by_gradient - by_query - by_value)


@triton.jit(do_not_specialize=["rows", "slot"])
def apply_factor(X, Factors, Out, rows, slot, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Out = X * Factors[slot], both dense [rows, WIDTH]. One program for each BLOCK elements."""
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists = element < tl.cast(rows, tl.int64) * WIDTH
    tl.store(Out + element, tl.load(X + element, exists) * tl.load(Factors + slot), exists)
