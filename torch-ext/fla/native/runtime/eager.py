"""What is around a call: a tracer, autograd or autocast."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import compat

_PLAIN = frozenset([Tensor, torch.nn.Parameter, type(None)])


Tensors = Sequence[Tensor | None]


def is_plain_eager(tensors: Tensors) -> bool:
    """Whether nothing is tracing or intercepting this call, so that it may skip its custom op.

    That op costs more host time than a decode step runs for.
    """
    if torch.compiler.is_compiling() or compat.is_intercepted():
        return False
    return _PLAIN.issuperset(map(type, tensors))


def needs_grad(*tensors: Any) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return True
    return False


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def is_float(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point()


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
