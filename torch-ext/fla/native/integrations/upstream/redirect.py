"""Making a function call another one, in place.

Callers keep upstream's functions in module globals, attributes and closures. Giving the function object itself new code
reaches all of them, where assigning to a module's name would reach only later imports.
"""

import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

_TARGET = "_fla_bundle_target"


def is_redirected(function: FunctionType) -> bool:
    return _TARGET in (function.__kwdefaults__ or {})


def copy_of(function: FunctionType) -> FunctionType:
    """A function that goes on doing what this one does now."""
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    copy.__dict__ = dict(function.__dict__)
    return copy


def _forwarding_code(function: FunctionType) -> CodeType:
    """A function keeps its globals and its closure. So this code reads neither, but has as many free variables."""
    unused = ", ".join(f"unused{n}" for n in range(len(function.__code__.co_freevars)))
    source = f"""
def enclosing({unused}):
    def forward(*args, {_TARGET}, **kwargs):
        {f"nonlocal {unused}" if unused else ""}
        return {_TARGET}(*args, **kwargs)
    return forward
"""
    scope: dict[str, Any] = {}
    exec(compile(source, "<patch_fla>", "exec"), scope)
    return scope["enclosing"](*function.__code__.co_freevars).__code__  # type: ignore[no-any-return]


def redirect(function: FunctionType, target: Callable[..., Any]) -> Callable[[], None]:
    """From now on `function` calls `target`. Returns what undoes that."""
    before = copy_of(function)
    # Its attributes go, as they may tell torch.compile to skip it or to look through it.
    function.__dict__ = {"__signature__": inspect.signature(function)}
    function.__code__ = _forwarding_code(function)
    function.__defaults__, function.__kwdefaults__ = None, {_TARGET: target}

    def undo() -> None:
        function.__code__, function.__dict__ = before.__code__, before.__dict__
        function.__defaults__, function.__kwdefaults__ = before.__defaults__, before.__kwdefaults__

    return undo
