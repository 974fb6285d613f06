"""The demo and the context-parallel example run on a real build, as their pages say."""

import os
import subprocess
import sys

import fla_bundle
import pytest
from support.bundle import ROOT


def python(*args):
    env = {**os.environ, "TRITON_INTERPRET": "0", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples") / "a build"
    python(ROOT / "scripts" / "build.py", "--out", folder)
    return folder


def test_the_demo_runs_every_op(build):
    listed = {line.split()[0] for line in python(ROOT / "examples" / "demo.py", build).splitlines() if " ms" in line}
    assert listed == {name for name in fla_bundle.__all__ if "_" in name.strip("_")} - {
        "build_cp_context",
        "patch_fla",
        "self_test",
    }


def test_context_parallel_under_torchrun(build):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    output = python(*torchrun, ROOT / "examples" / "context_parallel.py", build, "--layout", "zigzag")
    losses = [float(line.split()[3]) for line in output.splitlines() if line.startswith("step")]
    assert "of a single device's" in output and losses[-1] < 0.9 * losses[0]


def test_the_serving_loop_gives_a_request_what_it_would_get_alone(build):
    words = python(ROOT / "examples" / "serving.py", build).split()
    assert words[2] == "152" and float(words[6]) < 8e-3
