"""Serves the page, and the documents that it asks for, to the one browser that was invited.

The page's own files hold no data, and are open to all. For the rest, the page trades the token in
its address for a key, which it sends in a header. A cookie would also go to other users' servers on
loopback, since cookies know no ports.
"""

import contextlib
import hmac
import json
import secrets
import threading
import urllib.parse
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from pathlib import PurePosixPath

from dsec.tools.dsecctl.ui.documents import Documents
from dsec.tools.dsecctl.ui.load_history import LoadHistory
from libdsec import DSecError, NotFound
from libdsec.sync import DSecClient

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_LOOPBACK_NAMES = ("127.0.0.1", "localhost")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src blob: data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def _is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


class WebView(ThreadingHTTPServer):
    """The web view's server. It makes only those calls on its client that change nothing."""

    def __init__(self, client: DSecClient, port: int) -> None:
        self._load = LoadHistory(client)
        super().__init__(("127.0.0.1", port), _Handler)
        self._token = secrets.token_urlsafe(32)
        self._token_is_unused = threading.Lock()
        self.key = secrets.token_urlsafe(32)
        self.invitation = f"http://127.0.0.1:{self.server_port}/?token={self._token}"
        self.documents = Documents(client, self._load)
        static = resources.files(__package__) / "static"
        self.files = {f"/{each.name}": each.read_bytes() for each in static.iterdir()}
        self._load.start()

    def accepts(self, token: str) -> bool:
        """Say whether this is the token, and the first time that it is shown."""
        return _is_same(token, self._token) and self._token_is_unused.acquire(blocking=False)

    def server_close(self) -> None:
        self._load.stop()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    server: WebView
    timeout = 30

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, since a request's line may have the token."""

    def _send(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # The page has moved on.
            self.send_response(status)
            own = {"Content-Type": content_type, "Content-Length": str(len(body))}
            for name, value in (_HEADERS | own).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def _send_json(self, status: HTTPStatus, document: object) -> None:
        self._send(status, "application/json", json.dumps(document, default=vars).encode())

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self._send_json(status, {"error": message})

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        path = "/index.html" if path == "/" else path
        shown = self.headers.get("Authorization", "").removeprefix("Bearer ")
        # A site that has pointed its own name at loopback must get nothing.
        if self.headers.get("Host", "").partition(":")[0] not in _LOOPBACK_NAMES:
            self._refuse(HTTPStatus.FORBIDDEN, "open this page as 127.0.0.1 or localhost")
        elif path in self.server.files:
            content_type = f"{_TYPES[PurePosixPath(path).suffix]}; charset=utf-8"
            self._send(HTTPStatus.OK, content_type, self.server.files[path])
        elif path == "/api/key" and self.server.accepts(shown):
            self._send_json(HTTPStatus.OK, {"key": self.server.key})
        elif _is_same(shown, self.server.key):
            self._answer(path, urllib.parse.parse_qs(query))
        else:
            message = "This address has been used, or is wrong. Start `dsecctl ui` again."
            self._refuse(HTTPStatus.UNAUTHORIZED, message)

    def _answer(self, path: str, query: dict[str, list[str]]) -> None:
        try:
            document = self.server.documents.get(path.removeprefix("/api/"), query)
        except NotFound as error:
            self._refuse(HTTPStatus.NOT_FOUND, str(error))
        except DSecError as error:
            status = HTTPStatus.SERVICE_UNAVAILABLE if error.retryable else HTTPStatus.BAD_REQUEST
            self._refuse(status, str(error))
        else:
            if isinstance(document, bytes):
                self._send(HTTPStatus.OK, "image/png", document)
            else:
                self._send_json(HTTPStatus.OK, document)
