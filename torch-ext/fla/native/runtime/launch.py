"""The one way to start a kernel: through Triton, on its tensors' device.

If the caller is being traced, its program gets the same launch as one call of Triton's launcher in C, guarded by all
that Triton has specialised the kernel on.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import compat
from .hardware import Hardware
from .tracing import Trace, Traced, TracedInt, TracedTensor, fixed, observed, real, trace_of

_INT32_LIMIT = 2**31
# A multiplication and an addition may become one instruction. Triton 3.9 warns that this will stop being its default.
_OPTIONS = {"enable_fp_fusion": True}
_compiling = threading.Lock()


class Descriptor(NamedTuple):
    """A TMA descriptor."""

    base: Tensor
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: list[int]
    gluon_layout: Any = None  # The layout of its tile in shared memory, which a Gluon kernel needs.


class _Thread(threading.local):
    has_context = False
    diversion: Callable[..., None] | None = None


_thread = _Thread()


def dependent_launch(hardware: Hardware) -> dict[str, bool]:
    """The keywords for a kernel that calls `wait_for_previous_kernel(OVERLAP)`."""
    return {"OVERLAP": True, "launch_pdl": True} if hardware.has_dependent_launch else {"OVERLAP": False}


def hooks_are_set() -> bool:
    return "triton" in sys.modules and compat.launch_hook_detector()()


@contextlib.contextmanager
def diverted(function: Callable[..., None]) -> Iterator[None]:
    """Within this, a launch of this thread only calls `function(kernel, device, args, constants)`."""
    _thread.diversion = function
    try:
        yield
    finally:
        _thread.diversion = None


def launch(kernel: Any, device: torch.device, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Runs `kernel`, or with an empty grid only compiles it.

    `args` are its run-time arguments. `constants` are its constexprs, which come last, and Triton's options.
    """
    if _thread.diversion is not None:
        return _thread.diversion(kernel, device, args, constants)
    trace, constants = trace_of(args), {name: fixed(value) for name, value in constants.items()}
    compiled = start(kernel, device, real(grid), real(args), constants)
    if trace is None or not grid[0]:
        return
    launcher = compat.launcher_of(compiled)
    if launcher is None:
        given = ", ".join(map(trace.code, (kernel, device, grid, args, constants)))
        trace.launch(f"{trace.constant(start)}({given})")
    else:
        _trace_direct_launch(trace, launcher, kernel, device, grid, args, constants)


def start(kernel: Any, device: torch.device, grid: Any, args: Sequence[Any], constants: dict[str, Any]) -> Any:
    """Returns the compiled kernel, or in the interpreter None."""
    if device.type == "cuda" and not _is_ready(compat.cuda_getters()[0], device.index):
        with torch.cuda.device(device):
            return start(kernel, device, grid, args, constants)
    with _compiling:
        compat.settle_cache_key(kernel)
        return kernel[grid](*map(_for_triton, args), **constants, **_OPTIONS)


def compile_only(kernel: Any, device: torch.device, args: Sequence[Any], constants: dict[str, Any]) -> Any:
    """Returns what `start` does, but loads nothing on the device, and lets other threads compile meanwhile."""
    with _compiling:
        compat.settle_cache_key(kernel)
    with torch.cuda.device(device):
        return kernel.warmup(*map(_for_triton, args), grid=(1,), **constants, **_OPTIONS)


def load(compiled: Any, device: torch.device) -> None:
    """Triton loads a compiled kernel, and builds its launcher, when it is given a grid."""
    if compiled is not None:
        with torch.cuda.device(device):
            compiled[1, 1, 1]


def _is_ready(current_device: Callable[[], int], index: int) -> bool:
    """Whether this thread can start a kernel on that device without switching to it."""
    if current_device() != index:
        return False
    if not _thread.has_context:
        # Triton encodes TMA descriptors before it gives a new thread a context. Any call of the runtime does that.
        torch.cuda.is_current_stream_capturing()
        _thread.has_context = True
    return True


def _for_triton(arg: Any) -> Any:
    if not isinstance(arg, Descriptor):
        return arg
    view = arg.base, list(arg.shape), list(arg.strides), arg.block_shape
    if arg.gluon_layout is None:
        from triton.tools.tensor_descriptor import TensorDescriptor

        return TensorDescriptor(*view)
    from triton.experimental.gluon.nvidia import hopper

    return hopper.TensorDescriptor(*view, arg.gluon_layout)


def _on_device(index: int, program: Callable[[Any], Any], tensors: Any) -> Any:
    with torch.cuda.device(index):
        return program(tensors)


@functools.lru_cache(maxsize=64)
def _prelude(index: int) -> tuple[Callable[[], bool], Callable[[], bool], Callable[[int], int]]:
    current_device, current_stream = compat.cuda_getters()
    return compat.launch_hook_detector(), functools.partial(_is_ready, current_device, index), current_stream


def _trace_direct_launch(
    trace: Trace,
    launcher: compat.Launcher,
    kernel: Any,
    device: torch.device,
    grid: tuple[int, ...],
    args: tuple[Any, ...],
    constants: dict[str, Any],
) -> None:
    has_hooks, is_ready, current_stream = map(trace.constant, _prelude(device.index))
    trace.prelude(f"if {has_hooks}(): return MISS")
    trace.prelude(f"if not {is_ready}(): return {trace.constant(_on_device)}({device.index}, program, tensors)")
    trace.prelude(f"stream = {current_stream}({device.index})")
    parameters, encodings = compat.parameters(kernel), iter(launcher.encodings)
    lowered = [_lower(trace, arg, each.is_specialised, encodings) for arg, each in zip(args, parameters, strict=False)]
    lowered += [trace.constant(constants[each.name]) for each in parameters[len(args) :]]
    first = [*map(trace.code, (*grid, 1, 1)[:3]), "stream", *map(trace.constant, launcher.settings)]
    rest = f"[{', '.join(lowered)}]" if launcher.takes_a_list else ", ".join(lowered)
    trace.launch(f"{trace.constant(launcher.function)}({', '.join(first)}, {rest})")


def _lower(trace: Trace, arg: Any, is_specialised: bool, encodings: Iterator[compat.TmaEncoding]) -> str:
    """The program's code for one argument. It guards on whatever would make Triton choose another kernel."""
    if isinstance(arg, TracedTensor):
        return _address(trace, arg)
    if isinstance(arg, TracedInt):
        _guard_integer(trace, arg, is_specialised)
    elif isinstance(arg, Descriptor):
        encoding, view = next(encodings), [trace.code(list(arg.shape)), trace.code(list(arg.strides))]
        given = [_address(trace, arg.base), *map(trace.constant, encoding.settings), *view, "0"]
        tensor_map = f"{trace.constant(encoding.function)}({', '.join(given)})"
        return ", ".join([tensor_map, *map(trace.code, (*arg.shape, *arg.strides))])
    elif isinstance(arg, tuple):  # Triton specialises on everything in a tuple.
        return f"({''.join(_lower(trace, item, True, encodings) + ', ' for item in arg)})"
    assert isinstance(arg, TracedInt) or not isinstance(arg, Traced)
    return trace.code(arg)


def _guard_integer(trace: Trace, number: TracedInt, is_specialised: bool) -> None:
    name, value = number.name, number.value
    if name.isdigit():
        return
    if is_specialised and value == 1:
        int(number)
        return
    is_multiple = is_specialised and value % 16 == 0
    if is_specialised and not is_multiple:
        trace.guard(f"{name} & 15 and {name} != 1")
    if 0 <= value < _INT32_LIMIT:
        trace.guard_clear(name, -_INT32_LIMIT | 15 * is_multiple)
    else:  # No size is negative, so this one has 64 bits.
        trace.guard(f"{name} >= {_INT32_LIMIT}" + f" and not {name} & 15" * is_multiple)


def _is_within_2_gib(tensor: Tensor) -> bool:
    """On AMD, Triton gives such a tensor 32-bit offsets."""
    return tensor.untyped_storage().size() < _INT32_LIMIT


def _address(trace: Trace, tensor: Any) -> str:
    address = tensor.data_ptr()
    if address.value & 15:
        trace.guard(f"{address.name} & 15")
    elif not tensor.is_new:  # The allocator aligns those.
        trace.guard_clear(address.name, 15)
    if torch.version.hip:
        observed(_is_within_2_gib, tensor)
    return address.name  # type: ignore[no-any-return]
