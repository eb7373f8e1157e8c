"""Everything that one worker knows about the cluster."""

import logging
import ssl
from collections import defaultdict

import trio

from dsec.cluster.claims import Claims
from dsec.cluster.etcd import Etcd
from dsec.cluster.identity import PROJECTS, TOKENS, AccessControl, Record
from dsec.cluster.node_authority import NodeAuthority
from dsec.cluster.overflow import Overflow
from dsec.cluster.peer import WriteBatcher
from dsec.cluster.placement import Placer
from dsec.cluster.quotas import Quotas
from dsec.cluster.settings import Settings
from dsec.cluster.sole_holders import SoleHolders
from dsec.cluster.watcher import Watcher
from libdsec.errors import InvalidArgument
from libdsec.revocations import Revocations

log = logging.getLogger("dsec.coordinator")

MOVED = "moved/"
"""The prefix in etcd of the records that give the new node of a VM that a drain has moved."""
FORGOTTEN = "forgotten/"
"""The prefix of the records of nodes that have been removed, by id.

The removal is for good, unless the record has the node's `last_record`. See `departures`.
"""
REVOKED = "revoked/"
"""The prefix of the signed revocations of certificates, by host."""
_BURST_CREATES = 16
_MAX_OWN_CALLS = 16


class View:
    """The parts that all of a worker's connections share. It tells them of changes in etcd.

    Nothing here is about any one sandbox, except for the records of VMs that have moved.
    """

    def __init__(
        self,
        etcd: Etcd,
        tls_context: ssl.SSLContext,
        node_authority: NodeAuthority,
        revocations: Revocations,
        settings: Settings,
        nursery: trio.Nursery,
    ) -> None:
        self.etcd = etcd
        self.nursery = nursery
        self.node_authority = node_authority
        self.revocations = revocations
        self.writes = WriteBatcher(nursery)
        self.access = AccessControl(etcd.records)
        self.quotas = Quotas(etcd.records)
        self.watcher = Watcher(
            tls_context,
            node_authority,
            revocations,
            self.quotas,
            self.writes,
            settings.wait_for_node,
        )
        self.placer = Placer(self.watcher, settings.overflow_at)
        self.sole_holders = SoleHolders(etcd, self.watcher, self.writes)
        self.claims = Claims(self.watcher, self.sole_holders, self.writes)
        self.overflow = Overflow(self.placer, nursery)
        self.creates_being_placed = 0
        """How many creates have not yet been sent to a node. Many of them make a burst."""
        self.rights_changed = trio.Event()
        """This is set, and replaced by a new event, whenever a token or a project changes."""
        self.unsized_call_locks = defaultdict[str, trio.Lock](trio.Lock)
        """A lock for each top-level project. See `ChargedRoute.start_unsized`."""
        self.own_call_limits = defaultdict[str, trio.Semaphore](
            lambda: trio.Semaphore(_MAX_OWN_CALLS)
        )
        """For each project, the limit on calls that the worker is answering itself."""
        self.writes.before_flush = self.claims.send
        self.writes.is_in_a_burst = lambda: self.creates_being_placed > _BURST_CREATES
        etcd.on_change = self._on_change
        etcd.on_outage = self.watcher.on_outage

    def _on_change(self, key: str, record: Record | None) -> None:
        self.watcher.on_change(key, record)
        self.sole_holders.on_change(key, exists=record is not None)
        if key.startswith((PROJECTS, TOKENS)):
            self.rights_changed.set()
            self.rights_changed = trio.Event()
        elif record and key.startswith(REVOKED):
            try:
                self.revocations.add(record.get("revocation"))
            except InvalidArgument as error:
                log.warning("record ignored", extra={"key": key, "cause": str(error)})
