"""A package upstream and a DNS server, each a process that a test can kill, stop or make fail.

Both listen on `OTHER`, on a private network. Whatever the mode, some names always fail,
as they would if an agent had picked them for that: those that start with `broken` or `slow`.
"""

import base64
import contextlib
import hashlib
import http.server
import json
import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from dsec.tools.harness.private_network import OTHER, WEB

PORT = 8080
URL = f"http://{OTHER}:{PORT}"
SERVICES = {
    "pypi": {"upstream": f"{URL}/simple"},
    "npm": {"upstream": f"{URL}/npm"},
    "apt": {"upstream": [f"{URL}/debian"]},
    "notes": {"upstream": f"{URL}/notes"},
}
CONTENT = b"the file's true content\n"
LARGE_BYTES = 24 << 20
_HANG_S = 60
_REQUESTS_A_SECOND = 10


class FaultyServer:
    """The test's handle on one server's process. `role` is "upstream" or "resolver"."""

    def __init__(self, private_network, directory, role):
        self._mode, self._log = directory / "mode", directory / "requests"
        enter = ["nsenter", f"--net=/proc/{os.getpid()}/fd/{private_network.remote}"]
        self._command = [*enter, sys.executable, "-P", __file__, role, str(directory)]
        self._set_mode("")
        self._start()

    def _start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.PIPE)
        with self._process.stdout as output:
            assert output.readline() == b"ready\n"

    def _set_mode(self, mode):
        (new := self._mode.with_suffix(".new")).write_text(mode)
        new.rename(self._mode)

    def close(self):
        self._process.kill()
        self._process.wait()

    def requests(self):
        """Return the paths or names that the server has been asked for."""
        return self._log.read_text().splitlines() if self._log.exists() else []

    @contextlib.contextmanager
    def failing(self, how):
        """Make the server fail for the length of a `with` block.

        `how` is "killed", "stopped", or one of the modes in `_Upstream.do_GET` and `_serve_dns`.
        """
        if how == "killed":
            self.close()
        elif how == "stopped":
            self._process.send_signal(signal.SIGSTOP)
        self._set_mode(how)
        try:
            yield
        finally:
            self._set_mode("")
            if how == "killed":
                self._start()
            self._process.send_signal(signal.SIGCONT)


def _take(directory, request):
    """Log a request, and return the mode."""
    with open(directory / "requests", "a") as log:
        print(request, file=log)
    return (directory / "mode").read_text()


def _content_of(name):
    return bytes(LARGE_BYTES) if name.startswith("large") else CONTENT


def _page(path):
    """Return the status and the body that a healthy upstream gives for a path.

    Every package exists, with one file, unless its name starts with `missing`.
    """
    _, kind, name, *_ = path.split("/")
    digest = hashlib.sha256(_content_of(name)) if kind in ("simple", "npm") else None
    if name.startswith("missing") or not name:
        return 404, b"there is no such thing"
    if kind == "simple":
        return 200, f'<a href="/files/{name}#sha256={digest.hexdigest()}">file</a>'.encode()
    if kind == "npm":
        integrity = "sha256-" + base64.b64encode(digest.digest()).decode()
        version = {"dist": {"tarball": f"{URL}/files/{name}.tgz", "integrity": integrity}}
        return 200, json.dumps({"versions": {"1.0.0": version}}).encode()
    return 200, _content_of(path.rpartition("/")[2])


class _Upstream(http.server.BaseHTTPRequestHandler):
    """Answers one connection to the upstream, as the current mode and the path dictate."""

    protocol_version = "HTTP/1.1"
    timeout = 2  # so it hangs up on a slow reader

    def do_GET(self):
        mode = _take(self.server.directory, self.path)
        mode, _, prefix = mode.partition(" under ")
        if not self.path.startswith(prefix):
            mode = ""
        for fault in ("broken", "slow", "busy", "cut"):
            if f"/{fault}" in self.path:
                mode = {"broken": "500", "slow": "hung", "busy": "429", "cut": "truncated"}[fault]
        if self.path.startswith("/files/heavy"):
            mode = "hung"
        if mode == "rate-limited" and self.server.is_over_its_rate():
            _take(self.server.directory, f"too many: {self.path}")
            mode = "429"
        if mode == "flaky":
            mode = "503" if self.server.is_first_request_for(self.path) else ""
        if mode == "hung":
            time.sleep(_HANG_S)
        status, body = (int(mode), b"an error") if mode.isdigit() else _page(self.path)
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self._send_body(body, mode)

    def _send_body(self, body, mode):
        if mode == "trickling":
            for byte in body:
                time.sleep(0.5)
                self.wfile.write(bytes([byte]))
        elif mode == "truncated":
            self.wfile.write(body[: len(body) // 2])
            self.close_connection = True
        else:
            self.wfile.write(body[::-1] if mode == "corrupt" else body)

    def log_message(self, format, *arguments):
        pass


class _UpstreamServer(http.server.ThreadingHTTPServer):
    """The upstream's HTTP server, which remembers requests for the modes that depend on them."""

    request_queue_size = 1024

    def __init__(self):
        super().__init__((OTHER, PORT), _Upstream)
        self._times, self._paths = deque(maxlen=_REQUESTS_A_SECOND + 1), set()

    def server_bind(self):
        socketserver.TCPServer.server_bind(self)  # its subclass would look up the host's name

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # clients hang up all the time
            super().handle_error(request, address)

    def is_over_its_rate(self):
        self._times.append(time.monotonic())
        return len(self._times) > _REQUESTS_A_SECOND and self._times[-1] - self._times[0] < 1

    def is_first_request_for(self, path):
        is_first = path not in self._paths
        self._paths.add(path)
        return is_first


def _serve_http(directory):
    with _UpstreamServer() as server:
        server.directory = directory
        print("ready", flush=True)
        server.serve_forever()


def _serve_dns(directory):
    """Answer DNS queries as the current mode dictates.

    Names under .test lead to the private network's web server, and so does example.com.
    """
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind((OTHER, 53))
    print("ready", flush=True)
    while True:
        packet, client = server.recvfrom(4096)
        response = dns.message.make_response(dns.message.from_wire(packet), True)
        [asked] = response.question
        name = asked.name.to_text(omit_final_dot=True)
        mode = _take(directory, name)
        if name.startswith("slow"):
            continue
        if mode in ("SERVFAIL", "REFUSED", "NXDOMAIN"):
            response.set_rcode(dns.rcode.from_text(mode))
        elif name.startswith("broken") or (mode == "closed" and not name.endswith(".test")):
            response.set_rcode(dns.rcode.SERVFAIL)
        elif not name.endswith(".test") and name != "example.com":
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif asked.rdtype == dns.rdatatype.A:
            response.answer = [dns.rrset.from_text(asked.name, 0, "IN", "A", WEB)]
        delay_s = 8 if mode == "slow" else 0
        threading.Timer(delay_s, server.sendto, (response.to_wire(), client)).start()


if __name__ == "__main__":
    {"upstream": _serve_http, "resolver": _serve_dns}[sys.argv[1]](Path(sys.argv[2]))
