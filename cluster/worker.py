"""One of a coordinator's processes. They share a port, and nothing else."""

import contextlib
import gc
import json
import logging
import os
import socket
import ssl
import sys

import prometheus_client
import trio

from dsec.cluster import certificates, membership, recopying, recovery
from dsec.cluster.client import GREETING_TIMEOUT_S, Client
from dsec.cluster.etcd import Etcd
from dsec.cluster.identity import PROJECTS
from dsec.cluster.peer import Peer
from dsec.cluster.settings import Settings
from dsec.cluster.view import View
from libdsec import logs, revocations, tls
from libdsec.errors import DSecError, Unavailable
from libdsec.projects import ROOT
from libdsec.revocations import Revocations

log = logging.getLogger("dsec.coordinator")

_MOST_STRANGERS = 1024


class _Ingress:
    """Accepts connections, and cuts them when either end's certificate is revoked."""

    def __init__(self, view: View, settings: ssl.SSLContext, own: tuple[str, int]) -> None:
        """`own` is the name and the serial of the coordinator's own certificate."""
        self._view, self._settings, self._own = view, settings, own
        self._greetings: dict[trio.CancelScope, Client | None] = {}
        self._certificates: dict[Client, tuple[str | None, int]] = {}
        """Of all but an operator, who has to get the answer to a revocation."""

    def _is_revoked(self, certificate: tuple[str | None, int]) -> bool:
        return any(self._view.revocations.covers(*each) for each in (certificate, self._own))

    async def keep_cutting_revoked(self) -> None:
        while True:
            if self._is_revoked(self._own):
                log.error("serving nobody", extra={"cause": "its certificate has been revoked"})
            for client, certificate in [*self._certificates.items()]:
                if self._is_revoked(certificate):
                    client.hang_up()
            await self._view.revocations.changed.wait()

    def _make_room(self) -> None:
        """Of those that have shown no token, the oldest gives way."""
        for scope, client in [*self._greetings.items()]:
            if client and client.is_greeted:
                del self._greetings[scope]
        if len(self._greetings) >= _MOST_STRANGERS:
            next(iter(self._greetings)).cancel()

    async def _serve(self, connected: socket.socket) -> None:
        if self._is_revoked(self._own):  # Before the handshake, so that the client tries another.
            connected.close()
            return
        if len(self._greetings) >= _MOST_STRANGERS:
            self._make_room()
        client = None
        with connected, trio.move_on_after(GREETING_TIMEOUT_S) as greeting:
            self._greetings[greeting] = None
            try:
                tls.tune(connected)
                await (cipher := tls.Cipher(self._settings, None)).await_handshake(connected)
                if self._is_revoked(certificate := cipher.peer_name_and_serial()):
                    return
                role, name = cipher.peer()
                client = Client(Peer(connected, cipher, self._view.writes), self._view, role, name)
                if role != tls.OPERATOR:
                    self._certificates[client] = certificate
                self._greetings[greeting] = client
                await client.serve(greeting)
            except OSError:
                pass
            except Exception:
                log.exception("connection crashed")
            finally:
                self._greetings.pop(greeting, None)
                if client:
                    self._certificates.pop(client, None)

    async def accept(self, listener: socket.socket) -> None:
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                self._view.nursery.start_soon(self._serve, listener.accept()[0])
            except BlockingIOError:  # another worker has taken it
                continue
            except OSError as error:
                log.error("cannot accept a client", extra={"cause": str(error)})
                await trio.sleep(0.1)


async def _found_cluster(etcd: Etcd, settings: Settings) -> None:
    """The root project comes last, since it marks the cluster as founded."""
    while PROJECTS + ROOT not in etcd.records:
        with contextlib.suppress(Unavailable):
            for key, record in settings.first_records.items():
                await etcd.put(key, record, over=0)
        await trio.sleep(0.05)


def _serve_metrics(view: View, place: tuple[str, int]) -> None:
    registry, watcher = prometheus_client.CollectorRegistry(), view.watcher
    for name, (meaning, read) in {
        "nodes": ("On record", lambda: len(watcher.members)),
        "nodes_up": ("Those that answer", lambda: len(watcher.up)),
        "sandboxes": ("On those, or queued there", lambda: sum(x.sandboxes for x in watcher.up)),
        "use": ("The mean load of the nodes that are not for overflow", view.placer.use_of_all),
        "overflow_demand": ("Sandboxes beyond the use at which they overflow", view.placer.demand),
    }.items():
        prometheus_client.Gauge(f"dsec_cluster_{name}", meaning, registry=registry).set_function(
            read
        )
    prometheus_client.start_http_server(place[1], place[0], registry)


async def _work(
    settings: Settings, listener: socket.socket, parent: socket.socket, is_first: bool
) -> None:
    folder = settings.folder
    files = (folder / "ca.pem", folder / "coordinator.pem")
    to_etcd = tls.context(folder / "etcd-ca.pem", folder / "etcd-client.pem")
    etcd = Etcd(settings.etcd, to_etcd, folder / "records.json")
    revoked = Revocations(folder / "ca.pem")
    revoked.load(folder / revocations.FILE_NAME)
    async with trio.open_nursery() as nursery:

        async def start() -> None:
            view = View(etcd, tls.context(*files), revoked, settings.overflow_at, nursery)
            nursery.start_soon(etcd.follow)
            await etcd.has_records.wait()
            await _found_cluster(etcd, settings)
            for member in [*view.watcher.members.values()]:
                await member.has_been_tried.wait()  # or a search for a claim would pass it over
            nursery.start_soon(recovery.keep_revocations_stored, view)
            if is_first:
                nursery.start_soon(etcd.keep_saved)
                nursery.start_soon(membership.keep_moves_tidy, view)
                nursery.start_soon(recopying.keep_recopying, view)
                if settings.metrics:
                    _serve_metrics(view, settings.metrics)
            gc.freeze()
            own = certificates.name_and_serial(folder / "coordinator.pem")
            ingress = _Ingress(view, tls.context(*files, is_server=True), own)
            nursery.start_soon(ingress.keep_cutting_revoked)
            nursery.start_soon(ingress.accept, listener)
            parent.send(b"!")

        nursery.start_soon(start)
        await trio.lowlevel.wait_readable(parent)
        os._exit(0)  # as in a crash, so that no node takes it that the clients have gone


def main() -> None:
    listener_fd, parent_fd, number, options = sys.argv[1:]
    logs.configure("info")
    logging.getLogger("httpx").setLevel(logging.WARNING)
    gc.set_threshold(20_000, 20, 100)  # a burst holds much, and little of it is garbage
    listener, parent = socket.socket(fileno=int(listener_fd)), socket.socket(fileno=int(parent_fd))
    listener.setblocking(False)
    try:
        trio.run(_work, Settings.load(**json.loads(options)), listener, parent, number == "0")
    except* (DSecError, OSError) as errors:
        log.error("worker failed", extra={"cause": str(errors.exceptions[0])})
    sys.exit(1)


if __name__ == "__main__":
    main()
