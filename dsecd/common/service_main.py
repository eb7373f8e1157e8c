"""A service's own side: how its process begins, and how it answers the daemon's requests."""

import contextlib
import json
import os
import socket
import sys
import traceback
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import trio
from trio.socket import SocketType

from dsec.dsecd import _native
from dsec.dsecd.common.messages import Channel
from dsec.dsecd.common.tasks import in_background
from libdsec import wire
from libdsec.errors import DSecError, Unavailable, Unsupported, error_to_wire

SOCKET_FD = 3
"""The listening Unix socket, which the daemon has made, and by which daemons reach the service."""

_ACCEPT_RETRY_S = 0.01


def begin_service() -> dict[str, Any]:
    """Let go of what the process has inherited from the daemon, and return its settings."""
    settings: dict[str, Any] = json.load(sys.stdin)
    os.chdir("/")
    _leave_the_daemons_mounts(Path(settings["mounts"]))
    return settings


def _leave_the_daemons_mounts(mounts: Path) -> None:
    """Unmount the layers here, since a copy of a mount would keep it while the service runs."""
    _native.enter_private_mount_namespace()
    points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    names = {point.rpartition(b"/")[2] for point in points}
    for name in names.intersection(os.listdir(bytes(mounts))):
        with contextlib.suppress(OSError):
            _native.unmount(mounts / os.fsdecode(name))


async def accept_forever(
    listener: socket.socket, serve: Callable[[SocketType, Any], Awaitable[None]]
) -> None:
    """Run `serve(connection, peer)` in a task for each connection.

    A bug that one connection meets is printed. It does not end the service, on which every
    sandbox depends.
    """

    async def serve_contained(connection: SocketType, peer: object) -> None:
        try:
            await serve(connection, peer)
        except Exception:
            traceback.print_exc()

    listening = trio.socket.from_stdlib_socket(listener)
    async with trio.open_nursery() as nursery:
        while True:
            try:
                connection, peer = await listening.accept()
            except OSError:  # no descriptor is free, or the peer has gone already
                await trio.sleep(_ACCEPT_RETRY_S)
            else:
                nursery.start_soon(serve_contained, connection, peer)


@dataclass(frozen=True, kw_only=True)
class Dispatcher:
    """Passes each of the daemon's requests to its handler, with the arguments as keywords."""

    calls: Mapping[str, Callable[..., Awaitable[object]]]
    """These handlers return their reply. They run to their end even if the daemon goes."""
    streams: Mapping[str, Callable[..., Awaitable[None]]]
    """These handlers get the Channel first, and send their own events and reply on it. They are
    cancelled when the daemon closes it, so they can hold something open until then."""

    async def serve(self) -> None:
        await accept_forever(socket.socket(fileno=SOCKET_FD), self.serve_connection)

    async def serve_connection(self, connection: SocketType, peer: object) -> None:
        with connection, contextlib.suppress(trio.BrokenResourceError):
            channel = Channel(trio.SocketStream(connection))
            _, (operation, arguments) = await channel.receive()
            if operation in self.streams:
                async with in_background(self._answer, channel, operation, arguments):
                    with contextlib.suppress(trio.BrokenResourceError):
                        await channel.receive()  # the daemon sends nothing more
            else:
                await self._answer(channel, operation, arguments)

    async def _answer(self, channel: Channel, operation: str, arguments: dict[str, Any]) -> None:
        failure: DSecError
        try:
            if operation in self.streams:
                await self.streams[operation](channel, **arguments)
            elif operation in self.calls:
                await channel.send(wire.REPLY, await self.calls[operation](**arguments))
            else:
                raise Unsupported(f"this helper does not know the request {operation!r}")
            return
        except trio.BrokenResourceError:  # the daemon has gone
            return
        except DSecError as error:
            failure = error
        except OSError as error:
            failure = Unavailable(str(error))
        except Exception as error:
            traceback.print_exc()
            failure = Unavailable(repr(error))
        await channel.send(wire.ERROR, error_to_wire(failure))
