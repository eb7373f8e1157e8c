"""Removes from the store what no name, node or publisher needs."""

import contextlib
import re
import secrets
import time
from collections.abc import Iterable

import trio

from dsec.dsecd.common.tasks import for_each
from dsec.lazyfs.store import builds, clock, leases, listing
from dsec.lazyfs.store.access import Store
from dsec.lazyfs.store.catalog import keys_of, parse_image
from dsec.lazyfs.store.directory import DRAFTS
from dsec.lazyfs.store.imports import IMPORTS
from dsec.lazyfs.store.index import hook_key, layer_key, pack_name
from dsec.lazyfs.store.objects import LEASES, SWEEPS, Listed
from dsec.lazyfs.store.publish import read_hook
from libdsec.results import Collected

# In the order of removal, so that nothing that is left refers to what has gone.
_KINDS = {
    "manifests": r"manifests/[^/]+/[0-9a-f]{64}",
    "layers": r"layers/[0-9a-f]{64}",
    "packs": r"packs/[0-9a-f]{2}/[0-9a-f]{32}-[0-9]+",
}
_DRAFT_LIFE_S = 86400
_LISTING_TIMEOUT_S = 3600
_AT_ONCE = 16


def _of_kind(keys: Iterable[str], kind: str) -> list[str]:
    return [key for key in keys if key.startswith(f"{kind}/")]


async def _list(store: Store, kind: str) -> dict[str, Listed]:
    """List the objects of one kind, leaving out foreign files, which must not be removed."""
    listed = await store.listing(kind, max(store.timeout_s, _LISTING_TIMEOUT_S))
    return {each.key: each for each in listed if re.fullmatch(_KINDS.get(kind, ".*"), each.key)}


async def _unneeded(store: Store, candidates: set[str], stale_s: float = 0) -> set[str]:
    """Return the candidates that no lease, name or remaining layer refers to.

    Leases are read before names, since a publisher releases its lease after writing its name.
    """
    held = (await leases.read_all(store, LEASES))[0]
    needed = set[str]().union(*held.values())
    await trio.sleep(stale_s)

    async def follow(key: str) -> None:
        image = await store.record(key, parse_image)
        while image is None and await store.exists(key):  # it was being replaced
            image = await store.record(key, parse_image)
        if image:
            needed.update(keys_of(image))

    async def follow_layer(key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            needed.update(await store.packs_of(key))

    # What has been published since the candidates were listed is not judged this time.
    new_manifests = (await _list(store, "manifests")).keys() - candidates
    await for_each([*await _list(store, "names"), *new_manifests], follow, _AT_ONCE)
    layers = await _list(store, "layers")
    await for_each(
        [k for k in layers if k in needed or k not in candidates], follow_layer, _AT_ONCE
    )
    being_written = (key for key in _of_kind(candidates, "packs") if pack_name(key)[0] in held)
    return candidates - needed - {*being_written}


async def _remove_hooks(store: Store, key: str) -> None:
    digest = f"sha256:{key.rpartition('/')[2]}"

    async def remove(chunk_hash: bytes) -> None:
        if await store.call(lambda: read_hook(store, chunk_hash)) == digest:
            await store.remove(hook_key(chunk_hash))

    if index := await store.index(digest, if_sound=True):
        await for_each(index.hooks(), remove, _AT_ONCE)


async def _tidy(store: Store) -> None:
    """Remove the hints about missing layers, old drafts, and expired leases and sweeps."""
    layers = await _list(store, "layers")

    async def check_hint(key: str) -> None:
        needs = await store.record(key, lambda it: [*map(layer_key, it["layers"])], if_sound=True)
        if not needs or not all([need in layers or await store.exists(need) for need in needs]):
            await store.remove(key)

    for kind in ("prefetch", IMPORTS):
        await for_each(await _list(store, kind), check_hint, _AT_ONCE)
    await listing.repair(store)
    drafts = (await _list(store, DRAFTS)).values()
    old = [each.key for each in drafts if each.written_at < time.time() - _DRAFT_LIFE_S]
    for directory in (LEASES, SWEEPS):
        old += (await leases.read_all(store, directory))[1]
    await for_each(old, store.remove, _AT_ONCE)


async def collect(store: Store, *, dry_run: bool) -> tuple[Collected, list[str]]:
    """Remove unneeded objects, and return the totals and the digests of the removed layers."""
    await clock.check(store)
    if not dry_run:
        await builds.remove_unneeded_steps(store, max(store.timeout_s, _LISTING_TIMEOUT_S))
    listed: dict[str, Listed] = {}
    for kind in reversed(_KINDS):
        listed |= await _list(store, kind)
    doomed = await _unneeded(store, {*listed})
    if doomed and not dry_run:
        holder = secrets.token_hex(16)
        async with leases.leased(store, SWEEPS, holder, leases.SWEEP_LIFE_S) as sweep:

            async def remove(key: str) -> None:
                if key.startswith("layers/"):
                    await _remove_hooks(store, key)
                sweep.check()
                await store.remove(key)

            sweep.add(doomed)
            await sweep.announce()
            doomed = await _unneeded(store, doomed, store.objects.stale_s)
            sweep.must_expire = True  # if this is cut short, a removal may still land
            for kind in _KINDS:
                await for_each(_of_kind(doomed, kind), remove, _AT_ONCE)
            await trio.sleep(store.objects.stale_s)  # until no node still finds them
            sweep.must_expire = False
    if not dry_run:
        await _tidy(store)
    layers = [f"sha256:{key.rpartition('/')[2]}" for key in _of_kind(doomed, "layers")]
    size = sum(listed[key].size for key in doomed)
    return Collected(len(layers), len(_of_kind(doomed, "packs")), size), layers
