"""Runs Debian's docker-registry on loopback, and a proxy that can count, delay and refuse."""

import contextlib
import http.client
import http.server
import json
import threading

from dsec.tools.harness import servers
from support.images import skopeo_copy


class Registry:
    """A real image registry on a loopback port, which keeps its data in `directory`."""

    def __init__(self, directory):
        stack = contextlib.ExitStack()
        self.port, self.close = stack.enter_context(servers.registry(directory)), stack.close

    def push(self, source, name):
        """Copy an image into the registry, and return the reference by which it can be pulled."""
        skopeo_copy(source, f"docker://127.0.0.1:{self.port}/{name}")
        return f"127.0.0.1:{self.port}/{name}"


class Proxy(http.server.ThreadingHTTPServer):
    """An HTTP proxy in front of a `Registry`, through which a test controls manifest requests.

    `on_manifest(path)` is called for each of them, and may block. It returns None to pass the
    registry's answer on, a status to send in its stead, or "hang up". `on_blob` is the same for
    the requests for blobs.
    """

    def __init__(self, registry, on_manifest, on_blob=lambda path: None):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                status = on_manifest(self.path) if "/manifests/" in self.path else None
                status = on_blob(self.path) if "/blobs/" in self.path else status
                if status == "hang up":
                    return
                with contextlib.closing(
                    http.client.HTTPConnection("127.0.0.1", registry.port)
                ) as to:
                    to.request("GET", self.path, headers=dict(self.headers))
                    answer = to.getresponse()
                    body = answer.read()
                if status:
                    code = {429: "TOOMANYREQUESTS", 403: "DENIED"}.get(status, "UNAVAILABLE")
                    body = json.dumps({"errors": [{"code": code, "message": "no"}]}).encode()
                self.send_response(status or answer.status)
                kind = "application/json" if status else answer.getheader("Content-Type")
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body)))
                self.send_header("Retry-After", "0")
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *args):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
