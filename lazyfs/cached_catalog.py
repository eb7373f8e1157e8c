"""A node's catalog, which still resolves fully cached images during an outage of the store."""

import contextlib

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.lazyfs.known_names import KnownNames
from dsec.lazyfs.store.access import Store
from dsec.lazyfs.store.catalog import Catalog, Image, Name
from dsec.lazyfs.store.outage import OutageWatch
from libdsec.errors import Unavailable


class CachedCatalog(Catalog):
    """A catalog that records the store's answer for each name, and reuses it in an outage."""

    def __init__(
        self, store: Store, known: KnownNames, outage: OutageWatch, nursery: trio.Nursery
    ) -> None:
        super().__init__(store, nursery)
        self._known = known
        self._outage = outage
        self._noting = trio.Lock()

    async def _learn(self, name: Name, image: Image | None) -> None:
        """Record the store's answer. The lock is fair, so answers are written in order."""
        async with self._noting:
            with contextlib.suppress(Unavailable):  # no thread can be started
                await run_blocking(self._known.note, *name, image)

    async def _find(self, name: Name, now: float) -> Image | None:
        find_in_store = super()._find
        if self._is_fresh(name, now):
            return await find_in_store(name, now)

        found = None

        async def find() -> None:
            nonlocal found
            found = await find_in_store(name, now)

        if await self._outage.run_unless_down(find):
            return found
        image = await run_blocking(self._known.find_cached, *name)
        # A saved VM's name is reused for later states of one machine, so an old one will not do.
        if image and not image.saved_vm:
            return image
        return await find_in_store(name, now)

    def expect(self, names: list[str], project: str) -> None:
        if not self._outage.is_down:  # or each create would leave a lookup that goes on trying
            super().expect(names, project)
