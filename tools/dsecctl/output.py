"""Prints tables, JSON, errors and progress.

Names and messages can come from images and sandboxes, so their control characters are escaped
before they reach the terminal.
"""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NoReturn

import click

from libdsec import Progress, Result

FAILURE = 125
"""The exit code when dsecctl or the node has failed, and not the user's command."""
_OUTCOMES = {
    "timed_out": "timed out",
    "out_of_memory": "was killed for lack of memory",
    "compile_error": "did not compile",
    "tests_failed": "exited with 0, but the required tests did not pass",
}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def printable(text: str) -> str:
    """Replace each character that is not printable with its backslash escape."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def complain(message: str) -> None:
    """Print an error or a warning on standard error."""
    click.echo("dsecctl: " + "\n".join(map(printable, message.split("\n"))), err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=vars))


def _as_text(result: Result) -> dict[str, object]:
    """Return a result's fields for JSON, with its output as text in place of bytes."""
    fields = {
        name: _as_text(value) if isinstance(value, Result) else value
        for name, value in vars(result).items()
        if not isinstance(value, bytes)
    }
    return fields | {"stdout": result.stdout, "stderr": result.stderr}


def exit_with(result: Result, as_json: bool) -> NoReturn:
    """Print a command's result, with any output that it holds, and exit with its exit code."""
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
    """Lay rows out in plain columns, which are never wrapped or cut, so that awk can read them."""
    lines = [headings, *([*map(printable, row)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["   ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    click.echo("\n".join(table(headings, rows)))


def size(count: float) -> str:
    """Format a number of bytes, in MB or GB."""
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def age(moment: float) -> str:
    """Format the time that has passed since a Unix time, such as "3 min ago"."""
    seconds = max(0, int(time.time() - moment))
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length} {unit} ago"
    return f"{seconds} s ago"


def show_progress(subject: str) -> contextlib.AbstractContextManager[Callable[[Progress], None]]:
    """Return a context that gives an `on_progress` callback, which reports on standard error.

    A terminal gets a bar. Anything else gets a line for each stage, and one every 10 seconds.
    Nothing is shown until the callback is called.
    """
    if sys.stderr.isatty():
        return _progress_bar(subject)
    return _progress_lines(subject)


def _describe(subject: str, progress: Progress) -> str:
    text = f"{subject}: {progress.stage}"
    if progress.done:
        text += f" {size(progress.done)}"
        if progress.total:
            text += f" of {size(progress.total)}"
    return printable(text)


@contextlib.contextmanager
def _progress_lines(subject: str) -> Iterator[Callable[[Progress], None]]:
    stage = ""
    shown_at = 0.0

    def show(progress: Progress) -> None:
        nonlocal stage, shown_at
        if progress.stage != stage or time.monotonic() > shown_at + 10:
            stage = progress.stage
            shown_at = time.monotonic()
            click.echo(_describe(subject, progress), err=True)

    yield show


@contextlib.contextmanager
def _progress_bar(subject: str) -> Iterator[Callable[[Progress], None]]:
    # Imported late, since that takes longer than most commands do.
    from rich import console, progress

    bar = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        console=console.Console(stderr=True),
        transient=True,
    )
    stage = ""

    def show(now: Progress) -> None:
        nonlocal stage
        if now.stage != stage:
            stage = now.stage
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task("", total=now.total)
            bar.start()
        bar.update(bar.task_ids[0], description=_describe(subject, now), completed=now.done)

    try:
        yield show
    finally:
        if stage:
            bar.stop()
