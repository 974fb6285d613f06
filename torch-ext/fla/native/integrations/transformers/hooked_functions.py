"""Finding the functions that transformers has marked as replaceable, on each release of `kernels`."""

import sys
from typing import Any

from torch import nn

from .checked_models import defining_class
from .subclasses import is_switched


def hook_of(target: nn.Module) -> str | None:
    """The name under which transformers lets a kernel replace this function or module."""
    kind: Any = type(target)
    if not is_switched(target):
        return getattr(kind, "kernel_layer_name", None)
    return getattr(kind, "hook", None) or getattr(kind.unswitched_class, "kernel_layer_name", None)


def source_of(module: nn.Module) -> dict[str, object]:
    """The globals of the file that defines the module."""
    return getattr(sys.modules.get(defining_class(module).__module__), "__dict__", {})


def shared_functions(module: nn.Module) -> dict[str | None, nn.Module]:
    """By hook, the functions that every model from the module's file calls. Only `kernels` 0.16 has any: later
    releases send each call on to the calling module's own copy."""
    return {
        hook_of(value): value
        for value in source_of(module).values()
        if isinstance(value, nn.Module)
        and hook_of(value)
        and (is_switched(value) or "_ACTIVE_KERNEL_FUNCS" not in type(value).forward.__globals__)
    }


def functions_of(module: nn.Module) -> list[nn.Module]:
    """The hooked functions that the module's `forward` really reaches."""
    own = list(getattr(module, "_kernel_funcs", {}).values())
    shared = shared_functions(module) if own else {}
    return [shared.get(hook_of(function), function) for function in own]
