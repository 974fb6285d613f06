"""A build, loaded through `kernels`, as users meet it."""

import os
import re
import subprocess
import sys

import kernels
import pytest
import torch
from support.bundle import ROOT
from support.layer_ops import DEVICE, relative_error
from support.models import BOUND, build, linear_block


def run(*command):
    env = {**os.environ, "TRITON_INTERPRET": "0", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, *map(str, command)], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built") / "build"
    run(ROOT / "scripts" / "build.py", "--out", folder)
    return folder


def test_the_example_switches_a_model_and_agrees_with_transformers(built):
    output = run(ROOT / "examples" / "transformers_model.py", "--bundle", built)
    assert "3 × chunk_kimi_delta_attention" in output and "1 × KimiLinearAttention" in output
    assert float(re.search(r"error (\S+)", output)[1]) < BOUND
    theirs, ours = re.findall(r"generates +(\[.+\])", output)
    assert ours == theirs


@torch.no_grad()
def test_a_layer_mapping_loads_a_layer_from_the_build(built):
    norm = linear_block(build("qwen3_5")).norm
    x, gate = torch.randn(2, 5, 32, device=DEVICE)
    expected, repository = norm(x, gate), kernels.LocalLayerRepository(built, layer_name="FusedRMSNormGated")
    with kernels.use_kernel_mapping({"RMSNormGated": {DEVICE: repository}}, inherit_mapping=False):
        kernels.kernelize(norm, mode=kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE)
    assert norm.forward.__qualname__ == "FusedRMSNormGated.forward"
    assert relative_error(norm(x, gate), expected) < BOUND
