"""The real bundle, built and loaded as users load it."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from bundler.manifest import load_manifest
from bundler.project import Project
from bundler.publish import prepare
from support.bundle import ROOT
from support.mock_hub import MockHub
from support.workshop import OLD_STACK, python, write

LOAD = """
import json, sys, time, torch, kernels

before, start = set(sys.modules), time.process_time()
fla = kernels.get_local_kernel(__import__("pathlib").Path(sys.argv[1]))
seconds, loaded = time.process_time() - start, set(sys.modules) - before
print(json.dumps({"seconds": seconds, "loaded": [name.removeprefix(fla.__name__) for name in loaded]}))
"""
FROM_THE_HUB = """
import sys, torch, kernels
from importlib.metadata import version

fla = kernels.get_kernel("org/fla", version=int(sys.argv[1]))
q = torch.eye(16).reshape(1, 16, 1, 16)
out, _ = fla.chunk_gated_delta_rule(q, q, 3 * q, torch.zeros(1, 16, 1), torch.ones(1, 16, 1), scale=1.0)
torch.testing.assert_close(out, 3 * q)  # orthogonal keys: each query reads back its own value

import importlib, triton
from triton.backends.compiler import GPUTarget

kernel = importlib.import_module(f"{fla.__name__}.native.conv.kernels.numbering").number_tokens
assert ".zip" in kernel.fn.__code__.co_filename
source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, ["*i32", "*i32", "i32", "i32"], strict=True)))
assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
hopper = importlib.import_module(f"{fla.__name__}.native.delta_rule.chunk.sm90.launchers")
assert "def fused_scan_sm90(" in hopper.fused_scan_sm90.src
assert callable(fla.ops.chunk_gla)
print(version("kernels"), fla.__version__)
"""
WITHOUT_TRITON = """
import pathlib, sys
from unittest import mock

sys.modules["triton"] = None
import kernels, torch

with mock.patch("torch.backends.mps.is_available", return_value=True):
    fla = kernels.get_local_kernel(pathlib.Path(sys.argv[1]))
assert "metal" in fla.__name__ and hasattr(fla, "ops")
exec(f"from {fla.__name__} import *")
assert rms_norm_gated(torch.ones(4), torch.zeros(4), torch.ones(4), activation="sigmoid", eps=0).tolist() == [0.5] * 4
try:
    ops.chunk_gla
except ImportError as error:
    print(error)
"""
TWO_COPIES = """
import importlib.util, pathlib, pkgutil, sys, torch

def load(name):
    spec = importlib.util.spec_from_file_location(name, pathlib.Path(sys.argv[1], "__init__.py"))
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]

import fla  # stands for a pip-installed one
one, two = load("one"), load("two")
others = {name for name in sys.modules if name.split(".")[0] in ("fla", "two")}
for family in pkgutil.iter_modules(one.ops.__path__):
    assert getattr(one.ops, family.name).__name__ == f"one.ops.{family.name}"
assert all(callable(getattr(part, name)) for part in (one.ops, one.modules) for name in part.__all__)
assert not hasattr(one.ops, "nonexistent") and not hasattr(one, "nonexistent")

# Every backend of ttt was dropped, so its dispatcher must call the plain function.
assert sys.modules["one.backends"].dispatch("ttt")(lambda: "plain")() == "plain"
utils = sys.modules["one.utils"]
cached, x = utils.tensor_cache(lambda x: x + 1), torch.ones(1)
assert cached(x) is cached(x)
utils.FLA_DISABLE_TENSOR_CACHE = True  # read through sys.modules, by a name built in a string
assert cached(x) is not cached(x)
assert (utils.IS_NPU, type(utils.IS_AMD), type(utils.IS_INTEL)) == (False, bool, bool)
assert others == {name for name in sys.modules if name.split(".")[0] in ("fla", "two")}
print("separate")
"""


def test_loading_is_quick_and_imports_neither_upstream_nor_triton(build):
    report = json.loads(python("-c", LOAD, build).stdout)
    assert report["seconds"] < 1
    assert ".native" in report["loaded"]
    heavy = (".ops", ".modules", ".utils", ".backends", "triton", "transformers")
    assert not [name for name in report["loaded"] if name.startswith(heavy)]


@pytest.fixture(scope="module")
def published():
    project = Project()
    return prepare(project, load_manifest(project.manifest), "org/fla")[1]


@pytest.mark.parametrize("client", ["0.19.3", "0.16.2"])
def test_get_kernel_from_a_hub_takes_few_requests_and_triton_finds_its_source(published, tmp_path, client):
    if client == "0.16.2" and not OLD_STACK.is_dir():
        pytest.skip("needs the old stack, which `make test` installs")
    hub, version, requests = MockHub(), load_manifest(ROOT / "build.toml").version, []
    try:
        hub.put("org/fla", f"v{version}", published)
        hub.before = lambda method, path: requests.append(path)
        env = hub.environment(tmp_path) | ({"PYTHONPATH": str(OLD_STACK)} if client == "0.16.2" else {})
        env.pop("TRITON_INTERPRET", None)
        upstream = json.loads(published["build/torch-cpu/UPSTREAM.json"])["version"]
        assert python("-c", FROM_THE_HUB, version, env=env).stdout == f"{client} {upstream}\n"
        print(len(requests), "requests")
        assert 0 < len(requests) < 40
    finally:
        hub.stop()


def test_apple_silicon_has_a_variant_and_every_name_can_be_read_without_triton(build):
    assert python("-c", WITHOUT_TRITON, build).stdout.endswith("pip install triton\n")


def test_every_submodule_imports_beside_a_decoy(build):
    report = json.loads(python(ROOT / "tests/support/import_everything.py", build / "torch-cpu").stdout)
    assert report["failed"] == {} and report["imported"] > 400


def test_every_op_is_reachable_and_no_other_copy_is_touched(build, tmp_path):
    write(tmp_path, {f"fla/{name}.py": "" for name in ("__init__", "utils", "ops/__init__", "ops/ttt/backends")})
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert python("-c", TWO_COPIES, build / "torch-cpu", env=env).stdout == "separate\n"


@pytest.mark.parametrize("is_zipped", [False, True])
def test_the_digest_covers_every_file(build, published, tmp_path, is_zipped):
    from kernels._rust import Digest, DigestAlgorithm, DigestValidationError, Metadata

    source = write(tmp_path, published) / "build" if is_zipped else build
    variant = shutil.copytree(source / "torch-cuda", tmp_path / "variant")
    expected = Metadata.read_from_file(variant / "metadata.json").digest
    expected.validate(Digest.hash_variant(DigestAlgorithm.SHA256, variant))
    write(variant, {"layers.py": ""})
    with pytest.raises(DigestValidationError, match=r"layers\.py"):
        expected.validate(Digest.hash_variant(DigestAlgorithm.SHA256, variant))


def test_kernels_describes_the_api(build):
    text = python(Path(sys.executable).with_name("kernels"), "describe-api", build).stdout
    assert "mla_decode_fwd" in text and "FusedRMSNormGated  has_backward=True  can_torch_compile=True" in text
