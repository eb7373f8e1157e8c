"""The `port-forward` subcommand, which relays local TCP connections to a sandbox's ports."""

import contextlib
import functools
import re
from collections.abc import Callable, Coroutine
from typing import Any

import anyio
import click
from anyio.abc import SocketAttribute, SocketStream

from dsec.tools.dsecctl import event_loop, output
from dsec.tools.dsecctl.completion import sandbox_ids
from libdsec import DSecClient, DSecError, Sandbox, SandboxEnded
from libdsec.port_relay import relay
from libdsec.sockets import is_loopback


def _ports(
    context: click.Context, argument: click.Parameter, texts: list[str]
) -> list[tuple[int, int]]:
    """Parse each [LOCAL:]PORT into a local and a remote port.

    A local port of 0 means any free one.
    """
    pairs = []
    for text in texts:
        found = re.fullmatch(r"(?:([0-9]{0,5}):)?([0-9]{1,5})", text)
        if not found or not 0 < int(found[2]) < 65536 or int(found[1] or 0) > 65535:
            raise click.BadParameter(f"{text!r} is not PORT, LOCAL:PORT or :PORT")
        remote = int(found[2])
        local = remote if found[1] is None else int(found[1] or 0)
        pairs.append((local, remote))
    return pairs


def _loopback(context: click.Context, option: click.Parameter, host: str) -> str:
    if not is_loopback(host):
        raise click.BadParameter(
            f"{host!r} is not loopback, and a forwarded port has no TLS and no password. "
            "Reach it from another machine with `ssh -L`"
        )
    return host


async def _relay(sandbox: Sandbox, port: int, local: SocketStream) -> None:
    try:
        await relay(sandbox, port, local)
    except (OSError, DSecError) as error:
        output.complain(str(error))


async def _forward(
    address: str | None, prefix: str, host: str, ports: list[tuple[int, int]]
) -> None:
    """Listen on the local ports, and relay connections until the sandbox ends."""
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(DSecClient(address))
        sandbox = await client.attach(prefix)
        servers: list[Callable[[], Coroutine[Any, Any, None]]] = []
        for local, remote in ports:
            try:
                listener = await anyio.create_tcp_listener(local_host=host, local_port=local)
            except OSError as error:
                raise OSError(f"cannot listen on {host} port {local}: {error.strerror}") from None
            await stack.enter_async_context(listener)
            click.echo(f"{host}:{listener.extra(SocketAttribute.local_port)} -> {remote}")
            handler = functools.partial(_relay, sandbox, remote)
            servers.append(functools.partial(listener.serve, handler))
        async with anyio.create_task_group() as tasks:
            for serve in servers:
                tasks.start_soon(serve)
            with contextlib.suppress(DSecError):  # raised again below, outside the task group
                while (await sandbox.info()).state != "ended":
                    await anyio.sleep(1)
            tasks.cancel_scope.cancel()
        raise SandboxEnded(f"the sandbox has ended: {(await sandbox.info()).reason}")


@click.command("port-forward")
@click.option(
    "--bind",
    default="127.0.0.1",
    show_default=True,
    callback=_loopback,
    help="The loopback address to listen on.",
)
@click.argument("id", shell_complete=sandbox_ids)
@click.argument("ports", nargs=-1, required=True, callback=_ports, metavar="[LOCAL:]PORT...")
@click.pass_obj
def port_forward(address: str | None, id: str, ports: list[tuple[int, int]], bind: str) -> None:
    """Pass local TCP connections on to a sandbox's ports, until Ctrl-C or the sandbox's end.

    With an empty LOCAL, a free port is chosen.

    \b
    Examples:
      dsecctl port-forward 3fa9 8000
      dsecctl port-forward 3fa9 8080:80 :5432
    """
    event_loop.run(_forward(address, id, bind, ports))
