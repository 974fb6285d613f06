"""`patch_fla` on real releases of flash-linear-attention, each in a process of its own, and where there is none."""

import os
import subprocess
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import fla_bundle
import pytest
from fla_bundle.native.integrations.upstream import redirect
from fla_bundle.native.runtime import compat
from support.targets import STACKS


@pytest.mark.parametrize("version", ["0.5.1", "0.5.2", "0.6.2"])
def test_an_installed_release_runs_on_our_ops(version):
    if not (STACKS / f"fla-{version}").is_dir():
        pytest.skip("that release is not installed; `make test` does that")
    if version.startswith("0.5.") and compat.triton_version() >= (3, 9):
        pytest.skip("that release cannot be imported with this Triton, which refuses one of its autotuners' keys")
    cases = Path(__file__).with_name("with_upstream.py")
    paths = [str(STACKS / f"fla-{version}"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", cases]
    done = subprocess.run(command, env=env | {"EXPECTED_FLA": version}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


def install(monkeypatch, **attributes):
    module = types.ModuleType("fla")
    vars(module).update(__spec__=ModuleSpec("fla", None), **attributes)
    monkeypatch.setitem(sys.modules, "fla", module)


@pytest.mark.parametrize("version", ["0.4.2", "0.7.0", "0.50.1", "1.5"])
def test_a_version_that_we_do_not_know_is_refused(version, monkeypatch):
    install(monkeypatch, __version__=version)
    with pytest.raises(RuntimeError, match=f"needs flash-linear-attention 0.5.x or 0.6.x, got {version}"):
        fla_bundle.patch_fla()


def test_it_says_when_there_is_nothing_to_switch(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ImportError, match="flash-linear-attention is not installed"):
        fla_bundle.patch_fla()


def test_a_function_with_a_closure_is_redirected_and_restored():
    factor = 2

    def scaled(x, offset=1, *, power=1):
        return (factor * x + offset) ** power

    scaled.mark, original = "kept", redirect.copy_of(scaled)
    undo = redirect.redirect(scaled, lambda *args, **kwargs: (args, kwargs))
    assert scaled(3, power=2) == ((3,), {"power": 2}) and original(3, power=2) == 49
    assert redirect.is_redirected(scaled)
    undo()
    assert scaled(3) == 7 and scaled.mark == "kept" and not redirect.is_redirected(scaled)
