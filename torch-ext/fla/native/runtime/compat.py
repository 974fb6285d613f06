"""Every private API of torch or Triton that we use, and every difference between their versions.

`tests/native/runtime/test_compat.py` has a test for each, and runs Triton's on every version that we support. Triton is
imported inside the functions, because the bundle must load without it.
"""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

OLDEST_TRITON, NEWEST_TRITON = (3, 6), (3, 9)  # The tests compile our kernels with these and those between.


def is_intercepted() -> bool:
    """Whether a dispatch mode, a functorch transform or `torch.jit.trace` wants to see the ops that run."""
    return bool(
        torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    )


def cuda_getters() -> tuple[Callable[[], int], Callable[[int], int]]:
    """The current device's index, and a device's current stream. Their public forms take microseconds."""
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


@contextlib.contextmanager
def autograd_enabled() -> Iterator[None]:
    """Turns autograd back on, inside a custom op too, where the dispatcher has excluded it."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with contextlib.ExitStack() as stack, torch.enable_grad():
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            stack.enter_context(exclude(key, False))
        yield


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)  # type: ignore[call-arg]


def assume(condition: bool) -> None:
    """Tells `torch.compile` something about a size that depends on a tensor's values."""
    torch._check(condition)


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def triton_release() -> tuple[int, ...]:
    """Such as (3, 7, 1)."""
    import triton

    return tuple(map(int, re.findall(r"\d+", triton.__version__)[:3]))


def triton_version() -> tuple[int, int]:
    major, minor, *_ = triton_release()
    return major, minor


def is_interpreting() -> bool:
    """Whether Triton runs kernels on the CPU. Reading the variable ourselves would miss its other spellings."""
    from triton import knobs

    return bool(knobs.runtime.interpret)


def launch_hook_detector() -> Callable[[], bool]:
    """A quick function that says whether a profiler has asked Triton to tell it of each launch."""
    from triton import knobs

    runtime = knobs.runtime

    def hooks_are_set() -> bool:
        # Each is a chain of hooks, unless a user has put one function in its place.
        before, after = runtime.launch_enter_hook, runtime.launch_exit_hook
        return bool(getattr(before, "calls", before) or getattr(after, "calls", after))

    return hooks_are_set


def settle_cache_key(function: Any) -> None:
    """Gives a kernel a key in Triton's cache that does not depend on which kernels ran before it.

    Triton 3.6 and 3.7 put a callee's constants into its caller's key only if the callee has a key already. So we ask
    for the keys from the leaves up.
    """
    from triton.runtime.jit import JITCallable

    if not isinstance(function, JITCallable) or function.hash is not None:
        return
    names = function.fn.__code__.co_names
    used = [function.fn.__globals__.get(name) for name in names]
    used += [vars(module).get(name) for module in used if isinstance(module, ModuleType) for name in names]
    function.hash = "unfinished"  # The search may come back to this function by a name that is not a call.
    for callee in used:
        settle_cache_key(callee)
    function.hash = None
    _ = function.cache_key


class Parameter(NamedTuple):
    """One of a kernel's."""

    name: str
    is_specialised: bool  # Whether Triton compiles anew when an integer becomes 1 or a multiple of 16.


def parameters(kernel: Any) -> list[Parameter]:
    return [Parameter(each.name, not each.do_not_specialize) for each in kernel.params]


class TmaEncoding(NamedTuple):
    """`function(address, *settings, shape, strides, 0)` makes the tensor map of one of a kernel's descriptors."""

    function: Callable[..., Any]
    settings: tuple[Any, ...]


class Launcher(NamedTuple):
    """`function(*grid, stream, *settings, arguments)` starts a compiled kernel, without calling any hook.

    The arguments are all of the kernel's, with an address for a tensor. For a descriptor they have its tensor map, its
    shape and its strides.
    """

    function: Callable[..., Any]
    settings: tuple[Any, ...]
    takes_a_list: bool  # If not, the arguments come one by one.
    encodings: Sequence[TmaEncoding] = ()


def launcher_of(compiled: Any) -> Launcher | None:
    """None where we do not know how Triton would start this kernel, or where it has more to do than that."""
    if compiled is None or not OLDEST_TRITON <= triton_version() <= NEWEST_TRITON:
        return None
    run, no_hooks = compiled.run, (None, None, None)
    if compiled.metadata.target.backend != "cuda":
        return Launcher(run, (compiled.function, compiled.packed_metadata, *no_hooks), takes_a_list=False)
    if run.global_scratch_size or run.profile_scratch_size or getattr(run, "gsan_enabled", False):
        return None
    in_c, encodings = run.launch, []
    if inspect.isfunction(in_c):  # Triton has wrapped it in Python code that encodes the descriptors.
        in_c = inspect.getclosurevars(in_c).nonlocals["launcher"]
        encodings = [_encoding(each) for each in compiled.metadata.tensordesc_meta or ()]
        if not encodings:
            return None
    first, no_scratch = (compiled.function, run.launch_cooperative_grid, run.launch_pdl), (None, None)
    if triton_version() == (3, 6):
        return Launcher(in_c, (*first, *no_scratch, compiled.packed_metadata, *no_hooks), False, encodings)
    signature = run.arg_annotations, run.kernel_signature
    return Launcher(in_c, (*first, compiled.packed_metadata, *no_hooks, *no_scratch, *signature), True, encodings)


def _encoding(metadata: dict[str, Any]) -> TmaEncoding:
    import triton
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    name = "fill_tma_descriptor" if triton_version() == (3, 6) else "fill_tma_descriptor_tiled"
    element = metadata["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[metadata["elem_type"]]
    function = getattr(triton.runtime.driver.active.utils, name)
    return TmaEncoding(function, (metadata["swizzle"], *element, metadata["block_size"]))


def ragged_view(heads: int, channels: int, head_stride: int, token_stride: int) -> tuple[list[int], list[int]]:
    """The shape and strides that Triton's `create_ragged_descriptor` gives [heads, tokens, channels]."""
    shape = [0x7FFF0000, 0x7FFF0000, heads, 2**30, channels]
    return shape, [2**34 - token_stride, token_stride, head_stride, token_stride, 1]


def gluon_copies() -> tuple[Any, Any, Any]:
    """Gluon's TMA load, TMA store and `cp.async`, which got new names after Triton 3.6."""
    from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

    return (
        getattr(tma, "async_load", None) or tma.async_copy_global_to_shared,
        getattr(tma, "async_store", None) or tma.async_copy_shared_to_global,
        getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared,
    )
