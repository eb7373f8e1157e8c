"""Records in etcd the small sets of nodes that have the only copies of some claims.

A claim has fewer copies than usual in a small cluster, and while most nodes are down. While all the
nodes of such a set are down, a search cannot tell that a claim has never been made. Once other
nodes are up, `recopying` gives those claims more copies, and removes the record.
"""

import time
from collections.abc import Callable

import trio

from dsec.cluster.etcd import Etcd
from dsec.cluster.peer import WriteBatcher
from dsec.cluster.watcher import WatchedNode, Watcher
from libdsec.errors import DSecError, Unavailable

SOLE_HOLDERS = "sole_holders/"
"""The prefix of those records. The rest of a key is the nodes' ids, joined by commas.

A record has `since`, the time when it was first written, and `is_closing`, which is true while
its claims are being copied.
"""
_RETRY_AFTER_S = 1

_Waiter = tuple[Callable[[], None], Callable[[DSecError], None]]
"""What to call once a set is on record, and what to call if etcd is down."""


def node_ids_in(key: str) -> set[str]:
    """Return the ids of the nodes that a record's key names."""
    return set(key.removeprefix(SOLE_HOLDERS).split(","))


def _key_of(holders: list[WatchedNode]) -> str:
    return SOLE_HOLDERS + ",".join(sorted(node.id for node in holders))


class SoleHolders:
    """Writes one record for each such set of nodes, and consults the records after a search."""

    def __init__(self, etcd: Etcd, watcher: Watcher, writes: WriteBatcher) -> None:
        self.keys: set[str] = set()
        """The keys of the records that etcd has."""
        self._etcd = etcd
        self._watcher = watcher
        self._writes = writes
        self._waiters: dict[str, list[_Waiter]] = {}
        """This has an entry for each record that is being written."""

    def on_change(self, key: str, exists: bool) -> None:
        """Follow a change in etcd."""
        if not exists:
            self.keys.discard(key)
        elif key.startswith(SOLE_HOLDERS):
            self.keys.add(key)

    def are_among(self, silent: list[WatchedNode]) -> bool:
        """Return whether these nodes include all of some set, apart from its forgotten nodes."""
        silent_ids = {node.id for node in silent}
        for key in self.keys:
            holder_ids = node_ids_in(key) & self._watcher.nodes.keys()
            if holder_ids and holder_ids <= silent_ids:
                return True
        return False

    def _is_recorded(self, key: str) -> bool:
        return key in self.keys and not self._etcd.records[key]["is_closing"]

    def record_soon(self, holders: list[WatchedNode]) -> None:
        """Have the set recorded in the background, as soon as etcd answers."""
        key = _key_of(holders)
        if not self._is_recorded(key) and key not in self._waiters:
            self._waiters[key] = []
            self._writes.nursery.start_soon(self._write, key)

    def record(
        self,
        holders: list[WatchedNode],
        on_recorded: Callable[[], None],
        on_failure: Callable[[DSecError], None],
    ) -> None:
        """Have the set recorded, and call `on_recorded` once it is safe to make a claim on it.

        A set of all the nodes does not wait. Its record matters only once another node has
        joined, which needs etcd too.
        """
        self.record_soon(holders)
        key = _key_of(holders)
        if self._is_recorded(key) or len(holders) == self._watcher.count_of_claim_holders:
            on_recorded()
        else:
            self._waiters[key].append((on_recorded, on_failure))

    async def _write(self, key: str) -> None:
        while not self._is_recorded(key):
            old = self._etcd.records.get(key, {"since": time.time(), "revision": 0})
            new = old | {"is_closing": False}
            try:
                if not await self._etcd.put(key, new, if_revision=old["revision"]):
                    await trio.sleep(0.01)  # Another worker has just written it.
            except Unavailable as error:
                message = f"a key or a group needs etcd while nodes are down: {error}"
                waiters = self._waiters[key]
                self._waiters[key] = []
                for _, on_failure in waiters:
                    on_failure(Unavailable(message))
                self._writes.flush()
                await trio.sleep(_RETRY_AFTER_S)
        for on_recorded, _ in self._waiters.pop(key):
            on_recorded()
        self._writes.flush()
