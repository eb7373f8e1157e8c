"""The `docker-api` subcommand, which serves Docker's Engine API in front of a node or a cluster."""

import functools
import resource
import signal
import sys
from pathlib import Path

import anyio
import click

from dsec.tools.dsecctl.options import seconds
from libdsec import DSecClient, local_sockets, logs
from libdsec.docker_api.server import Server
from libdsec.docker_api.tasks import in_background

_MOST_OPEN_FILES = 1 << 20


async def _serve(address: str | None, path: Path, idle_limit_s: float | None) -> int:
    """Serve until a signal comes, and return its number."""
    async with DSecClient(address) as client:
        with (
            local_sockets.listen(path, None) as listener,
            anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals,
        ):
            server = Server(client, path.with_name(f"{path.name}.state"), idle_limit_s=idle_limit_s)
            announce = functools.partial(click.echo, f"DOCKER_HOST=unix://{path}")
            async with in_background(lambda: server.serve(listener, announce)):
                return await anext(signals)


@click.command("docker-api")
@click.option(
    "--socket",
    "path",
    required=True,
    type=click.Path(path_type=Path),
    help="The Unix socket to listen on. Only you can connect to it.",
)
@click.option(
    "--idle-limit",
    type=click.FloatRange(0, min_open=True),
    callback=seconds,
    help="Remove a container that has had no call for this many seconds. Default: never.",
)
@click.pass_obj
def docker_api(address: str | None, path: Path, idle_limit: float | None) -> None:
    """Serve Docker's Engine API until Ctrl-C, so that Docker's clients use DSec.

    It prints the variable to set for them. Containers run on when it ends.

    \b
    Examples:
      dsecctl docker-api --socket ~/dsec-docker.sock &
      DOCKER_HOST=unix://$HOME/dsec-docker.sock docker run --rm debian echo hello
    """
    logs.configure("warning")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, _MOST_OPEN_FILES), most_files))
    # Under asyncio, anyio serves each request more slowly than under trio.
    sys.exit(128 + anyio.run(_serve, address, path.absolute(), idle_limit, backend="trio"))
