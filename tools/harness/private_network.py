"""A private test network: a small internet in two network namespaces, cut off from the real one.

The host namespace stands for a node's host. The remote namespace has a DNS server, and a web server
that serves the file `pages/HOST/PATH` over HTTP and TLS. Every name under `.test` resolves to that
web server, unless `PrivateNetwork.names` says otherwise.
"""

import contextlib
import http.server
import os
import shutil
import socket
import ssl
import subprocess
import threading
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from dsec.isolation.network import namespaces
from libdsec import Unsupported

# The addresses of the host namespace.
HOST = "203.0.113.1"
HOST_6 = "2001:db8::1"
# The addresses of the remote namespace. Only `PRIVATE` is in a private range.
WEB = "203.0.113.10"
WEB_6 = "2001:db8::10"
OTHER = "203.0.113.11"
PRIVATE = "10.9.0.10"

_MOUNT_RESOLVER_FILES = (
    'for name in resolv nsswitch; do mount --bind "$0/$name.conf" /etc/$name.conf || exit; done'
)
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")


def _start_thread(work: Callable[..., object], *arguments: object) -> None:
    def run() -> None:
        with contextlib.suppress(OSError):  # its peer has gone, or the network has been closed
            work(*arguments)

    threading.Thread(target=run, daemon=True).start()


class _PageHandler(http.server.BaseHTTPRequestHandler):
    """Serves the pages of a `PrivateNetwork`, which is its `server`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True  # or a small body would wait 40 ms behind its headers
    server: Any

    def do_GET(self) -> None:
        host = self.headers["host"].partition(":")[0]
        path = urllib.parse.unquote(self.path.partition("?")[0])
        self.server.requests.append(host + path)
        file = Path(f"{self.server.pages}/{host}{path}")
        if file.is_dir():
            file /= "index"
        if host in self.server.down:
            self.send_error(503)
            return
        if not file.is_file():
            self.send_error(404)
            return
        with file.open("rb") as content:
            is_json = os.pread(content.fileno(), 1, 0) == b"{"
            self.send_response(200)
            self.send_header("content-type", "application/json" if is_json else "text/html")
            self.send_header("content-length", str(file.stat().st_size))
            self.send_header("last-modified", self.date_time_string(file.stat().st_mtime))
            self.end_headers()
            if self.command == "HEAD":
                return
            if isinstance(self.connection, ssl.SSLSocket):
                shutil.copyfileobj(content, self.wfile, 1 << 20)
            else:
                self.connection.sendfile(content)

    do_HEAD = do_GET

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


class PrivateNetwork:
    """The two namespaces and their servers, which last until `stack` is closed.

    `host` and `remote` are the namespaces' file descriptors. `directory` gets the pages, the web
    server's certificate and the resolver's settings.
    """

    def __init__(self, directory: Path, stack: contextlib.ExitStack) -> None:
        for program in ("ip", "nsenter", "openssl"):
            if shutil.which(program) is None:
                raise Unsupported(f"this needs `{program}` (iproute2, util-linux and openssl)")
        self._stack = stack
        self._directory = directory
        self.pages = directory / "pages"
        self.certificate = directory / "certificate.pem"
        self.names: dict[str, list[str]] = {}
        """The addresses of names that should not resolve in the usual way."""
        self.down: set[str] = set()
        """The hosts for which the web server answers 503."""
        self.queries: list[str] = []
        """Each name that the DNS server has been asked for."""
        self.requests: list[str] = []
        """The host and path of each request that the web server has had."""
        self.host, self.remote = self._join_two_namespaces()
        (directory / "resolv.conf").write_text(f"nameserver {WEB}\n")
        (directory / "nsswitch.conf").write_text("hosts: dns\n")
        _start_thread(self._answer_queries, self.bind(self.remote, 53, socket.SOCK_DGRAM, WEB))
        tls = self._make_certificate()
        self.serve(self.remote, 80, self._serve_http)

        def serve_https(plain: socket.socket) -> None:
            if plain.recv(1, socket.MSG_PEEK):  # `wrap_socket` leaks one that has been reset
                self._serve_http(tls.wrap_socket(plain, server_side=True))

        self.serve(self.remote, 443, serve_https)

    def _join_two_namespaces(self) -> tuple[int, int]:
        """Make the host and the remote namespace, joined by a veth pair."""
        host = namespaces.new()
        self._stack.callback(os.close, host)
        remote = namespaces.new()
        self._stack.callback(os.close, remote)
        veth = f"link add out type veth peer name out netns /proc/{os.getpid()}/fd/{remote}"
        near = [f"{HOST}/24", f"{HOST_6}/64 nodad", "10.9.0.1/24"]
        far = [f"{WEB}/24", f"{OTHER}/24", f"{WEB_6}/64 nodad", f"{PRIVATE}/24"]
        for fd, first, addresses in ((host, veth, near), (remote, "", far)):
            lines = [first, "link set lo up", "link set out addrgenmode none", "link set out up"]
            lines += (f"address add dev out {each}" for each in addresses)
            command = ["nsenter", f"--net=/proc/{os.getpid()}/fd/{fd}", "ip", "-batch", "-"]
            subprocess.run(command, input="\n".join([*lines, ""]).encode(), check=True)
        return host, remote

    def _make_certificate(self) -> ssl.SSLContext:
        key = self._directory / "key.pem"
        command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-subj", "/CN=dsec-test"]
        command += ["-pkeyopt", "ec_paramgen_curve:prime256v1", "-keyout", str(key)]
        command += ["-addext", "subjectAltName=DNS:*.web.test", "-out", str(self.certificate)]
        subprocess.run(command, check=True, capture_output=True)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.certificate, key)
        return tls

    @property
    def on_the_host(self) -> list[str]:
        """The words to put before a command, so that it runs in the host namespace.

        The command gets this network's resolver, and none of our proxy variables.
        """
        unset = [f"--unset={each}" for name in _PROXIES for each in (name, name.upper())]
        enter = ["nsenter", f"--net=/proc/{os.getpid()}/fd/{self.host}", "unshare", "--mount"]
        return [
            "env",
            *unset,
            *enter,
            "sh",
            "-c",
            f'{_MOUNT_RESOLVER_FILES}; exec "$@"',
            str(self._directory),
        ]

    def put(self, page: str, content: bytes) -> None:
        """Publish `content` on the web server. `page` is HOST/PATH."""
        path = self.pages / page
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def bind(self, side: int, port: int, kind: int, address: str = "::") -> socket.socket:
        """Return a socket that is bound in the namespace `side`, which is `host` or `remote`."""
        with namespaces.inside(side):
            bound = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
        self._stack.enter_context(bound)

        @self._stack.callback
        def wake_its_thread() -> None:
            with contextlib.suppress(OSError):
                bound.shutdown(socket.SHUT_RDWR)

        bound.bind((address, port))
        return bound

    def serve(self, side: int, port: int, talk: Callable[[socket.socket], object]) -> None:
        """Listen on all addresses of `side`, and run `talk` in a thread for each connection."""
        listener = self.bind(side, port, socket.SOCK_STREAM)
        listener.listen(1024)

        def take(connection: socket.socket) -> None:
            with connection:
                talk(connection)

        def accept() -> None:
            while True:
                _start_thread(take, listener.accept()[0])

        _start_thread(accept)

    def _serve_http(self, connection: socket.socket) -> None:
        server: Any = self
        with connection:
            _PageHandler(connection, ("", 0), server)

    def _answer_queries(self, server: socket.socket) -> None:
        while True:
            packet, sender = server.recvfrom(4096)
            if not packet:  # the socket has been shut down
                return
            query = dns.message.from_wire(packet)
            response = dns.message.make_response(query, recursion_available=True)
            [question] = response.question
            name = question.name.to_text(omit_final_dot=True)
            self.queries.append(name)
            addresses = self.names.get(name, [WEB] if name.endswith(".test") else [])
            response.set_rcode(dns.rcode.NOERROR if addresses else dns.rcode.NXDOMAIN)
            wants_ipv6 = question.rdtype == dns.rdatatype.AAAA
            matching = [each for each in addresses if (":" in each) == wants_ipv6]
            if matching:
                response.answer = [
                    dns.rrset.from_text_list(question.name, 0, "IN", question.rdtype, matching)
                ]
            server.sendto(response.to_wire(), sender)
