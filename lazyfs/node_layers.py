"""Assembles the parts that give a node its images and layers."""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.single_flight import Report
from dsec.dsecd.common.tasks import for_each
from dsec.lazyfs.borrowed_stacks import BorrowedStacks, StackAccount
from dsec.lazyfs.building.job import StoredLayer
from dsec.lazyfs.cache import CacheDirectory, CacheLimits
from dsec.lazyfs.cached_catalog import CachedCatalog
from dsec.lazyfs.known_names import KnownNames
from dsec.lazyfs.local_layers import LocalLayers
from dsec.lazyfs.mounted_stacks import MountedStacks
from dsec.lazyfs.mounts import LayerMounts
from dsec.lazyfs.server_client import LayerServerClient, check_lazy_loading
from dsec.lazyfs.stacks import Stacks, layers_of
from dsec.lazyfs.store import leases, prefetch, upkeep
from dsec.lazyfs.store.access import Store
from dsec.lazyfs.store.catalog import Image
from dsec.lazyfs.store.objects import LEASES
from dsec.lazyfs.store.outage import OutageWatch
from libdsec.atomic_files import replace_file
from libdsec.errors import NoCapacity, NotFound, Unavailable
from libdsec.results import Collected, LayerInfo, Progress

log = logging.getLogger("dsec.layers")

_FIRST_TIMEOUT_S = 5
_PRUNE_INTERVAL_S = 3600


@dataclass(frozen=True)
class Settings:
    """The part of a node's configuration that concerns the store and the cache."""

    store: str
    store_patience_s: float
    cache: Path
    cache_limits: CacheLimits
    lazy: bool
    unmount_after_s: float
    known_store: Path | None
    """A file that names the store once it has been seen, so that it is never made anew."""


class Borrowing(NamedTuple):
    """What a shard gets its layers from, which is all in the supervisor."""

    stacks: StackAccount
    server_client: LayerServerClient
    file_prefix: str
    """What starts the names of the shard's own mounts."""


class NodeLayers:
    """Owns a process's store, catalog, cache, mounts, stacks and client of the layer server.

    A shard is `borrowing` the stored layers, and mounts only its own forks' layers.
    """

    def __init__(
        self,
        settings: Settings,
        node_id: str,
        server_directory: Path,
        mounts_directory: Path,
        local_directory: Path,
        move_to_helpers: Callable[[int], None],
        nursery: trio.Nursery,
        borrowing: Borrowing | None,
    ) -> None:
        self._is_borrowing = borrowing is not None
        self.recall_stacks: Callable[[], Awaitable[None]] | None = None
        """If set, this has the shards give back the stacks that they do not use."""
        if settings.lazy:
            check_lazy_loading()
        self._known_store = known = settings.known_store
        if_missing = None
        if known and known.exists() and known.read_text() == settings.store:
            self._known_store = None
            if_missing = f"it has gone. Mount it; or, to begin with an empty one, remove {known}"
        self.store = store = Store(settings.store, settings.store_patience_s, if_missing)
        self.cache = CacheDirectory(settings.cache, settings.cache_limits)
        if not borrowing:
            self.cache.prepare()
            self.cache.trim()
        self._known_names = KnownNames(self.cache, store.url)
        self._outage = outage = OutageWatch(store.objects, nursery)
        self.catalog = CachedCatalog(store, self._known_names, outage, nursery)
        for_server = {
            "store": settings.store,
            "store_patience_s": settings.store_patience_s,
            "environment": upkeep.credentials_in_environment(),
            "cache": str(settings.cache),
            "cache_limits": [*astuple(settings.cache_limits)],
        }
        self.server_client = server_client = LayerServerClient(
            server_directory,
            mounts_directory,
            for_server,
            move_to_helpers,
            nursery,
            lazy=settings.lazy,
            supervisor=borrowing.server_client if borrowing else None,
        )
        prefix = borrowing.file_prefix if borrowing else ""
        self.mounts = LayerMounts(self.cache, server_client, mounts_directory, prefix)
        self.local = LocalLayers(local_directory, self.mounts, nursery)
        self._lease = lease = leases.Lease(store, LEASES, node_id, leases.NODE_LIFE_S)
        unused_s = settings.unmount_after_s
        self.stacks: Stacks
        if borrowing:
            self.stacks = BorrowedStacks(
                borrowing.stacks, self.cache, server_client, nursery, unused_s
            )
        else:
            self.stacks = MountedStacks(
                store, outage, lease, self.mounts, server_client, nursery, unused_s
            )
        self._nursery = nursery

    async def open(self, *, has_sandboxes: bool) -> None:
        """Connect to the store and the layer server.

        If the store is down, this fails unless the node has sandboxes or a fully cached image.
        """
        await self.server_client.adopt()
        if self._is_borrowing:
            return
        try:
            await self.store.check(min(_FIRST_TIMEOUT_S, self.store.timeout_s))
        except Unavailable as error:
            if not (has_sandboxes or self._known_names.has_any_cached()):
                raise
            log.error("the store does not answer", extra={"cause": str(error)})
            self._nursery.start_soon(self._outage.check)
        else:
            if self._known_store:
                with contextlib.suppress(OSError):  # the disk may be full
                    replace_file(self._known_store, self.store.url)
        if self.server_client.is_lazy:
            await self.server_client.start()

    def run(self) -> None:
        """Start the background tasks. Call this once adopted sandboxes have their layers."""
        self._nursery.start_soon(self.stacks.run)
        if not self._is_borrowing:
            for task in (self._lease.keep, self._trim_cache, self._prune_names):
                self._nursery.start_soon(task)

    async def _drop_unused_stacks(self) -> None:
        if self.recall_stacks:
            await self.recall_stacks()
        await self.stacks.drop_unused()

    async def _trim_cache(self) -> None:
        """Trim the cache regularly, since its limit may drop and others may fill its disk."""
        while True:
            await trio.sleep(30)
            with contextlib.suppress(Unavailable):  # no thread can be started
                await run_blocking(self.cache.trim)

    async def _prune_names(self) -> None:
        while True:
            await trio.sleep(_PRUNE_INTERVAL_S)
            with contextlib.suppress(Unavailable):  # no thread can be started
                await run_blocking(self._known_names.prune)

    async def close(self) -> None:
        """Unmount everything and stop the layer server. Call this only when no sandbox is left."""
        await self.stacks.drop_unused()
        self.mounts.unmount_all()
        if not self._is_borrowing:
            await self.server_client.close()
            await self._lease.release(2)

    async def fetch(self, images: Sequence[Image], report: Report) -> None:
        """Fetch all of the images' layers into the cache."""
        digests = [*layers_of(images)]
        sizes = [each.size_bytes for each in await for_each(digests, self._describe, 8)]
        if sum(sizes) > self.cache.limits.most_bytes:
            raise NoCapacity(f"{sum(sizes) >> 20} MiB do not fit in the cache (cache_mb)")

        def on_event(sizes: list[int]) -> None:
            report(Progress("fetching", *sizes))

        absent = await run_blocking(self.mounts.not_sealed, digests)
        async with contextlib.AsyncExitStack() as kept:
            for digest in absent:
                request = self.server_client.request("open", on_event, digest=digest, whole=True)
                await kept.enter_async_context(request)
        await self._drop_unused_stacks()  # so that the next mounts go past the server

    @contextlib.asynccontextmanager
    async def opened(self, digests: Sequence[str]) -> AsyncIterator[list[StoredLayer]]:
        """Yield a file for each of some stored layers, which can be read during the block."""
        client = self.server_client
        layers = []
        async with contextlib.AsyncExitStack() as kept:
            for digest in digests:
                served = (await client.start()).files / digest.removeprefix("sha256:")
                request = client.request("open", digest=digest, whole=not client.is_lazy)
                is_sealed, metadata_bytes = await kept.enter_async_context(request)
                file = self.cache.sealed_path(digest) if is_sealed else served
                layers.append(StoredLayer(file, metadata_bytes))
            yield layers

    async def _describe(self, digest: str) -> LayerInfo:
        if (index := await self.store.index(digest)) is None:
            raise NotFound(f"the layer {digest} is not in the store")
        size = sum(index.sizes)
        zeros = sum(
            each for each, length in zip(index.sizes, index.lengths, strict=True) if not length
        )
        cached = await run_blocking(self.cache.cached_bytes, digest)
        is_whole = self.cache.has_sealed(digest)
        mount = self.mounts.by_digest.get(digest)
        return LayerInfo(
            digest=digest,
            size_bytes=size,
            stored_bytes=sum(index.lengths),
            cached_bytes=size if is_whole else min(size, cached and cached + zeros),
            mounted=None
            if not (mount and mount.directory)
            else "lazy"
            if mount.server
            else "whole",
            prefetch_chunks=None,
        )

    async def inspect(self, images: Sequence[Image]) -> list[LayerInfo]:
        digests = [*layers_of(images)]
        lists = await prefetch.read_lists(self.store, digests)
        found = {each.digest: each for each in await for_each(digests, self._describe, 8)}
        counts = {digest: len(each.chunks) for digest, each in lists.items()}
        return [replace(found[each], prefetch_chunks=counts.get(each)) for each in digests]

    async def forget_prefetch(self, images: Sequence[Image]) -> None:
        await self.store.remove(prefetch.prefetch_key([*layers_of(images)]))
        await self._drop_unused_stacks()  # so that the next run starts a recording

    async def collect(self, *, dry_run: bool) -> Collected:
        """Remove unneeded objects from the store, and the removed layers from the cache."""
        await self._drop_unused_stacks()
        await self._lease.sync()
        collected, digests = await upkeep.collect(self.store, dry_run=dry_run)
        if not dry_run:
            await run_blocking(self.cache.forget, digests)
        return collected
