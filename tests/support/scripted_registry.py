"""A registry of one image that fails as a test tells it to, inside a `PrivateNetwork`."""

import http.server
import json
from types import SimpleNamespace

from support import images


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(self.path)
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), "Retry-After": 0} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def refusal(status, code, message):
    """Return a fault in which the registry declines, as the distribution specification has it."""
    body = json.dumps({"errors": [{"code": code, "message": message}]}).encode()
    return lambda content: (status, {"Content-Type": "application/json"}, body)


def page(status, text):
    """Return a fault in which something on the way, such as a proxy, answers with a web page."""
    return lambda content: (status, {"Content-Type": "text/html"}, text.encode())


def corrupted(content):
    """Answer with the content, but with one bit flipped."""
    return 200, {}, content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]


def cut_short(content):
    """Announce the content's full length, and send only half of it."""
    return 200, {"Content-Length": len(content)}, content[: len(content) // 2]


class ScriptedRegistry:
    """Serves one image under every name, by plain HTTP on port 80 of the host's loopback.

    `faults` maps "ping", "manifest", "config" or "layer" to a function, which is given the right
    content and returns the status, the headers and the body to send in its place.
    """

    def __init__(self, private_network):
        self.faults = {}
        server = SimpleNamespace(answer=self._answer)

        def talk(connection):
            _Handler(connection, ("", 0), server)

        private_network.serve(private_network.host, 80, talk)

    def publish(self, directory, layer):
        """From now on, serve an image of this one layer, which is kept in `directory`."""
        images.oci_layout(directory, [layer], compression="+gzip")
        self._blobs = directory / "blobs/sha256"
        [self._descriptor] = json.loads((directory / "index.json").read_text())["manifests"]
        self._manifest = self._blob(self._descriptor["digest"])

    def _blob(self, reference):
        return (self._blobs / reference.rpartition(":")[2]).read_bytes()

    def _answer(self, path):
        headers = {}
        if "/manifests/" in path:
            part, content = "manifest", self._manifest
            headers["Content-Type"] = self._descriptor["mediaType"]
        elif "/blobs/" in path:
            is_config = path.endswith(json.loads(self._manifest)["config"]["digest"])
            part, content = "config" if is_config else "layer", self._blob(path)
        else:
            part, content = "ping", b"{}"
        if fault := self.faults.get(part):
            status, other_headers, content = fault(content)
            return status, headers | other_headers, content
        return 200, headers, content
