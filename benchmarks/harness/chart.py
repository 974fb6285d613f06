"""The headline shapes as an SVG bar chart: speed as a multiple of upstream's."""

import math
from html import escape

from .results import Row

WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 860, 300, 190, 56, 15, 14
OURS, PEER, INK, FAINT = "#2563eb", "#9ca3af", "#111827", "#6b7280"


def _label(x: float, y: float, text: str, colour: str = INK, anchor: str = "start", size: int = 12) -> str:
    style = f'fill="{colour}" text-anchor="{anchor}" font-size="{size}"'
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def _bars(shape: list[Row]) -> list[tuple[str, float]]:
    """Each contender in its own worse regime."""
    bars = []
    for name in ["ours", *dict.fromkeys(name for row in shape for name in row.peers)]:
        speeds = [row.speed(name) or 0.0 for row in shape if name in row.results]
        worst = min(speeds, default=0.0)
        if worst:
            bars.append((name, worst))
    return bars


def chart(shapes: list[list[Row]]) -> str:
    groups = [(shape[0], _bars(shape)) for shape in shapes if shape[0].headline and shape[0].baseline == "upstream"]
    groups = [(row, bars) for row, bars in groups if bars]
    if not groups:
        raise ValueError("no headline row has both our time and upstream's, so there is nothing to chart")
    unit = (WIDTH - LEFT - RIGHT) / math.ceil(max(speed for _, bars in groups for _, speed in bars))
    marks, y = [], float(TOP)
    for row, bars in groups:
        height = max(len(bars), 2) * BAR
        marks.append(_label(LEFT - 12, y + height / 2 - 3, row.heading, anchor="end"))
        marks.append(_label(LEFT - 12, y + height / 2 + 11, row.shape, FAINT, "end", 11))
        for index, (name, speed) in enumerate(bars):
            top = y + (height - len(bars) * BAR) / 2 + index * BAR
            fill = OURS if name == "ours" else PEER
            marks.append(
                f'<rect x="{LEFT}" y="{top:.0f}" width="{speed * unit:.0f}" height="{BAR - 2}" fill="{fill}"/>'
            )
            marks.append(_label(LEFT + max(speed, 1) * unit + 6, top + BAR - 4, f"{speed:.2f}× {name}"))
        y += height + GAP
    cards = ", ".join(dict.fromkeys(row.card for row, _ in groups))
    line = LEFT + unit
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 16:.0f}" font-family="sans-serif">',
            '<rect width="100%" height="100%" fill="white"/>',
            _label(WIDTH / 2, 28, f"Times as fast as flash-linear-attention, on {cards}", anchor="middle", size=15),
            *marks,
            f'<path d="M{line:.0f} {TOP - 6}V{y - 6:.0f}" stroke="{INK}" stroke-dasharray="3 3"/>',
            _label(line, y + 7, "1×", FAINT, "middle"),
            "</svg>\n",
        ]
    )
