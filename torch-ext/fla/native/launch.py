"""Launching a Triton kernel on its tensors' device, with little host time.

Triton binds and hashes every argument at each launch, which takes longer than a decode step runs. We remember the
compiled kernel under a key that is at least as fine as Triton's own, and start it directly.
"""

import threading
from typing import Any

import torch

Compiled = tuple[Any, tuple[Any, ...]]  # Triton's compiled kernel, and the constexprs that end its arguments
_compiled: dict[tuple[Any, ...], Compiled] = {}
_compiling = threading.Lock()


def _traits(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """All that Triton may specialise a kernel on."""
    traits: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is int:
            traits.append((arg == 1, arg & 15 == 0, arg >> 31))
        elif arg is None or kind is float or kind is bool:
            traits.append(kind)
        elif isinstance(arg, torch.Tensor):
            traits.append((arg.dtype, arg.data_ptr() & 15 == 0))
        elif isinstance(arg, tuple):
            traits.append(_traits(arg))
        elif kind.__name__ == "constexpr":
            traits.append(arg.value)
        else:  # a tensor descriptor
            traits.append((arg.base.dtype, *arg.block_shape, getattr(arg, "layout", None)))
    return tuple(traits)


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
    key = (kernel.fn, index, _traits(args), *constants.items())
    known = _compiled.get(key)
    if known is None:
        with _compiling:
            compiled = kernel[grid](*args, **constants)
        _compiled[key] = compiled, tuple(constants.get(p.name, p.default) for p in kernel.params[len(args) :])
        return _compiled[key]
    compiled, tail = known
    x, y, z = (*grid, 1, 1)[:3]
    stream = torch._C._cuda_getCurrentRawStream(index)
    compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, None, None, None, *args, *tail)
    return known
