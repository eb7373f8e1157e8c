"""Compares this host's clock with the store's, which is the one clock that all nodes can read."""

import secrets
import time

from dsec.lazyfs.store.access import Store
from dsec.lazyfs.store.directory import DRAFTS
from libdsec.errors import Unavailable, Unsupported

_MOST_SKEW_S = 60


async def seconds_ahead(store: Store) -> float:
    """Return how far this host's clock is ahead of the store's, by the time of a new object.

    It is 0 if that time lies within the write. `gc` removes the object if it is left behind.
    """
    key = f"{DRAFTS}/clock-{secrets.token_hex(16)}"
    before = time.time()
    await store.write(key, b"", durable=False)
    after = time.time()
    written_at = [each.written_at for each in await store.listing(DRAFTS) if each.key == key]
    await store.remove(key)
    if not written_at:
        raise Unavailable(f"the store {store.url} does not list an object that was just written")
    return min(max(written_at[0], before), after) - written_at[0]


async def check(store: Store) -> None:
    """Raise Unsupported if this host's clock and the store's disagree."""
    ahead_s = await seconds_ahead(store)
    if abs(ahead_s) > _MOST_SKEW_S:
        raise Unsupported(
            f"this node's clock is {abs(ahead_s):.0f} s {'ahead of' if ahead_s > 0 else 'behind'} "
            "the store's, so nothing was removed; have both follow a time server"
        )
