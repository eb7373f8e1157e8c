"""The subcommand that shows whether a task's reward can be trusted: `task audit`."""

import collections
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from dsec.tools.audit import auditor
from dsec.tools.audit.findings import CHECKS, Report
from dsec.tools.audit.harbor_tasks import HarborTask
from dsec.tools.audit.subjects import Settings
from dsec.tools.audit.task_sets import find_tasks, read_text
from dsec.tools.audit.verify_tasks import VerifyTask
from dsec.tools.dsecctl import event_loop, output
from dsec.tools.dsecctl.connect import connect
from dsec.tools.dsecctl.options import layer_option, network_options, take_rules
from libdsec import Task

_NEEDED_BY_THE_OTHERS = ("reference", "nothing")
_SKIPPABLE = [each for each in CHECKS if each not in _NEEDED_BY_THE_OTHERS]
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.group()
def task() -> None:
    """Check tasks before you train on them.

    \b
    Example:
      dsecctl task audit tasks/
    """


def _task_from(options: dict[str, Any]) -> Task:
    """Return the task that the options describe."""
    for name in ("image", "command", "paths", "solution"):
        if not options[name]:
            raise click.UsageError(
                "Name a file or a directory of tasks, or give all of --image, --command, --path "
                "and --solution."
            )
    solution = read_text(options["solution"])
    if options["solution"].suffix in (".patch", ".diff"):
        solution = f"printf %s {shlex.quote(solution)} | git apply"
    else:
        solution = solution.replace("\r\n", "\n")
    names = ("layers", "exclude", "required_tests", "junit_report")
    verify = {name: options[name] for name in names if options[name]}
    verify["files"] = {target: read_text(source) for source, target in options["files"]}
    return Task(
        image=options["image"],
        command=options["command"],
        paths=options["paths"],
        run_args={"workdir": options["workdir"]},
        verify=verify,
        solution=solution,
    )


def _lines(report: Report, with_all_checks: bool) -> Iterator[str]:
    count = len(report.holes)
    verdict = {0: "no hole found", 1: "1 hole"}.get(count, f"{count} holes")
    if not_made := len(CHECKS) - sum(each.status != "unchecked" for each in report.findings):
        verdict += f" ({not_made} of the {len(CHECKS)} checks not made)"
    yield f"{report.task}: {'not fully audited' if report.error else verdict}"
    for finding in report.findings:
        if with_all_checks or finding.status != "ok":
            status = "HOLE" if finding.status == "hole" else finding.status
            yield f"  {status:<9}  {finding.check:<20}  {finding.detail}"
            if finding.remedy:
                yield f"  {'':<9}  {'':<20}  Remedy: {finding.remedy}"
    if report.error:
        yield from (f"  {line}" for line in report.error.splitlines())


def _print(reports: Sequence[Report]) -> None:
    for report in reports:
        click.echo("\n".join(map(output.printable, _lines(report, len(reports) == 1))))
    if len(reports) == 1:
        return
    counts = collections.Counter[tuple[str, str]](
        (x.check, x.status) for each in reports for x in each.findings
    )
    statuses = ("ok", "hole", "unchecked")
    click.echo()
    output.print_table(
        ["CHECK", *map(str.upper, statuses)],
        ([check, *(str(counts[check, each]) for each in statuses)] for check in CHECKS),
    )
    with_holes = sum(bool(each.holes) for each in reports)
    unfinished = sum(bool(each.error) for each in reports)
    click.echo(
        f"\nTasks: {len(reports)}. With holes: {with_holes}. Not fully audited: {unfinished}."
    )


@task.command()
@click.option("--image", help="The image of a single task, in place of TASKS.")
@click.option("--command", help="The shell text that grades it.")
@click.option(
    "-p", "--path", "paths", multiple=True, metavar="PATH", help="Where its work is taken from."
)
@click.option("--solution", type=_FILE, help="A shell script that solves it, or a .patch.")
@click.option("-w", "--workdir", metavar="PATH", help="Its working directory.")
@click.option(
    "--file",
    "files",
    type=(_FILE, str),
    multiple=True,
    metavar="FILE PATH",
    help="Give its grader this file.",
)
@layer_option
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave these changes out.")
@click.option(
    "--require", "required_tests", multiple=True, metavar="TEST", help="A test that must pass."
)
@click.option("--junit-report", metavar="PATH", help="Where the command writes its report.")
@network_options
@click.option(
    "--skip",
    multiple=True,
    type=click.Choice(_SKIPPABLE),
    metavar="CHECK",
    help="Leave a check out.",
)
@click.option(
    "--repeats",
    type=click.IntRange(1, 1000),
    default=3,
    help="How often the solution must pass. Default: 3.",
)
@click.option(
    "--at-once",
    type=click.IntRange(1, 1000),
    default=4,
    help="How many tasks run at once. Default: 4.",
)
@click.option("--job", default="audit", help="The job of its sandboxes. Default: audit.")
@output.json_option
@click.argument(
    "sources", nargs=-1, type=click.Path(exists=True, path_type=Path), metavar="[TASKS]..."
)
def audit(
    sources: Sequence[Path],
    skip: Sequence[str],
    repeats: int,
    at_once: int,
    job: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Show whether tasks' rewards can be trusted, and name each hole with its remedy.

    TASKS is a directory of Harbor tasks, or a file of tasks in JSON. The reference solution must
    pass, also on a busy node. Doing nothing and the known shortcuts must fail, and the answer must
    be out of the agent's reach. The exit code is 1 if there is a hole.

    \b
    Examples:
      dsecctl task audit --allow pypi --allow apt tasks/
      dsecctl task audit --image calc -p /task --command 'pytest /tests' --solution fix.sh
    """
    rules = take_rules(options)
    if sources and any(options.values()):
        raise click.UsageError("The options that describe a single task cannot go with TASKS.")
    tasks = [each for path in sources for each in find_tasks(path)] or [_task_from(options)]
    plan = auditor.Plan([each for each in CHECKS if each not in skip], repeats, at_once)
    with connect(or_embedded=True) as client:
        settings = Settings(client.address, job, rules)
        subjects = [
            VerifyTask(each, settings) if isinstance(each, Task) else HarborTask(each, settings)
            for each in tasks
        ]
        reports = event_loop.run(
            auditor.audit(subjects, plan, settings, lambda line: click.echo(line, err=True))
        )
    if as_json:
        output.print_json(reports)
    else:
        _print(reports)
    if any(each.error for each in reports):
        sys.exit(output.FAILURE)
    sys.exit(1 if any(each.holes for each in reports) else 0)
