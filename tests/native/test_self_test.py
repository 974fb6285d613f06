"""`fla.self_test()`."""

import fla_bundle as fla
import pytest
import torch
from fla_bundle.native import self_test
from support.cards import this_card
from support.kernel_sets import gluon_set_of
from support.models import without_interpreter


@pytest.fixture
def as_a_user():
    with without_interpreter():
        yield


@pytest.mark.usefixtures("as_a_user")
def test_it_reports_every_op_with_its_route(capsys):
    with torch.no_grad():
        report = fla.self_test()
    ops = {name for name in fla.__all__ if "_" in name.strip("_")} - {"build_cp_context", "patch_fla", "self_test"}
    assert report.passed and {outcome.op.split()[0] for outcome in report.outcomes} == ops
    has_gluon = gluon_set_of(this_card()) in ("sm80", "sm90")
    routes = {"triton", *["gluon"] * has_gluon} if torch.cuda.is_available() else {"torch"}
    assert {outcome.route for outcome in report.outcomes} == routes
    printed = capsys.readouterr().out
    assert f"torch {torch.__version__}" in printed and all(str(outcome) in printed for outcome in report.outcomes)


@pytest.mark.usefixtures("as_a_user")
@pytest.mark.parametrize(("factor", "word"), [(1.02, "WRONG"), (torch.nan, "WRONG"), (None, "FAILED: TypeError")])
def test_a_broken_op_is_named_and_the_others_still_run(factor, word, monkeypatch, capsys):
    def broken(*args, backend):
        return fla.rms_norm_gated(*args, backend=backend) * (1 if backend == "torch" else factor)

    monkeypatch.setattr(self_test, "rms_norm_gated", broken)
    monkeypatch.setattr(self_test, "_delta_rule_cases", lambda *_: [])
    report = fla.self_test("cpu")
    assert [outcome.passed for outcome in report.outcomes] == [True, True, True, False] and not report.passed
    assert word in capsys.readouterr().out
