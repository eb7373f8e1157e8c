"""A coordinator's parent process. It opens the port, starts workers, and replaces any that ends.

Each worker has a socket pair with the parent. The worker sends one byte on it once it is ready,
and each of the two learns of the other's end when the socket closes.
"""

import json
import logging
import resource
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from dsec.cluster.settings import Settings
from libdsec import logs, sockets, tls
from libdsec.errors import Unavailable

log = logging.getLogger("dsec.coordinator")


def _start_worker(
    number: int, listener: socket.socket, options: dict[str, Any]
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Start a worker, and return its process and the parent's end of its socket pair."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-Pm", "dsec.cluster.worker"]
        command += [str(listener.fileno()), str(theirs.fileno()), str(number), json.dumps(options)]
        fds = (listener.fileno(), theirs.fileno())
        return subprocess.Popen(command, pass_fds=fds, process_group=0), ours


def serve(options: dict[str, Any], count: int, on_ready: Callable[[], None]) -> None:
    """Run `count` workers until an exception comes, as from a signal's handler.

    `options` are the arguments of `Settings.load`. `on_ready` is called once all are ready.
    """
    settings = Settings.load(**options)
    logs.configure("info")
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    workers: dict[int, tuple[subprocess.Popen[bytes], socket.socket]] = {}
    starting = set(range(count))
    with tls.listen(settings.listen) as listener, selectors.DefaultSelector() as selector:

        def start(number: int) -> None:
            process, channel = _start_worker(number, listener, options)
            workers[number] = (process, channel)
            selector.register(channel, selectors.EVENT_READ, number)

        def on_readable(number: int) -> None:
            process, channel = workers[number]
            if not channel.recv(1):
                if starting:
                    raise Unavailable("a worker could not start; its log says why")
                log.error("a worker has ended", extra={"code": process.wait()})
                selector.unregister(channel)
                channel.close()
                time.sleep(0.1)
                start(number)
            elif starting:
                starting.discard(number)
                if not starting:
                    log.info("ready", extra={"address": sockets.address_of(settings.listen)})
                    on_ready()

        try:
            for number in range(count):
                start(number)
            while True:
                for key, _ in selector.select():
                    on_readable(key.data)
        finally:
            for process, channel in workers.values():
                channel.close()
                process.kill()
                process.wait()
