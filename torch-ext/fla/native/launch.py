"""Launching a Triton kernel on its tensors' device, with little host time.

Triton binds and hashes every argument at each launch, which takes longer than a decode step runs. We remember the
compiled kernel under a key that is at least as fine as Triton's own, and start it directly.
"""

import threading
from typing import Any

import torch
from torch import Tensor

Compiled = tuple[Any, tuple[Any, ...]]  # Triton's compiled kernel, and the constexprs that end its arguments
_compiled: dict[tuple[Any, ...], Compiled] = {}
_compiling = threading.Lock()
_thread = threading.local()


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


def launch(kernel: Any, device: torch.device, grid: tuple[int, ...], *args: Any, **constants: Any) -> Compiled | None:
    """Run `kernel`, or with an empty grid only compile it.

    `args` are its run-time arguments; `constants` are its constexprs, which come last, and Triton's options.
    """
    if device.type != "cuda":
        kernel[grid](*args, **constants)
        return None
    index = device.index
    if index != torch._C._cuda_getDevice():
        with torch.cuda.device(index):
            return launch(kernel, device, grid, *args, **constants)
    if not hasattr(_thread, "has_context"):
        # Triton encodes TMA descriptors before it gives a new thread a context. Any call of the runtime does that.
        torch.cuda.is_current_stream_capturing()
        _thread.has_context = True
    traits = [kernel.fn, index]
    lowered = _lower(args, traits)
    key = (*traits, *constants.items())
    known = _compiled.get(key)
    if known is None:
        with _compiling:
            compiled = kernel[grid](*args, **constants)
        _compiled[key] = compiled, tuple(constants.get(p.name, p.default) for p in kernel.params[len(args) :])
        return _compiled[key]
    compiled, tail = known
    x, y, z = (*grid, 1, 1)[:3]
    stream = torch._C._cuda_getCurrentRawStream(index)
    compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, None, None, None, *lowered, *tail)
    return known
