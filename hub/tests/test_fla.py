"""What kernel-builder's `ci-test` runs on each build. It points `LOCAL_KERNELS` at that build."""

import sys
from pathlib import Path

import kernels
import pytest
import torch

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

pytestmark = pytest.mark.kernels_ci


@pytest.fixture(scope="module")
def fla():
    general = tomllib.loads((Path(__file__).parents[1] / "build.toml").read_text(encoding="utf-8"))["general"]
    return kernels.get_kernel(general["hub"]["repo-id"], version=general["version"], trust_remote_code=True)


def test_each_query_reads_back_its_own_value_from_orthogonal_keys(fla):
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    keys = torch.eye(64, device=device).reshape(1, 64, 1, 64).bfloat16()
    values, ones = torch.randn_like(keys), torch.ones(1, 64, 1, device=device)
    torch.testing.assert_close(fla.chunk_gated_delta_rule(keys, keys, values, -ones, ones, scale=1.0)[0], values)


def test_every_op_agrees_with_plain_torch(fla):
    assert fla.self_test().passed
