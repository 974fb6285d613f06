"""The one cache of calls.

Checking a call, routing it, choosing its tiles and binding its kernels' arguments take longer than a short call runs on
the GPU. So the second call of a kind is traced into a program (see `tracing.py`), which later calls run instead. One
program serves every length, batch size and table width that gets the same kernels.
"""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from . import hardware
from .launch import hooks_are_set
from .routing import Call
from .tracing import MISS, Program, Trace, real

# With FLA_LAUNCH_SHORTCUTS=0, each call runs all of its host code, and starts its kernels through Triton.
enabled = os.environ.get("FLA_LAUNCH_SHORTCUTS") != "0"
MOST_KEYS, MOST_PROGRAMS = 1024, 64  # The second is for one key. A call that fits none of them then runs as it is.
programs: dict[Hashable, tuple[Program, ...]] = {}


def replay(function: Callable[..., Any], tensors: Sequence[Tensor | None], options: tuple[Any, ...], *more: Any) -> Any:
    """`function(tensors, options, *more)`."""
    key = (function, options, more, *[t if t is None else t.dtype for t in tensors])
    try:
        known = programs.get(key)
    except TypeError:  # An option cannot be hashed, and the function's checks will name it.
        return function(tensors, options, *more)
    for program in known or ():
        result = program(tensors)
        if result is not MISS:
            return result
    if known is None and enabled:
        if len(programs) >= MOST_KEYS:
            programs.clear()
        programs[key] = ()
    if known is None or len(known) >= MOST_PROGRAMS or hooks_are_set():
        return function(tensors, options, *more)
    trace = Trace()
    result = function(getattr(tensors, "_make", tuple)(trace.inputs(tensors)), options, *more)
    programs[key] = (trace.program(result, lambda given: function(given, options, *more)), *known)
    return real(result)


def run_kernels(function: Callable[..., Any], call: Call[Any, Any], *tensors: Tensor | None) -> Any:
    """`function(call, *tensors)`, replayed."""
    kind = type(call.inputs)
    return replay(_with_call, (*call.inputs, *tensors), call.options, function, kind, call.needs_grad, call.route)


def _with_call(
    tensors: Any, options: Any, function: Callable[..., Any], kind: Any, needs_grad: bool, route: str
) -> Any:
    count = len(kind._fields)
    call = Call(kind(*tensors[:count]), options, hardware.describe(tensors[0].device), needs_grad, route)
    return function(call, *tensors[count:])
