"""A simulated network link in front of servers on loopback, with a rate and a delay."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from typing import Self

_PIECE_BYTES = 128 << 10
_SLACK_S = 0.002  # makes up for sleeps that end late


class SlowLink:
    """All its connections share the rate, in each direction. Each request waits `delay_s`."""

    def __init__(self, bytes_per_s: float, delay_s: float) -> None:
        self.bytes_per_s, self.delay_s = bytes_per_s, delay_s
        self.sent = self.received = self.requests = 0
        self._free_at = [0.0, 0.0]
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
        """The port that leads there."""
        self._listeners.append(listener := socket.create_server(("127.0.0.1", 0), backlog=1024))

        def accept() -> None:
            with contextlib.suppress(OSError):
                while True:
                    _start(self._carry, listener.accept()[0], port)

        _start(accept)
        return int(listener.getsockname()[1])

    def pass_on(self, data: bytes, *, is_answer: bool) -> bytes:
        """What arrives for `data`, once it has had its time on the link."""
        with self._lock:
            start = max(self._free_at[is_answer], time.monotonic() - _SLACK_S)
            self._free_at[is_answer] = end = start + len(data) / self.bytes_per_s
            self.received += len(data) * is_answer
            self.sent += len(data) * (not is_answer)
        time.sleep(max(0, end - time.monotonic()))
        return data

    def _carry(self, client: socket.socket, port: int) -> None:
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
            answers = _start(copy, server, client)
            copy(client, server)
            answers.join()
        self._connections.discard(client)


def _start(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
