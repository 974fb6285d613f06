"""The real export, taken through what kernel-builder does to it. Nix itself cannot run here, so this is our model."""

import json
import os
import re
import sys
from pathlib import Path

from bundler.files import unix_text
from support.bundle import ROOT
from support.workshop import git, python, snapshot, write

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

OPS = """
def add_op_namespace_prefix(name):
    return "_fla_cpu_{revision}::" + name
"""


def build_like_the_builder(export, out):
    """It sees the last commit, keeps the extensions in `pyext`, and adds `_ops.py` and the metadata."""
    revision = git(export, "rev-parse", "--short", "HEAD")
    git(export, "clone", "--quiet", ".", out / "source")
    files = snapshot(out / "source")
    manifest = tomllib.loads(files["build.toml"].decode())
    general, extensions = manifest["general"], tuple(f".{each}" for each in manifest["torch-noarch"]["pyext"])
    package = {
        path.removeprefix("torch-ext/fla/"): data
        for path, data in files.items()
        if path.startswith("torch-ext/fla/") and path.endswith(extensions)
    }
    assert "_ops.py" not in package and not any(path.startswith("fla/") for path in package), "the builder would stop"
    metadata = {key: general[key] for key in ("name", "version", "license", "python-depends", "upstream")}
    metadata |= {"id": f"_fla_cpu_{revision}", "backend": {"type": "cpu"}}
    made = {"_ops.py": OPS.format(revision=revision), "metadata.json": json.dumps(metadata)}
    write(out / "source" / "build" / "torch-cpu", package | made)
    return files, package


def test_the_export_builds_loads_and_passes_its_own_tests_and_benchmark(tmp_path):
    python(ROOT / "scripts/export.py", tmp_path / "export")
    files, package = build_like_the_builder(tmp_path / "export", tmp_path)
    assert package["LICENSE.txt"] == unix_text((ROOT / "LICENSE").read_bytes())
    assert b"Songlin Yang" in package["UPSTREAM_LICENSE.txt"] and json.loads(package["UPSTREAM.json"])["sha256"]
    assert files["CARD.md"].startswith(b"---\nlibrary_name: kernels")
    assert not re.search(rb"{[{%#]", files["CARD.md"]), "the builder reads the card as a template"

    source = tmp_path / "source"
    env = {**os.environ, "TRITON_INTERPRET": "0", "HF_HUB_OFFLINE": "1", "LOCAL_KERNELS": f"org/fla={source / 'build'}"}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    assert "2 passed" in python("-m", "pytest", "tests", "-m", "kernels_ci", cwd=source, env=env).stdout
    command = Path(sys.executable).with_name("kernels"), "benchmark", source, "--iterations", "1", "--warmup", "0"
    output = python(*command, cwd=tmp_path, env=env).output
    assert "gdn" in output and "kda" in output
