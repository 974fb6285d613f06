"""Fitting a float16 call into float16's range, which the operands of the kernels' products share with its inputs.

The L2 norm is applied before the kernels, so that no operand depends on the lengths of q and k. The gradients are
linear in the values and in the output's gradient, so the backward also multiplies those by powers of two, found on the
device. Tensors of an ordinary size get a factor of exactly 1.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime.arithmetic import cdiv, next_power_of_2
from ...runtime.launch import launch
from ..call import Inputs
from .arguments import strided
from .common import scaling
from .kernel_set import Gradients
from .plan import CHUNK, Plan

Found = tuple[Gradients, Tensor, Tensor | None]  # Beside those, the gradients of v and of the initial state.
_BLOCK = 2048  # elements


def _normalise(x: Tensor, d_unit: Tensor | None = None, factors: Tensor | None = None) -> Tensor:
    (B, T, H, K), out = x.shape, x.new_empty(x.shape)
    tensors = strided(x), None if d_unit is None else strided(d_unit), factors, strided(out)
    launch(
        scaling.normalise, x.device, (B * cdiv(T, CHUNK) * H,), *tensors, T, H=H, K=K, BK=max(16, next_power_of_2(K))
    )
    return out


def with_unit_keys(x: Inputs, plan: Plan) -> Inputs:
    """The same inputs, with the L2 norm done if the plan leaves it out of the kernels."""
    if plan.activations.l2norm or not plan.unit_keys:
        return x
    return x._replace(q=_normalise(x.q), k=_normalise(x.k))


def _measure(
    sizes: Tensor, slot: Any, x: Tensor | None, cu_seqlens: Tensor | None = None, sigmoid: float = 0.0
) -> None:
    if x is not None:
        (B, T, H), channels = x.shape[:3], x.shape[3] if x.ndim == 4 else 0
        numbers = 0 if cu_seqlens is None else cu_seqlens.shape[0] - 1, T, slot.value
        constants = {"H": H, "SIZE": channels, "WIDTH": next_power_of_2(max(channels, 16)), "BETA_SIGMOID": sigmoid}
        launch(
            scaling.measure, x.device, (B * cdiv(T, CHUNK) * H,), strided(x), cu_seqlens, sizes, *numbers, **constants
        )


def _factors(sizes: Tensor, unit_keys: bool) -> Tensor:
    factors = sizes.new_empty((scaling.SLOTS,))
    launch(scaling.choose_factors, sizes.device, (1,), sizes, factors, UNIT_KEYS=unit_keys, num_warps=1)
    return factors


def _times(x: Any, factors: Tensor, slot: Any) -> Any:
    """The factor may be outside the range of the tensor's own type. None stays None."""
    if x is None:
        return None
    out, width = x.new_empty(x.shape), int(x.shape[-1])
    tensors, grid = (x.contiguous(), factors, out), (cdiv(x.numel(), _BLOCK),)
    launch(scaling.apply_factor, x.device, grid, *tensors, x.numel() // width, slot.value, WIDTH=width, BLOCK=_BLOCK)
    return out


def in_range(backward: Callable[..., Found], plan: Plan, raw: Inputs, d_o: Tensor, d_final: Tensor | None) -> Found:
    """What `backward` would give for the last three arguments, if float16 had float32's range."""
    x, sizes = with_unit_keys(raw, plan), d_o.new_zeros((scaling.SLOTS,), dtype=torch.float32)
    _measure(sizes, scaling.VALUE, x.v, x.cu_seqlens)
    _measure(sizes, scaling.BETA, x.beta, x.cu_seqlens, plan.activations.beta_sigmoid)
    _measure(sizes, scaling.D_OUTPUT, d_o, x.cu_seqlens)
    _measure(sizes, scaling.STATE, x.initial_state)
    _measure(sizes, scaling.D_STATE, d_final)
    if not plan.unit_keys:
        _measure(sizes, scaling.QUERY, x.q, x.cu_seqlens)
        _measure(sizes, scaling.KEY, x.k, x.cu_seqlens)
    factors = _factors(sizes, plan.unit_keys)

    def times(tensor: Tensor | None, slot: Any) -> Any:
        return _times(tensor, factors, slot)

    q = x.q if plan.unit_keys else times(x.q, scaling.FOR_QUERY)
    x = x._replace(q=q, v=times(x.v, scaling.FOR_VALUE), initial_state=times(x.initial_state, scaling.FOR_VALUE))
    found, d_v, d_initial = backward(x, times(d_o, scaling.FOR_D_OUTPUT), times(d_final, scaling.FOR_D_STATE))
    if plan.unit_keys:
        d_q, d_k = _normalise(raw.q, found.d_q, factors), _normalise(raw.k, found.d_k, factors)
    else:
        d_q, d_k = times(found.d_q, scaling.FOR_D_QUERY), times(found.d_k, scaling.FOR_D_OTHER)
    others = (times(each, scaling.FOR_D_OTHER) for each in (found.d_g, found.d_beta, found.parameter_sums))
    return Gradients(d_q, d_k, *others), times(d_v, scaling.FOR_D_VALUE), times(d_initial, scaling.FOR_D_VALUE)


def linear_in_range(function: Callable[[Tensor], Tensor], d_o: Tensor) -> Tensor:
    """The same for a linear function of the output's gradient alone."""
    sizes = d_o.new_zeros((scaling.SLOTS,), dtype=torch.float32)
    _measure(sizes, scaling.D_OUTPUT, d_o)
    factors = _factors(sizes, unit_keys=True)
    return _times(function(_times(d_o, factors, scaling.FOR_D_OUTPUT)), factors, scaling.FOR_D_VALUE)  # type: ignore[no-any-return]
