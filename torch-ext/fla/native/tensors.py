"""Tensor checks and layouts that the convolution and the norm share."""

import torch
from torch import Tensor


def check_floating(op: str, **tensors: Tensor | None) -> None:
    """Each is a floating-point tensor on the device of the first. A bias or an initial state may be None."""
    device = None
    for name, tensor in tensors.items():
        if tensor is None and name in ("bias", "initial_state"):
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, got {type(tensor).__name__}")
        if not tensor.is_floating_point():
            raise ValueError(f"{op}: {name} must have a floating-point dtype, got {tensor.dtype}")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise ValueError(f"{op}: {name} must be on {device} like {next(iter(tensors))}, got {tensor.device}")


def dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def empty_channels_last(x: Tensor) -> Tensor:
    """Like `x` [B, D, T], and contiguous as [B, T, D]."""
    _, channels, tokens = x.shape
    return x.new_empty_strided(x.shape, (tokens * channels, 1, channels))


def widened(x: Tensor) -> Tensor:
    """`x` in the type that the torch routes compute in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
