"""Reading the JSON that `run.py` writes."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Row:
    """One shape in one regime. All of its times come from one run."""

    op: str
    heading: str
    shape: str
    regime: str
    clock: str
    baseline: str
    headline: bool
    floor_ms: float | None
    results: dict[str, dict[str, Any]]
    card: str
    machine: str
    triton: str

    def ms(self, name: str) -> float | None:
        """A contender's time, if its result was right."""
        if name == "floor":
            return self.floor_ms
        result = self.results.get(name, {})
        return result["ms"] if result.get("right") else None

    def speed(self, name: str) -> float | None:
        """As a multiple of the baseline's."""
        baseline, own = self.ms(self.baseline), self.ms(name)
        return baseline / own if baseline and own else None

    @property
    def peers(self) -> list[str]:
        return [name for name in self.results if name not in ("ours", self.baseline)]


def _read(path: Path) -> list[Row]:
    try:
        run = json.loads(path.read_text(encoding="utf-8-sig"))
        if run["format"] != 1:
            raise ValueError(f"its format is {run['format']!r}, not 1")
        versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
        machine = f"{run['card']}; {versions}; upstream {run['upstream']}"
        triton = run["versions"].get("triton", "")
        return [Row(**row, card=run["card"], machine=machine, triton=triton) for row in run["rows"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a result file of run.py: {type(error).__name__}: {error}") from error


def load(paths: Iterable[Path]) -> list[list[Row]]:
    """Each shape's rows, one for each regime, with our worst first. A later file's row replaces an earlier one's."""
    shapes: dict[tuple[str, str], dict[str, Row]] = {}
    for path in paths:
        for row in _read(path):
            shapes.setdefault((row.op, row.shape), {})[row.regime] = row
    return [sorted(rows.values(), key=lambda row: row.speed("ours") or 0) for rows in shapes.values()]
