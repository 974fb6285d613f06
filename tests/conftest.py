"""Tests run on the GPU where there is one. Elsewhere the same kernels run in Triton's interpreter."""

import importlib
import os

import pytest
import torch
from support import gpu, interpreter
from support.bundle import import_source_tree

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    interpreter.patch_once_for_each_launch()
elif "PYTEST_XDIST_WORKER" in os.environ:
    gpu.compile_each_kernel_once()
torch.set_num_threads(1)
import_source_tree()


@pytest.fixture(autouse=True)
def nothing_to_replay():
    """A recording would outlive what an earlier test patched."""
    importlib.import_module("fla_bundle.native.replay")._replays.clear()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    if torch.cuda.is_initialized():
        gpu.stop_after_a_fault(item)
        gpu.release_memory()
