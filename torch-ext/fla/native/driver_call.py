"""The call into C with which Triton's launcher ends.

Before it, the launcher encodes each TMA descriptor in Python, which takes several times as long as the launch. The
encoding depends on addresses and shapes alone, so the same call can be made again while those stay the same.
"""

import copy
import types
from collections.abc import Callable
from typing import Any

DriverCall = tuple[Callable[..., Any], tuple[Any, ...]]  # a function and its arguments


def _with_last_call(run: Any, last: Callable[..., None]) -> tuple[Any, Callable[..., Any]] | None:
    """A copy of NVIDIA's launcher that ends with `last`, and the C function that it would call. None for any other
    launcher, and for one that allocates."""
    outer, copied = getattr(run, "launch", None), copy.copy(run)
    if getattr(run, "global_scratch_size", 1) or getattr(run, "profile_scratch_size", 1):
        return None
    if getattr(run, "gsan_enabled", False):
        return None
    if isinstance(outer, types.BuiltinFunctionType):
        copied.launch = last
        return copied, outer
    if not isinstance(outer, types.FunctionType) or "launcher" not in outer.__code__.co_freevars:
        return None
    place, cells = outer.__code__.co_freevars.index("launcher"), list(outer.__closure__ or ())
    inner, cells[place] = cells[place].cell_contents, types.CellType(last)
    copied.launch = types.FunctionType(outer.__code__, outer.__globals__, closure=tuple(cells))
    return copied, inner


def driver_call(run: Any, args: tuple[Any, ...]) -> DriverCall | None:
    """What `run(*args)` would ask of the driver. Nothing is started."""
    caught: list[tuple[Any, ...]] = []
    stand_in = _with_last_call(run, lambda *final: caught.append(final))
    if stand_in is None:
        return None
    stand_in[0](*args)
    return stand_in[1], caught[0]
