"""The quick check of a GPU, `make test-gpu`: every kernel beside the torch route, started directly and replayed."""

import re

import pytest
import torch
from support.bundle import PACKAGE
from support.every_kernel import SCENARIOS, scenario_for_this_card
from support.kernel_sets import launches
from support.reference import relative_error


def test_no_kernel_is_left_out():
    """A kernel is a compiled function that no other one names."""
    source = "\n".join(path.read_text(encoding="utf-8") for path in (PACKAGE / "native").rglob("*.py"))
    functions = re.findall(r"^@(?:triton|gluon)\.jit.*\ndef (\w+)(\((?:.*\n)(?:[ )].*\n|\n)*)", source, re.M)
    code = re.sub(r'""".*?"""|#[^\n]*', "", "".join(body for _, body in functions), flags=re.S)
    kernels = {name for name, _ in functions if name not in set(re.findall(r"\w+", code)) and not name.startswith("_")}
    assert len(kernels) > 20
    assert kernels - {name for scenario in SCENARIOS.values() for name in scenario.kernels.split()} == {"attend_gfx950"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario_agrees_with_the_torch_route_and_its_replays_repeat_its_bits(name):
    run, backend, kernels, _ = scenario_for_this_card(name)
    with launches() as ran:
        first = run(backend)
    assert set(kernels.split()) <= set(ran)
    errors = [relative_error(*pair) for pair in zip(first, run("torch"), strict=True)]
    assert all(error < 1e-2 for error in errors), errors  # Each side has its own rounding to 16 bits.
    for _ in range(30):  # A race may need many runs to show.
        assert all(map(torch.equal, run(backend), first))
