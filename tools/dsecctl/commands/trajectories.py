"""The subcommands on a sandbox's log: `log` shows its steps, and `replay` runs them again."""

import base64
import json
import sys
import time
from collections.abc import Iterator

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.completion import sandbox_ids
from dsec.tools.dsecctl.connect import connect
from dsec.tools.dsecctl.options import named_variables
from libdsec import Step
from libdsec.trajectory import describe

_SHOWN_LINES = 20
_SHOWN_COLUMNS = 200


def _jsonable(value: object) -> object:
    """Convert a value for JSON. Bytes become text if they are UTF-8, or else {"base64": ...}."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, dict):
        names = (k.decode(errors="backslashreplace") if isinstance(k, bytes) else k for k in value)
        return dict(zip(names, map(_jsonable, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return [_jsonable(each) for each in value]
    return _jsonable(vars(value)) if hasattr(value, "__dataclass_fields__") else value


def _ending(step: Step) -> str:
    """Describe how a step ended, and how long it took."""
    if step.operation == "end":
        return f"{step.reply['reason']} ({step.reply['fault']})"
    if step.ended_at is None:
        return "unfinished"
    how = "ok"
    if step.error:
        how = f"{step.error['type']}: {step.error['message']}"
    elif step.operation == "verify" and not step.result:
        how = "no verdict"
    elif step.result:
        how = f"exit {step.result.exit_code}"
        if step.result.outcome != "exited":
            how += f" ({step.result.outcome})"
    how += f", {step.ended_at - step.started_at:.3f} s"
    if not step.is_whole:
        how += ", kept in part"
    return how


def _both_ends(text: str) -> list[str]:
    """Return the first and the last lines of an output, since the last often say how it went."""
    lines = text.removesuffix("\n").split("\n") if text else []
    if len(lines) <= _SHOWN_LINES:
        return lines
    half = _SHOWN_LINES // 2
    return [*lines[:half], f"... {len(lines) - _SHOWN_LINES} more lines", *lines[-half:]]


def _lines(step: Step) -> Iterator[str]:
    """Yield a step's heading, and the ends of its standard output (`|`) and error (`!`)."""
    clock = time.strftime("%H:%M:%S", time.localtime(step.started_at))
    yield f"{step.number:>4} {clock} {describe(step.operation, step.arguments)} -> {_ending(step)}"
    for mark, text in (("|", step.shown_output("stdout")), ("!", step.shown_output("stderr"))):
        for line in _both_ends(text):
            cut = "..." if len(line) > _SHOWN_COLUMNS else ""
            yield f"     {mark} {line[:_SHOWN_COLUMNS].expandtabs()}{cut}"


@click.command()
@click.option(
    "-f", "--follow", is_flag=True, help="Print steps as they end, until the sandbox ends."
)
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each step.")
@click.argument("id", shell_complete=sandbox_ids)
def log(id: str, follow: bool, as_json: bool) -> None:
    """Show a sandbox's operations and their results, also after its end.

    \b
    Examples:
      dsecctl log --follow 3fa9
      dsecctl log --json 3fa9 | jq .result.exit_code
    """

    def show(step: Step) -> None:
        lines = [json.dumps(_jsonable(step))] if as_json else map(output.printable, _lines(step))
        click.echo("\n".join(lines))

    with connect() as client:
        steps = client.trajectory(id, follow=follow, on_step=show if follow else None)
    if not follow:
        for step in steps:
            show(step)


@click.command()
@click.option(
    "--secret",
    "secrets",
    multiple=True,
    metavar="NAME",
    callback=named_variables,
    help="One of your variables, which holds a value that the log lacks.",
)
@click.option("--keep", is_flag=True, help="Leave the new sandbox running, and print its id.")
@output.json_option
@click.argument("id", shell_complete=sandbox_ids)
def replay(id: str, secrets: list[tuple[str, str]], keep: bool, as_json: bool) -> None:
    """Run a sandbox's operations again in a fresh one, and show where the results differ.

    It exits with 1 if any do. Give --secret for each that the sandbox listed, in the same order,
    and then for each [secret NAME] in its log whose true value matters.

    \b
    Example:
      dsecctl replay 3fa9
    """
    from dsec.tools.dsecctl import event_loop, rerun

    address = click.get_current_context().find_root().obj
    sandbox_id, verdicts = event_loop.run(rerun.rerun(address, id, secrets, keep=keep))
    differing = [each for each in verdicts if each.differences]
    if as_json:
        output.print_json({"id": sandbox_id, "steps": verdicts})
    else:
        for each in verdicts:
            if each.differences or each.skipped:
                how = f"is skipped: {each.skipped}" if each.skipped else "differs"
                lines = [f"step {each.number}, {each.description}, {how}"]
                lines += (f"  {line}" for line in each.differences)
                click.echo("\n".join(map(output.printable, lines)))
        ran = sum(not each.skipped for each in verdicts)
        summary = f"{len(differing)} of {ran} steps differ"
        click.echo(f"{summary} in {sandbox_id}" if keep else summary)
    sys.exit(1 if differing else 0)
