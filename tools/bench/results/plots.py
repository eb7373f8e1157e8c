"""A run's plots, as SVG."""

import html
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dsec.tools.bench.results.runs import Run, is_subject

_WIDTH, _LEFT, _RIGHT, _ROW, _AXIS = 860, 330, 790, 24, 44
_OURS, _THEIRS = "#1565c0", "#757575"
_MOST_DOTS = 200


class _Row(NamedTuple):
    label: str
    values: Sequence[float]
    middle: float
    colour: str


def _seconds(value: float) -> str:
    return f"{value:.3g} s" if value >= 1 else f"{value * 1e3:.3g} ms"


def _plot(rows: Sequence[_Row], caption: str, *, is_ratio: bool) -> str:
    """Each row has dots for its values and a bar for their middle, on a logarithmic axis."""
    everything = [value for row in rows for value in row.values] + [1.0] * is_ratio
    low, high = math.log10(min(everything)) - 0.05, math.log10(max(everything)) + 0.05
    show = "{:.2g}".format if is_ratio else _seconds
    bottom = _ROW * len(rows) + 6

    def x(value: float) -> str:
        return f"{_LEFT + (math.log10(value) - low) / (high - low) * (_RIGHT - _LEFT):.0f}"

    def text(across: object, down: int, anchor: str, words: str) -> str:
        return f'<text x="{across}" y="{down}" text-anchor="{anchor}">{html.escape(words)}</text>'

    parts = [text((_LEFT + _RIGHT) // 2, bottom + 36, "middle", caption)]
    steps = (1,) if high - low > 3 else (1, 2, 5) if high - low > 0.8 else (1, 1.5, 2, 3, 4, 5, 7)
    for tick in (step * 10.0**n for n in range(math.floor(low), math.ceil(high)) for step in steps):
        if low <= math.log10(tick) <= high:
            colour = "#000" if is_ratio and tick == 1 else "#ddd"
            parts.append(f'<path d="M{x(tick)} 0V{bottom}" stroke="{colour}"/>')
            parts.append(text(x(tick), bottom + 16, "middle", show(tick)))
    for number, row in enumerate(rows):
        y, ordered = _ROW * number + 16, sorted(row.values)
        dots = ordered[:: math.ceil(len(ordered) / _MOST_DOTS)] + ordered[-1:]
        path = "".join(f"M{x(value)} {y + n * 7 % 11 - 5}h0" for n, value in enumerate(dots))
        style = f'stroke="{row.colour}" stroke-linecap="round"'
        parts.append(f'<path d="{path}" {style} stroke-width="4" opacity=".35"/>')
        parts.append(f'<path d="M{x(row.middle)} {y - 8}v16" {style} stroke-width="3"/>')
        parts.append(text(_LEFT - 10, y + 4, "end", row.label))
        parts.append(text(_WIDTH - 4, y + 4, "end", show(row.middle)))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + _AXIS}" '
        f'role="img" font-family="sans-serif" font-size="12"><title>{html.escape(caption)}</title>'
        f'<rect width="100%" height="100%" fill="#fff"/>\n' + "\n".join(parts) + "</svg>\n"
    )


def samples(case: dict[str, Any]) -> str:
    rows = [
        _Row(
            x["contender"], x["samples_s"], x["median_s"], _OURS if is_subject(case, x) else _THEIRS
        )
        for x in case["rows"]
    ]
    return _plot(rows, "The samples and their median; less is better", is_ratio=False)


def overview(run: Run) -> str:
    """A row for each case whose peer is another program. Empty if the run has none."""
    rows = []
    for case in run["cases"]:
        ours = [each for each in case["rows"] if is_subject(case, each)]
        if ours and not case.get("is_its_own_peer"):
            row = next((each for each in ours if each["contender"] == "dsec"), ours[0])
            name = case["name"] + f", {row['contender']}" * (row["contender"] != "dsec")
            scale = row["ratio"] / row["median_s"]
            values = [each * scale for each in row["samples_s"]]
            rows.append(_Row(f"{name} / {case['peer']}", values, row["ratio"], _OURS))
    caption = "DSec's time over its peer's median; left of the line is faster"
    return _plot(rows, caption, is_ratio=True) if rows else ""
