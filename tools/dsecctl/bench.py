"""The `bench` subcommand."""

import json
import sys
from typing import IO

import click

from dsec.tools.dsecctl import output
from libdsec import Unsupported

_CASES = ("lifecycle", "exec", "burst", "stop", "session", "files", "fork")
_LAYER_CASES = ("cold-start", "prefetch", "cached", "workspace")
_DENSITY_CASES = ("density", "pause", "ksm", "classes", "overcommit")
_NETWORK_CASES = ("rules", "domain", "linked")
_VM_CASES = ("vm-start", "vm-dax", "vm-balloon", "vm-fork", "vm-restore")
_ALL_CASES = (
    *(*_CASES, *_LAYER_CASES, *_DENSITY_CASES, *_NETWORK_CASES),
    *("fncall", "fncall-burst", *_VM_CASES, "cluster-exec", "cluster-placement"),
)


@click.command()
@click.argument("cases", nargs=-1, type=click.Choice(_ALL_CASES))
@click.option("--image", default="debian", show_default=True, help="It needs /bin/sh and tar.")
@click.option("--samples", default=200, show_default=True, type=click.IntRange(1, 100_000))
@click.option("--burst-size", default=1000, show_default=True, type=click.IntRange(1, 8000))
@click.option("--bursts", default=3, show_default=True, type=click.IntRange(1, 100))
@click.option("--file-mb", default=1024, show_default=True, type=click.IntRange(1, 16384))
@click.option("--count", default=3200, show_default=True, type=click.IntRange(2, 16000))
@click.option("--task", metavar="TEXT", help="For cold-start and prefetch, in place of their own.")
@click.option("-o", "--output", "file", type=click.File("w", lazy=False), help="Also write JSON.")
@output.json_option
def bench(
    cases: tuple[str, ...],
    image: str,
    samples: int,
    burst_size: int,
    bursts: int,
    file_mb: int,
    count: int,
    task: str | None,
    file: IO[str] | None,
    as_json: bool,
) -> None:
    """Time DSec beside crun, runc, bubblewrap and a bare spawn, taking turns.

    It needs root and an idle machine, and starts a private daemon. The cases after `fork` run
    only when named: see docs/performance.md.

    \b
    Examples:
      sudo dsecctl bench
      sudo dsecctl bench exec lifecycle --samples 1000 -o run.json
    """
    if sys.platform != "linux":
        raise Unsupported("the benchmarks run only on Linux")
    from dsec.tools.bench import report, runner

    settings = runner.Settings(image, samples, burst_size, bursts, file_mb, task, count)
    document = runner.run(cases or _CASES, settings, lambda line: click.echo(line, err=True))
    if file:
        json.dump(document, file, indent=2)
    if as_json:
        output.print_json(document)
    else:
        for case in document["cases"]:
            click.echo(f"\n{case['name']}: {case['description']}")
            if case["rows"]:
                output.print_table(*report.table(case))
            for name, value in case.get("figures", {}).items():
                click.echo(f"{name}: {value:.1f}")
