#!/usr/bin/env python3
"""Time our ops beside upstream, each installed peer and the memory floor, and check every result that is timed."""

import argparse
import contextlib
import importlib
import importlib.metadata
import json
import os
import pkgutil
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))  # for the source tree's loader and the references
sys.path.append(str(Path(__file__).resolve().parents[1] / "scripts"))

import suites
import torch
from bundler.files import user_path
from harness.cases import Case, Request
from harness.files import replace_text
from harness.measure import copy_rate, measure, on_one_core, wait
from support import cards, pins
from support.bundle import import_source_tree

SIZES = ("batch", "length", "heads", "value_heads", "key_size", "value_size")
PEER_PACKAGES = (
    "flashinfer-python",
    "flash-qla",
    "nvidia-cudnn-frontend",
    "tokenspeed-flashkda",
    "tokenspeed-flashmla",
    "transformers",
    "vllm",
)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def parse(ops: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--op", nargs="+", choices=ops, default=ops, metavar="OP", help=f"any of {', '.join(ops)}")
    parser.add_argument("--headline", action="store_true", help="only the shapes of the chart")
    parser.add_argument("--match", default="", metavar="TEXT", help="only rows whose title has this text")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="only these contenders: ours, upstream or a peer")
    for size in SIZES:
        parser.add_argument("--" + size.replace("_", "-"), type=positive, metavar="N", help="for one shape of your own")
    parser.add_argument("--normalised", action="store_true", help="normalise q and k before the delta rule, not in it")
    parser.add_argument(
        "--run-as", choices=list(cards.SHARED_KIB), help="on Hopper, run this card's code, upstream's too"
    )
    parser.add_argument("--json", type=user_path, metavar="FILE", help="write the results here, after every row")
    parser.add_argument("--autotune", action="store_true", help="let upstream autotune: minutes for each shape")
    parser.add_argument("--warm", type=positive, metavar="N", help="only fill Triton's cache, in N processes")
    parser.add_argument("--list", action="store_true", help="print the rows' titles and stop")
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--cold", nargs=2, help=argparse.SUPPRESS)
    return parser.parse_args()


def describe_machine(device: torch.device, autotune: bool) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", *PEER_PACKAGES):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    if upstream := getattr(import_source_tree(), "__version__", None):
        versions["fla-core"] = upstream
    card, arch = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU", cards.pretended_arch()
    return {
        "card": f"{arch} code on {card}" if arch else card,
        "versions": versions,
        "upstream": "autotuned" if autotune else "pinned",
        "copy_gb_per_s": copy_rate(device) / 1e6,
    }


def measure_cold(case: Case, name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, *sys.argv, "--cold", case.title, name]
        done = subprocess.run(command, env={**os.environ, "TRITON_CACHE_DIR": cache}, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
    return dict(json.loads(done.stdout.splitlines()[-1]))


def run_case(case: Case, only: list[str] | None, device: torch.device) -> dict[str, Any]:
    torch.manual_seed(0)
    trial, results = case.setup(), {}
    for name in trial.contenders:
        if only and name not in only:
            continue
        try:
            if case.clock == "cold":
                results[name] = measure_cold(case, name)
            else:
                with on_one_core():
                    results[name] = measure(trial, name, case.clock, device)
        except Exception as error:  # one contender's failure is a result; the others still run
            results[name] = {"failed": f"{type(error).__name__}: {error}".strip()[:400]}
    floor = trial.floor_bytes / copy_rate(device) if trial.floor_bytes else None
    row = {field: getattr(case, field) for field in ("op", "shape", "regime", "clock", "baseline", "headline")}
    return {**row, "floor_ms": floor, "results": results}


def summary(row: dict[str, Any]) -> str:
    lines, ours = [], row["results"].get("ours", {}).get("ms")
    for name, result in row["results"].items():
        if "failed" in result:
            lines.append(f"{name:24} FAILED {result['failed']}")
            continue
        error = "not finite" if result["error"] is None else f"{result['error']:.1e}"
        line = f"{name:24} {result['ms']:10.4f} ms  error {error}"
        line += "" if result["right"] else " WRONG"
        line += f"  {result['peak_mb']:7.0f} MB" if "peak_mb" in result else ""
        lines.append(line + (f"  ours is {result['ms'] / ours:.2f}× as fast" if ours and name != "ours" else ""))
    if row["floor_ms"]:
        share = f"  ours reaches {row['floor_ms'] / ours:.0%}" if ours else ""
        lines.append(f"{'floor':24} {row['floor_ms']:10.4f} ms{share}")
    return "\n".join("    " + line for line in lines)


def warm_job(case: Case, ours: bool, only: list[str] | None, device: torch.device) -> bool:
    """Whether all of its contenders ran."""
    ran = True
    for name, run in case.setup().contenders.items():
        if (name == "ours") == ours and (not only or name in only):
            try:
                run()
                wait(device)
                print(f"warmed {case.op} {case.shape}: {name}", flush=True)
            except Exception as error:
                print(f"FAILED {case.op} {case.shape}: {name}: {type(error).__name__}: {error}", flush=True)
                ran = False
    return ran


def warm(cases: list[Case], args: argparse.Namespace, device: torch.device) -> int:
    """Runs each contender once. A job is one shape, for ours or for all the others."""
    if args.worker is None:
        workers = [subprocess.Popen([sys.executable, *sys.argv, "--worker", str(n)]) for n in range(args.warm)]
        return max(abs(worker.wait()) for worker in workers)
    shapes = {(case.op, case.shape): case for case in cases if case.clock != "cold"}
    sides = [ours for ours in (True, False) if not args.only or any((name == "ours") == ours for name in args.only)]
    jobs, failed = [(case, ours) for ours in sides for case in shapes.values()], False
    for case, ours in jobs[args.worker :: args.warm]:
        failed |= not warm_job(case, ours, args.only, device) and ours
        torch.cuda.empty_cache()  # the workers share the card
    return int(failed)


def benchmark(cases: list[Case], headings: dict[str, str], args: argparse.Namespace, device: torch.device) -> int:
    rows: list[dict[str, Any]] = []
    machine = describe_machine(device, args.autotune)
    print(f"{machine['card']}, copy at {machine['copy_gb_per_s']:.0f} GB/s, upstream {machine['upstream']}")
    for number, case in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case.title}", flush=True)
        rows.append({"heading": headings[case.op], **run_case(case, args.only, device)})
        print(summary(rows[-1]), flush=True)
        if args.json:
            replace_text(args.json, json.dumps({"format": 1, **machine, "rows": rows}, indent=1) + "\n")
    wrong = sum(not row["results"]["ours"].get("right") for row in rows if "ours" in row["results"])
    if wrong:
        print(f"ours failed or was wrong in {wrong} of {len(rows)} rows", file=sys.stderr)
    return int(wrong > 0)


def load_suites() -> list[ModuleType]:
    import_source_tree()
    return [importlib.import_module(f"suites.{module.name}") for module in pkgutil.iter_modules(suites.__path__)]


def main() -> int:
    modules = load_suites()
    headings = {op: heading for module in modules for op, heading in module.OPS.items()}
    args = parse(list(headings))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    request = Request(
        device, autotune=args.autotune, normalised=args.normalised, **{size: getattr(args, size) for size in SIZES}
    )
    try:
        cards.run_as(args.run_as)
        offered = [case for module in modules if set(module.OPS) & set(args.op) for case in module.cases(request)]
    except ValueError as error:
        sys.exit(f"error: {error}")
    cases = [c for c in offered if c.op in args.op and args.match in c.title and (c.headline or not args.headline)]
    if not cases:
        sys.exit("error: no row matches; --list shows them")
    if args.list:
        print("\n".join(case.title for case in cases))
        return 0
    if device.type == "cpu" and not (args.batch and args.length):
        sys.exit("error: the standard shapes need a GPU; on a CPU give a small one with --batch and --length")

    with contextlib.nullcontext() if args.autotune or device.type == "cpu" else pins.pinned():
        if args.cold:
            (case,) = (case for case in cases if case.title == args.cold[0])
            print(json.dumps(measure(case.setup(), args.cold[1], "cold", device)))
            return 0
        return warm(cases, args, device) if args.warm else benchmark(cases, headings, args, device)


if __name__ == "__main__":
    sys.exit(main())
