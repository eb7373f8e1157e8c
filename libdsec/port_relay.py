"""Carries a local TCP connection to a port of a sandbox."""

import contextlib
import socket
import struct

import anyio
from anyio.abc import SocketAttribute, SocketStream

from libdsec.errors import DSecError
from libdsec.ports import PortConnection
from libdsec.sandbox import Sandbox

_CONNECTION_ERRORS = (OSError, DSecError, anyio.BrokenResourceError, anyio.ClosedResourceError)


async def _copy_to_sandbox(local: SocketStream, remote: PortConnection) -> None:
    with contextlib.suppress(BrokenPipeError):  # the sandbox's answer may still be on the way
        async for data in local:
            await remote.write(data)
        await remote.write_eof()


async def _copy_from_sandbox(local: SocketStream, remote: PortConnection) -> None:
    async for data in remote:
        await local.send(data)
    await local.send_eof()


async def relay(sandbox: Sandbox, port: int, local: SocketStream) -> None:
    """Carry one local connection to a port of the sandbox, in both directions, until it ends.

    This raises only if the port cannot be reached.
    """
    raw = local.extra(SocketAttribute.raw_socket)
    async with local:
        remote = await sandbox.connect(port)
        try:
            async with remote, anyio.create_task_group() as tasks:
                tasks.start_soon(_copy_to_sandbox, local, remote)
                tasks.start_soon(_copy_from_sandbox, local, remote)
        except* _CONNECTION_ERRORS:
            # Reset the local connection, so that its peer does not take this for a clean end.
            with contextlib.suppress(OSError):
                no_linger = struct.pack("ii", 1, 0)
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
