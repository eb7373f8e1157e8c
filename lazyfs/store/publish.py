"""Puts an image in the store: new chunks, then indexes, and last its name."""

import contextlib
import os
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.tasks import for_each
from dsec.lazyfs.store import leases
from dsec.lazyfs.store.access import Store
from dsec.lazyfs.store.catalog import Catalog, Image, keys_of, name_key, parse_image
from dsec.lazyfs.store.index import Index, hook_key, layer_key, pack_key
from dsec.lazyfs.store.objects import LEASES
from libdsec.results import Progress

PACK_BYTES = 32 << 20
_MAX_SOURCES = 16
_ASK_FOR_ALL_BELOW = 128
_AT_ONCE = 16

_Place = tuple[str, int, int]
Reader = Callable[[Index, list[int]], Awaitable[bytes]]
"""Returns the given chunks of a layer, concatenated, in their stored form."""


def read_hook(store: Store, chunk_hash: bytes) -> str | None:
    """Return the digest of the layer that last had this chunk, if a hook names one.

    A hook is only a hint, and may be damaged.
    """
    with contextlib.suppress(FileNotFoundError):
        if len(digest := store.objects.read(hook_key(chunk_hash))) == 32:
            return f"sha256:{digest.hex()}"
    return None


class Replacement(NamedTuple):
    """A chunk that takes the place of another of the same size."""

    hash: bytes
    stored: bytes


class Publisher:
    """Uploads the layers of one image, and reuses the chunks that the store already has.

    `publishing` makes one. All that it adds or keeps is safe from `gc` until that block ends.
    """

    def __init__(
        self,
        store: Store,
        lease: leases.Lease,
        writer: str,
        report: Callable[[Progress], None],
    ) -> None:
        self._store = store
        self._lease = lease
        self._writer = writer
        self._report = report
        self._known: dict[bytes, _Place] = {}
        self._packs = self.sent = 0

    async def keep(self, digests: Sequence[str]) -> bool:
        """Lease layers that were stored earlier, and return whether the store still has all."""
        if not digests:
            return True
        await self._hold({*map(layer_key, digests)})
        indexes = await for_each(digests, lambda it: self._store.index(it, if_sound=True), _AT_ONCE)
        packs = {pack for index in indexes if index for pack in index.packs}
        return None not in indexes and all(await for_each(packs, self._store.exists, _AT_ONCE))

    async def _hold(self, keys: set[str]) -> None:
        self._lease.add(keys)
        await self._lease.announce()
        await self._lease.await_sweeps(keys)

    async def _present(self, keys: set[str]) -> set[str]:
        """Lease some objects, and return those that the store has, which it will now keep."""

        async def if_present(key: str) -> str:
            return key if await self._store.exists(key) else ""

        if keys:
            await self._hold(keys)
        return {*await for_each(keys, if_present, _AT_ONCE)} - {""}

    async def _is_stored(self, digest: str) -> bool:
        index = await self._store.index(digest, if_sound=True)
        return index is not None and await self._present({*index.packs}) == {*index.packs}

    async def _find_stored_chunks(self, index: Index, sources: list[str]) -> None:
        """Find out which of a layer's chunks are already stored.

        This searches `sources`, and the layers that share the most hooks with it.
        """

        async def ask(chunk_hash: bytes) -> str | None:
            return await self._store.call(lambda: read_hook(self._store, chunk_hash))

        wanted = {index.hash(n) for n in range(len(index)) if index.lengths[n]} - {*self._known}
        asked = wanted if len(wanted) < _ASK_FOR_ALL_BELOW else wanted & {*index.hooks()}
        votes = Counter(filter(None, await for_each(sorted(asked), ask, _AT_ONCE)))
        found: dict[bytes, _Place] = {}

        def search(other: Index) -> None:
            for number in range(len(other)):
                if other.hash(number) in wanted:
                    pack, offset, length = other.place(number)
                    found.setdefault(other.hash(number), (other.packs[pack], offset, length))

        for digest in dict.fromkeys([*dict(votes.most_common(_MAX_SOURCES)), *sources]):
            if other := await self._store.index(digest, if_sound=True):
                await run_blocking(search, other)
        present = await self._present({place[0] for place in found.values()})
        self._known |= {key: place for key, place in found.items() if place[0] in present}

    def _new_pack(self) -> str:
        self._packs += 1
        return pack_key(self._writer, self._packs - 1)

    async def _upload(self, key: str, data: bytes) -> None:
        await self._store.write(key, data)
        self.sent += len(data)
        self._report(Progress("publishing", self.sent))

    def _plan(self, built: Index) -> tuple[Index, dict[str, list[int]]]:
        """Return the index to publish, and the chunks of each new pack."""
        index = Index()
        index.metadata_chunks = built.metadata_chunks
        numbers: dict[str, int] = {}
        new: dict[str, list[int]] = {}
        key = ""
        used = PACK_BYTES
        for number in range(len(built)):
            chunk_hash = built.hash(number)
            length = built.lengths[number]
            if not length:
                index.append(chunk_hash, built.sizes[number], 0, 0, 0)
                continue
            if chunk_hash not in self._known:
                if used + length > PACK_BYTES:
                    key = self._new_pack()
                    used = 0
                new.setdefault(key, []).append(number)
                self._known[chunk_hash] = (key, used, length)
                used += length
            pack, *place = self._known[chunk_hash]
            pack_number = numbers.setdefault(pack, len(numbers))
            index.append(chunk_hash, built.sizes[number], pack_number, *place)
        index.packs = [*numbers]
        return index, new

    async def _add_layer(self, built: Index, read: Reader, sources: list[str]) -> None:
        digest = built.digest
        if await self._is_stored(digest):
            return
        await self._find_stored_chunks(built, sources)
        index, new = await run_blocking(self._plan, built)

        async def upload(key: str) -> None:
            await self._upload(key, await read(built, new[key]))

        async def write_hook(chunk_hash: bytes) -> None:
            raw = bytes.fromhex(digest.removeprefix("sha256:"))
            await self._store.write(hook_key(chunk_hash), raw, durable=False)

        await for_each(new, upload, 4)
        self._lease.check()
        await self._store.write(layer_key(digest), index.encode())
        await for_each(index.hooks(), write_hook, _AT_ONCE)

    async def add_with_replacements(self, index: Index, chunks: dict[int, Replacement]) -> str:
        """Publish a layer that is being kept with some other chunks, and return the new digest.

        This changes `index`, and sends only those chunks.
        """
        packs: dict[str, bytearray] = {}
        data = bytearray()
        for number, chunk in chunks.items():
            if chunk.stored and (not packs or len(data) + len(chunk.stored) > PACK_BYTES):
                index.packs.append(self._new_pack())
                data = packs[index.packs[-1]] = bytearray()
            place = (len(index.packs) - 1, len(data), len(chunk.stored))
            index.replace(number, chunk.hash, *(place if chunk.stored else (0, 0, 0)))
            data += chunk.stored
        index.drop_unused_packs()
        digest = index.digest
        await self._hold({layer_key(digest)})
        await for_each(packs, lambda key: self._upload(key, bytes(packs[key])), 4)
        self._lease.check()
        await self._store.write(layer_key(digest), index.encode())
        return digest

    async def publish(
        self,
        catalog: Catalog,
        image: Image,
        layers: list[Index],
        read: Reader,
        similar: Sequence[str] = (),
    ) -> None:
        """Add these of an image's layers, and then its name. The others must be stored already.

        `similar` are stored layers that may have many of the same chunks.
        """
        self._report(Progress("publishing"))
        key = name_key(image.name, image.project)
        earlier = await self._store.record(key, parse_image, if_sound=True)
        await self._hold(keys_of(image))
        for layer in layers:
            await self._add_layer(layer, read, [*similar, *(earlier.layers if earlier else ())])
        self._lease.check()
        await catalog.put(image)


@contextlib.asynccontextmanager
async def publishing(store: Store, report: Callable[[Progress], None]) -> AsyncIterator[Publisher]:
    """Yield a publisher for one image. Whatever a failure leaves behind, `gc` removes."""
    writer = secrets.token_hex(16)
    async with leases.leased(store, LEASES, writer, leases.PUBLISH_LIFE_S) as lease:
        yield Publisher(store, lease, writer, report)


def reader_of(chunks: Path) -> Reader:
    """Return a reader for indexes that say where each chunk lies in the file `chunks`."""

    def gather(index: Index, numbers: list[int]) -> bytes:
        with chunks.open("rb", buffering=0) as file:
            places = map(index.place, numbers)
            return b"".join(os.pread(file.fileno(), length, at) for _, at, length in places)

    async def read(index: Index, numbers: list[int]) -> bytes:
        return await run_blocking(gather, index, numbers)

    return read
