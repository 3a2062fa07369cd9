"""Draws the README's chart from the file that `python -m benchmarks --json FILE` writes."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

COLOURS = {"inductor": "#9aa5b1", "qfuse": "#0b69a3"}
# In pixels. The bars start at LEFT and TOP, and the copy rate is FULL long.
LEFT, TOP, FULL, BAR, ROW = 170, 56, 460, 9, 24


def _text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{escape(words)}</text>'


def _bar(x: float, y: float, length: float, backend: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.0f}" height="{BAR}" fill="{COLOURS[backend]}"/>'


def _row(row: dict[str, Any], top: int) -> Iterator[str]:
    yield _text(LEFT - 8, top + 13, row["workload"], 'text-anchor="end"')
    seconds = {backend: row["results"][backend]["seconds"] for backend in COLOURS}
    lengths = {backend: FULL * row["limit_seconds"] / seconds[backend] for backend in COLOURS}
    for place, backend in enumerate(COLOURS):
        yield _bar(LEFT, top + place * BAR, lengths[backend], backend)
    ratio = seconds["inductor"] / seconds["qfuse"]
    yield _text(LEFT + FULL + 70, top + 13, f"{ratio:.1f}x", 'text-anchor="end"')


def chart(rows: list[dict[str, Any]], title: str) -> str:
    bottom = TOP + ROW * len(rows)
    size = f'width="{LEFT + FULL + 84}" height="{bottom + 26}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect {size} fill="white"/>',
        _text(LEFT, 20, title, 'font-weight="bold"'),
        _text(LEFT + FULL + 70, 43, "speed-up", 'text-anchor="end"'),
    ]
    for place, (backend, label) in enumerate(zip(COLOURS, ("Inductor", "qfuse"), strict=True)):
        parts += [
            _bar(LEFT + 90 * place, 34, BAR, backend),
            _text(LEFT + 90 * place + 14, 43, label),
        ]
    for quarter in range(5):
        x = LEFT + FULL * quarter // 4
        parts.append(f'<path d="M{x} {TOP - 4}V{bottom}" stroke="#d9dee3"/>')
        parts.append(_text(x, bottom + 15, f"{quarter / 4:.0%}", 'text-anchor="middle"'))
    for number, row in enumerate(rows):
        parts += _row(row, TOP + ROW * number)
    return "\n".join([*parts, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--title", default="Share of the copy rate")
    options = parser.parse_args()
    try:
        print(chart(json.loads(options.file.read_text())["rows"], options.title))
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{options.file} isn't a run of Inductor and qfuse: {error!r}")


if __name__ == "__main__":
    main()
