"""Keeps a connection to every node, and follows its health, its load and its abilities.

etcd says which nodes there are. All else comes from the status that each node is asked for once a
second, which is called its report.
"""

import contextlib
import logging
import math
import os
import socket
import ssl
from dataclasses import dataclass

import trio

from dsec.cluster.identity import Record
from dsec.cluster.node_authority import NodeAuthority
from dsec.cluster.peer import Peer, WriteBatcher
from dsec.cluster.quotas import SANDBOXES, Amounts, Quotas
from dsec.cluster.upstream import NO_REQUEST_ID, Upstream
from libdsec import sockets, tls, wire
from libdsec.errors import DSecError
from libdsec.protocol import shards
from libdsec.revocations import Revocations

log = logging.getLogger("dsec.watcher")

NODES = "nodes/"
"""The prefix in etcd of the nodes' records, by id."""
LEASES = "leases/"
"""The prefix of the records that exist only while a node keeps announcing itself."""
NODE_ID_DIGITS = 12
POLL_INTERVAL_S = 1
SILENCE_TIMEOUT_S = 3
"""How long a node may take to answer, before it counts as down."""
REPORT_DELAY_S = 0.1
"""How long after a create is sent to a node that node's reports are sure to include it."""
_EXPECTED_FAILURES = (OSError, DSecError, trio.TooSlowError, wire.ProtocolError)


@dataclass(slots=True, eq=False)
class Charge:
    """The usage of sandboxes that this worker has placed, and that no report includes yet."""

    project: str
    amounts: Amounts
    reported_from: float = math.inf
    """A report that is asked for after this time includes the sandboxes, and ends the charge."""


class WatchedNode:
    """What a worker knows about one node, whether that is up or down."""

    def __init__(self, node_id: str, record: Record, return_timeout_s: float) -> None:
        self.id = node_id
        self._return_timeout_s = return_timeout_s
        self.record = record
        """The node's record in etcd."""
        self.is_admitted = False
        """Whether the node has had a lease in etcd, without which it gets no new sandboxes."""
        self.lease_renewed_at = -math.inf
        """When this worker last renewed that lease."""
        self.upstream: Upstream | None = None
        """The connection to the node, or None while it is down."""
        self.shard_upstreams: list[Upstream | None] = []
        """If it has several shards, the connection to each, or None while that one is down."""
        self.down_since = trio.current_time()
        self.has_been_tried = trio.Event()
        """This is set once the first attempt to connect has succeeded or failed."""
        self.status: Record = {"abilities": {}, "usage": {}, "warm_hash": None}
        """The node's last report."""
        self.warm_names: frozenset[str] = frozenset()
        """The images and layers that the node has lately used, each as "PROJECT NAME"."""
        self.sandboxes = 0
        """How many sandboxes it had in its last report."""
        self.projects: set[str] = set()
        """The projects of those sandboxes."""
        self.charges: dict[Charge, None] = {}
        self.load = 0.0
        """How full the node is, with the charges counted: 0 for empty, and 1 for full."""
        self.load_per_sandbox = 0.0
        self.watch_scope = trio.CancelScope()
        """Cancelling this ends the task that keeps the node's connection."""

    @property
    def abilities(self) -> Record:
        """The node's backends, GPUs, labels and size. This is empty until its first report."""
        return self.status["abilities"]  # type: ignore[no-any-return]

    def upstream_for(self, operation: str, request_id: bytes, arguments: Record) -> Upstream | None:
        """Return the connection to the process that serves a client's request, if that is up."""
        count = len(self.shard_upstreams)
        shard = shards.shard_of_request(operation, request_id, arguments, count)
        return self.upstream if shard is None else self.shard_upstreams[shard]

    def upstream_of(self, sandbox_id: str) -> Upstream | None:
        """Return the connection to the process that has that id, if that is up."""
        if not self.shard_upstreams:
            return self.upstream
        return self.shard_upstreams[shards.shard_of_id(sandbox_id, len(self.shard_upstreams))]

    @property
    def pool(self) -> str | None:
        """The name of the node's overflow pool, or None for a regular node."""
        return self.abilities.get("labels", {}).get("overflow")  # type: ignore[no-any-return]

    @property
    def is_overflow(self) -> bool:
        """Whether the node is in a pool, by its record. Unlike `pool`, this needs no report."""
        return bool(self.record.get("is_overflow"))

    @property
    def may_return_soon(self) -> bool:
        """Whether the node went down so recently that calls still wait for it."""
        return trio.current_time() < self.down_since + self._return_timeout_s


class Watcher:
    """Runs a task for each node, and keeps the lists that placement and claims choose from."""

    def __init__(
        self,
        tls_context: ssl.SSLContext,
        node_authority: NodeAuthority,
        revocations: Revocations,
        quotas: Quotas,
        writes: WriteBatcher,
        return_timeout_s: float,
    ) -> None:
        self.return_timeout_s = return_timeout_s
        """How long calls wait for a node that has gone down, as while its daemon restarts."""
        self.nodes: dict[str, WatchedNode] = {}
        """All the nodes that etcd has a record of, by id."""
        self.up: list[WatchedNode] = []
        """The nodes that are connected, in the order of their ids."""
        self.claim_holders: list[WatchedNode] = []
        """Of those, the ones that get copies of lasting claims. Overflow nodes go too often."""
        self.count_of_claim_holders = 0
        """How many claim holders there would be, if all nodes were up."""
        self.version = 0
        """A counter that rises with every change to which nodes can take a sandbox."""
        self.warm_nodes: dict[str, list[WatchedNode]] = {}
        """For each of the nodes' `warm_names`, the nodes that have it."""
        self._tls_context = tls_context
        self._node_authority = node_authority
        self._revocations = revocations
        self._quotas = quotas
        self._writes = writes
        self._leased_ids: set[str] = set()
        self._is_etcd_down = False
        self._next_refresh: trio.Event | None = None

    def on_change(self, key: str, record: Record | None) -> None:
        """Follow a change in etcd. `record` is None if the key has been removed."""
        node_id = key.partition("/")[2]
        if key.startswith(LEASES):
            if record:
                self._leased_ids.add(node_id)
            else:
                self._leased_ids.discard(node_id)
            self._update_lists()
        elif key.startswith(NODES):
            self._set_record(node_id, record)
            self._update_lists()

    def _set_record(self, node_id: str, record: Record | None) -> None:
        """Add, update or remove a node. One whose address has changed is watched afresh."""
        node = self.nodes.get(node_id)
        if node and record and record["address"] == node.record["address"]:
            node.record = record
            return
        if node:
            del self.nodes[node_id]
            node.watch_scope.cancel()
        if record:
            node = self.nodes[node_id] = WatchedNode(node_id, record, self.return_timeout_s)
            self._writes.nursery.start_soon(self._watch, node)

    def on_outage(self, is_etcd_down: bool) -> None:
        """Note whether etcd is down. While it is, a node that answers needs no lease."""
        if is_etcd_down != self._is_etcd_down:
            self._is_etcd_down = is_etcd_down
            self._update_lists()

    def _update_lists(self) -> None:
        for node in self.nodes.values():
            # A lease also runs out if a busy coordinator is late to renew it. So a node that has
            # been admitted stays so for as long as it is connected.
            stays_admitted = node.is_admitted and node.upstream is not None
            node.is_admitted = stays_admitted or self._is_etcd_down or node.id in self._leased_ids
        self.up = [node for _, node in sorted(self.nodes.items()) if node.upstream]
        self.claim_holders = [node for node in self.up if not node.is_overflow] or self.up[:1]
        self.count_of_claim_holders = sum(not node.is_overflow for node in self.nodes.values())
        self.version += 1

    def charge(self, node: WatchedNode, charge: Charge) -> None:
        """Count new sandboxes in the node's load and their project's usage."""
        node.charges[charge] = None
        node.load += node.load_per_sandbox * charge.amounts[SANDBOXES]
        self._quotas.add(charge.project, charge.amounts)

    def uncharge(self, node: WatchedNode, charge: Charge) -> None:
        """Take a charge back, unless that has been done already."""
        if charge in node.charges:
            del node.charges[charge]
            node.load -= node.load_per_sandbox * charge.amounts[SANDBOXES]
            self._quotas.add(charge.project, charge.amounts, sign=-1)

    def _set_warm_names(self, node: WatchedNode, names: frozenset[str]) -> None:
        for name in node.warm_names - names:
            self.warm_nodes[name].remove(node)
            if not self.warm_nodes[name]:
                del self.warm_nodes[name]
        for name in names - node.warm_names:
            self.warm_nodes.setdefault(name, []).append(node)
        node.warm_names = names

    def _apply_report(self, node: WatchedNode, status: Record, asked_at: float) -> None:
        old = node.status
        node.status = status
        # "run" is a random value that a daemon picks when it starts.
        is_first = old["abilities"].get("run") != status["abilities"]["run"]
        usage = status["usage"]
        self._quotas.replace_report(old["usage"], usage, count_creates=not is_first)
        for charge in list(node.charges):
            if charge.reported_from <= asked_at:
                self.uncharge(node, charge)
        if status["warm"] is not None:  # A node leaves the names out if their hash is unchanged.
            self._set_warm_names(node, frozenset(status["warm"]))
        node.sandboxes = sum(amounts[SANDBOXES] for amounts in usage.values())
        node.projects = {project for project, amounts in usage.items() if amounts[SANDBOXES]}
        node.load_per_sandbox = 1 / status["abilities"]["capacity"]
        reported_load = _load(node.sandboxes * node.load_per_sandbox, status["memory_used"])
        charged = sum(charge.amounts[SANDBOXES] for charge in node.charges)
        node.load = reported_load + charged * node.load_per_sandbox
        if is_first or old.get("is_draining") != status["is_draining"]:
            self.version += 1

    async def _poll(self, node: WatchedNode, upstream: Upstream) -> None:
        """Get one report. The question carries the headroom of the node's projects."""
        headroom = {project: self._quotas.headroom(project) for project in node.projects}
        arguments = {
            "warm_hash": node.status["warm_hash"],
            "headroom": headroom,
            "knows_shards": True,
        }
        asked_at = trio.current_time()
        status, _ = await upstream.call(("status", NO_REQUEST_ID, arguments))
        if upstream.node_id != node.id:
            raise DSecError(f"the node at that address is {upstream.node_id}")
        if upstream.peer.is_open:
            self._apply_report(node, status, asked_at)

    async def refresh(self) -> None:
        """Wait until all nodes have reported what has been done until now, or have timed out.

        Callers that come within `REPORT_DELAY_S` of the first one share its round of questions.
        """
        if self._next_refresh is not None:
            await self._next_refresh.wait()
            return
        self._next_refresh = done = trio.Event()

        async def poll(node: WatchedNode) -> None:
            with contextlib.suppress(DSecError):
                if node.upstream:
                    await self._poll(node, node.upstream)

        with trio.move_on_after(SILENCE_TIMEOUT_S, shield=True):
            await trio.sleep(REPORT_DELAY_S)
            self._next_refresh = None
            async with trio.open_nursery() as nursery:
                for node in self.up:
                    nursery.start_soon(poll, node)
        done.set()

    async def _connect(self, node: WatchedNode, shard: int | None = None) -> tuple[Upstream, int]:
        """Connect to a node or its shard. Return the connection, and the certificate's serial."""
        host, port = sockets.place_of(node.record["address"])
        with trio.fail_after(SILENCE_TIMEOUT_S):
            stream = await trio.open_tcp_stream(host, port)
            with stream.socket:
                if shard is not None:
                    await stream.send_all(shards.TLS_PREAMBLE + bytes([shard]))
                connected = socket.socket(fileno=os.dup(stream.socket.fileno()))
            try:
                tls.tune(connected)
                cipher = tls.Cipher(self._tls_context, host)
                await cipher.await_handshake(connected)
                role, name, serial, is_enrolled = self._node_authority.holder_of(cipher)
                expected = (tls.NODE, node.record["name"], node.record.get("is_enrolled", False))
                if (role, name, is_enrolled) != expected:
                    raise DSecError("its certificate is not that node's")
                self._check_not_revoked(node, serial)
            except BaseException:
                connected.close()
                raise
        return Upstream(Peer(connected, cipher, self._writes), self._writes), serial

    def _check_not_revoked(self, node: WatchedNode, serial: int) -> None:
        if self._revocations.covers(node.record["name"], serial):
            raise DSecError("its certificate has been revoked")

    async def _follow_revocations(self, node: WatchedNode, upstream: Upstream, serial: int) -> None:
        """Send the node every revocation, and raise once its own certificate is among them."""
        while True:
            self._check_not_revoked(node, serial)
            if known := list(self._revocations.by_host.values()):
                upstream.ask("revoke", {"revocations": known}, lambda reply: None)
                self._writes.flush()
            await self._revocations.changed.wait()

    async def _keep_shard_connected(self, node: WatchedNode, shard: int, tried: trio.Event) -> None:
        """Connect to one shard again and again, so that its restart touches no other's calls."""
        upstreams = node.shard_upstreams
        while True:
            with contextlib.suppress(*_EXPECTED_FAILURES):
                upstream, serial = await self._connect(node, shard)
                upstreams[shard] = upstream
                tried.set()
                try:
                    await self._read_shard(node, upstream, serial)
                finally:
                    upstreams[shard] = None
                    upstream.close()
            tried.set()
            await trio.sleep(0.05)

    async def _read_shard(self, node: WatchedNode, upstream: Upstream, serial: int) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._follow_revocations, node, upstream, serial)
            with contextlib.suppress(OSError):
                while await upstream.peer.read(upstream.on_frame):
                    pass
            nursery.cancel_scope.cancel()

    async def _keep_polling(
        self, node: WatchedNode, upstream: Upstream, nursery: trio.Nursery
    ) -> None:
        """Mark the node as up after its first report, and go on asking for reports."""
        await self._poll(node, upstream)
        count = node.abilities.get("shards", 1)
        tries = [trio.Event() for _ in range(count if count > 1 else 0)]
        node.shard_upstreams = [None] * len(tries)
        for shard, tried in enumerate(tries):
            nursery.start_soon(self._keep_shard_connected, node, shard, tried)
        with trio.move_on_after(POLL_INTERVAL_S):
            for tried in tries:
                await tried.wait()
        node.upstream = upstream
        self._update_lists()
        node.has_been_tried.set()
        log.info("node is up", extra={"node": node.id})
        while True:
            await trio.sleep(POLL_INTERVAL_S)
            await self._poll(node, upstream)

    async def _raise_on_silence(self, upstream: Upstream) -> None:
        """Raise once the node has sent nothing for too long.

        This counts short sleeps and does not read the clock, so that time in which this worker
        could not run is not held against the node.
        """
        step_s = POLL_INTERVAL_S / 4
        silent_s = 0.0
        while silent_s < POLL_INTERVAL_S + SILENCE_TIMEOUT_S:
            last_read_at = upstream.peer.last_read_at
            await trio.sleep(step_s)
            if upstream.peer.last_read_at == last_read_at:
                silent_s += step_s
            else:
                silent_s = 0
        raise DSecError("it has gone silent")

    async def _run_connection(self, node: WatchedNode) -> None:
        """Connect to the node, and read from it until the connection fails. This always raises."""
        upstream, serial = await self._connect(node)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._follow_revocations, node, upstream, serial)
                nursery.start_soon(self._keep_polling, node, upstream, nursery)
                nursery.start_soon(self._raise_on_silence, upstream)
                while await upstream.peer.read(upstream.on_frame):
                    pass
                raise DSecError("it hung up")
        finally:
            if node.upstream:
                node.upstream = None
                node.down_since = trio.current_time()
                self._update_lists()
            upstream.close()

    def _drop_usage(self, node: WatchedNode) -> None:
        """Stop counting a lost node's sandboxes, so that their projects can replace them."""
        self._quotas.replace_report(node.status["usage"], {}, count_creates=False)
        # With no "run", the node's next report counts as a first one.
        node.status = node.status | {"usage": {}, "abilities": node.abilities | {"run": None}}
        for charge in list(node.charges):
            self.uncharge(node, charge)

    async def _watch(self, node: WatchedNode) -> None:
        """Connect to the node again and again, until its record is removed or replaced."""
        logged_cause = ""
        with node.watch_scope:
            while True:
                try:
                    await self._run_connection(node)
                except Exception as error:  # One node's nonsense must not end the worker.
                    cause = _first_leaf(error)
                    if repr(cause) != logged_cause:
                        logged_cause = repr(cause)
                        log.warning(
                            "node is down",
                            extra={"node": node.id, "cause": logged_cause},
                            exc_info=None if isinstance(cause, _EXPECTED_FAILURES) else cause,
                        )
                node.has_been_tried.set()
                if not node.may_return_soon:
                    self._drop_usage(node)
                await trio.sleep(0.1 if node.may_return_soon else 0.5)
        node.has_been_tried.set()
        self._drop_usage(node)
        self._set_warm_names(node, frozenset())


def _first_leaf(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


def _load(share_of_capacity: float, share_of_memory: float) -> float:
    """Return a node's load. Memory counts once over half is in use, since less says little."""
    return max(share_of_capacity, 2 * share_of_memory - 1)
