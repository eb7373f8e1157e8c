"""All that a worker knows. None of it is about any one sandbox, but for the VMs that have moved."""

import logging
import ssl
from collections import defaultdict

import trio

from dsec.cluster.claims import Claims
from dsec.cluster.etcd import Etcd
from dsec.cluster.identity import PROJECTS, TOKENS, Directory, Record
from dsec.cluster.overflow import Overflow
from dsec.cluster.peer import Writes
from dsec.cluster.placement import Placer
from dsec.cluster.quotas import Quotas
from dsec.cluster.sole_holders import SoleHolders
from dsec.cluster.watcher import Watcher
from libdsec.errors import InvalidArgument
from libdsec.revocations import Revocations

log = logging.getLogger("dsec.coordinator")

MOVED, FORGOTTEN, REVOKED = "moved/", "forgotten/", "revoked/"
_A_BURST, _OWN_CALLS = 16, 16


class View:
    def __init__(
        self,
        etcd: Etcd,
        settings: ssl.SSLContext,
        revocations: Revocations,
        overflow_at: float,
        nursery: trio.Nursery,
    ) -> None:
        self.etcd, self.nursery, self.writes = etcd, nursery, Writes(nursery)
        self.directory, self.quotas = Directory(etcd.records), Quotas(etcd.records)
        self.revocations = revocations
        self.watcher = Watcher(settings, revocations, self.quotas, self.writes)
        self.placer = Placer(self.watcher, overflow_at)
        self.sole_holders = SoleHolders(etcd, self.watcher, self.writes)
        self.claims = Claims(self.watcher, self.sole_holders, self.writes)
        self.overflow = Overflow(self.placer, nursery)
        self.placing = 0
        """How many creates are on their way to a node."""
        self.rights_changed = trio.Event()
        self.unsized_turns = defaultdict[str, trio.Lock](trio.Lock)
        self.own_calls = defaultdict[str, trio.Semaphore](lambda: trio.Semaphore(_OWN_CALLS))
        """Both by project."""
        self.writes.before_flush = self.claims.send
        self.writes.is_in_a_burst = lambda: self.placing > _A_BURST
        etcd.on_change, etcd.on_outage = self._on_change, self.watcher.on_outage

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
