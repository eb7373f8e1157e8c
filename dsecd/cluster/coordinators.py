"""Admits coordinators over TLS and serves them, in whichever process their connections are for."""

import contextlib
import logging
import socket
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import trio

from dsec.dsecd.cluster.claims import Claims
from dsec.dsecd.cluster.policy import CoordinatorPolicy
from dsec.dsecd.cluster.revoked import HeardRevocations
from dsec.dsecd.cluster.scope import serve_within_project
from dsec.dsecd.cluster.services import Services
from dsec.dsecd.common.stream import Stream
from dsec.dsecd.node import Node
from dsec.dsecd.server.connection import Connection
from dsec.dsecd.server.limits import Allowance
from dsec.dsecd.server.resumable_calls import ResumableCalls
from libdsec import revocations, tls
from libdsec.revocations import Revocations

log = logging.getLogger("dsec.cluster")

_MAX_HANDSHAKES = 64
_EXPIRY_INTERVAL_S = 5


class Credentials:
    """The node's certificate and its authority, from what `dsecctl cluster init` made for it."""

    def __init__(self, directory: Path) -> None:
        authority = directory / "ca.pem"
        identity = directory / "node.pem"
        self.as_server = tls.context(authority, identity, is_server=True)
        self.as_client = tls.context(authority, identity)
        self.revocations = Revocations(authority)
        self.revocations.load(directory / revocations.FILE_NAME)

    def trusts(self, cipher: tls.Cipher) -> bool:
        """Return whether the peer has a coordinator's certificate that has not been revoked."""
        is_revoked = self.revocations.covers(*cipher.peer_name_and_serial())
        return cipher.peer()[0] == tls.COORDINATOR and not is_revoked


class Strangers:
    """Limits the connections whose peers have yet to show who they are.

    When there are too many the oldest gives way, so strangers cannot keep coordinators out.
    """

    def __init__(self) -> None:
        self._scopes: dict[trio.CancelScope, None] = {}

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Run a block that waits for such a peer. An OSError in it, too, just ends it."""
        if len(self._scopes) >= _MAX_HANDSHAKES:
            oldest = next(iter(self._scopes))
            del self._scopes[oldest]
            oldest.cancel()
        with trio.CancelScope() as scope, contextlib.suppress(OSError):
            self._scopes[scope] = None
            try:
                yield
            finally:
                self._scopes.pop(scope, None)


class Coordinators:
    """Serves the coordinators that are connected to one process."""

    def __init__(
        self, credentials: Credentials, node: Node, services: Services, claims: Claims
    ) -> None:
        self._credentials = credentials
        self._node = node
        self._services = services
        self._claims = claims
        self._calls = ResumableCalls(node, serve_within_project)
        self._allowances = defaultdict[str, Allowance](Allowance.for_project)
        self._strangers = Strangers()
        node.nursery.start_soon(self._calls.keep_sweeping)
        node.nursery.start_soon(self._keep_expiring_claims)

    @classmethod
    async def start(
        cls, credentials: Credentials, node: Node, claims_file: Path, cleanups: contextlib.ExitStack
    ) -> Self:
        heard_file = claims_file.with_name(revocations.FILE_NAME)
        heard = HeardRevocations(credentials.revocations, heard_file)
        claims = Claims(claims_file, is_shared=not node.host.role.is_alone)
        cleanups.callback(claims.close)
        return cls(credentials, node, await Services.start(node, claims, heard), claims)

    async def _keep_expiring_claims(self) -> None:
        while True:
            await trio.sleep(_EXPIRY_INTERVAL_S)
            self._claims.expire()

    def start_serving(self, connected: socket.socket) -> None:
        self._node.nursery.start_soon(self._serve, connected)

    async def _admit(self, connected: socket.socket) -> tls.Cipher | None:
        """Do the TLS handshake, and return the cipher if the peer is a trusted coordinator."""
        with self._strangers.waiting():
            tls.tune(connected)
            cipher = tls.Cipher(self._credentials.as_server, None)
            await cipher.await_handshake(connected)
            if self._credentials.trusts(cipher):
                return cipher
        return None

    async def _cancel_when_revoked(self, cipher: tls.Cipher, scope: trio.CancelScope) -> None:
        await self._credentials.revocations.wait_until_revoked(*cipher.peer_name_and_serial())
        log.warning("coordinator dropped", extra={"cause": "its certificate has been revoked"})
        scope.cancel()

    async def _serve(self, connected: socket.socket) -> None:
        with connected:
            cipher = await self._admit(connected)
            if not cipher:
                return
            policy = CoordinatorPolicy(
                self._node, self._services, self._calls, self._claims, self._allowances
            )
            with contextlib.closing(tls_stream(connected, cipher, self._node.nursery)) as stream:
                try:
                    connection = Connection(stream, policy)
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(self._cancel_when_revoked, cipher, nursery.cancel_scope)
                        await connection.serve(cipher.open(b""))
                        nursery.cancel_scope.cancel()
                except Exception:
                    log.exception("a coordinator's connection crashed")


def tls_stream(connected: socket.socket, cipher: tls.Cipher, nursery: trio.Nursery) -> Stream:
    return Stream(connected, nursery, tls.SealingOutbox(cipher), tls.OpeningReceiver(cipher))
