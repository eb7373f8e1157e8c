"""The options and arguments that several subcommands share."""

import math
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from dsec.tools.dsecctl.completion import layer_names
from dsec.tools.dsecctl.pairs import pairs_option
from libdsec.args import BACKENDS

F = TypeVar("F", bound=Callable[..., Any])

# As with Docker, options come first, and all after the image or id belongs to the command.
TAKES_A_COMMAND = {"allow_interspersed_args": False}

_MIB_IN_A_UNIT = {"m": 1, "g": 1 << 10, "t": 1 << 20}


def _megabytes(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    """Convert a size such as 512m or 4g to MiB. A bare number is in MiB already."""
    if text is None:
        return None
    found = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)(?:([mgt])i?b?)?", text.lower())
    if not found:
        raise click.BadParameter(f"{text!r} is not a size such as 512m or 4g")
    return round(float(found[1]) * _MIB_IN_A_UNIT[found[2] or "m"])


def seconds(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    """Refuse NaN as a number of seconds, since click's ranges let it through."""
    if value is not None and math.isnan(value):
        raise click.BadParameter("it is not a number")
    return value


def named_variables(
    context: click.Context, option: click.Parameter, names: list[str]
) -> list[tuple[str, str]]:
    """Return the name and the value of each of the caller's variables that an option names."""
    for name in names:
        if name not in os.environ:
            # Only its start is shown, in case the user has passed the secret itself.
            raise click.BadParameter(
                f"there is no variable {name[:3]}...; give a name, not a value"
            )
    return [(name, os.environ[name]) for name in names]


def _values_of_variables(
    context: click.Context, option: click.Parameter, names: list[str]
) -> list[str]:
    return [value for _, value in named_variables(context, option, names)]


secret_option = click.option(
    "--secret",
    "secrets",
    multiple=True,
    metavar="NAME",
    callback=_values_of_variables,
    help="One of your variables, whose value is kept out of the log.",
)


def _options(*options: Callable[[F], F]) -> Callable[[F], F]:
    """Combine several options into one decorator. `--help` shows them in this order."""

    def apply(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return apply


def size_option(*names: str, help: str) -> Callable[[F], F]:
    """Make an option that takes a size such as 512m, and gives MiB."""
    return click.option(*names, callback=_megabytes, metavar="SIZE", help=help)


layer_option = click.option(
    "--layer",
    "layers",
    multiple=True,
    metavar="NAME",
    shell_complete=layer_names,
    help="Stack a layer over the image. Repeat it, lowest first.",
)
process_options = _options(
    pairs_option("-e", "--env", help="Set a variable. NAME alone passes on your own."),
    click.option("-u", "--user", metavar="USER[:GROUP]", help="A name or an id."),
    click.option("-w", "--workdir", metavar="PATH", help="The working directory."),
)
network_options = _options(
    click.option(
        "--allow", multiple=True, metavar="TARGET", help="A service, a domain or a range."
    ),
    click.option("--deny", multiple=True, metavar="TARGET", help="The most specific rule wins."),
)
gpu_options = _options(
    click.option("--gpus", type=int, help="How many GPUs or MIG instances."),
    click.option("--gpu-mode", type=click.Choice(["exclusive", "shared"])),
)


def take_rules(fields: dict[str, Any]) -> dict[str, bool]:
    """Remove the values of `--allow` and `--deny` from `fields`, and return them as rules."""
    allowed = dict.fromkeys(fields.pop("allow"), True)
    denied = dict.fromkeys(fields.pop("deny"), False)
    return allowed | denied


sandbox_options = _options(
    click.option("--backend", type=click.Choice([*BACKENDS]), help="Default: container."),
    size_option("--data-disk", "data_disk_mb", help="A microVM's plain disk, for Docker."),
    click.option("--firmware", type=click.Choice(["bios", "uefi"]), help="A full VM's."),
    click.option(
        "--no-aether", "aether", flag_value=False, default=None, help="The VM has no aether."
    ),
    layer_option,
    size_option("-m", "--memory", "memory_limit_mb", help="Such as 512m or 8g. Default: 4g."),
    click.option("--cpus", "cpu_cores_limit", type=float, help="CPU limit, in cores."),
    click.option("--pids-limit", type=int, help="Most processes and threads. Default: 4096."),
    size_option("--disk", "disk_limit_mb", help="Limit on what it writes. Default: none."),
    size_option("--shm-size", "shm_size_mb", help="Size of /dev/shm. Default: half the memory."),
    click.option("--ttl", "ttl_running_stop", type=float, help="Idle seconds. Default: 1800."),
    click.option("--on-idle", type=click.Choice(["stop", "pause"]), help="Default: stop."),
    click.option("--paused-ttl", "ttl_paused_stop", type=float, help="Seconds. Default: a day."),
    click.option("--qos", type=click.Choice(["best_effort", "latency_sensitive"])),
    click.option("--ksm", is_flag=True, help="Let equal pages be merged with others'."),
    click.option("--ksm-fixed-layout", is_flag=True, help="Fix addresses and Python's hash seed."),
    click.option("--hostname"),
    click.option("--job", help="The job that it belongs to."),
    click.option(
        "--keep-disk",
        type=click.Choice(["never", "failed", "always"]),
        help="Keep its changes after its end. Default: never.",
    ),
    pairs_option("-l", "--label", "labels", help="Set a label."),
    click.option(
        "--shell-init", metavar="TEXT", help="Shell text for the SDK's shells to run first."
    ),
    gpu_options,
    network_options,
    click.option("--group", help="Share a network with the job's others of this group."),
    click.option(
        "--alias", "aliases", multiple=True, metavar="NAME", help="Its name in the group."
    ),
    click.option(
        "--protect",
        "protected_paths",
        multiple=True,
        metavar="PATH",
        help="Even root cannot change it.",
    ),
    click.option(
        "--hide", "hidden_paths", multiple=True, metavar="PATH", help="Even root cannot read it."
    ),
    secret_option,
    process_options,
)
command_options = _options(
    click.option("-i", "--interactive", is_flag=True, help="Pass on standard input."),
    click.option("-t", "--tty", is_flag=True, help="Give the command a terminal."),
    click.option("--timeout", type=float, help="Kill the command after this many seconds."),
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
)


def command_words(words: tuple[str, ...]) -> tuple[str, ...]:
    """Return the command that follows the image or id, without any leading `--`."""
    if words[:1] == ("--",):
        return words[1:]
    if words and words[0].startswith("-"):
        raise click.UsageError(f"{words[0]} is not a command; options go before the image or id")
    return words
