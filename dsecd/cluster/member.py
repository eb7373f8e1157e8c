"""The node's TLS port, and its announcements."""

import contextlib
import itertools
import json
import logging
import os
import socket
from pathlib import Path

import trio

from dsec.dsecd.cluster.calls import RelayedCalls
from dsec.dsecd.cluster.claims import Claims
from dsec.dsecd.cluster.policy import CoordinatorPolicy
from dsec.dsecd.cluster.revoked import HeardRevocations
from dsec.dsecd.cluster.services import Services
from dsec.dsecd.common.stream import Stream
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.node import Node
from dsec.dsecd.server.connection import Connection
from libdsec import revocations, sockets, tls, wire
from libdsec.errors import InvalidArgument, Unsupported
from libdsec.revocations import Revocations

log = logging.getLogger("dsec.cluster")

FORMAT = 1
_ANNOUNCE_EVERY_S = 2
_MOST_HANDSHAKES = 64


class Member:
    """`folder` is what `dsecctl cluster init` made for this host."""

    def __init__(self, folder: Path) -> None:
        try:
            settings = json.loads((folder / "node.json").read_text())
            if settings["format"] > FORMAT:
                raise Unsupported(f"{folder} was made by a newer release; upgrade DSec")
            self._address = settings["address"]
            self._coordinators = [*map(sockets.place_of, settings["coordinators"])]
            place = sockets.place_of(settings["listen"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InvalidArgument(f"{folder} is not a node's part of a cluster: {error}") from None
        files = (folder / "ca.pem", folder / "node.pem")
        self._as_server, self._as_client = tls.context(*files, is_server=True), tls.context(*files)
        self._revocations = Revocations(folder / "ca.pem")
        self._revocations.load(folder / revocations.FILE_NAME)
        self._listener = tls.listen(place)
        self.close = self._listener.close
        self._handshakes: dict[trio.CancelScope, None] = {}

    async def serve(
        self, node: Node, config: Config, claims_file: Path, task_status: trio.TaskStatus[None]
    ) -> None:
        heard = HeardRevocations(self._revocations, claims_file.with_name(revocations.FILE_NAME))
        with contextlib.closing(Claims(claims_file)) as claims:
            services = await Services.start(node, config, claims, heard)
            calls = RelayedCalls(node, claims)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_announcing, node)
                nursery.start_soon(calls.keep_sweeping)
                task_status.started()
                while True:
                    await trio.lowlevel.wait_readable(self._listener)
                    try:
                        connected = self._listener.accept()[0]
                    except OSError:
                        await trio.sleep(0.01)
                    else:
                        policy = CoordinatorPolicy(node, services, calls, claims)
                        nursery.start_soon(self._serve_one, connected, node, policy)

    def _trusts(self, cipher: tls.Cipher) -> bool:
        is_revoked = self._revocations.covers(*cipher.peer_name_and_serial())
        return cipher.peer()[0] == tls.COORDINATOR and not is_revoked

    async def _cancel_when_revoked(self, cipher: tls.Cipher, scope: trio.CancelScope) -> None:
        await self._revocations.wait_until_revoked(*cipher.peer_name_and_serial())
        log.warning("coordinator dropped", extra={"cause": "its certificate has been revoked"})
        scope.cancel()

    async def _admit(self, connected: socket.socket) -> tls.Cipher | None:
        """Strangers cannot keep a coordinator out, since the oldest handshake gives way."""
        if len(self._handshakes) >= _MOST_HANDSHAKES:
            next(iter(self._handshakes)).cancel()
        with trio.CancelScope() as scope, contextlib.suppress(OSError):
            self._handshakes[scope] = None
            try:
                tls.tune(connected)
                await (cipher := tls.Cipher(self._as_server, None)).await_handshake(connected)
            finally:
                del self._handshakes[scope]
            if self._trusts(cipher):
                return cipher
        return None

    async def _serve_one(
        self, connected: socket.socket, node: Node, policy: CoordinatorPolicy
    ) -> None:
        with connected:
            if not (cipher := await self._admit(connected)):
                return
            with contextlib.closing(_stream(connected, cipher, node.nursery)) as stream:
                try:
                    connection = Connection(stream, policy)
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(self._cancel_when_revoked, cipher, nursery.cancel_scope)
                        await connection.serve(cipher.open(b""))
                        nursery.cancel_scope.cancel()
                except Exception:
                    log.exception("a coordinator's connection crashed")

    async def _announce_to(self, place: tuple[str, int], node: Node) -> str:
        """Goes on until that fails, and says why."""
        connected, cipher = await trio.to_thread.run_sync(
            tls.dial, place, self._as_client, abandon_on_cancel=True
        )
        with contextlib.closing(_stream(connected, cipher, node.nursery)) as stream:
            stream.send(wire.encode(wire.HELLO, 0, {"versions": [wire.VERSION]}))
            reader, is_overflow = wire.FrameReader(), "overflow" in node.host.labels
            arguments = {
                "node": node.host.node_id,
                "address": self._address,
                "is_overflow": is_overflow,
            }
            for number in itertools.count(1):
                if not self._trusts(cipher):
                    return "its certificate is not a coordinator's, or has been revoked"
                stream.send(
                    wire.encode(wire.REQUEST, number, ("announce", os.urandom(16), arguments))
                )
                frames: list[wire.Frame] = []
                with trio.fail_after(2 * tls.TIMEOUT_S):
                    while not frames or frames[-1][0] == wire.HELLO:
                        if not (data := await stream.receive()):
                            return "it hung up"
                        frames += reader.feed(data)
                if frames[-1][0] != wire.REPLY:
                    return str(frames[-1][2]["message"])
                await trio.sleep(_ANNOUNCE_EVERY_S)
        raise AssertionError("unreachable")

    async def _keep_announcing(self, node: Node) -> None:
        told_at = -60.0
        for place in itertools.cycle(self._coordinators):
            try:
                cause = await self._announce_to(place, node)
            except (OSError, RuntimeError, trio.TooSlowError, wire.ProtocolError) as error:
                cause = repr(error)
            if trio.current_time() > told_at + 60:
                told_at = trio.current_time()
                log.warning(
                    "cannot announce", extra={"to": sockets.address_of(place), "cause": cause}
                )
            await trio.sleep(0.25)


def _stream(connected: socket.socket, cipher: tls.Cipher, nursery: trio.Nursery) -> Stream:
    return Stream(connected, nursery, tls.SealingOutbox(cipher), tls.OpeningReceiver(cipher))
