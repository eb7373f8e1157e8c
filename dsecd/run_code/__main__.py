"""The `/run_code` process. Its settings are its input, and `control` names its descriptors."""

import contextlib
import json
import os
import socket
import ssl
import sys
from pathlib import Path

import trio

from dsec.dsecd import certificates
from dsec.dsecd.fncalls.languages import Languages, Recipe
from dsec.dsecd.run_code import control
from dsec.dsecd.run_code.server import Server
from dsec.dsecd.run_code.settings import RunCodeSettings
from dsec.lazyfs.helper_process import leave_the_daemons_mounts
from libdsec import logs

_LINGER_S = 300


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
            nursery.start_soon(self._watch_for_disuse)
            daemons = trio.SocketListener(trio.socket.socket(fileno=control.CONTROL_FD))
            nursery.start_soon(trio.serve_listeners, self._serve_daemon, [daemons])

            callers: trio.abc.Listener[trio.abc.Stream]
            callers = trio.SocketListener(trio.socket.socket(fileno=control.LISTENER_FD))
            if self._tls:
                callers = trio.SSLListener(callers, self._tls, https_compatible=True)
            async with trio.open_nursery() as connections:
                with self._accepting:
                    await trio.serve_listeners(
                        self._serve_caller, [callers], handler_nursery=connections
                    )
                self._listener_is_closed.set()
            nursery.cancel_scope.cancel()

    async def _serve_caller(self, stream: trio.abc.Stream) -> None:
        await self._server.serve(stream)
        self._last_needed_at = trio.current_time()

    async def _serve_daemon(self, stream: trio.SocketStream) -> None:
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

    async def _watch_for_disuse(self) -> None:
        """A daemon that was stopped for good must not leave its port taken for ever."""
        self._last_needed_at = trio.current_time()
        while trio.current_time() < self._last_needed_at + _LINGER_S:
            await trio.sleep_until(self._last_needed_at + _LINGER_S)
            if self._daemons or self._server.connections:
                self._last_needed_at = trio.current_time()
        self._accepting.cancel()


def main() -> None:
    job = json.load(sys.stdin)
    os.chdir("/")
    leave_the_daemons_mounts(Path(job["mounts"]))
    logs.configure(job["log_level"])
    settings = RunCodeSettings(**job["settings"])
    languages = Languages({name: Recipe(*fields) for name, fields in job["languages"].items()})
    tls = certificates.server_context("run_code.", settings.cert_file, settings.key_file)
    trio.run(_Process(Server(settings, languages, job["node_address"]), tls).run)


if __name__ == "__main__":
    main()
