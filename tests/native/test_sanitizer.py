"""Every kernel on ragged inputs, under compute-sanitizer's memcheck and racecheck.

Each test starts a copy of this file under the tool.
"""

import os
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch

if __name__ == "__main__":
    from support import cards
    from support.bundle import import_source_tree

    import_source_tree()
    cards.run_as(None)

from support.bundle import PACKAGE, ROOT
from support.every_kernel import SCENARIOS, scenario_for_this_card
from support.kernel_sets import is_gluon, launches


def findings(report):
    """How many there are, but for three kinds in Triton's own code.

    In a kernel with `warp_specialize`, one run of stores tells the other partitions which to run, and their arguments.
    They read those after a barrier of all threads: the first of them at the kernel's very start, or with Triton 3.9 all
    of them in the line of its `def`. Racecheck reports the reads all the same. Outside Gluon, Triton moves values
    within a warp through shared memory. ptxas drops the warp's barrier as needless, of which racecheck warns. And
    Triton 3.9 tries an attribute that older drivers refuse, and then does without it.
    """
    count = int(re.search(r"SUMMARY: (\d+) (errors?|hazards?)", report)[1])
    count -= len(re.findall(r"hit CUDA_ERROR_INVALID_VALUE .* call to cuFuncSetAttribute", report))
    races = [accesses(text) for text in re.findall(r"Error: Race reported between (.*(?:\n=+ +and .*)*)", report)]
    specialised = "fused_scan_sm90", "fused_summarise_sm90", "scan_sm90", "attend_sm90_wide"
    handovers = [
        write
        for reads, writes in races
        if any(read.kernel in specialised and read.offset < 0x800 for read in reads)
        for write in writes
    ]

    def is_handover(write):
        return any(write.kernel == known.kernel and abs(write.offset - known.offset) <= 0x80 for known in handovers)

    def is_in_def(read):
        sources = (path.read_text("utf-8").splitlines() for path in (PACKAGE / "native").rglob(read.file))
        start = f"def {read.kernel}("
        return read.kernel in specialised and any(
            line.startswith(start) for lines in sources for line in lines[read.line - 1 : read.line]
        )

    count -= sum(
        bool(reads) and (all(map(is_handover, writes)) or all(map(is_in_def, reads))) for reads, writes in races
    )
    warned = re.findall(r"Warning: Race reported between \w+ access at (\w+)", report)
    return count - sum(not is_gluon(name) for name in warned)


class Access(NamedTuple):
    kernel: str
    offset: int  # In the kernel's code.
    file: str
    line: int


def accesses(race):
    """Its reads and its writes."""
    found = {"Read": [], "Write": []}
    for kind, kernel, offset, file, line in re.findall(r"(\w+) access at (\w+)\+(\w+)(?: in (\S+):(\d+))?", race):
        found[kind].append(Access(kernel, int(offset, 16), file or "unknown", int(line or 0)))
    return found["Read"], found["Write"]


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


def test_only_the_handover_and_the_probe_of_triton_3_9_are_passed_over():
    source = (PACKAGE / "native/delta_rule/chunk/sm90/fused/kernel.py").read_text("utf-8")
    line = source[: source.index("def fused_scan_sm90(")].count("\n") + 1
    race = (
        "Error: Race reported between Read access at fused_scan_sm90+0x5ef0 in {}\n"
        "=========     and Write access at fused_scan_sm90+0xa00 in kernel.py:68 [1 hazards]\nSUMMARY: 1 hazard"
    )
    places = f"kernel.py:{line}", f"kernel.py:{line + 1}", f"tile.py:{line}"
    assert [findings(race.format(place)) for place in places] == [0, 1, 1]
    refusal = 'Program hit CUDA_ERROR_INVALID_VALUE (error 1) due to "x" on CUDA API call to {}.\nSUMMARY: 1 error'
    assert [findings(refusal.format(call)) for call in ("cuFuncSetAttribute", "cuLaunchKernelEx")] == [0, 1]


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
    command = ["compute-sanitizer", "--tool", tool, "--print-limit", "0"]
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
