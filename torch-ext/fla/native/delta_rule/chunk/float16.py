"""Fitting a float16 call into float16's range, which the operands of the kernels' products share with its inputs.

The L2 norm is applied before the kernels, so that no operand depends on the lengths of q and k. The gradients are
linear in the values and in the output's gradient, so the backward also multiplies those by powers of two, found on the
device. Tensors of an ordinary size get a factor of exactly 1.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...launch import launch
from ..call import Inputs, Options
from .pieces import find_chunk
from .plan import CHUNK, cdiv
from .tokens import load_tile, store_tile, strided

# A tensor's largest entry is raised to the first of these, which leaves 12 powers of two above the subnormal numbers.
_LEAST, _MOST_VALUE, _MOST_GRADIENT = 2.0**-2, 2.0**6, 2.0**5
_MOST_PRODUCT = 2.0**11  # of a value and a gradient, since an operand holds the sum of up to 256 of them, times `scale`


@triton.jit(do_not_specialize=["T"])
def normalise(X, DUnit, Factor, Out, T, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr):
    """One program for each 64 tokens of a head. Out gets X's unit rows; or given their gradient, X's, times Factor."""
    at, h = find_chunk(None, tl.program_id(0) // H, T), tl.program_id(0) % H
    x = load_tile(X, at, h, 0, K, BK).to(tl.float32)
    inverse_norm = tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]
    out = x * inverse_norm
    if DUnit is not None:
        d_unit = load_tile(DUnit, at, h, 0, K, BK).to(tl.float32)
        out = (d_unit - out * tl.sum(out * d_unit, 1)[:, None]) * (inverse_norm * tl.load(Factor))
        out = tl.where(tl.sum(tl.abs(d_unit), 1)[:, None] == 0, 0.0, out)  # Padding may hold NaN.
    store_tile(Out, at, h, 0, K, out)


def _normalise(x: Tensor, d_unit: Tensor | None = None, factor: Tensor | None = None) -> Tensor:
    (B, T, H, K), out = x.shape, x.new_empty(x.shape)
    tensors = strided(x), None if d_unit is None else strided(d_unit), factor, strided(out)
    launch(normalise, x.device, (B * cdiv(T, CHUNK) * H,), *tensors, T, H=H, K=K, BK=max(16, 1 << (K - 1).bit_length()))
    return out


def with_unit_keys(x: Inputs, options: Options) -> tuple[Inputs, Options]:
    """The same call, with the L2 norm done if it is in float16."""
    if x.q.dtype != torch.float16 or not options.l2norm:
        return x, options
    return x._replace(q=_normalise(x.q), k=_normalise(x.k)), replace(options, l2norm=False, unit_keys=True)


def _largest(tensor: Tensor | None, cu_seqlens: Tensor | None = None) -> Tensor:
    """The size of its largest finite row, in float64. Given `cu_seqlens`, of the tokens within those."""
    if tensor is None:
        return torch.zeros((), dtype=torch.float64)
    sizes = torch.linalg.vector_norm(tensor, torch.inf, dim=tuple(range(2, tensor.ndim))).nan_to_num(0, 0)
    if cu_seqlens is not None:
        token = torch.arange(tensor.shape[1], device=tensor.device)
        sizes = sizes * ((token >= cu_seqlens[0]) & (token < cu_seqlens[-1]))
    return sizes.max().double()


def _factor(least: Tensor, most: Tensor) -> Tensor:
    """A power of two near the number between `least` and `most` that is closest to 1. `most` prevails."""
    return least.clamp(min=1).minimum(most).log2().floor().clamp(-60, 60).exp2()


@triton.jit
def multiply(X, Factor, Out, count, BLOCK: tl.constexpr):
    """One program for each block of elements."""
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Out + element, tl.load(X + element, element < count) * tl.load(Factor).to(tl.float32), element < count)


def times(tensor: Tensor, factor: Tensor) -> Tensor:
    """`factor` may be outside the range of the tensor's own type. Torch's kernel for mixed types is slow, which matters
    only for a tensor with channels."""
    out, count = torch.empty_like(tensor, memory_format=torch.contiguous_format), tensor.numel()
    if tensor.dtype != torch.float16 or tensor.ndim < 4 or tensor.shape[3] % 16:
        return torch.mul(tensor, factor.float().view(1), out=out)
    launch(multiply, out.device, (cdiv(count, 2048),), tensor.contiguous(), factor, out, count, BLOCK=2048)
    return out


def gradient_factor(x: Inputs, d_o: Tensor, d_final: Tensor | None, most: Tensor | float = _MOST_GRADIENT) -> Tensor:
    size = _largest(d_o, x.cu_seqlens).maximum(_largest(d_final)).clamp(min=1e-30)
    return _factor(_LEAST / size, most / size)


def _value_factor(x: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """The factor of the values and the state, and their size after it. A small beta, or short keys, make the state much
    smaller than the values, and both must fit."""
    value, start = _largest(x.v, x.cu_seqlens), _largest(x.initial_state)
    beta = options.beta_sigmoid * x.beta.float().sigmoid() if options.beta_sigmoid else x.beta
    written = value * _largest(beta, x.cu_seqlens) * (1 if options.unit_keys else _largest(x.k, x.cu_seqlens))
    size, state = value.maximum(start).clamp(min=1e-30), written.maximum(start).clamp(min=1e-30)
    factor = _factor(_LEAST / state, (_MOST_VALUE / state).minimum(_MOST_PRODUCT / size))
    return factor, size * factor


def in_range(
    backward: Callable[[Inputs, Options, Tensor, Tensor | None], Inputs],
    raw: Inputs,
    options: Options,
    d_o: Tensor,
    d_final: Tensor | None,
) -> Inputs:
    """What `backward` would give for these arguments, if float16 had float32's range."""
    x, options = with_unit_keys(raw, options)
    by_value, size = _value_factor(x, options)
    state = None if x.initial_state is None else times(x.initial_state, by_value)
    x, by_query = x._replace(v=times(x.v, by_value), initial_state=state), torch.ones_like(size)
    if not options.unit_keys:  # Only the product of q and the output's gradient counts.
        query = _largest(x.q, x.cu_seqlens).clamp(min=1e-30)
        by_query = _factor(_LEAST / query, 8 / query)
        x = x._replace(q=times(x.q, by_query))
    d_state = None if d_final is None else times(d_final, by_query)
    by_gradient = gradient_factor(x, d_o, d_state, (_MOST_PRODUCT / size).clamp(max=_MOST_GRADIENT))
    found = backward(x, options, times(d_o, by_gradient), None if d_state is None else times(d_state, by_gradient))

    of_values = 1 / (by_gradient * by_query)
    of_others = of_values / by_value
    if options.unit_keys:
        dq, dk = _normalise(raw.q, found.q, of_others.float()), _normalise(raw.k, found.k, of_others.float())
    else:
        dq, dk = times(found.q, of_others * by_query), times(found.k, of_others)
    factors = of_values, of_others, of_others, of_others, of_others, of_values
    rest = (None if each is None else times(each, factor) for each, factor in zip(found[2:8], factors, strict=True))
    return Inputs(dq, dk, *rest)  # type: ignore[arg-type]
