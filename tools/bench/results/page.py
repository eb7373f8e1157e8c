"""Renders a run as one HTML page, which needs no other file and no script."""

import time
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

from dsec.tools.bench.results import plots, summary
from dsec.tools.bench.results.runs import Run, title

_STYLE = """
body { font: 15px/1.45 sans-serif; color: #222; max-width: 860px; margin: 2em auto; padding: 0 1em }
h2 { margin: 1.8em 0 0; border-top: 1px solid #ddd; padding-top: .8em }
table { border-collapse: collapse; margin: .6em 0; display: block; overflow-x: auto }
td, th { padding: .15em 0 .15em 1.5em; text-align: right; font-variant-numeric: tabular-nums }
td:first-child, th:first-child { padding-left: 0; text-align: left }
.facts td { text-align: left }
"""


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(x))}</{tag}>" for x in cells) + "</tr>"

    top = f"<table>{line('th', headings)}" if headings else '<table class="facts">'
    return top + "".join(line("td", row) for row in rows) + "</table>"


def _facts(facts: dict[str, Any]) -> str:
    """Render a map as a table of two columns, without the values that are None."""
    rows = []
    for name, value in facts.items():
        if value is not None:
            shown = "; ".join(map(str, value)) if isinstance(value, list) else value
            rows.append((name.replace("_", " "), shown))
    return _table((), rows)


def _parts(run: Run) -> Iterator[str]:
    yield '<!doctype html><html lang="en"><meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"<title>{escape(title(run))}</title><style>{_STYLE}</style><h1>{escape(title(run))}</h1>"
    yield f"<p>{time.strftime('Measured on %Y-%m-%d at %H:%M UTC.', time.gmtime(run['time']))}</p>"
    yield plots.overview(run)
    for kind, heading in (("failed", "Cases that failed"), ("skipped", "Cases that were skipped")):
        if run.get(kind):
            yield f"<h2>{heading}</h2>{_facts(run[kind])}"
    for case in run["cases"]:
        yield f"<h2>{escape(case['name'])}</h2><p>{escape(case['description'])}</p>"
        if case["rows"]:
            yield plots.samples(case) + _table(*summary.table(case))
        if figures := case.get("figures"):
            yield _table((), ((name, f"{value:,.1f}") for name, value in figures.items()))
    yield f"<h2>The machine</h2>{_facts(run['machine'])}<h2>Settings</h2>{_facts(run['settings'])}"
    yield "</html>\n"


def page(run: Run) -> str:
    return "\n".join(_parts(run))
