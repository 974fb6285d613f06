"""The benchmark checks what it times, and its report shows losses and failures as plainly as wins."""

import functools
import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from harness import upstream_layers
from harness.cases import Request, Trial
from harness.delta_rule import Shape, make_inputs
from harness.headline import FIGURES, headline
from harness.measure import measure
from harness.results import load
from suites import chunk
from support.bundle import ROOT

CPU = torch.device("cpu")


def command(name, *args):
    return subprocess.run([sys.executable, ROOT / "benchmarks" / name, *args], capture_output=True, text=True)


def test_a_shape_from_the_command_line_is_timed_checked_and_written(tmp_path):
    sizes = ["--batch", "1", "--length", "9", "--heads", "1", "--value-heads", "2", "--key-size", "16"]
    done = command(
        "run.py",
        "--op",
        "gdn-training",
        "decode-pool",
        "pool-prefill",
        "beside-vllm",
        "--only",
        "ours",
        *sizes,
        "--json",
        tmp_path / "é.json",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    run = json.loads((tmp_path / "é.json").read_text())
    assert run["card"] and run["versions"]["torch"] == torch.__version__
    assert [row["shape"] for row in run["rows"]][1:3] == ["1×9, 1/2, K=16, V=128", "GDN 1×1, 1/2, K=16, V=128"]
    assert all(row["results"]["ours"]["right"] and row["results"]["ours"]["ms"] > 0 for row in run["rows"])


def test_warming_runs_each_shape_once_among_its_workers():
    sizes = ["--batch", "1", "--length", "1", "--heads", "1", "--value-heads", "1", "--key-size", "16"]
    done = command("run.py", "--op", "decode-host", "--only", "ours", "--warm", "2", *sizes)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("warmed decode-host GDN") == done.stdout.count("warmed decode-host KDA") == 1


@pytest.mark.parametrize("spoilt", range(7))
@pytest.mark.parametrize("factor", [1.02, torch.nan])
def test_an_error_in_any_output_or_gradient_is_caught(spoilt, factor, monkeypatch):
    monkeypatch.setattr("fla_bundle.native.runtime.hardware.triton_unsupported", lambda *call: "is slow here")
    cases = chunk.cases(Request(CPU, batch=1, length=9, heads=1, key_size=8, value_size=8))
    trial = next(case for case in cases if case.op == "kda-training").setup()
    result = list(trial.contenders["ours"]())
    assert trial.error(result) < trial.tolerance
    result[spoilt] = result[spoilt] * factor
    assert not measure(Trial({"bad": lambda: result}, trial.error), "bad", "call", CPU)["right"]


@pytest.mark.parametrize("packed", [(), (2, 9, 1)])
def test_the_reference_is_the_same_in_spans(packed):
    shape = Shape(True, 1 if packed else 2, 12, 1, 2, 8, 8, packed)
    inputs = list(make_inputs(shape, 0.1, CPU).values())
    d_o = torch.randn_like(inputs[2])
    in_spans = chunk._step(functools.partial(chunk._in_spans, shape, 5), inputs, d_o)()
    torch.testing.assert_close(in_spans, chunk._reference(shape, inputs, d_o), atol=1e-5, rtol=1e-5)


def row(shape, regime, **times):
    results = {
        name: {"ms": ms, "error": 0.004, "right": ms < 50} if ms else {"failed": "no"} for name, ms in times.items()
    }
    case = {"op": "op", "heading": "An op", "clock": "call", "baseline": "upstream", "headline": True, "floor_ms": 0.5}
    return {**case, "shape": shape, "regime": regime, "results": results}


@pytest.fixture
def files(tmp_path):
    rows = [
        row("won", "short", ours=1.0, upstream=4.0, Peer=0.8),
        row("won", "long", ours=2.0, upstream=4.0, Peer=3.0),
        row("lost <b>|", "", ours=2.0, upstream=1.0, Peer=None),
        row("spoilt", "", ours=60.0, upstream=1.0),
    ]
    run = {"format": 1, "card": "A & B", "versions": {"torch": "2"}, "upstream": "pinned", "rows": rows}
    results, page, chart = tmp_path / "my results.json", tmp_path / "page.md", tmp_path / "chart.svg"
    results.write_text(json.dumps(run), encoding="utf-8-sig")
    page.write_bytes(b"# Title\r\n<!-- benchmarks:begin -->\r\nstale\r\n<!-- benchmarks:end -->\r\nEnd\r\n")
    return results, page, chart


def test_the_report_shows_the_worse_regime_losses_and_failures(files):
    results, page, chart = files
    assert command("report.py", results, "--page", page, "--chart", chart).returncode == 0
    text = page.read_bytes().decode()
    assert text.startswith("# Title\r\n") and text.endswith("end -->\r\nEnd\r\n") and "stale" not in text
    assert "| won | 2.00 | 4.00 | 2.00× | **0.800** (short), 3.00 (long) | 0.500 | 4.0e-03 |\r\n" in text
    assert "| lost &lt;b&gt;\\| | 2.00 | 1.00 | 0.50× **slower** | failed |" in text
    assert "| spoilt | 60.0 (wrong by 4.0e-03) | 1.00 |  |" in text
    assert {"2.00× ours", "1.33× Peer", "0.50× ours", "lost <b>|"} <= set(ElementTree.parse(chart).getroot().itertext())


@pytest.mark.parametrize(("broken", "message"), [(0, "is not a result file"), (1, "must have the lines")])
def test_a_report_that_fails_changes_nothing(files, broken, message):
    results, page, chart = files
    files[broken].write_text("{}")
    before = page.read_bytes()
    done = command("report.py", results, "--page", page, "--chart", chart)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
    assert page.read_bytes() == before and not chart.exists()


def test_the_committed_pages_are_what_the_results_give(tmp_path):
    page, readme = tmp_path / "page.md", tmp_path / "README.md"
    committed = {page: (ROOT / "docs" / "performance.md").read_bytes(), readme: (ROOT / "README.md").read_bytes()}
    for path, text in committed.items():
        path.write_bytes(text.replace(b":begin -->", b":begin --> stale"))
    assert command("report.py", "--page", page, "--readme", readme, "--chart", tmp_path / "chart.svg").returncode == 0
    assert {path: path.read_bytes() for path in committed} == committed
    assert b"| Triton 3.7.1, ms | Triton 3.8.0, ms |" in committed[page] and b"| sm86 code on NVIDIA" in committed[page]


def test_the_readme_takes_the_worse_regime_and_no_wrong_result():
    shapes = load(sorted((ROOT / "benchmarks" / "results").glob("*.json")))
    (regimes,) = (rows for rows in shapes if (rows[0].op, rows[0].shape) == FIGURES["one_peer"][:2])
    peer = regimes[1].results["FlashInfer"]
    peer["ms"] = regimes[1].ms("ours") / 4
    assert "is 0.25 times as fast on one" in headline(shapes)
    peer["right"] = False
    with pytest.raises(ValueError, match="right results of ours and FlashInfer"):
        headline(shapes)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without Hopper")
def test_another_cards_code_needs_hopper():
    done = command("run.py", "--run-as", "sm86", "--list")
    assert done.returncode == 1 and done.stderr.endswith("error: --run-as needs a Hopper card\n")


def test_upstreams_hook_gets_the_ops_keywords_and_not_a_whole_models():
    hook = upstream_layers._delta_rule(lambda q, k, v, g=None, **others: (g, others))
    assert hook(None, 1, 2, 3, g=4, use_cache=True) == (4, {})
