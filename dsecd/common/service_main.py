"""A service's own side: how its process begins, and how it answers the daemon's requests."""

import contextlib
import json
import os
import socket
import sys
import traceback
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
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
    quick_calls: Mapping[str, Callable[..., object]] = field(default_factory=dict)
    """These handlers return their reply without waiting. They are called through a pipeline."""

    async def serve(self) -> None:
        await accept_forever(socket.socket(fileno=SOCKET_FD), self.serve_connection)

    async def serve_connection(self, connection: SocketType, peer: object) -> None:
        with connection, contextlib.suppress(trio.BrokenResourceError):
            channel = Channel(trio.SocketStream(connection))
            _, (operation, arguments) = await channel.receive()
            if operation == "pipeline":
                await self._serve_pipeline(channel)
            elif operation in self.streams:
                async with in_background(self._answer, channel, operation, arguments):
                    with contextlib.suppress(trio.BrokenResourceError):
                        await channel.receive()  # the daemon sends nothing more
            else:
                await self._answer(channel, operation, arguments)

    async def _serve_pipeline(self, channel: Channel) -> None:
        await channel.send(wire.REPLY, None)
        while True:
            requests = await channel.receive_all()
            await channel.send_all([self._answer_quickly(*body) for _, body in requests])

    def _answer_quickly(self, operation: str, arguments: dict[str, Any]) -> tuple[int, object]:
        try:
            return wire.REPLY, self.quick_calls[operation](**arguments)
        except Exception as error:
            return wire.ERROR, _failure(error)

    async def _answer(self, channel: Channel, operation: str, arguments: dict[str, Any]) -> None:
        try:
            if operation in self.streams:
                await self.streams[operation](channel, **arguments)
            elif operation in self.calls:
                await channel.send(wire.REPLY, await self.calls[operation](**arguments))
            else:
                raise Unsupported(f"this helper does not know the request {operation!r}")
        except trio.BrokenResourceError:  # the daemon has gone
            return
        except Exception as error:
            await channel.send(wire.ERROR, _failure(error))


def _failure(error: Exception) -> dict[str, Any]:
    """Return the body of the ERROR for what a handler has raised. A bug is printed too."""
    if isinstance(error, DSecError):
        return error_to_wire(error)
    if isinstance(error, OSError):
        return error_to_wire(Unavailable(str(error)))
    traceback.print_exception(error)
    return error_to_wire(Unavailable(repr(error)))
