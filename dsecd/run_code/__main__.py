"""The entry point of the `/run_code` process, which accepts callers and answers the daemon."""

import contextlib
import os
import signal
import socket
import ssl

import trio

from dsec.dsecd.common.service_main import SOCKET_FD, begin_service
from dsec.dsecd.config.languages import Language, Languages
from dsec.dsecd.config.run_code import RunCodeSettings
from dsec.dsecd.core import certificates
from dsec.dsecd.run_code import control
from dsec.dsecd.run_code.server import Server
from libdsec import logs

_LINGER_S = 300
_ACCEPTS_AT_ONCE = 512
_ACCEPT_RETRY_S = 0.1
_NICENESS = -10


class _Process:
    """Accepts callers until a daemon retires it, or until nobody has needed it for a while."""

    def __init__(self, server: Server, tls: ssl.SSLContext | None) -> None:
        self._server = server
        self._tls = tls
        self._accepting = trio.CancelScope()
        self._listener_is_closed = trio.Event()
        self._daemons = 0
        self._last_needed_at = 0.0

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stop_when_unused)
            await nursery.start(self._stop_on_signal)
            daemons = trio.SocketListener(trio.socket.socket(fileno=SOCKET_FD))
            nursery.start_soon(trio.serve_listeners, self._serve_daemon, [daemons])

            async with trio.open_nursery() as connections:
                with self._accepting, socket.socket(fileno=control.LISTENER_FD) as listener:
                    await self._accept_callers(listener, connections)
                self._listener_is_closed.set()
            nursery.cancel_scope.cancel()

    async def _accept_callers(self, listener: socket.socket, connections: trio.Nursery) -> None:
        """Accept all waiting callers at once, since one in the backlog gets no heartbeat.

        trio's own listener accepts one for each iteration of the event loop, and under load those
        are long.
        """
        listener.setblocking(False)
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                for _ in range(_ACCEPTS_AT_ONCE):
                    connections.start_soon(self._serve_caller, listener.accept()[0])
            except BlockingIOError:
                pass
            except OSError:  # no descriptor is free, or a caller has gone already
                await trio.sleep(_ACCEPT_RETRY_S)

    async def _serve_caller(self, connection: socket.socket) -> None:
        stream: trio.abc.Stream = trio.SocketStream(trio.socket.from_stdlib_socket(connection))
        if self._tls:
            stream = trio.SSLStream(stream, self._tls, server_side=True, https_compatible=True)
        await self._server.serve(stream)
        self._last_needed_at = trio.current_time()

    async def _serve_daemon(self, stream: trio.SocketStream) -> None:
        """Greet a daemon, and retire if it asks for that. `control.py` describes the messages."""
        self._daemons += 1
        with contextlib.suppress(OSError, trio.BrokenResourceError):
            greeting = control.GREETING.pack(control.VERSION, os.getpid())
            fds = [] if self._accepting.cancel_called else [control.LISTENER_FD]
            with socket.socket(fileno=os.dup(stream.socket.fileno())) as connection:
                socket.send_fds(connection, [greeting], fds)
            while await stream.receive_some(1) == control.RETIRE:
                self._accepting.cancel()
                await self._listener_is_closed.wait()
                await stream.send_all(control.RETIRE)
        self._daemons -= 1
        self._last_needed_at = trio.current_time()

    async def _stop_on_signal(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGTERM) as signals:
            task_status.started()
            async for _ in signals:
                self._server.refuse_requests()
                self._accepting.cancel()

    async def _stop_when_unused(self) -> None:
        """Stop accepting once there has been no daemon and no caller for `_LINGER_S`.

        Otherwise a daemon that was stopped for good would leave its port taken for ever.
        """
        self._last_needed_at = trio.current_time()
        while trio.current_time() < self._last_needed_at + _LINGER_S:
            await trio.sleep_until(self._last_needed_at + _LINGER_S)
            if self._daemons or self._server.connections:
                self._last_needed_at = trio.current_time()
        self._accepting.cancel()


def main() -> None:
    startup = begin_service()
    with contextlib.suppress(PermissionError):  # a late heartbeat costs a sample its reward
        os.setpriority(os.PRIO_PROCESS, 0, _NICENESS)
    logs.configure(startup["log_level"])
    settings = RunCodeSettings(**startup["settings"])
    languages = Languages(
        {name: Language(*fields) for name, fields in startup["languages"].items()}
    )
    tls = certificates.server_context("run_code.", settings.cert_file, settings.key_file)
    trio.run(_Process(Server(settings, languages, startup["node_address"]), tls).run)


if __name__ == "__main__":
    main()
