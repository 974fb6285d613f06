"""`rms_norm_gated`: its checks and routes."""

import operator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..portable import runs_triton
from ..tensors import check_floating, widened
from . import ops

MOST_CHANNELS = 8192  # a row has to fit in registers
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


def _torch_path(x: Tensor, g: Tensor, weight: Tensor, bias: Tensor | None, activation: str, eps: float) -> Tensor:
    wide = widened(x)
    y = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight
    if bias is not None:
        y = y + bias
    gate = F.silu(widened(g)) if activation == "silu" else torch.sigmoid(widened(g))
    return (y * gate).to(x.dtype).contiguous()


def too_wide(channels: int) -> str | None:
    return None if channels <= MOST_CHANNELS else f"needs at most {MOST_CHANNELS} channels, got {channels}"


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "silu",
    *,
    eps: float = 1e-6,
    backend: str = "auto",
) -> Tensor:
    """`(x / sqrt(mean(x²) + eps) * weight + bias) * activation(g)` over the last axis, computed in float32.

    Args:
        x, g: `[..., channels]`, of one shape.
        weight, bias: `[channels]`.
        activation: "silu" ("swish" is the same) or "sigmoid".
        eps: added to the mean square.
        backend: "auto", "triton" or "torch".

    Returns:
        A contiguous tensor of x's shape and dtype.
    """
    op = "rms_norm_gated"
    check_floating(op, x=x, g=g, weight=weight, bias=bias)
    shape = x.shape
    if x.ndim == 0 or shape[-1] == 0:
        raise ValueError(f"{op}: x must be [..., channels] with at least one channel, got {list(shape)}")
    channels = operator.index(shape[-1])
    if g.shape != shape:
        raise ValueError(f"{op}: g must be {list(shape)} like x, got {list(g.shape)}")
    for name, vector in ("weight", weight), ("bias", bias):
        if vector is not None and vector.shape != (channels,):
            raise ValueError(f"{op}: {name} must be [{channels}], got {list(vector.shape)}")
    if activation not in _ACTIVATIONS:
        raise ValueError(f"{op}: activation must be 'silu', 'swish' or 'sigmoid', got {activation!r}")
    if not isinstance(eps, (float, int)) or not eps >= 0:
        raise ValueError(f"{op}: eps must be a number of at least 0, got {eps!r}")
    rest = weight, bias, _ACTIVATIONS[activation], float(eps)
    if not runs_triton(op, backend, x.device, x.dtype, too_wide(channels)):
        return _torch_path(x, g, *rest)
    if x.ndim == 2:
        return ops.normalise(x, g, *rest)
    return ops.normalise(x.reshape(-1, channels), g.reshape(-1, channels), *rest).view(shape)
