"""Upstream's RMS norms. Each can add a residual first, and with `prenorm` also return that sum."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...norm import api
from ...norm.ops import MOST_CHANNELS
from .stand_in import Adapter, Arguments, no_kernels, original_runs_on, parameters_of


def _with_residual(x: Tensor, residual: Tensor | None) -> Tensor:
    return x if residual is None else x.to(torch.promote_types(x.dtype, torch.float32)) + residual


def _results(y: Tensor, total: Tensor, x: Tensor, residual: Tensor | None, prenorm: bool, in_float32: bool) -> Any:
    if not prenorm:
        return y.to(x.dtype)
    return y.to(x.dtype), total.to(residual.dtype if residual is not None else torch.float32 if in_float32 else x.dtype)


def _gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str,
    residual: Tensor | None,
    prenorm: bool,
    residual_in_fp32: bool,
    eps: float,
) -> Any:
    total, weight = _with_residual(x, residual), x.new_ones(x.shape[-1]) if weight is None else weight
    y = api.rms_norm_gated(total, g.reshape(x.shape), weight, bias, activation, eps=eps)
    return _results(y, total, x, residual, prenorm, residual_in_fp32)


def _gated_unsupported(arguments: Arguments) -> str | None:
    x = arguments["x"]
    if original_runs_on(x.device) and arguments["residual"] is not None:
        return "has no kernel that also adds a residual"
    if original_runs_on(x.device) and x.shape[-1] > MOST_CHANNELS:
        return f"needs at most {MOST_CHANNELS} channels"
    return no_kernels(x.device, x.dtype)  # type: ignore[no-any-return]


def _plain(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    prenorm: bool,
    residual_in_fp32: bool,
) -> Any:
    total = _with_residual(x, residual)
    y = F.rms_norm(total.to(torch.promote_types(x.dtype, torch.float32)), x.shape[-1:], eps=eps)
    y = y if weight is None else y * weight
    return _results(y if bias is None else y + bias, total, x, residual, prenorm, residual_in_fp32)


def _plain_unsupported(arguments: Arguments) -> str | None:
    return "has no kernel" if original_runs_on(arguments["x"].device) else None


GATED = Adapter(_gated, parameters_of(_gated), _gated_unsupported)
PLAIN = Adapter(_plain, parameters_of(_plain), _plain_unsupported, warns=False)
