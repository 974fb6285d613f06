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
    from support.bundle import import_source_tree

    import_source_tree()

import fla_bundle as fla
from fla_bundle.native import launch
from support import mla
from support.bundle import PACKAGE, ROOT
from support.delta_rule import BARE, CHUNK, FUSED, RECURRENT, UPDATE, make, on, results

RAGGED = [65, 0, 7, 300]
LATENT_CASES = [
    mla.Case((0, 1, 65, 3000)),
    mla.Case((260, 2, 700), queries=(4, 8, 3), page_size=16),
    *(mla.Case((0, 450), heads=heads, splits=1) for heads in (16, 32, 64)),  # long enough to go round the ring
]


def portable(kind):
    op = on("triton", CHUNK[kind])
    results(op, make(kind, [2050, 0, 1, 70], **FUSED), gradients=True)
    results(op, make(kind, 70, **BARE), gradients=True)
    if kind == "gdn":
        results(op, make(kind, 70, dtype=torch.float16), gradients=True)


def hopper():
    for kind, heads in ("gdn", (12, 24)), ("kda", (16, 16)):
        results(on("gluon", CHUNK[kind]), make(kind, RAGGED, heads=heads, **FUSED), gradients=True)
    results(on("gluon", CHUNK["gdn"]), make("gdn", [2050, 0, 1, 70], **FUSED), gradients=True)
    results(on("gluon", CHUNK["gdn"]), make("gdn", 300, heads=(12, 24), sizes=(96, 72)), gradients=True)


def decoding():
    for kind in RECURRENT:
        x = make(kind, [3, 0, 1], **FUSED)
        RECURRENT[kind](**x)
        RECURRENT[kind](**x | {"initial_state": None})
        del x["output_final_state"]
        UPDATE[kind](state=x.pop("initial_state"), state_indices=torch.tensor([2, 7, -1], device="cuda"), **x)
    for backend in "triton", "gluon":
        for case in LATENT_CASES:
            inputs = mla.make_inputs(case, torch.bfloat16, "cuda")
            for cache in inputs["kv_buffer"], inputs["kv_buffer"].to(torch.float8_e4m3fn):
                fla.mla_decode_fwd(**inputs | {"kv_buffer": cache}, backend=backend)


def layers():
    def leaf(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    bounds, weight = torch.tensor([0, 2, 2, 70, 131], device="cuda"), leaf(200, 4)
    fla.causal_conv1d_fn(leaf(1, 200, 131), weight, leaf(200), "silu", cu_seqlens=bounds).sum().backward()
    fla.causal_conv1d_fn(leaf(3, 37, 200).mT, weight, initial_state=leaf(3, 200, 3)).sum().backward()
    fla.rms_norm_gated(leaf(131, 100), leaf(131, 100), leaf(100)).sum().backward()
    with torch.no_grad():
        fla.causal_conv1d_update(leaf(3, 200, 2), leaf(3, 200, 4), weight, None, "silu")


CHUNKED = "cut clear summarise chain scan gradients"
SCENARIOS = {
    "gdn": (lambda: portable("gdn"), f"{CHUNKED} prepare_gdn prepare_gdn_in_a_warp normalise multiply"),
    "kda": (lambda: portable("kda"), f"{CHUNKED} prepare_kda fill_levels"),
    "hopper": (
        hopper,
        "cut clear summarise chain scan prepare_gdn_in_a_warp summarise_sm90 scan_sm90 gdn_scan_sm90 "
        "gdn_gradients_sm90 prepare_kda_sm90 kda_gradients_sm90",
    ),
    "decoding": (decoding, "decode_kernel attend attend_sm90 attend_sm90_wide combine"),
    "layers": (
        layers,
        "conv_forward_kernel conv_backward_kernel conv_update_kernel conv_transpose_kernel "
        "number_tokens norm_forward_kernel norm_backward_kernel",
    ),
}


def test_no_kernel_is_left_out():
    """A kernel is a compiled function that no other one names."""
    source = "\n".join(path.read_text(encoding="utf-8") for path in (PACKAGE / "native").rglob("*.py"))
    functions = dict(re.findall(r"^@(?:triton|gluon)\.jit.*\ndef (\w+)(\((?:.*\n)(?:[ )].*\n|\n)*)", source, re.M))
    used = set(re.findall(r"\w+", re.sub(r'""".*?"""', "", "".join(functions.values()), flags=re.S)))
    kernels = {name for name in functions if name not in used and not name.startswith("_")}
    assert len(kernels) > 20
    assert kernels - {name for _, names in SCENARIOS.values() for name in names.split()} == {"attend_gfx950"}


def findings(report):
    """How many there are, but for those in Triton's own hand-over to a `warp_specialize` partition.

    That is the first code of such a kernel: it reads which partition to run, and its arguments, after a barrier of
    all threads. Racecheck reports those reads all the same.
    """
    count = int(re.search(r"SUMMARY: (\d+) (errors?|hazards?)", report)[1])
    reads = re.findall(
        r"Race reported between Read access at (?:\w*scan_sm90|summarise_sm90|attend_sm90_wide)\+(0x[0-9a-f]+)", report
    )
    return count - sum(int(offset, 16) < 0x800 for offset in reads)


def test_only_the_hand_over_is_passed_over():
    def report(*races):
        lines = [f"Error: Race reported between {access} access at {place}" for access, place in races]
        return "\n".join([*lines, f"RACECHECK SUMMARY: {len(races)} hazards displayed"])

    assert findings(report()) == findings(report(("Read", "gdn_scan_sm90+0xe0"))) == 0
    assert (
        findings(report(("Read", "gdn_scan_sm90+0x8130"), ("Write", "gdn_scan_sm90+0xe0"), ("Read", "scan+0xe0"))) == 3
    )
    assert findings("ERROR SUMMARY: 1 error") == 1


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_sanitizer_finds_nothing(scenario, tool):
    kernels = SCENARIOS[scenario][1].split()
    assert f"launched {sorted(kernels)}" in sanitized(tool, kernels, __file__, scenario)


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("tests", ["chunked", "decoding or convolution or spare", "draft or query", "bad_page"])
def test_no_bad_index_leads_outside_a_tensor(tests):
    kernels = {name for _, names in SCENARIOS.values() for name in names.split()}
    file = ROOT / "tests" / "kernels" / "test_bad_indices.py"
    assert " passed" in sanitized("memcheck", kernels, "-m", "pytest", "-q", file, "-k", f"({tests}) and not torch")


def sanitized(tool, kernels, *arguments):
    """The output of Python with these arguments, in which the tool has found nothing."""
    if not shutil.which("compute-sanitizer") or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs compute-sanitizer and sm90")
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
    SCENARIOS[sys.argv[1]][0]()
    torch.cuda.synchronize()
    print("launched", sorted({compiled.name for compiled, _ in launch._compiled.values()}))
