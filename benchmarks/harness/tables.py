"""Results as Markdown tables, one for each op."""

import html
import math
import re
from collections.abc import Callable

from .results import Row

Shape = list[Row]  # its regimes, our worst first


def _text(text: str) -> str:
    return re.sub(r"([|\\`*_\[\]])", r"\\\1", html.escape(" ".join(text.split()), quote=False))


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _time(row: Row, name: str, scale: float) -> str:
    result = row.results.get(name)
    if result is None:
        return ""
    if "failed" in result:
        return "failed"
    error = "" if result["error"] is None else f" by {result['error']:.1e}"
    return _number(result["ms"] * scale) + ("" if result["right"] else f" (wrong{error})")


def _peer(shape: Shape, name: str, scale: float) -> str:
    """Both regimes are shown where they differ, and in bold where the peer beats us."""
    rows = sorted((row for row in shape if name in row.results), key=lambda row: row.regime, reverse=True)
    times = [row.results[name].get("ms", 0) for row in rows]
    if len(rows) > 1 and max(times) <= 1.15 * min(times) and all(row.ms(name) for row in rows):
        rows = rows[times.index(min(times)) :][:1]
    cells = []
    for row in rows:
        theirs, ours, cell = row.ms(name), row.ms("ours"), _time(row, name, scale)
        cell = f"**{cell}**" if theirs and ours and theirs < ours else cell
        cells.append(cell + (f" ({_text(row.regime)})" if len(rows) > 1 else ""))
    return ", ".join(cells)


def _speed(row: Row) -> str:
    speed = row.speed("ours")
    if speed is None:
        return ""
    if row.baseline == "floor":
        return f"{speed:.0%}"
    return f"{speed:.2f}×" + " **slower**" * (round(speed, 2) < 1)


def _figure(row: Row, name: str, key: str, form: str) -> str:
    value = row.results.get(name, {}).get(key)
    return "" if value is None else format(value, form)


def _table(shapes: list[Shape], with_card: bool) -> str:
    first = shapes[0][0]
    longest = max((shape[0].results.get("ours", {}).get("ms", 0) for shape in shapes), default=0)
    unit, scale = ("s", 1e-3) if first.clock == "cold" else ("ms", 1.0) if longest >= 1 else ("µs", 1e3)
    baseline, mixes_cards = _text(first.baseline), len({shape[0].card for shape in shapes}) > 1
    columns: dict[str, Callable[[Shape], str]] = {
        "shape": lambda s: _text(s[0].shape),
        "card": lambda s: _text(s[0].card) if mixes_cards else "",
        f"ours, {unit}": lambda s: _time(s[0], "ours", scale),
        baseline: lambda s: _time(s[0], s[0].baseline, scale),
        "of copy speed" if first.baseline == "floor" else "speed-up": lambda s: _speed(s[0]),
    }
    for name in dict.fromkeys(name for shape in shapes for row in shape for name in row.peers):
        columns[_text(name)] = lambda s, name=name: _peer(s, name, scale)  # type: ignore[misc]
    columns |= {
        "tokens a second": lambda s: (
            " against ".join(_number(1e3 / ms) for name in ("ours", s[0].baseline) if (ms := s[0].ms(name)))
            if first.op == "generate"
            else ""
        ),
        "floor": lambda s: _number(s[0].floor_ms * scale) if s[0].floor_ms and first.clock != "cold" else "",
        "our MB": lambda s: _figure(s[0], "ours", "peak_mb", ".0f"),
        f"{baseline} MB": lambda s: _figure(s[0], s[0].baseline, "peak_mb", ".0f"),
        "our compilations": lambda s: _figure(s[0], "ours", "compilations", "d"),
        "our error": lambda s: max((_figure(row, "ours", "error", ".1e") for row in s), key=lambda e: float(e or 0)),
    }
    cells = {title: [cell(shape) for shape in shapes] for title, cell in columns.items()}
    cells = {title: column for title, column in cells.items() if any(column)}
    lines = [list(cells), ["---", *["---:"] * (len(cells) - 1)], *zip(*cells.values(), strict=True)]
    card = f"On {_text(first.card)}.\n\n" if with_card and not mixes_cards else ""
    return f"### {_text(first.heading)}\n\n{card}" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables(shapes: list[Shape]) -> str:
    rows = [row for shape in shapes for row in shape]
    machines = "\n".join(f"- {_text(machine)}" for machine in dict.fromkeys(row.machine for row in rows))
    with_card = len({row.card for row in rows}) > 1
    ops = dict.fromkeys(row.op for row in sorted(rows, key=lambda row: not row.headline))
    sections = [_table([shape for shape in shapes if shape[0].op == op], with_card) for op in ops]
    return "\n\n".join([f"Measured on:\n\n{machines}", *sections])


def side_by_side(runs: list[list[Shape]]) -> str:
    """A column for each Triton's run. An op that only the first run has gets a table of its own."""
    found = [{(shape[0].op, shape[0].shape): shape for shape in run} for run in runs]
    lines = [["op", "shape", *(f"Triton {_text(run[0][0].triton)}, ms" for run in runs)]]
    lines.append(["---", "---", *["---:"] * len(runs)])
    for key, shape in found[0].items():
        if all(key in run for run in found):
            slowest = [max(run[key], key=lambda row: row.ms("ours") or math.inf) for run in found]
            speeds = [f" ({_speed(row)})" if row.baseline == "upstream" and _speed(row) else "" for row in slowest]
            cells = [_time(row, "ours", 1.0) + speed for row, speed in zip(slowest, speeds, strict=True)]
            lines.append([_text(shape[0].heading), _text(shape[0].shape), *cells])
    rest = [shape for key, shape in found[0].items() if not all(key in run for run in found)]
    cards = ", ".join(dict.fromkeys(_text(run[0][0].card) for run in runs))
    ops = dict.fromkeys(shape[0].op for shape in rest)
    return "\n\n".join(
        [
            f"Measured on {cards}, with the speed-up over upstream where that ran too:",
            "\n".join(f"| {' | '.join(line)} |" for line in lines),
            *(_table([shape for shape in rest if shape[0].op == op], with_card=False) for op in ops),
        ]
    )


def other_cards(runs: list[list[Shape]]) -> str:
    """A column for each run of another card's code: the main rows, and the worst of all against upstream."""
    found = [{(shape[0].op, shape[0].shape): shape[0] for shape in run} for run in runs]
    lines = [["op", "shape", *(f"{_text(run[0][0].card)}, ms" for run in runs)], ["---", "---", *["---:"] * len(runs)]]
    for key, first in found[0].items():
        if first.headline and first.clock != "host" and all(key in run for run in found):
            rows = [run[key] for run in found]
            cells = [_time(row, "ours", 1.0) + f" ({_speed(row)})" * (row.baseline == "upstream") for row in rows]
            lines.append([_text(first.heading), _text(first.shape), *cells])
    compared = [[row for row in run.values() if row.baseline == "upstream" and row.speed("ours")] for run in found]
    worst = [min(rows, key=lambda row: row.speed("ours") or 0) for rows in compared]
    cells = [
        f"{_speed(row)}, at {_text(row.op)} {_text(row.shape)} ({len(rows)} rows)"
        for row, rows in zip(worst, compared, strict=True)
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in [*lines, ["the lowest speed-up", "", *cells]])
