"""The store's index of names in alphabetical order, by which images are listed a page at a time.

A name's record is stored under the name's hash. So each name also has an empty object whose key
spells it out. The records are the truth: an entry with no record is passed over, and `repair` adds
the entries that a node of an older release has not written.
"""

import fnmatch
import hashlib
import heapq
import itertools
import re
from collections.abc import Iterator, Sequence

from dsec.dsecd.common.tasks import for_each
from dsec.lazyfs.store.access import Store
from libdsec.image_directory import STEP_PREFIX

LISTING = "listing"
KINDS = ("image", "layer")
_COMPLETE = f"{LISTING}/complete"
"""The key of an object which says that the names of a store of the first release have entries."""
_SPELLED_CHARACTERS = 94
"""A key has this much of a name, in hexadecimal, since a file's name can have 255 bytes."""
_LONG_TIMEOUT_S = 3600
_AT_ONCE = 16


def _spelled(text: str) -> str:
    return text.encode(errors="replace")[:_SPELLED_CHARACTERS].hex()


def entry_of(name: str) -> str:
    """Return the last part of a name's key. Entries sort as their names do."""
    return f"{_spelled(name)}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()}"


def entry_key(directory: str, kind: str, entry: str) -> str:
    return f"{LISTING}/{directory}/{kind}/{entry}"


def record_key(directory: str, entry: str) -> str:
    return f"names/{directory}/{entry.rpartition('-')[2]}"


def _may_match(entry: str, pattern: str) -> bool:
    try:
        start = bytes.fromhex(entry.partition("-")[0]).decode()
    except ValueError:  # It is a foreign file.
        return False
    return len(start) == _SPELLED_CHARACTERS or fnmatch.fnmatchcase(start, pattern)


async def read_entries(
    store: Store, directories: Sequence[str], kind: str, pattern: str, after: str, most: int | None
) -> list[str]:
    """Return the next entries of some projects whose names may match a pattern, in order.

    The steps of builds are left out, unless the pattern asks for them.
    """
    fixed = _spelled(re.split(r"[*?\[]", pattern)[0])
    hidden = () if pattern.startswith(STEP_PREFIX) else (_spelled(STEP_PREFIX),)

    def of_project(directory: str) -> Iterator[str]:
        entries = store.objects.names(f"{LISTING}/{directory}/{kind}", max(after, fixed))
        return itertools.takewhile(lambda entry: entry.startswith(fixed), entries)

    def read() -> list[str]:
        merged = heapq.merge(*map(of_project, directories))
        shown = (entry for entry, _ in itertools.groupby(merged) if not entry.startswith(hidden))
        matching = (entry for entry in shown if _may_match(entry, pattern))
        return [*itertools.islice(matching, most)]

    return await store.call(read)


async def remove_entry(store: Store, key: str) -> None:
    """Remove the entry of a name that has gone, unless it has been published again meanwhile."""
    _, directory, _, entry = key.split("/")
    await store.remove(key)
    if await store.exists(record_key(directory, entry)):
        await store.write(key, b"")


async def is_complete(store: Store) -> bool:
    return await store.exists(_COMPLETE)


async def repair(store: Store) -> None:
    """Give each name an entry, and remove the entries that have no name."""
    timeout_s = max(store.timeout_s, _LONG_TIMEOUT_S)
    entries = {}
    for each in await store.listing(LISTING, timeout_s):
        if each.key.count("/") == 3:
            _, directory, _, entry = each.key.split("/")
            entries[each.key] = record_key(directory, entry)
    records = {each.key for each in await store.listing("names", timeout_s)}

    async def add(key: str) -> None:
        found = await store.record(
            key, lambda it: (it.get("kind", "image"), entry_of(it["name"])), if_sound=True
        )
        if found and found[0] in KINDS:
            await store.write(entry_key(key.split("/")[1], *found), b"")

    await for_each(records - {*entries.values()}, add, _AT_ONCE)
    stale = [key for key, record in entries.items() if record not in records]
    await for_each(stale, lambda key: remove_entry(store, key), _AT_ONCE)
    await store.write(_COMPLETE, b"")
