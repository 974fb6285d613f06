"""Hooks for running the tests on a GPU in several processes."""

import hashlib
import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock


def compile_each_kernel_once():
    """Compiling takes most of a run, and without a lock the processes all start on the same kernels."""
    import triton

    compile_kernel, locks = triton.JITFunction._do_compile, Path(triton.knobs.cache.dir) / "locks"
    locks.mkdir(parents=True, exist_ok=True)

    def in_turn(self, key, *args, **kwargs):
        with FileLock(locks / hashlib.sha256(f"{self.cache_key}{key}".encode()).hexdigest()):
            return compile_kernel(self, key, *args, **kwargs)

    triton.JITFunction._do_compile = in_turn


def release_memory():
    """The float64 recurrence of a long sequence takes gigabytes, which the other processes may need next."""
    if torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


def stop_after_a_fault(item):
    """An illegal address fails every later call of the process. xdist replaces a worker that exits."""
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        pytest.exit(f"{item.nodeid} left the GPU unusable: {error}")
