"""The entry point of the process that serves `docker_socket`."""

import contextlib
import os
import socket
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.common.messages import Channel
from dsec.dsecd.common.service_main import SOCKET_FD, Dispatcher, begin_service
from dsec.dsecd.docker_socket import VERSION
from libdsec import logs, wire
from libdsec.client import DSecClient
from libdsec.docker_api.server import Server
from libdsec.errors import DSecError

_LISTENER_FD = SOCKET_FD + 1
_RETRY_S = 0.2


async def _serve_clients(settings: dict[str, Any]) -> None:
    """Serve the API, once the daemon answers. Clients wait in the socket's backlog until then."""
    listener = socket.socket(fileno=_LISTENER_FD)
    listener.setblocking(False)
    listener.set_inheritable(False)
    client = DSecClient(settings["node_address"], token="")
    while True:
        with contextlib.suppress(DSecError):
            await client.open()
            break
        await trio.sleep(_RETRY_S)
    server = Server(
        client,
        Path(settings["directory"]),
        group=settings["group"],
        idle_limit_s=settings["idle_limit_s"],
    )
    await server.serve(listener, lambda: None)


async def _run(settings: dict[str, Any]) -> None:
    async def attach(channel: Channel) -> None:
        await channel.send(
            wire.REPLY, {"version": VERSION, "pid": os.getpid(), "settings": settings}
        )
        await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(Dispatcher(calls={}, streams={"attach": attach}).serve)
        nursery.start_soon(_serve_clients, settings)


def main() -> None:
    settings = begin_service()
    os.set_inheritable(SOCKET_FD, False)
    logs.configure(settings["log_level"])
    trio.run(_run, settings)


if __name__ == "__main__":
    main()
