"""Compiling a call's kernels side by side.

A call would otherwise wait for each kernel's compilation before it came to the next. So its host code first runs in a
*rehearsal*, where a launch only hands its kernel to a thread. Triton spends most of its time outside Python.

Under `compute-sanitizer` a process with these threads sometimes hangs, so FLA_LAUNCH_SHORTCUTS=0 turns them off.
"""

import os
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

import torch

from . import launch

_MOST_THREADS = 8
_rehearsed: set[Hashable] = set()


def rehearse_once(key: Hashable, function: Callable[..., Any], *args: Any) -> None:
    """Compiles what `function(*args)` would launch. Only its kernels may write an input or read a value.

    A kernel that this misses, because the key or a launch resembles an earlier one, is compiled when it is launched.
    """
    if key in _rehearsed or os.environ.get("FLA_LAUNCH_SHORTCUTS") == "0":
        return
    _rehearsed.add(key)
    seen: set[Hashable] = set()
    devices: dict[Future[Any], torch.device] = {}
    # Triton's threads each save and restore the warning filters, which could leave them changed.
    with warnings.catch_warnings(), ThreadPoolExecutor(_MOST_THREADS) as pool:

        def hand_over(kernel: Any, device: torch.device, given: tuple[Any, ...], constants: dict[str, Any]) -> None:
            likeness = id(kernel), repr(constants), *(arg is None for arg in given)
            if likeness not in seen:
                seen.add(likeness)
                devices[pool.submit(launch.compile_only, kernel, device, given, constants)] = device

        with launch.diverted(hand_over):
            function(*args)
        for compilation in as_completed(devices):
            launch.load(compilation.result(), devices[compilation])
