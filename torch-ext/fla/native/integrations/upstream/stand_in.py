"""Taking a call of one of upstream's functions, or handing it back to the original."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...runtime import hardware

Arguments = dict[str, Any]


class Adapter(NamedTuple):
    """Our version of one of upstream's functions."""

    run: Callable[..., Any]  # It takes upstream's arguments by name.
    parameters: frozenset[str]  # The names that it knows.
    unsupported: Callable[[Arguments], str | None]  # Why the original must take this call.
    warns: bool = True  # False where we have no kernel to offer, and only serve devices that the original cannot.


def parameters_of(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def original_runs_on(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta", "mps")


def constant_in_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of plain values. torch.compile runs it once, while it traces."""
    return torch.compiler.assume_constant_result(function)  # type: ignore[no-any-return, no-untyped-call]


@constant_in_graphs
def no_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the original's kernels are better here than our torch route."""
    return hardware.triton_unsupported(hardware.describe(device), dtype) if original_runs_on(device) else None


def stand_in(original: Callable[..., Any], name: str, adapter: Adapter) -> Callable[..., Any]:
    """A function with the signature of `original` as it is installed: positions and defaults differ among versions."""
    parameters = inspect.signature(original).parameters.values()
    named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    positions = tuple(each.name for each in named if each.kind is each.POSITIONAL_OR_KEYWORD)
    required = tuple(each.name for each in named if each.default is each.empty)
    defaults = {each.name: each.default for each in named if each.default is not each.empty}
    known_defaults = {key: value for key, value in defaults.items() if key in adapter.parameters}
    warned: set[str] = set()

    @constant_in_graphs
    def warn_once(reason: str) -> None:
        if adapter.warns and reason not in warned:
            warned.add(reason)
            warnings.warn(
                f"{name} runs on flash-linear-attention's own code for this call: ours {reason}", stacklevel=1
            )

    def call(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(positions, args, strict=False)), **kwargs}
        if len(given) != len(args) + len(kwargs) or any(key not in given for key in required):
            return original(*args, **kwargs)  # It raises Python's own error.
        arguments, reason = dict(known_defaults), None
        for key, value in given.items():
            if key in adapter.parameters:
                arguments[key] = value
            elif key not in defaults or value is not defaults[key]:
                reason = f"does not take {key}"
        reason = reason or adapter.unsupported(arguments)
        if reason is None:
            return adapter.run(**arguments)
        warn_once(reason)
        return original(*args, **kwargs)

    return call
