"""A small internet in network namespaces of its own, with no link to this machine's.

One namespace stands for a node's host. The other has a DNS server, and a web server that gives
`pages/HOST/PATH` over HTTP and TLS. Every name under `.test` leads there, unless `names` differs.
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

HOST, WEB, OTHER, PRIVATE = "203.0.113.1", "203.0.113.10", "203.0.113.11", "10.9.0.10"
HOST_6, WEB_6 = "2001:db8::1", "2001:db8::10"
_ENTER = (
    'for name in resolv nsswitch; do mount --bind "$0/$name.conf" /etc/$name.conf || exit; done'
)
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")


def _start(work: Callable[..., object], *arguments: object) -> None:
    def run() -> None:
        with contextlib.suppress(OSError):  # its peer has gone, or the world has ended
            work(*arguments)

    threading.Thread(target=run, daemon=True).start()


class _Page(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Any

    def do_GET(self) -> None:
        host = self.headers["host"].partition(":")[0]
        path = urllib.parse.unquote(self.path.partition("?")[0])
        self.server.requests.append(host + path)
        file = Path(f"{self.server.pages}/{host}{path}")
        file = file / "index" if file.is_dir() else file
        if host in self.server.down or not file.is_file():
            return self.send_error(503 if host in self.server.down else 404)
        with file.open("rb") as content:
            is_json = os.pread(content.fileno(), 1, 0) == b"{"
            self.send_response(200)
            self.send_header("content-type", "application/json" if is_json else "text/html")
            self.send_header("content-length", str(file.stat().st_size))
            self.end_headers()
            if isinstance(self.connection, ssl.SSLSocket):
                shutil.copyfileobj(content, self.wfile, 1 << 20)
            else:
                self.connection.sendfile(content)
        return None

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


class PrivateNetwork:
    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        for program in ("ip", "nsenter", "openssl"):
            if shutil.which(program) is None:
                raise Unsupported(f"this needs `{program}` (iproute2, util-linux and openssl)")
        self._stack, self._folder = stack, folder
        self.pages, self.certificate = folder / "pages", folder / "certificate.pem"
        self.names: dict[str, list[str]] = {}
        self.down: set[str] = set()
        """Hosts that answer 503."""
        self.queries: list[str] = []
        self.requests: list[str] = []
        self.host, self.remote = self._join_two_namespaces()
        (folder / "resolv.conf").write_text(f"nameserver {WEB}\n")
        (folder / "nsswitch.conf").write_text("hosts: dns\n")
        _start(self._answer_queries, self.bind(self.remote, 53, socket.SOCK_DGRAM, WEB))
        tls = self._new_identity()
        self.serve(self.remote, 80, self._browse)

        def browse_with_tls(plain: socket.socket) -> None:
            if plain.recv(1, socket.MSG_PEEK):  # `wrap_socket` leaks one that has been reset
                self._browse(tls.wrap_socket(plain, True))

        self.serve(self.remote, 443, browse_with_tls)

    def _join_two_namespaces(self) -> tuple[int, int]:
        self._stack.callback(os.close, host := namespaces.new())
        self._stack.callback(os.close, remote := namespaces.new())
        veth = f"link add out type veth peer name out netns /proc/{os.getpid()}/fd/{remote}"
        near = [f"{HOST}/24", f"{HOST_6}/64 nodad", "10.9.0.1/24"]
        far = [f"{WEB}/24", f"{OTHER}/24", f"{WEB_6}/64 nodad", f"{PRIVATE}/24"]
        for fd, first, addresses in ((host, veth, near), (remote, "", far)):
            lines = [first, "link set lo up", "link set out addrgenmode none", "link set out up"]
            lines += (f"address add dev out {each}" for each in addresses)
            command = ["nsenter", f"--net=/proc/{os.getpid()}/fd/{fd}", "ip", "-batch", "-"]
            subprocess.run(command, input="\n".join([*lines, ""]).encode(), check=True)
        return host, remote

    def _new_identity(self) -> ssl.SSLContext:
        key = self._folder / "key.pem"
        command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-subj", "/CN=world"]
        command += ["-pkeyopt", "ec_paramgen_curve:prime256v1", "-keyout", str(key)]
        command += ["-addext", "subjectAltName=DNS:*.web.test", "-out", str(self.certificate)]
        subprocess.run(command, check=True, capture_output=True)
        (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(self.certificate, key)
        return tls

    @property
    def on_the_host(self) -> list[str]:
        """Put this before a command."""
        unset = [f"--unset={each}" for name in _PROXIES for each in (name, name.upper())]
        enter = ["nsenter", f"--net=/proc/{os.getpid()}/fd/{self.host}", "unshare", "--mount"]
        return ["env", *unset, *enter, "sh", "-c", f'{_ENTER}; exec "$@"', str(self._folder)]

    def put(self, place: str, content: bytes) -> None:
        (path := self.pages / place).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def bind(self, side: int, port: int, kind: int, address: str = "::") -> socket.socket:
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
        """On all of that side's addresses."""
        (listener := self.bind(side, port, socket.SOCK_STREAM)).listen(1024)

        def take(connection: socket.socket) -> None:
            with connection:
                talk(connection)

        def accept() -> None:
            while True:
                _start(take, listener.accept()[0])

        _start(accept)

    def _browse(self, connection: socket.socket) -> None:
        server: Any = self
        with connection:
            _Page(connection, ("", 0), server)

    def _answer_queries(self, server: socket.socket) -> None:
        while (received := server.recvfrom(4096))[0]:
            response = dns.message.make_response(dns.message.from_wire(received[0]), True)
            [asked] = response.question
            self.queries.append(name := asked.name.to_text(omit_final_dot=True))
            found = self.names.get(name, [WEB] * name.endswith(".test"))
            response.set_rcode(dns.rcode.NOERROR if found else dns.rcode.NXDOMAIN)
            if texts := [x for x in found if (":" in x) == (asked.rdtype == dns.rdatatype.AAAA)]:
                response.answer = [
                    dns.rrset.from_text_list(asked.name, 0, "IN", asked.rdtype, texts)
                ]
            server.sendto(response.to_wire(), received[1])
