"""Switching a module by giving it another class.

`kernels` binds a `forward` to the instance. That would not last: transformers resets it whenever `train()` or `eval()`
changes the mode, pickling drops it, and in a replica it still runs on the original's weights.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, Protocol

from torch import nn

Undo = Callable[[], None]
_WRAPPED = "_fla_wrapped_forward"  # an instance's own `forward`, such as a profiler's, which ours goes on to call


class Role(Protocol):
    """What a switched module does. It is hashable, and pickled with the module."""

    def __hash__(self) -> int: ...

    def forward(self, original: type[nn.Module]) -> Callable[..., Any]: ...


@dataclass(frozen=True)
class Replacement:
    """The module runs a layer from `layers` in place of its own code."""

    layer: type[nn.Module]

    def forward(self, original: type[nn.Module]) -> Callable[..., Any]:
        return self.layer.forward


class _NoHook:
    """Hides an inherited `kernel_layer_name`, so that `kernels` passes over the module."""

    def __get__(self, instance: object, owner: type) -> None:
        raise AttributeError("kernel_layer_name")


def is_switched(target: nn.Module) -> bool:
    return hasattr(type(target), "unswitched_class")


def is_wrapped(module: nn.Module) -> bool:
    """Whether the instance had a `forward` of its own, which must still be called."""
    return _WRAPPED in module.__dict__


def own_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Run what the module would run if it were not switched."""
    wrapped = getattr(module, _WRAPPED, None)
    if wrapped is not None:
        return wrapped(*args, **kwargs)
    kind: Any = getattr(type(module), "unswitched_class", type(module))
    return kind.forward(module, *args, **kwargs)


@functools.cache
def _module_class(original: type, role: Role) -> type[nn.Module]:
    """It keeps the original's names, by which transformers, accelerate and PEFT find their layers."""

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _blank_module, (original, role), self.__getstate__()

    members = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__reduce_ex__": reduce,
        "forward": role.forward(original),
        "kernel_layer_name": _NoHook(),
        "unswitched_class": original,
    }
    return type(original.__name__, (original,), members)


def _blank_module(original: type, role: Role) -> nn.Module:
    return object.__new__(_module_class(original, role))


@functools.cache
def _function_class(hook: str, layer: type) -> type[nn.Module]:
    """`kernels` never passes over a function, but resets one that no mapping names to its class's `forward`."""
    members = {
        "__reduce_ex__": lambda self, protocol: (_blank_function, (hook, layer)),
        "kernel_layer_name": f"fla_bundle.{hook}",
        "hook": hook,
        "unswitched_class": None,
    }
    return type(layer.__name__, (layer,), members)


def _blank_function(hook: str, layer: type) -> nn.Module:
    return _function_class(hook, layer)()


def _forward_slot(target: nn.Module) -> str:
    """accelerate's hook must stay outermost, and calls `_old_forward`."""
    return "_old_forward" if "_hf_hook" in vars(target) else "forward"


def _bind(target: nn.Module, forward: Any) -> None:
    """Give the instance this `forward`, or with None leave it to its class."""
    slot = _forward_slot(target)
    if forward is None and slot == "forward":
        vars(target).pop(slot, None)
    else:
        vars(target)[slot] = forward or MethodType(type(target).forward, target)


def _change_class(target: nn.Module, switched: type[nn.Module], wraps: bool) -> Undo:
    original, state = type(target), vars(target)
    bound, repository = state.get(_forward_slot(target)), state.pop("_kernel_repo", None)
    if wraps and bound is not None and getattr(bound, "__func__", None) is not original.forward:
        state[_WRAPPED] = bound
    target.__class__ = switched
    _bind(target, None)

    def undo() -> None:
        kind = type(target)
        if kind is switched:
            target.__class__ = original
        else:  # FSDP has since made a subclass of ours for this one module.
            kind.__bases__ = tuple(original if base is switched else base for base in kind.__bases__)
        current = state.get(_forward_slot(target))
        if current is None or getattr(current, "__func__", None) is switched.forward:
            _bind(target, bound)
        state.pop(_WRAPPED, None)
        if repository is not None:
            state["_kernel_repo"] = repository

    return undo


def switch_module(module: nn.Module, role: Role) -> Undo:
    # On a class with a hook, an instance's `forward` is another hub kernel for the same job.
    wraps = not hasattr(type(module), "kernel_layer_name")
    original: type = type(module)
    return _change_class(module, _module_class(original, role), wraps and not isinstance(role, Replacement))


def switch_function(function: nn.Module, hook: str, layer: type) -> Undo:
    """`function` is the module with no state that `kernels` makes of a hooked function."""
    return _change_class(function, _function_class(hook, layer), wraps=False)
