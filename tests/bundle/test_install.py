"""pip installs: from a checkout that was never synced, a wheel, an sdist and a git URL."""

import os
import shutil

import pytest
from bundler.vendor.record import OURS
from support.bundle import PACKAGE
from support.workshop import Workshop, commit_all, copy_project, python, snapshot, write

PIP = ("-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")
THEIRS = {"fla/__init__.py": b"raise SystemExit('the installed fla was imported')"}


def install(source, site, *options, **run):
    write(site, THEIRS)
    python(*PIP, "install", "--no-user", "--no-compile", "--upgrade", "--target", site, *options, source, **run)
    files = snapshot(site)
    assert {path: data for path, data in files.items() if not path.startswith("fla_bundle")} == THEIRS
    return {path.removeprefix("fla_bundle/"): data for path, data in files.items() if path.startswith("fla_bundle/")}


def test_the_real_bundle_installs_from_a_fresh_checkout(tmp_path):
    root = tmp_path / "check out"
    copy_project(root)
    write(root / "torch-ext/fla", {p: data for p, data in snapshot(PACKAGE).items() if p.split("/")[0] in OURS})
    before = snapshot(root)
    assert install(".", tmp_path / "site", "--no-deps", cwd=root) == snapshot(PACKAGE)
    assert snapshot(root) == before
    shutil.rmtree(root)
    use = "import fla_bundle as f; print(f.ops.chunk_gla.__module__, f.modules.RMSNorm(8).weight.shape, f.__file__)"
    result = python("-c", use, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert result.stdout == f"fla_bundle.ops.gla.chunk torch.Size([8]) {tmp_path}/site/fla_bundle/__init__.py\n"


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_every_other_way_installs_the_same_files(tmp_path, kind):
    shop = Workshop(tmp_path)
    if kind == "git":
        commit_all(shop.root)
        source = f"git+{shop.root.as_uri()}"
    else:
        python("-m", "hatchling", "build", "--target", kind, cwd=shop.root, env=shop.env)
        (source,) = (shop.root / "dist").iterdir()
    shop.run("sync")
    if kind != "git":  # these carry upstream with them
        shutil.rmtree(shop.cache)
        shutil.rmtree(shop.index)
    assert install(source, tmp_path / "site", *OFFLINE, env=shop.env) == snapshot(shop.package)
    use = "import fla_bundle as f; print(f.ops.chunk_gla(4), f.__version__)"
    assert python("-c", use, cwd=tmp_path / "site").stdout == "8 9.0.0\n"


def test_a_build_that_cannot_vendor_says_why(tmp_path):
    shop = Workshop(tmp_path)
    shop.run("sync")
    write(shop.package, {"ops/mine.py": ""})
    build = ("-m", "hatchling", "build", "--target", "wheel")
    assert "--save-patch NAME:\n  ops/mine.py" in python(*build, status=1, cwd=shop.root, env=shop.env).stderr
    (shop.package / "ops/mine.py").rename(shop.package / "mine.py")
    assert "native/:\n  mine.py" in python(*build, status=1, cwd=shop.root, env=shop.env).stderr
    shutil.rmtree(shop.cache)
    shutil.rmtree(shop.index)
    assert "pip cannot download fla-core" in python(*build, status=1, cwd=shop.root, env=shop.env).stderr
