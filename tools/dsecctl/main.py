"""The entry point of `dsecctl`, which gathers the subcommands and turns errors into exit codes."""

import gc
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

import click

from dsec.tools.dsecctl import signals
from dsec.tools.dsecctl.output import FAILURE, complain
from libdsec import DSecError

_SUBCOMMANDS = {
    "bench": "commands.bench:bench",
    "cluster": "commands.cluster:cluster",
    "completion": "completion:completion",
    "cp": "commands.files:copy",
    "create": "commands.sandboxes:create",
    "diff": "commands.diffs:diff",
    "docker-api": "commands.docker_api:docker_api",
    "doctor": "commands.node:doctor",
    "drain": "commands.node:drain",
    "events": "commands.rewards:events",
    "exec": "commands.processes:execute",
    "fn": "commands.fncalls:fncall",
    "fork": "commands.snapshots:fork",
    "image": "commands.images:image",
    "inspect": "commands.sandboxes:inspect",
    "install": "commands.install:install",
    "job": "commands.jobs:job",
    "layer": "commands.layers:layer",
    "log": "commands.trajectories:log",
    "network": "commands.network:network",
    "pack-diff": "commands.snapshots:pack_diff",
    "pause": "commands.sandboxes:pause",
    "port-forward": "commands.ports:port_forward",
    "project": "commands.projects:project",
    "ps": "commands.ps:ps",
    "replay": "commands.trajectories:replay",
    "resume": "commands.sandboxes:resume",
    "rollout": "commands.rollouts:rollout",
    "run": "commands.processes:run",
    "stop": "commands.sandboxes:stop",
    "task": "commands.tasks:task",
    "top": "commands.top:top",
    "ui": "commands.ui:ui",
    "uninstall": "commands.install:uninstall",
    "verify": "commands.rewards:verify",
    "vm": "commands.vms:vm",
}
"""Each subcommand's module and function."""


class _LazyCommands(Mapping[str, click.Command]):
    """The subcommands by name. For a quick start, each is imported when it is looked up."""

    def __getitem__(self, name: str) -> click.Command:
        module, _, function = _SUBCOMMANDS[name].partition(":")
        command: click.Command = getattr(import_module(f"{__package__}.{module}"), function)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_SUBCOMMANDS)

    def __len__(self) -> int:
        return len(_SUBCOMMANDS)


def _fill_closed_standard_streams() -> None:
    """Open /dev/null on any of descriptors 0 to 2 that is closed, so that no socket takes it."""
    fd = os.open(os.devnull, os.O_RDWR)
    while fd <= 2:
        fd = os.open(os.devnull, os.O_RDWR)
    os.close(fd)


class Dsecctl(click.Group):
    """The top-level group. It exits with 125 for its own errors, and with 128 + N for signal N."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        _fill_closed_standard_streams()
        click.UsageError.exit_code = FAILURE  # click's usual 2 could be the command's own code
        return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        signals.install()
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(128 + signal.SIGPIPE)
        except (DSecError, OSError) as error:
            complain(str(error))
            sys.exit(FAILURE)


@click.group(
    cls=Dsecctl, commands=_LazyCommands(), context_settings={"help_option_names": ["-h", "--help"]}
)
@click.option(
    "--address",
    metavar="URL",
    envvar="DSEC_ADDRESS",
    help="The node's socket, ssh://[USER@]HOST for a node elsewhere, or tls://HOST:PORT for a "
    "cluster. Default: $DSEC_ADDRESS, else unix:///run/dsec/dsecd.sock.",
)
@click.version_option(package_name="dsec")
@click.pass_context
def main(context: click.Context, address: str | None) -> None:
    """Run and manage DSec sandboxes.

    Exit code 125 means that dsecctl or the node failed. Any other is the command's own.

    \b
    Examples:
      sudo dsecctl image bootstrap
      sudo dsecctl run debian -- python3 -c 'print(6 * 7)'
      sudo dsecctl doctor
    """
    context.obj = address
    gc.freeze()  # The subcommand has been imported, and none of that needs to be scanned again.
    gc.enable()
