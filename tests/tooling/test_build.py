"""scripts/build.py and scripts/export.py."""

import codecs
import json
import shutil
import subprocess

import pytest
from kernels._rust import Build, Metadata
from support.bundle import ROOT
from support.workshop import git, snapshot, write


def metadata(shop, backend="cpu"):
    return json.loads((shop.root / f"build/torch-{backend}/metadata.json").read_text())


def test_kernels_accepts_our_manifest():
    assert {str(backend) for backend in Build.open(ROOT).general.backends} == {"cuda", "xpu", "rocm", "metal", "cpu"}


def test_a_build_is_reproducible_and_its_id_follows_its_contents(synced):
    synced.run("build")
    first, ids = snapshot(synced.root / "build"), {metadata(synced, b)["id"] for b in ("cpu", "cuda", "rocm", "xpu")}
    for name in ("build.toml", "LICENSE", "flake.nix", "torch-ext/fla/layers.py"):
        write(synced.root, {name: codecs.BOM_UTF8 + (synced.root / name).read_bytes().replace(b"\n", b"\r\n")})
    write(synced.package, {"__pycache__/x.pyc": "", "native/.double.py.swp": ""})
    synced.run("build", "--out", synced.folder / "else where")
    assert snapshot(synced.folder / "else where") == first
    synced.run("export", synced.folder / "export")
    assert not any(b"\r" in data for data in snapshot(synced.folder / "export").values())

    synced.edit("torch-ext/fla/native/double.py", r"\*", "+")
    synced.run("build")
    ids.add(metadata(synced)["id"])
    synced.set_version(2)
    synced.run("build")
    assert len(ids | {metadata(synced)["id"]}) == 6


def test_a_build_replaces_only_builds(synced):
    synced.run("build")
    write(synced.root, {"build/notes.txt": "", "build/torch-cpu/stale.py": "", "other/torch-cpu/precious": ""})
    synced.edit("build.toml", "backends = .*", 'backends = ["cpu"]')
    synced.run("build")
    assert {path.name for path in (synced.root / "build").iterdir()} == {"notes.txt", "torch-cpu"}
    assert not (synced.root / "build/torch-cpu/stale.py").exists()
    synced.refuses("build", "--out", "other", saying="torch-cpu exists and is not a build")
    synced.refuses("build", "--out", "torch-ext/fla/out", saying="inside the package")
    synced.refuses("build", "--out", "build.toml", saying="cannot write to build.toml")
    (synced.root / "loop").symlink_to("loop")
    synced.refuses("build", "--out", "loop", saying="cannot write to loop")
    write(synced.package, {"native/unused.py": "def f(:"})
    synced.refuses("build", saying="unused.py:1: does not parse")


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ('"xpu"', '"npu"', "`general.backends` no. 2 should be 'cann', 'cpu', .* or 'xpu', got 'npu'"),
        ('"xpu"', '"cpu"', "`general.backends` should name nothing twice"),
        ("backends = .*", "backends = []", "`general.backends` .*should have at least 1 item"),
        ("version = 1", 'version = "1"', "`general.version` should be a valid integer, got '1'"),
        ("version = 1", "version = true", "`general.version` should be a valid integer"),
        ("version = 1", "version = 0", "`general.version` should be greater than 0"),
        ("version = 1", "verison = 1", "`general.version` is missing; `general.verison` is an unknown key"),
        ('name = "fla"', 'name = "../Fla"', "`general.name` should be lower-case"),
        ('"MIT"', '"MIT."', "`general.license` should be an SPDX expression"),
        ("edition = 6", "edition = 4", "`general.edition` should be 5 or 6"),
        ("repo-id = .*", 'repo-id = "fla"', "`general.hub.repo-id` should be of the form org/name"),
        (r"(?s)\[torch-noarch\].*", "", "`torch-noarch` is missing"),
        (r"\[general\]", "[general", "is not valid TOML.*line 1"),
    ],
)
def test_a_malformed_manifest(shop, pattern, replacement, message):
    shop.edit("build.toml", pattern, replacement)
    shop.refuses("build", saying=f"build.toml.*{message}")


def test_every_key_that_kernels_takes_is_taken(synced):
    general = 'source = "https://example.org/a.git"\nbuild-layout = "zip"\nkernel-depends = []\n'
    tables = "".join(f"[general.{name}]\npython-depends = []\n" for name in ("cuda", "neuron", "tpu", "xpu"))
    synced.edit("build.toml", r"\[general.hub\]", f'{general}{tables}[general.hub]\nbranch = "next"')
    synced.edit("build.toml", r"\Z", 'cuda_capabilities = ["9.0"]\nrocm_archs = ["gfx942"]\n')
    synced.edit("build.toml", '"cpu"', '"cpu", "cann", "neuron", "tpu"')
    assert len(Build.open(synced.root).general.backends) == 8
    synced.run("build")
    found = Metadata.read_from_file(synced.root / "build/torch-tpu/metadata.json")
    assert (found.upstream.rpartition("/")[2], found.source) == ("flash-linear-attention", "https://example.org/a.git")


def test_a_file_that_git_hides_is_not_shipped(synced):
    write(synced.package, {"layers.py.bak": "", "notes/todo.txt": ""})
    for command in (["build"], ["export", synced.folder / "out"]):
        synced.refuses(*command, saying="neither ours nor generated.*\n  layers.py.bak\n  notes\n")


def test_a_build_needs_a_sync(shop):
    shop.refuses("build", saying="run scripts/sync.py")


def test_an_export_stands_alone_and_replaces_only_an_export(synced):
    out = synced.folder / "ex port"
    synced.run("export", out)
    write(out, {"torch-ext/fla/stale.py": "", "flake.lock": "{}"})
    synced.run("export", out)
    assert snapshot(out / "torch-ext/fla").keys() == snapshot(synced.package).keys() - {
        "UPSTREAM_LICENSE",
        "_ops.py",
    } | {
        "LICENSE.txt",
        "UPSTREAM_LICENSE.txt",
    }
    assert git(out, "status", "--porcelain") == "" and git(out, "rev-list", "--count", "HEAD") == "2"
    assert (out / "flake.nix").exists() and (out / "flake.lock").exists() and not (out / ".gitignore").exists()
    assert len(Build.open(out).general.backends) == 5
    synced.refuses("export", ".", saying="not an earlier export")


def test_an_export_neither_replaces_nor_commits_what_a_maintainer_added(synced):
    out = write(synced.folder / "out", {".fla-export": "Written by version 1", "build.toml": "", "tests/mine.py": ""})
    synced.refuses("export", out, saying="has files that no export wrote: tests")
    (out / "tests").rename(out / "mine")
    git(out, "init")
    git(out, "add", "mine")
    for _ in range(2):
        synced.run("export", out)
    assert git(out, "status", "--porcelain") == "A  mine/mine.py" and git(out, "rev-list", "--count", "HEAD") == "1"


@pytest.mark.skipif(not shutil.which("nix-instantiate"), reason="needs Nix")
def test_the_exported_flake_hands_its_generated_files_to_kernel_builder(synced):
    out = synced.folder / "export"
    synced.run("export", out)
    expression = """
      let
        flake = import ./flake.nix;
        stub.lib.genKernelFlakeOutputs = { self, path }: {
          inherit self;
          name = (builtins.fromTOML (builtins.readFile (path + "/build.toml"))).general.name;
          vendored = builtins.pathExists (path + "/torch-ext/fla/ops/gla/chunk.py");
        };
      in flake.outputs { self = "self"; kernel-builder = stub; } // { inherit (flake.inputs.kernel-builder) url; }
    """
    command = ["nix-instantiate", "--store", "dummy://", "--eval", "--strict", "--json", "--expr", expression]
    result = json.loads(subprocess.run(command, cwd=out, check=True, capture_output=True).stdout)
    assert result == {"self": "self", "name": "fla", "vendored": True, "url": "github:huggingface/kernels"}
