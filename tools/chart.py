"""Draws the README's table of speeds as docs/speed.svg: `python -m tools.chart`."""

import math
import re
from html import escape
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
CHART = ROOT / "docs/speed.svg"
WIDTH, TOP, ROW, BAR = 860, 56, 42, 14
PARITY, PER_DOUBLING = 550, 62  # where 1x lies, and the scale, in pixels
COLOURS = {"forward": "#8db8e0", "forward+backward": "#1f5f9e"}


class Row(NamedTuple):
    title: str
    peer: str
    speeds: dict[str, str]  # by pass, as written


def read_rows(readme: str) -> list[Row]:
    """An empty cell repeats the one above, and a dash is a pass that was not compared."""
    rows = []
    cells = [""] * 5
    for line in readme.partition("## Speed")[2].partition("\n## ")[0].splitlines():
        if re.match(r"\|.*\dx", line):
            new = (cell.strip() for cell in line.split("|")[1:-1])
            cells = [cell or above for cell, above in zip(new, cells, strict=True)]
            operation, case, peer, *speeds = cells
            passes = {name: s for name, s in zip(COLOURS, speeds, strict=True) if s != "-"}
            rows.append(Row(f"{operation}: {case}", peer, passes))
    return rows


def position(speed: float) -> float:
    return PARITY + PER_DOUBLING * math.log2(speed)


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#222") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.1f}" height="{height:.0f}"'
    return f'<rect x="{x:.1f}" y="{y:.0f}" {size} fill="{colour}"/>'


def draw_row(row: Row, top: int) -> list[str]:
    shapes = [
        text(12, top + 14, row.title),
        text(12, top + 30, f"against {row.peer}", colour="#666"),
    ]
    for i, (name, written) in enumerate(row.speeds.items()):
        end = position(float(written.removesuffix("x")))
        y = top + 4 + i * BAR + (2 - len(row.speeds)) * BAR / 2
        shapes.append(box(min(end, PARITY), y, abs(end - PARITY), BAR - 1, COLOURS[name]))
        colour = "#b3261e" if end < PARITY else "#222"
        shapes.append(text(max(end, PARITY) + 5, y + BAR - 3, written, colour=colour))
    return shapes


def draw(rows: list[Row]) -> str:
    height = TOP + ROW * len(rows) + 8
    shapes = [box(0, 0, WIDTH, height, "#fff"), text(12, 22, "Speed of thinops on an H100")]
    for i, (name, colour) in enumerate(COLOURS.items()):
        x = PARITY + 100 * i
        shapes += [box(x, 11, BAR, BAR - 1, colour), text(x + BAR + 5, 22, name)]
    for speed in (1, 2, 4, 8, 16):
        shapes.append(text(position(speed), TOP - 8, f"{speed}x", "middle", "#666"))
        colour = "#222" if speed == 1 else "#e4e4e4"
        shapes.append(box(position(speed) - 0.5, TOP - 2, 1, ROW * len(rows), colour))
    for i, row in enumerate(rows):
        shapes += draw_row(row, TOP + i * ROW)
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}"'
    return "\n".join([f'{head} font-family="sans-serif" font-size="13">', *shapes, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw(read_rows((ROOT / "README.md").read_text())))
