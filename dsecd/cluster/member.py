"""Makes the node a member of a cluster: it accepts coordinators, and announces itself to them."""

import contextlib
import itertools
import json
import logging
import math
import os
import socket
from pathlib import Path

import trio

from dsec.dsecd.cluster.calls import RelayedCalls
from dsec.dsecd.cluster.claims import Claims
from dsec.dsecd.cluster.policy import CoordinatorPolicy
from dsec.dsecd.cluster.revoked import HeardRevocations
from dsec.dsecd.cluster.services import Services
from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.stream import Stream
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.node import Node
from dsec.dsecd.server.connection import Connection
from libdsec import revocations, sockets, tls, wire
from libdsec.errors import InvalidArgument, Unavailable
from libdsec.revocations import Revocations
from libdsec.versions import check_version

log = logging.getLogger("dsec.cluster")

FORMAT = 1
_ANNOUNCE_EVERY_S = 2
_WARN_EVERY_S = 60
_MAX_HANDSHAKES = 64


class ClusterMember:
    """Owns the node's TLS port and its certificates.

    `directory` is what `dsecctl cluster init` made for this host. The port is bound at once, so
    that a mistake in the settings shows before the node starts.
    """

    def __init__(self, directory: Path) -> None:
        try:
            settings = json.loads((directory / "node.json").read_text())
            check_version(directory, found=settings["format"], supported=FORMAT)
            self._address = settings["address"]
            self._coordinators = [sockets.place_of(each) for each in settings["coordinators"]]
            place = sockets.place_of(settings["listen"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InvalidArgument(
                f"{directory} is not a node's part of a cluster: {error}"
            ) from None
        authority = directory / "ca.pem"
        identity = directory / "node.pem"
        self._as_server = tls.context(authority, identity, is_server=True)
        self._as_client = tls.context(authority, identity)
        self._revocations = Revocations(authority)
        self._revocations.load(directory / revocations.FILE_NAME)
        self._listener = tls.listen(place)
        self._handshakes: dict[trio.CancelScope, None] = {}
        """The TLS handshakes that are under way, oldest first."""

    def close(self) -> None:
        self._listener.close()

    async def serve(
        self, node: Node, config: Config, claims_file: Path, task_status: trio.TaskStatus[None]
    ) -> None:
        """Serve coordinators, and announce the node to them, until this is cancelled."""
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
        """Return whether the peer has a coordinator's certificate that has not been revoked."""
        is_revoked = self._revocations.covers(*cipher.peer_name_and_serial())
        return cipher.peer()[0] == tls.COORDINATOR and not is_revoked

    async def _cancel_when_revoked(self, cipher: tls.Cipher, scope: trio.CancelScope) -> None:
        await self._revocations.wait_until_revoked(*cipher.peer_name_and_serial())
        log.warning("coordinator dropped", extra={"cause": "its certificate has been revoked"})
        scope.cancel()

    async def _admit(self, connected: socket.socket) -> tls.Cipher | None:
        """Do the TLS handshake, and return the cipher if the peer is a trusted coordinator.

        When too many are under way the oldest gives way, so strangers cannot keep coordinators out.
        """
        if len(self._handshakes) >= _MAX_HANDSHAKES:
            next(iter(self._handshakes)).cancel()
        with trio.CancelScope() as scope, contextlib.suppress(OSError):
            self._handshakes[scope] = None
            try:
                tls.tune(connected)
                cipher = tls.Cipher(self._as_server, None)
                await cipher.await_handshake(connected)
            finally:
                del self._handshakes[scope]
            if self._trusts(cipher):
                return cipher
        return None

    async def _serve_one(
        self, connected: socket.socket, node: Node, policy: CoordinatorPolicy
    ) -> None:
        with connected:
            cipher = await self._admit(connected)
            if not cipher:
                return
            with contextlib.closing(_tls_stream(connected, cipher, node.nursery)) as stream:
                try:
                    connection = Connection(stream, policy)
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(self._cancel_when_revoked, cipher, nursery.cancel_scope)
                        await connection.serve(cipher.open(b""))
                        nursery.cancel_scope.cancel()
                except Exception:
                    log.exception("a coordinator's connection crashed")

    async def _announce_to(self, place: tuple[str, int], node: Node) -> str:
        """Announce the node to one coordinator again and again. Return why that has failed."""
        connected, cipher = await run_blocking(
            tls.dial, place, self._as_client, abandon_on_cancel=True
        )
        with contextlib.closing(_tls_stream(connected, cipher, node.nursery)) as stream:
            stream.send(wire.encode(wire.HELLO, 0, {"versions": [wire.VERSION]}))
            reader = wire.FrameReader()
            arguments = {
                "node": node.host.node_id,
                "address": self._address,
                "is_overflow": "overflow" in node.host.labels,
            }
            for number in itertools.count(1):
                if not self._trusts(cipher):
                    return "its certificate is not a coordinator's, or has been revoked"
                request = ("announce", os.urandom(16), arguments)
                stream.send(wire.encode(wire.REQUEST, number, request))
                with trio.fail_after(2 * tls.TIMEOUT_S):
                    answer = await _receive_answer(stream, reader)
                if answer is None:
                    return "it hung up"
                kind, _, body = answer
                if kind != wire.REPLY:
                    return str(body["message"])
                await trio.sleep(_ANNOUNCE_EVERY_S)
        raise AssertionError("unreachable")

    async def _keep_announcing(self, node: Node) -> None:
        """Announce the node to one coordinator at a time, and go to the next when that fails."""
        warned_at = -math.inf
        for place in itertools.cycle(self._coordinators):
            try:
                cause = await self._announce_to(place, node)
            except (OSError, Unavailable, trio.TooSlowError, wire.ProtocolError) as error:
                cause = repr(error)
            if trio.current_time() > warned_at + _WARN_EVERY_S:
                warned_at = trio.current_time()
                log.warning(
                    "cannot announce", extra={"to": sockets.address_of(place), "cause": cause}
                )
            await trio.sleep(0.25)


async def _receive_answer(stream: Stream, reader: wire.FrameReader) -> wire.Frame | None:
    """Return the latest frame once one has come that is not a HELLO, or None if the peer goes."""
    while data := await stream.receive():
        frames = reader.feed(data)
        if frames and frames[-1][0] != wire.HELLO:
            return frames[-1]
    return None


def _tls_stream(connected: socket.socket, cipher: tls.Cipher, nursery: trio.Nursery) -> Stream:
    return Stream(connected, nursery, tls.SealingOutbox(cipher), tls.OpeningReceiver(cipher))
