"""The nodes: who is there by etcd, and by each node's own word its health, load and abilities."""

import contextlib
import logging
import math
import os
import socket
import ssl
from dataclasses import dataclass
from typing import Any

import trio

from dsec.cluster.identity import Record
from dsec.cluster.peer import Peer, Writes
from dsec.cluster.quotas import Amounts, Quotas
from dsec.cluster.upstream import Upstream
from libdsec import sockets, tls, wire
from libdsec.errors import DSecError
from libdsec.revocations import Revocations

log = logging.getLogger("dsec.watcher")

NODES, LEASES = "nodes/", "leases/"
POLL_S, SILENCE_S = 1, 3
TIMEOUT_S = 10
"""How long calls wait for a node that has gone, as while its daemon restarts."""
SETTLING_S = 0.1
"""By then a node counts a create that it has been sent."""


@dataclass(slots=True, eq=False)
class Charge:
    """For what no report shows yet."""

    project: str
    amounts: Amounts
    counted_from: float = math.inf
    """A report that is asked for after this has it."""


class Member:
    def __init__(self, node_id: str, record: Record) -> None:
        self.id, self.record = node_id, record
        self.is_admitted = False
        self.renewed_at = -math.inf
        """When this worker last renewed it."""
        self.upstream: Upstream | None = None
        """While it is up."""
        self.down_since = trio.current_time()
        self.has_been_tried = trio.Event()
        self.status: Record = {"abilities": {}, "usage": {}, "warm_hash": None}
        self.warm: frozenset[str] = frozenset()
        self.charges: dict[Charge, None] = {}
        self.sandboxes, self.last_projects = 0, set[str]()
        """By its last report, with the projects that had any."""
        self.load = self.load_of_one = 0.0
        """With the charges; and what each sandbox adds."""
        self.life = trio.CancelScope()

    @property
    def abilities(self) -> Record:
        return self.status["abilities"]  # type: ignore[no-any-return]

    @property
    def pool(self) -> str | None:
        """The name of its overflow pool."""
        return self.abilities.get("labels", {}).get("overflow")  # type: ignore[no-any-return]

    @property
    def is_overflow(self) -> bool:
        """As its record says, so this is known while it is down too."""
        return bool(self.record.get("is_overflow"))

    @property
    def may_return_soon(self) -> bool:
        return trio.current_time() < self.down_since + TIMEOUT_S


class Watcher:
    def __init__(
        self, settings: ssl.SSLContext, revocations: Revocations, quotas: Quotas, writes: Writes
    ) -> None:
        self.members: dict[str, Member] = {}
        self.up: list[Member] = []
        """In the order of their ids."""
        self.claim_holders: list[Member] = []
        """Those of them that get copies of lasting claims. Overflow nodes come and go too often."""
        self.count_of_claim_holders = 0
        """How many of those there would be, if all nodes were up."""
        self.version = 0
        """It changes with all that decides which nodes can take a sandbox."""
        self.holders: dict[str, list[Member]] = {}
        """Those that have lately used each image or layer."""
        self._settings, self._quotas, self._writes = settings, quotas, writes
        self._revocations = revocations
        self._leases, self._ignores_leases = set[str](), False
        self._refreshing: trio.Event | None = None

    def on_change(self, key: str, record: Record | None) -> None:
        member = self.members.get(node_id := key.partition("/")[2])
        if key.startswith(LEASES):
            self._leases.add(node_id) if record else self._leases.discard(node_id)
        elif not key.startswith(NODES):
            return
        elif member and record and record["address"] == member.record["address"]:
            member.record = record
        else:
            if member:
                self.members.pop(node_id).life.cancel()
            if record:
                member = self.members[node_id] = Member(node_id, record)
                self._writes.nursery.start_soon(self._keep, member)
        self._rearrange()

    def on_outage(self, is_out: bool) -> None:
        """With no etcd, no lease can be taken, and a node's answers alone count."""
        if is_out != self._ignores_leases:
            self._ignores_leases = is_out
            self._rearrange()

    def _rearrange(self) -> None:
        for each in self.members.values():
            # A lease admits a node. It also runs out if a busy coordinator is late to renew it.
            is_kept = each.is_admitted and each.upstream is not None
            each.is_admitted = is_kept or self._ignores_leases or each.id in self._leases
        self.up = [each for _, each in sorted(self.members.items()) if each.upstream]
        self.claim_holders = [each for each in self.up if not each.is_overflow] or self.up[:1]
        self.count_of_claim_holders = sum(not each.is_overflow for each in self.members.values())
        self.version += 1

    def charge(self, member: Member, charge: Charge) -> None:
        member.charges[charge] = None
        member.load += member.load_of_one * charge.amounts[0]
        self._quotas.add(charge.project, charge.amounts)

    def discharge(self, member: Member, charge: Charge) -> None:
        if member.charges.pop(charge, True) is None:
            member.load -= member.load_of_one * charge.amounts[0]
            self._quotas.add(charge.project, charge.amounts, -1)

    def _set_warm(self, member: Member, warm: frozenset[str]) -> None:
        for name in member.warm - warm:
            self.holders[name].remove(member)
            if not self.holders[name]:
                del self.holders[name]
        for name in warm - member.warm:
            self.holders.setdefault(name, []).append(member)
        member.warm = warm

    def _take_status(self, member: Member, status: Record, asked_at: float) -> None:
        old, member.status = member.status, status
        is_first = old["abilities"].get("run") != status["abilities"]["run"]
        self._quotas.replace(old["usage"], status["usage"], is_first)
        for charge in [each for each in member.charges if each.counted_from <= asked_at]:
            self.discharge(member, charge)
        if status["warm"] is not None:
            self._set_warm(member, frozenset(status["warm"]))
        member.sandboxes = sum(each[0] for each in status["usage"].values())
        member.last_projects = {name for name, each in status["usage"].items() if each[0]}
        member.load_of_one = 1 / status["abilities"]["capacity"]
        share = member.sandboxes * member.load_of_one
        charged = sum(each.amounts[0] for each in member.charges) * member.load_of_one
        member.load = _load(share, status["memory_used"]) + charged
        if is_first or old.get("is_draining") != status["is_draining"]:
            self.version += 1

    async def _poll(self, member: Member, upstream: Upstream) -> None:
        room = {each: self._quotas.headroom(each) for each in member.last_projects}
        arguments = {"warm_hash": member.status["warm_hash"], "headroom": room}
        asked_at = trio.current_time()
        status = (await upstream.call(("status", bytes(16), arguments)))[0]
        if upstream.node_id != member.id:
            raise DSecError(f"the node at that address is {upstream.node_id}")
        if upstream.peer.is_open:
            self._take_status(member, status, asked_at)

    async def refresh(self) -> None:
        """Returns once all nodes have reported what has been done until now."""
        if (waiting := self._refreshing) is not None:
            return await waiting.wait()
        self._refreshing = done = trio.Event()

        async def poll(member: Member) -> None:
            with contextlib.suppress(DSecError):
                if member.upstream:
                    await self._poll(member, member.upstream)

        with trio.move_on_after(SILENCE_S, shield=True):
            await trio.sleep(SETTLING_S)
            self._refreshing = None
            async with trio.open_nursery() as nursery:
                for member in self.up:
                    nursery.start_soon(poll, member)
        return done.set()

    async def _dial(self, member: Member) -> tuple[Upstream, int]:
        """Connect to a node, and give the serial of its certificate too."""
        host, port = sockets.place_of(member.record["address"])
        with trio.fail_after(SILENCE_S):
            stream = await trio.open_tcp_stream(host, port)
            with stream.socket:
                connected = socket.socket(fileno=os.dup(stream.socket.fileno()))
            try:
                tls.tune(connected)
                await (cipher := tls.Cipher(self._settings, host)).await_handshake(connected)
                if cipher.peer() != (tls.NODE, member.record["name"]):
                    raise DSecError("its certificate is not that node's")
                self._check_certificate(member, serial := cipher.peer_name_and_serial()[1])
            except BaseException:
                connected.close()
                raise
        return Upstream(Peer(connected, cipher, self._writes), self._writes), serial

    def _check_certificate(self, member: Member, serial: int) -> None:
        if self._revocations.covers(member.record["name"], serial):
            raise DSecError("its certificate has been revoked")

    async def _follow_revocations(self, member: Member, upstream: Upstream, serial: int) -> None:
        """Pass them on to the node, and raise once its own certificate is among them."""
        while True:
            self._check_certificate(member, serial)
            if known := [*self._revocations.by_host.values()]:
                upstream.ask("revoke", {"revocations": known}, lambda reply: None)
                self._writes.flush()
            await self._revocations.changed.wait()

    async def _keep_polling(self, member: Member, upstream: Upstream) -> None:
        await self._poll(member, upstream)
        member.upstream = upstream
        self._rearrange()
        member.has_been_tried.set()
        log.info("node is up", extra={"node": member.id})
        while True:
            await trio.sleep(POLL_S)
            await self._poll(member, upstream)

    async def _await_silence(self, upstream: Upstream) -> None:
        """Time in which this worker could not run is not held against the node."""
        silent_s, heard_at = 0.0, upstream.peer.heard_at
        while silent_s < POLL_S + SILENCE_S:
            await trio.sleep(POLL_S / 4)
            silent_s = silent_s + POLL_S / 4 if heard_at == upstream.peer.heard_at else 0
            heard_at = upstream.peer.heard_at
        raise DSecError("it has gone silent")

    async def _use(self, member: Member) -> None:
        upstream, serial = await self._dial(member)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._follow_revocations, member, upstream, serial)
                nursery.start_soon(self._keep_polling, member, upstream)
                nursery.start_soon(self._await_silence, upstream)
                while await upstream.peer.read(upstream.take):
                    pass
                raise DSecError("it hung up")
        finally:
            if member.upstream:
                member.upstream, member.down_since = None, trio.current_time()
                self._rearrange()
            upstream.close()

    def _write_off(self, member: Member) -> None:
        """So that a project can replace what it has lost."""
        self._quotas.replace(member.status["usage"], {}, True)
        member.status = member.status | {"usage": {}, "abilities": member.abilities | {"run": None}}
        for charge in [*member.charges]:
            self.discharge(member, charge)

    async def _keep(self, member: Member) -> None:
        told = ""
        with member.life:
            while True:
                try:
                    await self._use(member)
                except Exception as error:  # one node's nonsense must not end the worker
                    cause: Any = error
                    while isinstance(cause, ExceptionGroup):
                        cause = cause.exceptions[0]
                    is_usual = isinstance(
                        cause, OSError | DSecError | trio.TooSlowError | wire.ProtocolError
                    )
                    if told != (told := repr(cause)):
                        extra = {"node": member.id, "cause": told}
                        log.warning(
                            "node is down", extra=extra, exc_info=None if is_usual else cause
                        )
                member.has_been_tried.set()
                if not member.may_return_soon:
                    self._write_off(member)
                await trio.sleep(0.1 if member.may_return_soon else 0.5)
        member.has_been_tried.set()
        self._write_off(member)
        self._set_warm(member, frozenset())


def _load(share_of_places: float, share_of_memory: float) -> float:
    """Memory counts once over half of it is in use. Below that it says little."""
    return max(share_of_places, 2 * share_of_memory - 1)
