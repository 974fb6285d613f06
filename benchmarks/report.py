#!/usr/bin/env python3
"""Turn the JSON of run.py into the tables and the chart of docs/performance.md, and the README's figures."""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "scripts"))

from bundler.files import user_path
from harness.chart import chart
from harness.files import replace_text
from harness.headline import headline
from harness.results import load
from harness.tables import other_cards, side_by_side, tables

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"


def with_sections(page: Path, sections: dict[str, str]) -> str:
    """The page with each text between the markers of its name."""
    text = page.read_bytes().decode("utf-8")
    for name, section in sections.items():
        begin, end = f"<!-- {name}:begin -->", f"<!-- {name}:end -->"
        before, _, rest = text.partition(begin)
        _, found, after = rest.partition(end)
        if not found:
            raise ValueError(f"{page} must have the lines {begin} and {end}, in that order")
        text = before + f"{begin}\n{section}\n{end}".replace("\n", "\r\n" if "\r\n" in text else "\n") + after
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "results", nargs="*", type=user_path, help="default: benchmarks/results/*.json; later files win"
    )
    parser.add_argument("--page", type=user_path, default=ROOT / "docs" / "performance.md")
    parser.add_argument("--chart", type=user_path, default=ROOT / "docs" / "performance.svg")
    parser.add_argument(
        "--readme", type=user_path, default=ROOT / "README.md", help="rewritten only from the default results"
    )
    args = parser.parse_args()
    try:
        shapes = load(args.results or sorted(RESULTS.glob("*.json")))
        if not shapes:
            raise ValueError("there are no results; make some with benchmarks/run.py --json FILE")
        sections, outputs = {"benchmarks": tables(shapes)}, {}
        if not args.results:
            sections["tritons"] = side_by_side([load([path]) for path in sorted(RESULTS.glob("tritons/*.json"))])
            sections["cards"] = other_cards([load([path]) for path in sorted(RESULTS.glob("cards/*.json"))])
            outputs[args.readme] = with_sections(args.readme, {"headline": headline(shapes)})
        outputs |= {args.page: with_sections(args.page, sections), args.chart: chart(shapes)}
        for path, text in outputs.items():
            replace_text(path, text)
            print(f"wrote {path}")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
