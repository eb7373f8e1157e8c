"""The simplest real platform fault: a package service whose upstream, on loopback, answers 503."""

import contextlib
import http.server
import threading

RULES = {"broken": True}
"""The network rules of a sandbox that may use the service."""
USE_IT = "curl -s $BROKEN/file"
"""A command that meets the fault. Other sandboxes are not touched by it."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(503)

    def do_HEAD(self):
        self.send_error(503)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def services():
    """Gives the `services` setting of a node."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        upstream = f"http://127.0.0.1:{server.server_port}/files"
        try:
            yield {"broken": {"upstream": upstream, "env": {"BROKEN": "{url}"}}}
        finally:
            server.shutdown()
