"""A package service whose upstream, on loopback, answers every request with 503.

It is the simplest way for a test to cause a real platform fault.
"""

import contextlib
import http.server
import threading

RULES = {"broken": True}
"""These network rules let a sandbox use the service."""
USE_IT = "curl -s $BROKEN/file"
"""This command meets the fault. Sandboxes that do not run it are not affected."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(503)

    def do_HEAD(self):
        self.send_error(503)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def services():
    """Run the upstream, and yield the `services` setting that points a node at it."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        upstream = f"http://127.0.0.1:{server.server_port}/files"
        try:
            yield {"broken": {"upstream": upstream, "env": {"BROKEN": "{url}"}}}
        finally:
            server.shutdown()
