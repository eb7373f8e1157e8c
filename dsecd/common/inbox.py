"""Passes connections that the supervisor has accepted to another of the daemon's processes."""

import contextlib
import enum
import socket
from collections.abc import Callable, Mapping
from typing import NoReturn

import trio


class Peer(bytes, enum.Enum):
    """The kinds of peer whose connections are passed on."""

    CLIENT = b"c"
    COORDINATOR = b"o"


class Inbox:
    """The supervisor's side of one process's queue of connections.

    It holds both ends, so what comes while the process is being replaced waits for the successor.
    """

    def __init__(self) -> None:
        self._sending, self.receiving = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._sending.setblocking(False)

    def close_waiting(self) -> None:
        """Close the connections that wait, so that their peers do not wait for ever."""
        self.receiving.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                self.receiving.recv(1)  # The kernel closes a descriptor that is not asked for.

    async def put(self, kind: Peer, connected: socket.socket) -> None:
        """Queue a connection, after waiting for room. The caller then closes its own socket."""
        while True:
            try:
                socket.send_fds(self._sending, [kind], [connected.fileno()])
                return
            except OSError:  # The queue is full, or too many descriptors are in flight.
                await trio.sleep(0.01)


async def receive_all(
    inbox_fd: int, serve: Mapping[Peer, Callable[[socket.socket], None]]
) -> NoReturn:
    """Call the function for its kind of peer with each connection that comes, for ever."""
    inbox = socket.socket(fileno=inbox_fd)
    inbox.setblocking(False)
    while True:
        await trio.lowlevel.wait_readable(inbox)
        with contextlib.suppress(BlockingIOError):
            kind, fds, _, _ = socket.recv_fds(inbox, 1, 1)
            for fd in fds:  # There is none if this process has run out of descriptors.
                connected = socket.socket(fileno=fd)
                connected.set_inheritable(False)
                serve[Peer(kind)](connected)
