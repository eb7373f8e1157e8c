"""Accepts Docker's clients on a Unix socket, and turns errors into their statuses."""

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path

import anyio
import h11

from libdsec import errors, local_sockets
from libdsec.client import DSecClient
from libdsec.docker_api.containers import Containers
from libdsec.docker_api.exchange import ClientGone, Exchange, Peer
from libdsec.docker_api.local_records import LocalRecords
from libdsec.docker_api.routes import Routes
from libdsec.docker_api.tasks import task_group
from libdsec.http_server import HttpConnection, HttpError
from libdsec.local_sockets import Caller

log = logging.getLogger("dsec.docker_api")

_ACCEPT_RETRY_S = 0.1
_STATUSES: dict[type[Exception], int] = {
    errors.InvalidArgument: 400,
    errors.Unauthorized: 403,
    errors.NotFound: 404,
    errors.SandboxEnded: 404,
    errors.AlreadyExists: 409,
    errors.Unsupported: 501,
}


def _status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, HttpError):
        return error.status, error.message
    if isinstance(error, errors.DSecError) and error.retryable:
        return 503, str(error)
    if isinstance(error, errors.SandboxEnded):
        return 404, f"No such container: {error}"
    if not isinstance(error, errors.DSecError | OSError):
        log.error("a request has crashed", exc_info=error)
    return next((v for k, v in _STATUSES.items() if isinstance(error, k)), 500), str(error)


class Server:
    """Serves the API on one socket, for one node or cluster.

    `directory` is for what is stored on this machine. Besides root and this process's own user,
    the members of `group` may connect.
    """

    def __init__(
        self,
        client: DSecClient,
        directory: Path,
        *,
        group: int | None = None,
        idle_limit_s: float | None = None,
    ) -> None:
        self._client = client
        self._records = LocalRecords(directory)
        self._group = group
        self._idle_limit_s = idle_limit_s

    async def serve(self, listener: socket.socket, on_ready: Callable[[], object]) -> None:
        """Serve until this is cancelled. The client must be open."""
        async with task_group() as tasks:
            containers = Containers(self._client, self._records, tasks, self._idle_limit_s)
            routes = Routes(self._client, containers, tasks)
            containers.resume()
            on_ready()
            while True:
                await anyio.wait_readable(listener)
                try:
                    connection, _ = listener.accept()
                except BlockingIOError:
                    continue
                except OSError:  # No descriptor is free, or the client has gone already.
                    await anyio.sleep(_ACCEPT_RETRY_S)
                else:
                    tasks.start_soon(self._serve_client, routes, connection)

    async def _serve_client(self, routes: Routes, connection: socket.socket) -> None:
        with connection, contextlib.suppress(ClientGone, h11.ProtocolError, OSError):
            caller = Caller(os.geteuid(), os.getegid(), ())  # The socket's mode admits no other.
            if sys.platform == "linux":
                caller = local_sockets.caller_of(connection)
            peer = Peer(connection, caller)
            http = HttpConnection(peer.receive)
            while request := await http.read_head():
                exchange = Exchange(peer, http, request)
                await self._answer(routes, exchange)
                await peer.send_spooled()
                if exchange.is_taken_over or not http.keep_alive():
                    break

    async def _answer(self, routes: Routes, exchange: Exchange) -> None:
        """Serve one request. An error after its status leaves the response without its end."""
        try:
            if not exchange.peer.caller.may_connect(self._group):
                raise HttpError(403, "only root and the socket's owner and group may connect")
            await routes.handle(exchange)
        except (ClientGone, h11.RemoteProtocolError):
            raise
        except Exception as error:
            status, message = _status_and_message(error)
            if not exchange.has_begun:
                await exchange.reply(status, {"message": message})
