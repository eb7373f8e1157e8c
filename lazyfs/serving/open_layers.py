"""The layers that the server has open, each for as long as anything uses it."""

import contextlib
import itertools
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import trio

from dsec.dsecd.common.blocking import run_blocking, run_cleanup
from dsec.lazyfs.serving.chunk_files import ChunkFile
from dsec.lazyfs.serving.layer import Layer, Shared
from libdsec.errors import NotFound

_FIRST_INODE = 2


@dataclass(eq=False)
class Opening:
    """A layer that is being opened, is open or is being closed, with a count of its users."""

    digest: str
    inode: int
    users: int = 0
    layer: Layer | None = None
    lock: trio.Lock = field(default_factory=trio.Lock)


class OpenLayers:
    """Opens each layer at its first use, and closes it after its last."""

    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        self.by_digest: dict[str, Opening] = {}
        self.by_inode: dict[int, Opening] = {}
        self.by_handle: dict[int, Opening] = {}
        self._inodes = itertools.count(_FIRST_INODE)

    @contextlib.asynccontextmanager
    async def use(self, digest: str) -> AsyncIterator[Layer]:
        opening = self.by_digest.get(digest)
        if opening is None:
            opening = Opening(digest, next(self._inodes))
            self.by_digest[digest] = self.by_inode[opening.inode] = opening
        opening.users += 1
        try:
            async with opening.lock:
                if opening.layer is None:
                    opening.layer = await self._open(digest)
                    self.by_handle[opening.layer.file.handle] = opening
            yield opening.layer
        finally:
            self.release(opening)

    async def _open(self, digest: str) -> Layer:
        if (index := await self.shared.store.index(digest)) is None:
            raise NotFound(f"the layer {digest} is not in the store")
        file = await run_blocking(ChunkFile, self.shared.space, index, digest)
        return Layer(self.shared, digest, file)

    def release(self, opening: Opening) -> None:
        opening.users -= 1
        if not opening.users:
            self.shared.nursery.start_soon(self._close, opening)

    async def _close(self, opening: Opening) -> None:
        async with opening.lock:
            while opening.layer and opening.layer.file.pins and not opening.users:
                await trio.sleep(0.02)  # it is being sealed
            if opening.users or opening.inode not in self.by_inode:
                return
            if layer := opening.layer:
                opening.layer = None
                del self.by_handle[layer.file.handle]
                layer.completing.cancel()
                await run_cleanup(layer.file.close)
            if not opening.users:
                del self.by_digest[opening.digest], self.by_inode[opening.inode]
