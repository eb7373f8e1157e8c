"""The small sets of nodes that have the only copies of some claims, as recorded in etcd.

A claim has fewer copies than usual in a small cluster, and while most nodes are down. While all the
nodes of such a set are down, a search cannot tell that a claim has never been made. Once other
nodes are up, `recopying` gives those claims more copies, and removes the record.
"""

import time
from collections.abc import Callable

import trio

from dsec.cluster.etcd import Etcd
from dsec.cluster.peer import Writes
from dsec.cluster.watcher import Member, Watcher
from libdsec.errors import DSecError, Unavailable

SOLE_HOLDERS = "sole_holders/"
"""The rest of a key is the nodes' ids, with commas. The record has `since`, and `is_closing`."""
_RETRY_AFTER_S = 1

_Waiter = tuple[Callable[[], None], Callable[[DSecError], None]]


def ids_in(key: str) -> set[str]:
    return {*key.removeprefix(SOLE_HOLDERS).split(",")}


def _key_of(holders: list[Member]) -> str:
    return SOLE_HOLDERS + ",".join(sorted(each.id for each in holders))


class SoleHolders:
    """Writes those records, once for each set of nodes, and reads them for a search."""

    def __init__(self, etcd: Etcd, watcher: Watcher, writes: Writes) -> None:
        self._etcd, self._watcher, self._writes = etcd, watcher, writes
        self.keys: set[str] = set()
        """Of the records that there are."""
        self._waiters: dict[str, list[_Waiter]] = {}
        """For each record that is being written."""

    def on_change(self, key: str, exists: bool) -> None:
        if not exists:
            self.keys.discard(key)
        elif key.startswith(SOLE_HOLDERS):
            self.keys.add(key)

    def are_among(self, silent: list[Member]) -> bool:
        """Whether these nodes are all that is left of some set."""
        silent_ids = {each.id for each in silent}
        sets = (ids_in(key) & self._watcher.members.keys() for key in self.keys)
        return any(each and each <= silent_ids for each in sets)

    def _is_noted(self, key: str) -> bool:
        return key in self.keys and not self._etcd.records[key]["is_closing"]

    def note_later(self, holders: list[Member]) -> None:
        """Have the set recorded, as soon as etcd answers."""
        if not self._is_noted(key := _key_of(holders)) and key not in self._waiters:
            self._waiters[key] = []
            self._writes.nursery.start_soon(self._write, key)

    def note(
        self, holders: list[Member], then: Callable[[], None], fail: Callable[[DSecError], None]
    ) -> None:
        """Have the set recorded, and call `then` once it is safe to make a claim on it.

        A set of all the nodes does not wait. Its record matters only once another node has
        joined, which needs etcd too.
        """
        self.note_later(holders)
        key = _key_of(holders)
        if self._is_noted(key) or len(holders) == self._watcher.count_of_claim_holders:
            then()
        else:
            self._waiters[key].append((then, fail))

    async def _write(self, key: str) -> None:
        while not self._is_noted(key):
            old = self._etcd.records.get(key, {"since": time.time(), "revision": 0})
            try:
                if not await self._etcd.put(key, old | {"is_closing": False}, over=old["revision"]):
                    await trio.sleep(0.01)  # Another worker has just written it.
            except Unavailable as error:
                waiters, self._waiters[key] = self._waiters[key], []
                for _, fail in waiters:
                    fail(Unavailable(f"a key or a group needs etcd while nodes are down: {error}"))
                self._writes.flush()
                await trio.sleep(_RETRY_AFTER_S)
        for then, _ in self._waiters.pop(key):
            then()
        self._writes.flush()
