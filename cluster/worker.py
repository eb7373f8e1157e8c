"""A coordinator's worker process, which accepts connections and serves them.

`serve` starts several workers. They share the listening socket, and nothing else.
"""

import contextlib
import gc
import json
import logging
import os
import socket
import ssl
import sys
from collections.abc import Callable

import prometheus_client
import trio

from dsec.cluster import certificates, departures, moves, recopying, recovery
from dsec.cluster.client import HELLO_TIMEOUT_S, Client
from dsec.cluster.etcd import Etcd, client_context
from dsec.cluster.identity import PROJECTS
from dsec.cluster.node_authority import NodeAuthority
from dsec.cluster.peer import Peer
from dsec.cluster.settings import Settings
from dsec.cluster.view import View
from libdsec import logs, revocations, tls
from libdsec.errors import DSecError, Unavailable
from libdsec.projects import ROOT
from libdsec.revocations import Revocations

log = logging.getLogger("dsec.coordinator")

_MAX_UNAUTHENTICATED = 1024

_Certificate = tuple[str | None, int]
"""The name and the serial by which a revocation knows a certificate."""


class _Acceptor:
    """Accepts connections, and closes them when either end's certificate is revoked."""

    def __init__(
        self, view: View, tls_context: ssl.SSLContext, own_certificate: _Certificate
    ) -> None:
        self._view = view
        self._tls_context = tls_context
        self._own_certificate = own_certificate
        self._hello_scopes: dict[trio.CancelScope, Client | None] = {}
        """The connections that may not be authenticated yet, oldest first."""
        self._certificates: dict[Client, _Certificate] = {}
        """This leaves out operators, who have to get the answer to their own revocation."""

    def _is_revoked(self, certificate: _Certificate) -> bool:
        name, serial = certificate
        return self._view.revocations.covers(name, serial)

    def _is_either_end_revoked(self, certificate: _Certificate) -> bool:
        return self._is_revoked(certificate) or self._is_revoked(self._own_certificate)

    async def keep_closing_revoked(self) -> None:
        while True:
            if self._is_revoked(self._own_certificate):
                log.error("serving nobody", extra={"cause": "its certificate has been revoked"})
            for client, certificate in list(self._certificates.items()):
                if self._is_either_end_revoked(certificate):
                    client.hang_up()
            await self._view.revocations.changed.wait()

    def _limit_unauthenticated(self) -> None:
        """Close the oldest connection that has shown no token, if there are too many."""
        for scope, client in list(self._hello_scopes.items()):
            if client and client.is_authenticated:
                del self._hello_scopes[scope]
        if len(self._hello_scopes) >= _MAX_UNAUTHENTICATED:
            next(iter(self._hello_scopes)).cancel()

    async def _serve(self, connected: socket.socket) -> None:
        if self._is_revoked(self._own_certificate):
            connected.close()  # With no handshake, the client tries another coordinator.
            return
        if len(self._hello_scopes) >= _MAX_UNAUTHENTICATED:
            self._limit_unauthenticated()
        client = None
        with connected, trio.move_on_after(HELLO_TIMEOUT_S) as hello_scope:
            self._hello_scopes[hello_scope] = None
            try:
                tls.tune(connected)
                cipher = tls.Cipher(self._tls_context, None)
                await cipher.await_handshake(connected)
                certificate = cipher.peer_name_and_serial()
                holder = self._view.node_authority.holder_of(cipher)
                # The holder of a revoked join secret is told why it gets nothing.
                if holder.role != tls.JOIN_SECRET and self._is_either_end_revoked(certificate):
                    return
                client = Client(Peer(connected, cipher, self._view.writes), self._view, holder)
                if holder.role != tls.OPERATOR:
                    self._certificates[client] = certificate
                self._hello_scopes[hello_scope] = client
                await client.serve(hello_scope)
            except OSError:
                pass
            except Exception:
                log.exception("connection crashed")
            finally:
                self._hello_scopes.pop(hello_scope, None)
                if client:
                    self._certificates.pop(client, None)

    async def accept(self, listener: socket.socket) -> None:
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                connected, _ = listener.accept()
            except BlockingIOError:  # Another worker has taken the connection.
                continue
            except OSError as error:
                log.error("cannot accept a client", extra={"cause": str(error)})
                await trio.sleep(0.1)
            else:
                self._view.nursery.start_soon(self._serve, connected)


async def _bootstrap_etcd(etcd: Etcd, settings: Settings) -> None:
    """Give an empty etcd the first records. The root project comes last, and marks this as done."""
    while PROJECTS + ROOT not in etcd.records:
        with contextlib.suppress(Unavailable):
            for key, record in settings.first_records.items():
                await etcd.put(key, record, if_revision=0)
        await trio.sleep(0.05)


def _serve_metrics(view: View, host: str, port: int) -> None:
    """Start the thread that serves the Prometheus gauges."""
    registry = prometheus_client.CollectorRegistry()
    watcher = view.watcher

    def add_gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
        gauge = prometheus_client.Gauge(f"dsec_cluster_{name}", meaning, registry=registry)
        gauge.set_function(read)

    add_gauge("nodes", "Nodes on record", lambda: len(watcher.nodes))
    add_gauge("nodes_up", "Nodes that answer", lambda: len(watcher.up))
    add_gauge(
        "sandboxes",
        "Sandboxes that run or are queued on the nodes that answer",
        lambda: sum(node.sandboxes for node in watcher.up),
    )
    add_gauge("use", "The mean load of the nodes that are not for overflow", view.placer.mean_load)
    add_gauge(
        "overflow_demand",
        "Sandboxes beyond the load at which they overflow",
        view.placer.overflow_demand,
    )
    prometheus_client.start_http_server(port, host, registry)


async def _start(
    nursery: trio.Nursery,
    settings: Settings,
    listener: socket.socket,
    parent: socket.socket,
    is_first: bool,
) -> None:
    """Learn the state of the cluster, start the worker's tasks, and tell the parent.

    Only the first worker runs the tasks that a coordinator needs once.
    """
    directory = settings.directory
    ca_file = directory / "ca.pem"
    key_file = directory / "coordinator.pem"
    saved_copy = directory / "records.json"
    etcd = Etcd(settings.etcd, settings.etcd_prefix, client_context(directory), saved_copy)
    revoked = Revocations(ca_file)
    revoked.load(directory / revocations.FILE_NAME)
    node_authority = NodeAuthority(directory)
    to_nodes = tls.context(ca_file, key_file)
    node_authority.add_to(to_nodes)
    view = View(etcd, to_nodes, node_authority, revoked, settings, nursery)

    nursery.start_soon(etcd.follow)
    await etcd.has_records.wait()
    await _bootstrap_etcd(etcd, settings)
    for node in list(view.watcher.nodes.values()):
        await node.has_been_tried.wait()  # Otherwise a search for a claim would pass it over.

    nursery.start_soon(recovery.keep_revocations_stored, view)
    if is_first:
        nursery.start_soon(etcd.keep_saved)
        nursery.start_soon(moves.keep_sweeping_records, view)
        nursery.start_soon(recopying.keep_recopying, view)
        nursery.start_soon(departures.keep_forgetting, view, settings.forget_after)
        if settings.metrics:
            host, port = settings.metrics
            _serve_metrics(view, host, port)
    gc.freeze()
    server_context = tls.context(ca_file, key_file, is_server=True)
    node_authority.add_to(server_context)
    acceptor = _Acceptor(view, server_context, certificates.name_and_serial(key_file))
    nursery.start_soon(acceptor.keep_closing_revoked)
    nursery.start_soon(acceptor.accept, listener)
    parent.send(b"!")


async def _run(
    settings: Settings, listener: socket.socket, parent: socket.socket, is_first: bool
) -> None:
    """Work until the parent closes its socket."""
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_start, nursery, settings, listener, parent, is_first)
        await trio.lowlevel.wait_readable(parent)
        # Exit as in a crash. A clean exit would tell the nodes that the clients have gone, and
        # the nodes would end their calls.
        os._exit(0)


def main() -> None:
    """Run a worker, with the arguments that `serve` gives it."""
    listener_fd, parent_fd, number, options = sys.argv[1:]
    logs.configure("info")
    logging.getLogger("httpx").setLevel(logging.WARNING)
    gc.set_threshold(20_000, 20, 100)  # A burst holds many objects, and few of them are garbage.
    listener = socket.socket(fileno=int(listener_fd))
    listener.setblocking(False)
    parent = socket.socket(fileno=int(parent_fd))
    is_first = number == "0"
    try:
        trio.run(_run, Settings.load(**json.loads(options)), listener, parent, is_first)
    except* (DSecError, OSError) as errors:
        log.error("worker failed", extra={"cause": str(errors.exceptions[0])})
    sys.exit(1)


if __name__ == "__main__":
    main()
