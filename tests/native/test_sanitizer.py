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

    In a kernel with `warp_specialize`, one run of stores tells the other partitions which to run, and their arguments.
    They read those after a barrier of all threads, the first of them at the kernel's very start. Racecheck reports the
    reads all the same. And outside Gluon, Triton moves values within a warp through shared memory. ptxas drops the
    warp's barrier as needless, of which racecheck warns.
    """
    count = int(re.search(r"SUMMARY: (\d+) (errors?|hazards?)", report)[1])
    races = [accesses(text) for text in re.findall(r"Error: Race reported between (.*(?:\n=+ +and .*)*)", report)]
    specialised = "fused_scan_sm90", "fused_summarise_sm90", "scan_sm90", "attend_sm90_wide"
    handovers = [
        write
        for reads, writes in races
        if any(name in specialised and offset < 0x800 for name, offset in reads)
        for write in writes
    ]

    def is_handover(name, offset):
        return any(name == own and abs(offset - known) <= 0x80 for own, known in handovers)

    count -= sum(bool(reads) and all(is_handover(*write) for write in writes) for reads, writes in races)
    warned = re.findall(r"Warning: Race reported between \w+ access at (\w+)", report)
    return count - sum(not is_gluon(name) for name in warned)


def accesses(race):
    """Its reads and its writes, each as a kernel's name and an offset in its code."""
    found = re.findall(r"(Read|Write) access at (\w+)\+(0x[0-9a-f]+)", race)
    return [[(name, int(offset, 16)) for kind, name, offset in found if kind == own] for own in ("Read", "Write")]


@pytest.mark.parametrize(
    ("kernel", "races", "count"),
    [
        ("fused_scan_sm90", ["Error Read e0 Write 5040"], 0),
        ("fused_scan_sm90", ["Error Read e0 Write 5040", "Error Write 5050 Read 3340"], 0),
        ("fused_scan_sm90", ["Error Read e0 Write 5040", "Error Read 3340 Write 5050 Write 6000"], 1),
        ("fused_scan_sm90", ["Error Read 8130 Write 5040"], 1),
        ("fused_scan_sm90", ["Error Write e0 Write 5040"], 1),
        ("scan", ["Error Read e0 Write 5040"], 1),
        ("scan", ["Warning Write 13f0 Read 1400"], 0),
        ("fused_scan_sm90", ["Warning Write 13f0 Read 1400"], 1),
    ],
)
def test_only_tritons_own_code_is_passed_over(kernel, races, count):
    report = ""
    for severity, *words in map(str.split, races):
        sides = [f"{kind} access at {kernel}+0x{offset}" for kind, offset in zip(words[::2], words[1::2], strict=True)]
        report += f"=== {severity}: Race reported between " + "\n===     and ".join(sides) + "\n=== \n"
    assert findings(f"{report}RACECHECK SUMMARY: {len(races)} hazards displayed") == count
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
    env["FLA_LAUNCH_SHORTCUTS"] = "0"  # The tool sometimes hangs while kernels compile in threads.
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
