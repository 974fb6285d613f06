"""A build, loaded through `kernels`, as users meet it."""

import os
import re
import subprocess
import sys

import kernels
import pytest
import tokenizers
import torch
import transformers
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


def test_the_fine_tuning_example_learns_and_saves_a_model_that_it_can_load(built, tmp_path):
    example, text = [ROOT / "examples" / "finetune.py", "--bundle", built], tmp_path / "text"
    text.write_text("a b c a b c\n\nb c a b\n\nc a b c a")
    output = run(*example, "--text", text, "--steps", 5, "--out", tmp_path / "model")
    before, after = map(float, re.search(r"from (\S+) to (\S+)\.", output).groups())
    assert "1 × chunk_gated_delta_rule" in output and after < before - 1

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: ord(word) for word in "abc"}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    assert "The loss went" in run(*example, "--text", text, "--steps", 1, "--model", tmp_path / "model")


@torch.no_grad()
def test_a_layer_mapping_loads_a_layer_from_the_build(built):
    norm = linear_block(build("qwen3_5")).norm
    x, gate = torch.randn(2, 5, 32, device=DEVICE)
    expected, repository = norm(x, gate), kernels.LocalLayerRepository(built, layer_name="FusedRMSNormGated")
    with kernels.use_kernel_mapping({"RMSNormGated": {DEVICE: repository}}, inherit_mapping=False):
        kernels.kernelize(norm, mode=kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE)
    assert norm.forward.__qualname__ == "FusedRMSNormGated.forward"
    assert relative_error(norm(x, gate), expected) < BOUND
