"""Makes the node a member of a cluster: it accepts coordinators, and announces itself to them."""

import contextlib
import itertools
import json
import logging
import math
import os
import secrets
import socket
from collections.abc import Sequence
from pathlib import Path

import trio

from dsec.dsecd.cluster.coordinators import Coordinators, Credentials, Strangers, tls_stream
from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.inbox import Inbox, Peer
from dsec.dsecd.common.stream import Stream
from dsec.dsecd.host.state import StateDirectory
from dsec.dsecd.node import Node
from libdsec import sockets, tls, wire
from libdsec.atomic_files import replace_file
from libdsec.errors import InvalidArgument, Unavailable
from libdsec.protocol.shards import TLS_PREAMBLE
from libdsec.versions import check_version

log = logging.getLogger("dsec.cluster")

FORMAT = 1
_ANNOUNCE_EVERY_S = 2
_WARN_EVERY_S = 60


def _proof_of_id(file: Path) -> str:
    """Return the secret by which coordinators know this node under any name. It is made once."""
    if not file.exists():
        proof = {"format": FORMAT, "proof": secrets.token_hex(32)}
        replace_file(file, json.dumps(proof), mode=0o600)
    stored = json.loads(file.read_text())
    check_version(file, found=stored["format"], supported=FORMAT)
    return str(stored["proof"])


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
        self._credentials = Credentials(directory)
        self._listener = tls.listen(place)
        self._strangers = Strangers()

    def close(self) -> None:
        self._listener.close()

    async def start(
        self,
        node: Node,
        state: StateDirectory,
        inboxes: Sequence[Inbox],
        cleanups: contextlib.ExitStack,
    ) -> None:
        """Begin to accept coordinators, and to announce the node to them.

        `inboxes` are those of the shards, if they are other processes.
        """
        coordinators = await Coordinators.start(self._credentials, node, state.claims, cleanups)
        announcement = {
            "node": node.host.node_id,
            "address": self._address,
            "is_overflow": "overflow" in node.host.labels,
            "proof": _proof_of_id(state.id_proof),
        }
        node.nursery.start_soon(self._keep_announcing, announcement, node.nursery)
        node.nursery.start_soon(self._accept, coordinators, inboxes, node.nursery)

    async def _accept(
        self, coordinators: Coordinators, inboxes: Sequence[Inbox], nursery: trio.Nursery
    ) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._listener)
            try:
                connected = self._listener.accept()[0]
            except OSError:
                await trio.sleep(0.01)
                continue
            if inboxes:
                nursery.start_soon(self._pass_on, connected, coordinators, inboxes)
            else:
                coordinators.start_serving(connected)

    async def _pass_on(
        self, connected: socket.socket, coordinators: Coordinators, inboxes: Sequence[Inbox]
    ) -> None:
        """Pass a connection to the shard that its first bytes name, or else serve it here."""
        with connected, self._strangers.waiting(), trio.move_on_after(tls.TIMEOUT_S):
            connected.setblocking(False)
            await trio.lowlevel.wait_readable(connected)
            if connected.recv(1, socket.MSG_PEEK) != TLS_PREAMBLE:
                coordinators.start_serving(connected.dup())
                return
            connected.recv(1)
            await trio.lowlevel.wait_readable(connected)
            number = connected.recv(1)
            if number and number[0] < len(inboxes):
                await inboxes[number[0]].put(Peer.COORDINATOR, connected)

    async def _announce_to(
        self, place: tuple[str, int], announcement: object, nursery: trio.Nursery
    ) -> str:
        """Announce the node to one coordinator again and again. Return why that has failed."""
        connected, cipher = await run_blocking(
            tls.dial, place, self._credentials.as_client, abandon_on_cancel=True
        )
        with contextlib.closing(tls_stream(connected, cipher, nursery)) as stream:
            stream.send(wire.encode(wire.HELLO, 0, {"versions": [wire.VERSION]}))
            reader = wire.FrameReader()
            for number in itertools.count(1):
                if not self._credentials.trusts(cipher):
                    return "its certificate is not a coordinator's, or has been revoked"
                request = ("announce", os.urandom(16), announcement)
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

    async def _keep_announcing(self, announcement: object, nursery: trio.Nursery) -> None:
        """Announce the node to one coordinator at a time, and go to the next when that fails."""
        warned_at = -math.inf
        for place in itertools.cycle(self._coordinators):
            try:
                cause = await self._announce_to(place, announcement, nursery)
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
