"""Checking and timing one contender."""

import contextlib
import functools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from .cases import Clock, Trial

HOST_CALLS = 100  # few enough not to fill the device's queue


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """A backward pass runs in a thread of its own. In a virtual machine, waking an idle core for it and back can take a
    millisecond, which a model pays once for a step, but a row would pay for every call."""
    if not (torch.cuda.is_available() and hasattr(os, "sched_setaffinity")):
        yield
        return
    cores = os.sched_getaffinity(0)
    _give_every_thread({max(cores)})
    try:
        yield
    finally:
        _give_every_thread(cores)


def _give_every_thread(cores: set[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def _host_ms(run: Callable[[], Any], device: torch.device, calls: int) -> float:
    wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) * 1e3 / calls


def _wall_ms(run: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    wait(device)
    start = time.perf_counter()
    result = run()
    wait(device)
    return (time.perf_counter() - start) * 1e3, result


def _device_ms(run: Callable[[], Any], device: torch.device) -> float:
    if device.type != "cuda":
        return statistics.median(_host_ms(run, device, 1) for _ in range(3))
    from triton.testing import do_bench

    return float(do_bench(run, warmup=15, rep=80, return_mode="median"))


@functools.cache
def copy_rate(device: torch.device) -> float:
    """Bytes read and written in a millisecond by a large copy. Inside a graph a copy is slower."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**22, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _device_ms(lambda: target.copy_(source), device)


def _peak_mb(run: Callable[[], Any]) -> float:
    time.sleep(0.02)  # autograd's thread may still hold the last call's gradients
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def _verdict(trial: Trial, result: Any) -> dict[str, Any]:
    error = trial.error(result)
    return {"error": error if math.isfinite(error) else None, "right": bool(error <= trial.tolerance)}


def measure(trial: Trial, name: str, clock: Clock, device: torch.device) -> dict[str, Any]:
    """A contender's time, error and memory beyond its inputs. What is checked is what is timed: a call or a replay."""
    run, figures = trial.contenders[name], {}
    if clock == "cold":
        ms, result = _wall_ms(run, device)
        files = Path(os.environ["TRITON_CACHE_DIR"]).rglob("*")
        compilations = sum(file.suffix in (".cubin", ".hsaco") for file in files)
        return {"ms": ms, "compilations": compilations, **_verdict(trial, result)}

    run()
    if clock == "call" and device.type == "cuda":
        figures["peak_mb"] = _peak_mb(run)
    if clock == "graph" and device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = run()
        run = graph.replay
        trial.reset()
        run()
    else:
        trial.reset()
        result = run()
    figures.update(_verdict(trial, result))
    del result
    if clock == "host":
        ms = statistics.median(_host_ms(run, device, HOST_CALLS) for _ in range(9))
    elif clock == "wall":
        ms = statistics.median(_wall_ms(run, device)[0] for _ in range(3))
    else:
        ms = _device_ms(run, device)
    return {"ms": ms / trial.calls, **figures}
