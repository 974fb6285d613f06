"""The same tests on transformers 5.17 and kernels 0.16, which `make` installs beside the current ones."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

OLD_STACK = Path(sys.prefix) / "stacks" / "old"
HERE = Path(__file__).parent


@pytest.mark.skipif(not OLD_STACK.is_dir(), reason="the old stack is not installed")
def test_models_pass_on_the_old_stack():
    # The kernels see nothing new there, so the slow runs in the interpreter are left out, as are the other slow ones
    # that a whole model's tests cover.
    arguments = [
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "-k",
        "not triton and not old_stack and not patch_fla "
        "and not sharded and not fine_tuning and not the_block_compiles and not whole_model_compiles",
        str(HERE),
    ]
    program = (
        "import sys, pytest, importlib.metadata as m; "
        "assert (m.version('transformers'), m.version('kernels')) == ('5.17.0', '0.16.2'); "
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    env = {**os.environ, "PYTHONPATH": str(OLD_STACK), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([sys.executable, "-c", program, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
