"""A slow network link, simulated by a TCP proxy in front of servers on loopback."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from typing import Self

_PIECE_BYTES = 128 << 10
_SLACK_S = 0.002  # makes up for sleeps that end late


class SlowLink:
    """A proxy that limits bandwidth and adds latency, and counts the bytes that pass.

    All its connections share `bytes_per_s`, in each direction. Each request waits for `delay_s`. A
    request is whatever a client sends first, or sends after the server's last answer.
    """

    def __init__(self, bytes_per_s: float, delay_s: float) -> None:
        self.bytes_per_s = bytes_per_s
        self.delay_s = delay_s
        self.sent = 0
        """The bytes that have gone from clients to servers."""
        self.received = 0
        """The bytes that have gone from servers to clients."""
        self.requests = 0
        self._free_at = {False: 0.0, True: 0.0}
        """When each direction will next be idle. The key is true for answers."""
        self._lock = threading.Lock()
        self._listeners: list[socket.socket] = []
        self._connections: set[socket.socket] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()
        self.drop_connections()

    def drop_connections(self) -> None:
        for connection in [*self._connections]:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def to(self, port: int) -> int:
        """Return a new port, whose connections go over this link to the server at `port`."""
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._listeners.append(listener)

        def accept() -> None:
            with contextlib.suppress(OSError):
                while True:
                    _start_thread(self._carry, listener.accept()[0], port)

        _start_thread(accept)
        return int(listener.getsockname()[1])

    def pass_on(self, data: bytes, *, is_answer: bool) -> bytes:
        """Wait as long as `data` takes to cross the link, and return the bytes that arrive.

        Tests override this to drop or corrupt data.
        """
        with self._lock:
            start = max(self._free_at[is_answer], time.monotonic() - _SLACK_S)
            end = start + len(data) / self.bytes_per_s
            self._free_at[is_answer] = end
            if is_answer:
                self.received += len(data)
            else:
                self.sent += len(data)
        time.sleep(max(0, end - time.monotonic()))
        return data

    def _carry(self, client: socket.socket, port: int) -> None:
        """Relay one client's connection to the server at `port`, until either side closes it."""
        is_answered = True

        def copy(source: socket.socket, target: socket.socket) -> None:
            nonlocal is_answered
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.suppress(OSError):
                while data := source.recv(_PIECE_BYTES):
                    if source is client and is_answered:
                        self.requests += 1
                        time.sleep(self.delay_s)
                    is_answered = source is not client
                    target.sendall(self.pass_on(data, is_answer=is_answered))
            with contextlib.suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)

        self._connections.add(client)
        with (
            client,
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", port)) as server,
        ):
            answers = _start_thread(copy, server, client)
            copy(client, server)
            answers.join()
        self._connections.discard(client)


def _start_thread(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
