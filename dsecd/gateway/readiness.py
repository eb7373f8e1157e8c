"""Waits for a socket of a connection that another task may have cut.

A cut closes the sockets at once, so that no more bytes pass. It also cancels the connection's
tasks, but each of them runs on until its next wait. Trio's own functions do not check there for a
socket that is closed already, and fail on its descriptor of -1 before they see the cancellation.
"""

import trio
from trio.socket import SocketType


def _check_open(connection: SocketType) -> None:
    if connection.fileno() < 0:
        raise trio.ClosedResourceError("the connection has been cut")


def is_readable(connection: SocketType) -> bool:
    """Say whether a read would return at once. Raise ClosedResourceError after a cut."""
    _check_open(connection)
    return connection.is_readable()


async def wait_readable(connection: SocketType) -> None:
    """Wait until a read would return at once. Raise ClosedResourceError after a cut."""
    _check_open(connection)
    await trio.lowlevel.wait_readable(connection)


async def wait_writable(connection: SocketType) -> None:
    """Wait until the socket takes more bytes. Raise ClosedResourceError after a cut."""
    _check_open(connection)
    await trio.lowlevel.wait_writable(connection)
