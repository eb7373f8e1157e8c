"""How users of the store and `gc` keep out of each other's way, with no locks.

A user writes a lease on what it needs, and then reads the sweeps. A `gc` writes a sweep of what it
means to remove, and then reads the leases. So at least one of the two sees the other.
"""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable
from typing import Any

import trio

from dsec.dsecd.common.tasks import for_each, in_background
from dsec.lazyfs.store import clock
from dsec.lazyfs.store.access import Store, encode_record
from dsec.lazyfs.store.objects import SWEEPS, Listed
from libdsec.errors import DSecError, Unavailable

log = logging.getLogger("dsec.store")

NODE_LIFE_S = 7 * 86400.0
PUBLISH_LIFE_S = 3600.0
SWEEP_LIFE_S = 300.0
_LONGEST_QUIET_S = 3600
_RETRY_S = 5
_SERIAL_DIGITS = 20
"""A record's key ends in its writer's time in nanoseconds, with this many digits."""


def holder_of(key: str) -> str:
    return key.split("/")[1]


def _parse(record: dict[str, Any]) -> tuple[float, list[str]]:
    return float(record["expires_at"]), [*map(str, record["keys"])]


def _expiry_by_the_store(listed: Listed, expires_at: float) -> float:
    """Return when a record expires by the store's clock, whatever its writer's clock said."""
    serial = listed.key.rpartition("/")[2]
    if len(serial) != _SERIAL_DIGITS or not serial.isdecimal():
        return expires_at
    return listed.written_at + expires_at - int(serial) / 1e9


async def read_all(store: Store, directory: str) -> tuple[dict[str, set[str]], list[str]]:
    """Return the keys that each holder lists, and the keys of the records that have expired.

    A record has expired only if the store's clock agrees, so a node's wrong clock ends none early.
    """
    records: dict[Listed, tuple[float, list[str]]] = {}

    async def read(listed: Listed) -> bool:
        if (record := await store.record(listed.key, _parse)) is not None:
            records[listed] = record
        return record is not None

    async def read_or_follow(first: Listed) -> None:
        versions = [first]
        with trio.move_on_after(store.timeout_s):
            while not all([await read(each) for each in versions]):  # one has been replaced
                await trio.sleep(0.01)
                versions = await store.listing(f"{directory}/{holder_of(first.key)}")
            return
        raise Unavailable(f"the store lists {first.key}, and does not give it")

    listing = await store.listing(directory)
    await for_each([each for each in listing if each.key.count("/") == 2], read_or_follow, 16)

    old = {each for each, (expires_at, _) in records.items() if expires_at < time.time()}
    if old:
        now = time.time() - await clock.seconds_ahead(store)
        old = {each for each in old if _expiry_by_the_store(each, records[each][0]) < now}
    held: dict[str, set[str]] = {}
    for listed, (_, keys) in records.items():
        if listed not in old:
            held.setdefault(holder_of(listed.key), set()).update(keys)
    return held, [each.key for each in old]


class Lease:
    """A record in the store that lists keys which its holder needs, or is about to remove.

    Each version is a new object, so that a write that lands late cannot undo a later one.

    `keep` has to run for as long as the lease is used.
    """

    def __init__(self, store: Store, directory: str, holder: str, life_s: float) -> None:
        self.must_expire = False
        self._store = store
        self._directory = f"{directory}/{holder}"
        self._life_s = life_s
        self._keys: Counter[str] = Counter()
        self._written: set[str] | None = None
        self._written_at = 0.0
        self._serial = self._current = 0
        self._lock = trio.Lock()
        self._changed = trio.Event()

    def _key_of(self, serial: int) -> str:
        return f"{self._directory}/{serial:0{_SERIAL_DIGITS}}"

    def add(self, keys: Iterable[str]) -> None:
        self._keys.update(keys)
        if self._keys.keys() != self._written:
            self._changed.set()

    def drop(self, keys: Iterable[str]) -> None:
        self._keys -= Counter(keys)
        self.add(())

    async def announce(self) -> None:
        """Write the lease, and return once the store has all that has been added and dropped."""
        async with self._lock:
            is_fresh = time.time() < self._written_at + min(self._life_s / 4, _LONGEST_QUIET_S)
            if self._keys.keys() == self._written and is_fresh:
                return
            self._serial = max(self._serial + 1, time.time_ns())
            keys = {*self._keys}
            now = time.time()
            if keys:
                record = encode_record(expires_at=now + self._life_s, keys=sorted(keys))
                await self._store.write(self._key_of(self._serial), record)
            self._written = keys
            self._written_at = now
            self._current = self._serial
            self._changed.set()

    async def await_sweeps(self, keys: Collection[str]) -> None:
        """Wait until no `gc` means to remove any of the keys.

        Call this after `announce`. Any of the keys that exists from then on will stay.
        """
        while any(
            not doomed.isdisjoint(keys)
            for doomed in (await read_all(self._store, SWEEPS))[0].values()
        ):
            await trio.sleep(0.2)

    def check(self) -> None:
        """Raise Unavailable if the lease has gone unrenewed for too long to be relied on."""
        if time.time() > self._written_at + self._life_s / 2:
            raise Unavailable("the node could not renew its lease in the store")

    async def sync(self) -> None:
        """Announce the lease, and remove its earlier versions from the store."""
        await self.announce()
        current = self._key_of(self._current)
        for each in await self._store.listing(self._directory):
            if each.key < current:
                await self._store.remove(each.key)

    async def keep(self) -> None:
        """Rewrite the lease whenever it changes or needs renewing, until cancelled."""
        while True:
            self._changed = trio.Event()
            wait_s = min(self._life_s / 4, _LONGEST_QUIET_S)
            try:
                await self.sync()
            except DSecError as error:
                log.warning("cannot renew a lease", extra={"cause": str(error)})
                await trio.sleep(_RETRY_S)
                continue
            with trio.move_on_after(wait_s):
                await self._changed.wait()

    async def release(self, timeout_s: float) -> None:
        """Remove the lease from the store. If the store does not answer, it is left to expire."""
        if self.must_expire:
            return
        self._keys.clear()
        with trio.move_on_after(timeout_s, shield=True), contextlib.suppress(DSecError):
            await self.sync()


@contextlib.asynccontextmanager
async def leased(store: Store, directory: str, holder: str, life_s: float) -> AsyncIterator[Lease]:
    lease = Lease(store, directory, holder, life_s)
    lease.add([holder])  # so that it is written
    try:
        await lease.announce()
        async with in_background(lease.keep):
            yield lease
    finally:
        await lease.release(min(store.timeout_s, 5))
