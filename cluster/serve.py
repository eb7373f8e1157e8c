"""A coordinator's first process. It holds the port, and starts a worker for each that ends."""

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


def serve(options: dict[str, Any], count: int, on_ready: Callable[[], None]) -> None:
    """Until an exception, as from a signal's handler. `options` are for `Settings.load`."""
    settings = Settings.load(**options)
    logs.configure("info")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    workers: dict[int, tuple[subprocess.Popen[bytes], socket.socket]] = {}
    starting = {*range(count)}
    with tls.listen(settings.listen) as listener, selectors.DefaultSelector() as selector:

        def start(number: int) -> None:
            """A worker ends when its line does."""
            ours, theirs = socket.socketpair()
            with theirs:
                fds = (listener.fileno(), theirs.fileno())
                words = (*map(str, (*fds, number)), json.dumps(options))
                command = [sys.executable, "-Pm", "dsec.cluster.worker", *words]
                workers[number] = subprocess.Popen(command, pass_fds=fds, process_group=0), ours
            selector.register(ours, selectors.EVENT_READ, number)

        try:
            for number in range(count):
                start(number)
            while True:
                for key, _ in selector.select():
                    process, line = workers[number := key.data]
                    if not line.recv(1):
                        if starting:
                            raise Unavailable("a worker could not start; its log says why")
                        log.error("a worker has ended", extra={"code": process.wait()})
                        selector.unregister(line)
                        line.close()
                        time.sleep(0.1)
                        start(number)
                    elif starting and not (starting := starting - {number}):
                        log.info("ready", extra={"address": sockets.address_of(settings.listen)})
                        on_ready()
        finally:
            for process, line in workers.values():
                line.close()
                process.kill()
                process.wait()
