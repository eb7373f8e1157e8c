"""The command line of `tools/dev parity`."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import click

from dsec.tools.harness import cgroup_views
from dsec.tools.harness.bounded_run import bounded_run
from libdsec import DSecError
from parity import allowed, comparison, cpython, golang, report, root, stress_ng
from parity.results import Baseline, Module
from parity.sides import Runc, Sandboxes
from parity.suites import Suite
from support.nodes import Node

SUITES = {suite.name: suite for suite in (golang.SUITE, cpython.SUITE, stress_ng.SUITE)}


def _modules_of(suite: Suite, runc: Runc) -> list[str]:
    output = runc.run(suite.list_script, suite.timeout)
    if output.exit_code != 0 or not output.stdout.split():
        raise click.ClickException(f"cannot list the modules of {suite.name}: {output.stderr}")
    return sorted({*output.stdout.split()} - {*suite.left_out})


def _choose(parts: tuple[str, ...], is_short: bool, runc: Runc) -> list[Module]:
    known, chosen = {}, {}
    for part in parts or SUITES:
        suite_name, _, name = part.partition(":")
        suite = SUITES[suite_name]
        if suite_name not in known:
            known[suite_name] = _modules_of(suite, runc)
        if name and name not in known[suite_name]:
            raise click.UsageError(f"{suite_name} has no module {name!r}")
        for each in [name] if name else suite.short if is_short else known[suite_name]:
            chosen[suite_name, each] = Module(suite, each)
    return [*chosen.values()]


def _check_parts(context: click.Context, parameter: click.Parameter, parts: tuple[str, ...]):
    for part in parts:
        suite, _, name = part.partition(":")
        if suite not in SUITES:
            raise click.UsageError(f"{suite!r} is not one of: {', '.join(SUITES)}")
        if name in SUITES[suite].left_out:
            raise click.UsageError(f"{part} is left out. {SUITES[suite].left_out[name]}.")
    return parts


@contextlib.contextmanager
def _sides() -> Iterator[tuple[root.Root, Runc, Sandboxes]]:
    """Start a daemon of our own, inside a bounded run that holds runc's containers too."""
    with bounded_run(root.CACHE.with_name("vitals.log"), "parity") as run:
        built = root.build()
        cgroup_views.arrange(run)
        scratch = run.make_directory(Path("/var/tmp"), "dsec-parity-")
        scratch.chmod(0o755)
        store = built.tarball.with_name("store")
        with contextlib.closing(Node(scratch / "node", store=store)) as node:
            sandboxes = Sandboxes(node.client, built)
            yield built, Runc(built, scratch, sandboxes.memory_mb, sandboxes.pids), sandboxes


@click.command()
@click.option("--short", is_flag=True, help="Of each suite, run only the modules that CI runs.")
@click.option("--runc-only", is_flag=True, help="Only record runc's results, for a later run.")
@click.option(
    "--jobs",
    type=click.IntRange(1, 16),
    default=min(4, len(os.sched_getaffinity(0))),
    help="How many modules run at a time.",
)
@click.argument("parts", nargs=-1, callback=_check_parts)
def main(short: bool, runc_only: bool, jobs: int, parts: tuple[str, ...]) -> None:
    """Run other people's tests in a sandbox and under runc with Docker's defaults, and compare.

    Each of PARTS is a suite (cpython, stress-ng or go) or a module of one, such as cpython:test_os,
    stress-ng:splice or go:os/exec. The default is all three suites.
    """
    try:
        allowances = [] if runc_only else allowed.load()
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    started = time.monotonic()
    suites: dict[str, list[comparison.Compared]] = {}
    with _sides() as (built, runc, sandboxes), ThreadPoolExecutor(jobs) as pool:
        baseline = Baseline(runc, built)

        def work(module: Module) -> list[comparison.Compared]:
            expected = baseline.get(module)
            if runc_only:
                return []
            return comparison.compare(
                str(module),
                (expected, module.verdicts(module.run(sandboxes))),
                lambda: (baseline.renew(module), module.verdicts(module.run(sandboxes))),
                allowances,
            )

        modules = {pool.submit(work, each): each for each in _choose(parts, short, runc)}
        try:
            for count, future in enumerate(as_completed(modules), 1):
                module, seconds = modules[future], time.monotonic() - started
                print(f"[{count}/{len(modules)}, {seconds:.0f} s] {module}", flush=True)
                report.print_findings(future.result())
                suites.setdefault(module.suite.name, []).extend(future.result())
        finally:
            pool.shutdown(cancel_futures=True)
    if not runc_only:
        report.print_counts(suites)
        sys.exit("\n".join(report.objections(suites)) or 0)


if __name__ == "__main__":
    try:
        main(prog_name="tools/dev parity")
    except DSecError as error:
        sys.exit(f"tools/dev parity: {error}")
