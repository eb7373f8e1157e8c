"""The subcommands that say how jobs have fared: `job ls`, `job show` and `job export`."""

import json
from collections.abc import Iterator

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.connect import connect
from libdsec import JobCategory, JobInfo, JobReport
from libdsec.summaries import OUTCOMES

_SHOWN_IDS = 5
_SECTIONS = {
    "suspect": "Passed, with a suspicious event",
    "outcome": "Outcomes",
    "cause": "Causes of failure",
    "event": "Events",
    "fault": "Whose fault the ending was",
    "ending": "Endings other than a stop",
    "error": "Commonest errors",
    "reward": "Rewards",
    "memory": "Peak memory, of the limit",
}
"""The heading of each kind of category, in the order in which they are shown."""
_MAX_SHOWN_CATEGORIES = {"error": 10, "reward": 10}


@click.group()
def job() -> None:
    """See how jobs have fared.

    \b
    Examples:
      dsecctl job ls
      dsecctl job show eval
    """


def _warn_if_partial(info: JobInfo) -> None:
    if info.missing_nodes:
        output.complain(f"these nodes are down, and left out: {', '.join(info.missing_nodes)}")


def _mean_reward(info: JobInfo) -> str:
    return "-" if info.mean_reward is None else f"{info.mean_reward:.3g}"


@job.command("ls")
@output.json_option
def list_jobs(as_json: bool) -> None:
    """List the jobs, the most recently active first.

    \b
    Example:
      dsecctl job ls
    """
    with connect() as client:
        infos = client.list_jobs()
    if infos:
        _warn_if_partial(infos[0])
    if as_json:
        output.print_json(infos)
        return

    def row(info: JobInfo) -> list[str]:
        counts = [info.sandboxes, *(info.outcomes.get(each, 0) for each in OUTCOMES)]
        counts += [info.suspects, sum(info.function_calls.values())]
        return [info.job, *map(str, counts), _mean_reward(info), output.age(info.last_at)]

    headings = ["job", "sandboxes", *OUTCOMES, "suspects", "calls", "reward", "active"]
    output.print_table([*map(str.upper, headings)], map(row, infos))


def _category_line(name: str, category: JobCategory, width: int) -> str:
    kind, _, value = name.partition(":")
    if kind == "memory":
        value = f"{value}% to {int(value) + 10}%"
    ids = " ".join(each[:12] for each in category.ids)
    more = " ..." if category.count > len(category.ids) else ""
    return f"{category.count:>7}  {output.printable(value or kind):<{width}}  {ids}{more}".rstrip()


def _lines(report: JobReport) -> Iterator[str]:
    yield (
        f"{output.printable(report.job)}: {report.sandboxes} sandboxes, "
        f"mean reward {_mean_reward(report)}, {report.waited_s:.1f} s of waiting for the platform"
    )
    for kind, heading in _SECTIONS.items():
        names = [each for each in report.categories if each.partition(":")[0] == kind]
        if kind == "memory":
            names.sort(reverse=True)
        shown = names[: _MAX_SHOWN_CATEGORIES.get(kind)]
        if shown:
            yield f"\n{heading}"
        yield from (_category_line(name, report.categories[name], width=22) for name in shown)
        if len(names) > len(shown):
            yield f"{'':>7}  and {len(names) - len(shown)} others"
    if report.function_calls:
        yield "\nFunction calls"
        yield from (f"{count:>7}  {name}" for name, count in sorted(report.function_calls.items()))


@job.command()
@click.option(
    "--all-ids", is_flag=True, help=f"Show every id, and not {_SHOWN_IDS} of each category."
)
@output.json_option
@click.argument("name", metavar="JOB")
def show(name: str, all_ids: bool, as_json: bool) -> None:
    """Sort a job's sandboxes by outcome, cause, event and more. Likely reward hacks come first.

    \b
    Examples:
      dsecctl job show eval
      dsecctl job show --json eval | jq -r '.failed[]'
    """
    with connect() as client:
        report = client.job_report(name, max_ids=None if all_ids or as_json else _SHOWN_IDS)
    _warn_if_partial(report)
    if as_json:
        output.print_json(report)
    else:
        click.echo("\n".join(_lines(report)))


@job.command()
@click.option(
    "-c",
    "--category",
    "categories",
    multiple=True,
    metavar="NAME",
    help="Only this category's sandboxes.",
)
@click.argument("name", metavar="JOB")
def export(name: str, categories: list[str]) -> None:
    """Print a line of JSON for each of a job's sandboxes.

    \b
    Example:
      dsecctl job export --category cause:memory eval | jq .labels
    """
    with connect() as client:
        _warn_if_partial(client.job_report(name, max_ids=0))  # An unknown job raises.
        for each in client.summaries(job=name, categories=categories):
            click.echo(json.dumps(vars(each)))
