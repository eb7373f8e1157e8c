"""The `bench` subcommands, which run the benchmarks, compare two runs, and plot one."""

import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

import click

from dsec.tools.bench import catalog
from dsec.tools.bench.results.summary import table
from dsec.tools.dsecctl import output
from libdsec import InvalidArgument, Unsupported

_FILE = click.Path(dir_okay=False, path_type=Path)


def _check_writable(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
    """Refuse an output file that cannot be written, before a long run starts.

    The file itself is not touched until the end.
    """
    if path is None or str(path) == "-":
        return path
    if not os.access(path if path.exists() else f"{path.parent}/.", os.W_OK):
        raise click.BadParameter(f"cannot write {path}")
    return path


def _write(path: Path, text: str) -> None:
    try:
        with click.open_file(str(path), "wb") as file:
            file.write(text.encode(errors="replace"))
    except OSError as error:
        raise InvalidArgument(f"cannot write {path}: {error.strerror}") from None


def _print(document: dict[str, Any]) -> None:
    for case in document["cases"]:
        click.echo(f"\n{case['name']}: {case['description']}")
        if case["rows"]:
            output.print_table(*table(case))
        for name, value in case.get("figures", {}).items():
            click.echo(f"{name}: {value:.2f}")


class _RunsByDefault(click.Group):
    """A group that takes `run` for its subcommand when the arguments name none."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_named = args and args[0] in (*self.commands, *ctx.help_option_names)
        if not is_named and not ctx.resilient_parsing:
            args = ["run", *args]
        return super().parse_args(ctx, args)


@click.group(cls=_RunsByDefault)
def bench() -> None:
    """Time DSec beside its peers, compare two runs, or plot one. `run` may be left out.

    \b
    Examples:
      sudo dsecctl bench all -o new.json
      dsecctl bench compare old.json new.json
      dsecctl bench report new.json -o new.html
    """


@bench.command()
@click.argument("cases", nargs=-1, type=click.Choice(["all", *catalog.CASES]), metavar="[CASE]...")
@click.option("--image", help="Default: each case's own, which is built if it is missing.")
@click.option("--samples", default=200, show_default=True, type=click.IntRange(1, 100_000))
@click.option("--burst-size", type=click.IntRange(1, 8000), help="Default: 500 a core, up to 3200.")
@click.option("--bursts", default=5, show_default=True, type=click.IntRange(1, 100))
@click.option("--file-mb", type=click.IntRange(1, 16384), help="Default: up to 1024, by memory.")
@click.option("--count", type=click.IntRange(2, 16000), help="Default: up to 3200, by memory.")
@click.option("--task", metavar="TEXT", help="For cold-start and prefetch, in place of their own.")
@click.option(
    "-o", "--output", "file", type=_FILE, callback=_check_writable, help="Also write JSON."
)
@output.json_option
def run(cases: tuple[str, ...], file: Path | None, as_json: bool, **settings: Any) -> None:
    """Time DSec beside crun, runc, bubblewrap and a bare spawn, in interleaved rounds.

    It needs root and an idle machine, and starts a private daemon. With no case, it runs the
    quick ones. docs/performance.md describes them all.

    \b
    Examples:
      sudo dsecctl bench
      sudo dsecctl bench exec lifecycle --samples 1000 -o run.json
    """
    if sys.platform != "linux":
        raise Unsupported("the benchmarks run only on Linux")
    from dsec.tools.bench import runner

    chosen = catalog.CASES if "all" in cases else (cases or catalog.USUAL)
    names = list(dict.fromkeys(chosen))  # without repeats
    # The vitals log goes beside the output, unless that is a stream or a device.
    log_directory = None
    if file and str(file) != "-" and (file.is_file() or not file.exists()):
        log_directory = file.resolve().parent
    say = functools.partial(click.echo, err=True)
    document = runner.run(names, runner.Settings(**settings), log_directory, say)
    try:
        if as_json:
            output.print_json(document)
        else:
            _print(document)
    finally:  # the results are saved even if standard output has been closed
        if file:
            _write(file, json.dumps(document, indent=2))
    problems = dict(document["failed"])
    if "all" not in cases:  # a case that was asked for by name may not be skipped
        problems |= document["skipped"]
    if problems:
        output.complain("\n".join(f"{name}: {why}" for name, why in problems.items()))
        sys.exit(output.FAILURE)


@bench.command()
@click.argument("before", type=_FILE)
@click.argument("after", type=_FILE)
@click.option("--significance", default=0.01, show_default=True, type=click.FloatRange(0, 1))
@click.option("--least-effect", default=0.1, show_default=True, type=click.FloatRange(0, 100))
@click.option("--lenient", is_flag=True, help="Pass over rows that cannot be judged.")
@output.json_option
def compare(
    before: Path,
    after: Path,
    significance: float,
    least_effect: float,
    lenient: bool,
    as_json: bool,
) -> None:
    """Say what has changed between two runs. It exits with 1 if anything is slower, or has failed.

    \b
    Example:
      dsecctl bench compare old.json new.json --least-effect 0.05
    """
    from dsec.tools.bench.results import compare, runs

    old = runs.read(before)
    new = runs.read(after)
    changes = list(compare.compare(old, new, significance, least_effect))
    for each in compare.differences(old, new):
        output.complain(f"the runs are not alike: {each}")
    for name, why in new.get("failed", {}).items():
        output.complain(f"{name} failed: {why}")

    def row(each: compare.Change) -> list[str]:
        shares = ["-" if x is None else f"{x:+.1%}" for x in (each.change, each.raw_change)]
        p = "-" if each.p is None else f"{each.p:.2g}"
        return [each.case, each.contender, *shares, p, each.verdict]

    if as_json:
        output.print_json([each._asdict() for each in changes])
    else:
        output.print_table(["CASE", "", "OVER ITS PEER", "RAW", "P", "VERDICT"], map(row, changes))
    verdicts = {each.verdict for each in changes}
    if "slower" in verdicts or new.get("failed"):
        sys.exit(1)
    if not verdicts & {"same", "faster"}:
        raise InvalidArgument("the runs have no case in common that has enough samples")
    others = verdicts - {"same", "faster"}
    if others and not lenient:
        raise InvalidArgument(f"some rows cannot be judged ({', '.join(sorted(others))})")


@bench.command()
@click.argument("file", metavar="RUN", type=_FILE)
@click.option("-o", "--output", "target", type=_FILE, callback=_check_writable, default="-")
@click.option("--svg", is_flag=True, help="Write only the plot of all cases.")
def report(file: Path, target: Path, svg: bool) -> None:
    """Write a run as one HTML page, with plots.

    \b
    Example:
      dsecctl bench report run.json -o run.html
    """
    from dsec.tools.bench.results import page, plots, runs

    document = runs.read(file)
    text = plots.overview(document) if svg else page.page(document)
    if not text:
        raise InvalidArgument(f"{file} has no case that was timed beside a peer")
    _write(target, text)
