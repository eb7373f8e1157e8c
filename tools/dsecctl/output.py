"""Tables, JSON, errors and progress. Text from images and sandboxes never drives the terminal."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NoReturn

import click

from libdsec import Progress, Result

FAILURE = 125
_OUTCOMES = {
    "timed_out": "timed out",
    "out_of_memory": "was killed for lack of memory",
    "compile_error": "did not compile",
}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def complain(message: str) -> None:
    click.echo("dsecctl: " + "\n".join(map(printable, message.split("\n"))), err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=vars))


def _as_text(result: Result) -> dict[str, object]:
    fields = {
        name: _as_text(value) if isinstance(value, Result) else value
        for name, value in vars(result).items()
        if not isinstance(value, bytes)
    }
    return fields | {"stdout": result.stdout, "stderr": result.stderr}


def exit_with(result: Result, as_json: bool) -> NoReturn:
    """Shows any output that it holds."""
    if as_json:
        print_json(_as_text(result))
    else:
        for stream, data in ((sys.stdout, result.stdout_bytes), (sys.stderr, result.stderr_bytes)):
            if data:
                stream.buffer.write(data)
                stream.flush()
        if result.outcome in _OUTCOMES:
            complain(f"the command {_OUTCOMES[result.outcome]}")
    sys.exit(result.exit_code)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Plain columns that are never wrapped or cut, so that awk can read them."""
    lines = [headings, *([*map(printable, row)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["   ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    click.echo("\n".join(table(headings, rows)))


def size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def age(moment: float) -> str:
    seconds = max(0, int(time.time() - moment))
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length} {unit} ago"
    return f"{seconds} s ago"


@contextlib.contextmanager
def show_progress(subject: str) -> Iterator[Callable[[Progress], None]]:
    """A bar on a terminal; elsewhere a line for each stage and every 10 s. Silent until called."""
    last: tuple[str, float] = ("", 0)

    def describe(progress: Progress) -> str:
        amount = f" {size(progress.done)}" if progress.done else ""
        amount += f" of {size(progress.total)}" if amount and progress.total else ""
        return printable(f"{subject}: {progress.stage}{amount}")

    def as_lines(progress: Progress) -> None:
        nonlocal last
        if progress.stage != last[0] or time.monotonic() > last[1] + 10:
            last = (progress.stage, time.monotonic())
            click.echo(describe(progress), err=True)

    if not sys.stderr.isatty():
        yield as_lines
        return

    from rich import console, progress  # late: it takes longer to import than a command to run

    columns = (progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False))
    bar = progress.Progress(
        *columns, progress.BarColumn(), console=console.Console(stderr=True), transient=True
    )

    def as_bar(now: Progress) -> None:
        nonlocal last
        if now.stage != last[0]:
            last = (now.stage, 0)
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task("", total=now.total)
            bar.start()
        bar.update(bar.task_ids[0], description=describe(now), completed=now.done)

    try:
        yield as_bar
    finally:
        if last[0]:
            bar.stop()
