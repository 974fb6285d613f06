#!/usr/bin/env python3
"""Turn the JSON of run.py into the tables of docs/performance.md and the README's chart."""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "scripts"))

from bundler.files import user_path
from harness.chart import chart
from harness.files import replace_text
from harness.results import load
from harness.tables import tables

ROOT = Path(__file__).resolve().parents[1]
BEGIN, END = "<!-- benchmarks:begin -->", "<!-- benchmarks:end -->"


def between_markers(page: Path, text: str) -> str:
    old = page.read_bytes().decode("utf-8")
    before, _, rest = old.partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise ValueError(f"{page} must have the lines {BEGIN} and {END}, in that order")
    return before + f"{BEGIN}\n{text}\n{END}".replace("\n", "\r\n" if "\r\n" in old else "\n") + after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "results", nargs="*", type=user_path, help="default: benchmarks/results/*.json; later files win"
    )
    parser.add_argument("--page", type=user_path, default=ROOT / "docs" / "performance.md")
    parser.add_argument("--chart", type=user_path, default=ROOT / "docs" / "performance.svg")
    args = parser.parse_args()
    try:
        shapes = load(args.results or sorted((ROOT / "benchmarks" / "results").glob("*.json")))
        if not shapes:
            raise ValueError("there are no results; make some with benchmarks/run.py --json FILE")
        outputs = {args.page: between_markers(args.page, tables(shapes)), args.chart: chart(shapes)}
        for path, text in outputs.items():
            replace_text(path, text)
            print(f"wrote {path}")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
