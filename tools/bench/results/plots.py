"""Draws a run's plots, as SVG."""

import html
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dsec.tools.bench.results.runs import Run, is_subject

# The layout, in pixels. Labels lie to the left of `_LEFT`, and figures to the right of `_RIGHT`.
_WIDTH = 860
_LEFT = 330
_RIGHT = 790
_ROW_HEIGHT = 24
_AXIS_HEIGHT = 44
_DSEC_COLOUR = "#1565c0"
_PEER_COLOUR = "#757575"
_MAX_DOTS = 200


class _Row(NamedTuple):
    label: str
    values: Sequence[float]
    middle: float
    colour: str


def _seconds(value: float) -> str:
    return f"{value:.3g} s" if value >= 1 else f"{value * 1e3:.3g} ms"


def _tick_steps(decades: float) -> Sequence[float]:
    """Return where the ticks go within each power of ten, for an axis that spans `decades`."""
    if decades > 3:
        return (1,)
    if decades > 0.8:
        return (1, 2, 5)
    return (1, 1.5, 2, 3, 4, 5, 7)


def _plot(rows: Sequence[_Row], caption: str, *, is_ratio: bool) -> str:
    """Draw each row as dots for its values and a bar for their middle, on a logarithmic axis."""
    everything = [value for row in rows for value in row.values]
    if is_ratio:
        everything.append(1.0)  # so that the peer's line is always in view
    low = math.log10(min(everything)) - 0.05
    high = math.log10(max(everything)) + 0.05
    show = "{:.2g}".format if is_ratio else _seconds
    bottom = _ROW_HEIGHT * len(rows) + 6

    def x(value: float) -> str:
        return f"{_LEFT + (math.log10(value) - low) / (high - low) * (_RIGHT - _LEFT):.0f}"

    def text(across: object, down: int, anchor: str, words: str) -> str:
        return f'<text x="{across}" y="{down}" text-anchor="{anchor}">{html.escape(words)}</text>'

    parts = [text((_LEFT + _RIGHT) // 2, bottom + 36, "middle", caption)]
    steps = _tick_steps(high - low)
    for tick in (step * 10.0**n for n in range(math.floor(low), math.ceil(high)) for step in steps):
        if low <= math.log10(tick) <= high:
            colour = "#000" if is_ratio and tick == 1 else "#ddd"
            parts.append(f'<path d="M{x(tick)} 0V{bottom}" stroke="{colour}"/>')
            parts.append(text(x(tick), bottom + 16, "middle", show(tick)))
    for number, row in enumerate(rows):
        y = _ROW_HEIGHT * number + 16
        ordered = sorted(row.values)
        dots = ordered[:: math.ceil(len(ordered) / _MAX_DOTS)] + ordered[-1:]
        # The dots are scattered up and down a little, so that they do not hide each other.
        path = "".join(f"M{x(value)} {y + n * 7 % 11 - 5}h0" for n, value in enumerate(dots))
        style = f'stroke="{row.colour}" stroke-linecap="round"'
        parts.append(f'<path d="{path}" {style} stroke-width="4" opacity=".35"/>')
        parts.append(f'<path d="M{x(row.middle)} {y - 8}v16" {style} stroke-width="3"/>')
        parts.append(text(_LEFT - 10, y + 4, "end", row.label))
        parts.append(text(_WIDTH - 4, y + 4, "end", show(row.middle)))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + _AXIS_HEIGHT}" '
        f'role="img" font-family="sans-serif" font-size="12"><title>{html.escape(caption)}</title>'
        f'<rect width="100%" height="100%" fill="#fff"/>\n' + "\n".join(parts) + "</svg>\n"
    )


def samples(case: dict[str, Any]) -> str:
    """Draw one case, with a row for each contender."""
    rows = []
    for each in case["rows"]:
        colour = _DSEC_COLOUR if is_subject(case, each) else _PEER_COLOUR
        rows.append(_Row(each["contender"], each["samples_s"], each["median_s"], colour))
    return _plot(rows, "The samples and their median; less is better", is_ratio=False)


def overview(run: Run) -> str:
    """Draw a row for each case whose peer is another program. Return "" if the run has none."""
    rows = []
    for case in run["cases"]:
        ours = [each for each in case["rows"] if is_subject(case, each)]
        if ours and not case.get("is_its_own_peer"):
            row = next((each for each in ours if each["contender"] == "dsec"), ours[0])
            name = case["name"]
            if row["contender"] != "dsec":
                name += f", {row['contender']}"
            scale = row["ratio"] / row["median_s"]
            values = [each * scale for each in row["samples_s"]]
            rows.append(_Row(f"{name} / {case['peer']}", values, row["ratio"], _DSEC_COLOUR))
    caption = "DSec's time over its peer's median; left of the line is faster"
    return _plot(rows, caption, is_ratio=True) if rows else ""
