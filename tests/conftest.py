"""Tests run on the GPU where there is one. Elsewhere the same kernels run in Triton's interpreter."""

import gc
import importlib
import os

import pytest
import torch
from support import cards, gpu
from support.bundle import import_source_tree

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
elif "PYTEST_XDIST_WORKER" in os.environ:
    gpu.compile_each_kernel_once()
# The workers inherit these. NumPy's idle threads would otherwise spin on the other workers' cores.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
torch.set_num_threads(1)
import_source_tree()


@pytest.fixture(autouse=True)
def nothing_to_replay():
    """A recording would outlive what an earlier test patched."""
    importlib.import_module("fla_bundle.native.runtime.replay").programs.clear()


def pytest_addoption(parser):
    parser.addoption("--run-as", choices=list(cards.SHARED_KIB), help="on a Hopper card, run this card's code")


def pytest_configure(config):
    try:
        cards.run_as(config.getoption("--run-as"))
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would go through all of torch and transformers.


def pytest_runtest_setup(item):
    importlib.import_module("support.gluon_model").is_allowed = bool(item.get_closest_marker("gluon_model"))
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    if torch.cuda.is_initialized():
        gpu.stop_after_a_fault(item)
        gpu.release_memory()
