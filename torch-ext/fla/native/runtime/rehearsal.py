"""Compiling a call's kernels side by side.

A call would otherwise wait for each kernel's compilation before it came to the next. So its host code first runs in a
*rehearsal*, where a launch only hands its kernel to a thread. Triton spends most of its time outside Python. The
threads load nothing on the device: with that, runs under `compute-sanitizer` have hung.
"""

import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from . import launch

_MOST_THREADS = 8
_rehearsed: set[Hashable] = set()


def rehearse_once(key: Hashable, function: Callable[..., Any], *args: Any) -> None:
    """Compiles what `function(*args)` would launch. Only its kernels may write an input or read a value.

    A kernel that this misses, because the key or a launch resembles an earlier one, is compiled when it is launched.
    """
    if key in _rehearsed:
        return
    _rehearsed.add(key)
    compilations: dict[Hashable, Future[Any]] = {}
    # Triton's threads each save and restore the warning filters, which could leave them changed.
    with warnings.catch_warnings(), ThreadPoolExecutor(_MOST_THREADS) as pool:

        def hand_over(kernel: Any, device: torch.device, given: tuple[Any, ...], constants: dict[str, Any]) -> None:
            likeness = id(kernel), repr(constants), *(arg is None for arg in given)
            if likeness not in compilations:
                compilations[likeness] = pool.submit(launch.compile_only, kernel, device, given, constants)

        with launch.diverted(hand_over):
            function(*args)
        for compilation in compilations.values():
            compilation.result()
