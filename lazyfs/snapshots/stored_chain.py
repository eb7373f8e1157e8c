"""Puts together the stored layers of a sandbox's changes, from earlier ones and a new one."""

from collections.abc import Sequence
from pathlib import Path

from dsec.lazyfs.build import read_indexes
from dsec.lazyfs.snapshots.blanking import blank
from dsec.lazyfs.snapshots.history import MAX_CHAIN_LAYERS, EarlierCopy, History
from dsec.lazyfs.snapshots.jobs import Outcome
from dsec.lazyfs.store.access import Store
from dsec.lazyfs.store.catalog import Catalog, Image
from dsec.lazyfs.store.index import Index
from dsec.lazyfs.store.publish import Publisher, reader_of


class StoredChain:
    """The layers that one snapshot adds to its sandbox's. Call its methods in their order."""

    def __init__(self, store: Store, publisher: Publisher, history: History) -> None:
        self._store = store
        self._publisher = publisher
        self._history = history
        self._similar = [*history.latest.layers] if history.latest else []
        self._base: EarlierCopy | None = None
        self._folded: list[str] = []
        self._layers: list[str] = []
        self._sizes: list[int] = []
        self._built: list[Index] = []
        self._has_manifest = False

    @property
    def digests(self) -> list[str]:
        return self._folded + self._layers

    @property
    def size(self) -> int:
        return sum(self._sizes)

    async def choose_base(self, most_layers: int) -> EarlierCopy | None:
        """Return the earlier snapshot to build on, unless there is none or `gc` has removed it."""
        base = self._history.base(min(most_layers, MAX_CHAIN_LAYERS))
        if base and await self._publisher.keep([*base.folded, *base.layers]):
            self._base = base
        return self._base

    async def extend(self, outcome: Outcome, scratch: Path, *, has_folded: bool) -> None:
        """Add what a worker has left in `scratch`."""
        self._has_manifest = outcome.has_manifest
        if self._base and outcome.is_increment:
            self._folded = [*self._base.folded]
            self._sizes = [*self._base.sizes]
            for number, digest in enumerate(self._base.layers):
                dead = [(start, end) for at, start, end in outcome.dead_ranges if at == number]
                if dead:
                    digest = await blank(self._store, self._publisher, digest, dead)
                self._layers.append(digest)
            self._built = [] if outcome.is_empty else await read_indexes(scratch, 1)
        else:
            self._base = None
            self._built = await read_indexes(scratch, 2 if has_folded else 1)
            self._folded = [index.digest for index in self._built[:-1]]
        if self._built:
            self._layers.append(self._built[-1].digest)
            self._sizes.append(sum(self._built[-1].sizes))

    async def publish(
        self, catalog: Catalog, image: Image, scratch: Path, similar: Sequence[str]
    ) -> None:
        """Store the new layers and the image that has them, and remember it for the next time."""
        read = reader_of(scratch / "chunks")
        await self._publisher.publish(catalog, image, self._built, read, [*self._similar, *similar])
        manifest = scratch / "manifest" if self._has_manifest else None
        self._history.add(self._layers, self._sizes, manifest, self._base, self._folded)
