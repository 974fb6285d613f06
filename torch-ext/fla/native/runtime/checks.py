"""The vocabulary of argument checks. Each raises a ValueError that names the argument, what was expected and what came.

They run before routing, so every route refuses the same things.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor

from .tracing import TracedTensor, untraced

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)


class Checks:
    """For one call of the public `function`. The first tensor that is checked sets the device of the others."""

    def __init__(self, function: str) -> None:
        self.function = function
        self._first: tuple[str, torch.device] | None = None

    def fail(self, message: str) -> NoReturn:
        raise ValueError(f"{self.function}: {message}")

    def refuse(self, name: str, expected: str, got: Any) -> NoReturn:
        self.fail(f"{name} must {expected}, got {got}")

    def tensor(
        self,
        name: str,
        value: Any,
        dtypes: Sequence[torch.dtype],
        shape: Sequence[int | str] | None = None,
        axes: str | None = None,
    ) -> Tensor:
        if not isinstance(value, (Tensor, TracedTensor)):
            self.refuse(name, "be a tensor", type(value).__name__)
        tensor: Any = value
        if shape is not None:
            self.shape(name, tensor, shape, axes)
        if tensor.dtype not in dtypes:
            self.refuse(name, f"have dtype {' or '.join(map(str, dict.fromkeys(dtypes)))}", tensor.dtype)
        if self._first is None:
            self._first = name, tensor.device
        elif tensor.device != self._first[1]:
            self.refuse(name, f"be on {self._first[0]}'s device, {self._first[1]}", tensor.device)
        return tensor  # type: ignore[no-any-return]

    def shape(self, name: str, tensor: Tensor, shape: Sequence[int | str], axes: str | None = None) -> None:
        """A string in `shape` names an axis of any size. `axes` names them all."""
        fits = tensor.ndim == len(shape)
        for got, expected in zip(tensor.shape, shape, strict=False):
            fits = fits and (isinstance(expected, str) or got == expected)
        if not fits:
            names = f"[{axes}] = " if axes else ""
            self.refuse(name, f"have shape {names}[{', '.join(map(str, shape))}]", list(tensor.shape))

    def writable(self, name: str, tensor: Tensor) -> None:
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            if stride == 0 and size > 1:
                self.fail(f"{name} is written in place and cannot be expanded, got strides {tensor.stride()}")

    def integer(self, name: str, value: Any, least: int) -> None:
        if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)) or value < least:
            self.refuse(name, f"be an integer of at least {least}", repr(value))

    def number(self, name: str, value: Any) -> None:
        if isinstance(value, bool) or not isinstance(value, (int, float, torch.SymFloat)):
            self.refuse(name, "be a number", type(value).__name__)

    def one_of(self, name: str, value: Any, allowed: Collection[Any]) -> None:
        if value not in allowed:
            self.refuse(name, f"be one of {', '.join(map(repr, allowed))}", repr(value))

    def cu_seqlens(self, value: Any, name: str = "cu_seqlens") -> Tensor:
        bounds = self.tensor(name, value, INDICES)
        if bounds.ndim != 1 or bounds.shape[0] == 0:
            self.refuse(name, "have shape [N + 1]", list(bounds.shape))
        return bounds

    def bounds(self, bounds: Sequence[int], tokens: int, name: str = "cu_seqlens") -> None:
        """The values of a `cu_seqlens`."""
        for position, (start, end) in enumerate(pairwise(bounds)):
            if end < start:
                self.refuse(name, "not decrease", f"{start} then {end} at position {position}")
        if bounds[0] < 0 or bounds[-1] > tokens:
            self.refuse(name, f"lie between 0 and T={tokens}", f"{bounds[0]} to {bounds[-1]}")

    def bounds_on_host(self, cu_seqlens: Tensor | None, tokens: int) -> None:
        """Only a CPU's can be read without waiting for a device. On a GPU, the kernels check them."""
        if cu_seqlens is not None and cu_seqlens.is_cpu:
            untraced(lambda bounds, count: self.bounds(bounds.tolist(), count), cu_seqlens, tokens)


def read_bounds(function: str, cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None) -> list[int]:
    """From the copy on the host if there is one, which spares a wait."""
    if cu_seqlens_cpu is None:
        return cu_seqlens.tolist()
    return Checks(function).tensor("cu_seqlens_cpu", cu_seqlens_cpu, INDICES, cu_seqlens.shape, "N + 1").tolist()
