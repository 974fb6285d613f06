"""Launching a Triton kernel on its tensors' device, with little host time.

Triton binds and hashes every argument at each launch, which takes longer than a decode step runs. We remember the
compiled kernel under a key that is at least as fine as Triton's own, and start it directly.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Compiled = tuple[Any, tuple[Any, ...]]  # Triton's compiled kernel, and the constexprs that end its arguments
_compiled: dict[tuple[Any, ...], Compiled] = {}
_compiling = threading.Lock()


class Launched(NamedTuple):
    kernel: Any
    device: torch.device
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    constants: dict[str, Any]
    compiled: Compiled | None


class _Thread(threading.local):
    has_context = False
    notes: list[Any] | None = None  # of the launches and allocations, while `replay` records them


thread = _Thread()


def _lower(args: tuple[Any, ...], traits: list[Any]) -> list[Any]:
    """`args` with addresses for tensors, which spares Triton a driver call for each. Adds to `traits` all that Triton
    may specialise a kernel on. The commonest kinds of argument come first."""
    lowered = list(args)
    for position, arg in enumerate(args):
        kind = type(arg)
        if kind is int:
            traits += arg == 1, not arg & 15, arg >> 31
        elif kind is Tensor:
            lowered[position] = address = arg.data_ptr()
            traits += arg.dtype, not address & 15
        elif arg is None or kind is float or kind is bool:
            traits.append(kind)
        elif kind.__name__ == "constexpr":
            traits += kind, arg.value
        elif isinstance(arg, tuple):
            lowered[position] = tuple(_lower(arg, traits))
            traits.append(tuple)
        elif isinstance(arg, Tensor):
            traits += arg.dtype, not arg.data_ptr() & 15
        else:  # a tensor descriptor
            traits += kind, arg.base.dtype, *arg.block_shape, getattr(arg, "layout", None)
    return lowered


def ready(device: torch.device) -> bool:
    """Whether this thread can start a kernel on `device` without switching to it."""
    if device.type != "cuda":
        return True
    if device.index != torch._C._cuda_getDevice():
        return False
    if not thread.has_context:
        # Triton encodes TMA descriptors before it gives a new thread a context. Any call of the runtime does that.
        torch.cuda.is_current_stream_capturing()
        thread.has_context = True
    return True


def arguments(known: Compiled, stream: int, grid: tuple[int, ...], lowered: Sequence[Any]) -> tuple[Any, ...]:
    """For the compiled kernel's `run`. `lowered` has addresses for tensors."""
    compiled, tail = known
    return *(*grid, 1, 1)[:3], stream, compiled.function, compiled.packed_metadata, None, None, None, *lowered, *tail


def _compiles(device: torch.device) -> bool:
    """Elsewhere the interpreter runs a kernel."""
    return device.type == "cuda"


def launch(kernel: Any, device: torch.device, grid: tuple[int, ...], *args: Any, **constants: Any) -> Compiled | None:
    """Run `kernel`, or with an empty grid only compile it.

    `args` are its run-time arguments; `constants` are its constexprs, which come last, and Triton's options.
    """
    if not ready(device):
        with torch.cuda.device(device):
            return launch(kernel, device, grid, *args, **constants)
    known = None
    if _compiles(device):
        traits = [kernel.fn, device.index]
        lowered = _lower(args, traits)
        key = (*traits, *constants.items())
        known = _compiled.get(key)
        if known is None:
            with _compiling:
                compiled = kernel[grid](*args, **constants)
            tail = tuple(constants.get(p.name, p.default) for p in kernel.params[len(args) :])
            known = _compiled[key] = compiled, tail
        else:
            known[0].run(*arguments(known, torch._C._cuda_getCurrentRawStream(device.index), grid, lowered))
    else:
        kernel[grid](*args, **constants)
    if thread.notes is not None:
        thread.notes.append(Launched(kernel, device, grid, args, constants, known))
    return known
