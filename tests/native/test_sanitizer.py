"""Every kernel on ragged inputs, under compute-sanitizer's memcheck and racecheck.

Each test starts a copy of this file under the tool.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

if __name__ == "__main__":
    from support import cards
    from support.bundle import import_source_tree

    import_source_tree()
    cards.run_as(None)

from support.bundle import ROOT
from support.every_kernel import SCENARIOS, scenario_for_this_card
from support.kernel_sets import is_gluon, launches


def findings(report):
    """How many there are, but for two kinds in code that Triton writes itself.

    A kernel with a `warp_specialize` partition starts by reading which partition to run, and its arguments, after a
    barrier of all threads. Racecheck reports those reads all the same. And outside Gluon, Triton moves values within a
    warp through shared memory. ptxas drops the warp's barrier as needless, of which racecheck warns.
    """
    count = int(re.search(r"SUMMARY: (\d+) (errors?|hazards?)", report)[1])
    specialised = "fused_scan_sm90|fused_summarise_sm90|scan_sm90|attend_sm90_wide"
    reads = re.findall(rf"Race reported between Read access at (?:{specialised})\+(0x[0-9a-f]+)", report)
    warned = re.findall(r"Warning: Race reported between \w+ access at (\w+)", report)
    return count - sum(int(offset, 16) < 0x800 for offset in reads) - sum(not is_gluon(name) for name in warned)


@pytest.mark.parametrize(
    ("severity", "access", "place", "count"),
    [
        ("Error", "Read", "fused_scan_sm90+0xe0", 0),
        ("Error", "Read", "fused_scan_sm90+0x8130", 1),
        ("Error", "Write", "fused_scan_sm90+0xe0", 1),
        ("Error", "Read", "scan+0xe0", 1),
        ("Warning", "Write", "scan+0x13f0", 0),
        ("Warning", "Write", "fused_scan_sm90+0x13f0", 1),
    ],
)
def test_only_tritons_own_code_is_passed_over(severity, access, place, count):
    report = f"{severity}: Race reported between {access} access at {place}\nRACECHECK SUMMARY: 1 hazard displayed"
    assert findings(report) == count
    assert findings("ERROR SUMMARY: 1 error") == 1


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_sanitizer_finds_nothing(scenario, tool):
    kernels = scenario_for_this_card(scenario).kernels.split()
    assert "every kernel was launched" in sanitized(tool, kernels, __file__, scenario)


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("tests", ["chunked", "decoding or convolution or spare", "draft or query", "bad_page"])
def test_no_bad_index_leads_outside_a_tensor(tests):
    kernels = {name for scenario in SCENARIOS.values() for name in scenario.kernels.split()}
    file = ROOT / "tests" / "native" / "test_bad_indices.py"
    assert " passed" in sanitized("memcheck", kernels, "-m", "pytest", "-q", file, "-k", f"({tests}) and not torch")


def sanitized(tool, kernels, *arguments):
    """The output of Python with these arguments, in which the tool has found nothing."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    command = ["compute-sanitizer", "--tool", tool, "--print-limit", "0" if tool == "racecheck" else "8"]
    command += [argument for name in kernels for argument in ("--kernel-name", f"kne={name}")]
    # Without the allocator's cache, each tensor has bounds of its own.
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run([*command, sys.executable, *arguments], env=env, capture_output=True, text=True)
    print(done.stdout[-6000:], done.stderr[-2000:])
    assert done.returncode == 0
    assert not findings(done.stdout)
    return done.stdout


if __name__ == "__main__":
    run, backend, kernels, _ = SCENARIOS[sys.argv[1]]
    with launches() as ran:
        run(backend)
    torch.cuda.synchronize()
    assert set(ran) == set(kernels.split()), set(ran)
    print("every kernel was launched")
