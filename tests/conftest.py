"""Tests run on the GPU where there is one. Elsewhere the same kernels run in Triton's interpreter."""

import os

import pytest
import torch
from support.bundle import import_source_tree

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)
import_source_tree()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
