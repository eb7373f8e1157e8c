"""Brings images into the store, a few at a time, and pulls each reference only once."""

import contextlib
import functools
import logging
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import trio

from dsec.dsecd._native import remove_tree
from dsec.dsecd.common.blocking import run_cleanup
from dsec.dsecd.common.single_flight import Report, SingleFlight
from dsec.lazyfs import build
from dsec.lazyfs.build import Placement
from dsec.lazyfs.names import is_digest, registry_of
from dsec.lazyfs.registry import Registries
from dsec.lazyfs.store.access import Store
from dsec.lazyfs.store.catalog import Catalog, Image, image_digest
from dsec.lazyfs.store.publish import publish
from libdsec.errors import DSecError, InvalidArgument, Unavailable
from libdsec.image_directory import ImageFiles
from libdsec.results import Progress

log = logging.getLogger("dsec.images")

Fetch = Callable[[Path], Awaitable[ImageFiles]]


def _report_if_busy(semaphore: trio.Semaphore, report: Report) -> trio.Semaphore:
    """Return the semaphore, after telling the caller if it will have to wait for it."""
    if semaphore.value == 0:
        report(Progress("waiting for other imports"))
    return semaphore


class Importer:
    """Fetches images, builds their layers, and publishes them in the store.

    The names that its methods take must be canonical.
    """

    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        registries: Registries,
        scratch: Path,
        nursery: trio.Nursery,
        *,
        concurrency: int,
        max_bytes: int,
        max_files: int,
        scratch_prefix: str,
    ) -> None:
        self._scratch_prefix = scratch_prefix
        self._store = store
        self._catalog = catalog
        self._registries = registries
        self._scratch = scratch
        self._builds = trio.Semaphore(concurrency)
        # By registry, so that one that is busy holds up no other source.
        self._downloads = defaultdict[str, trio.Semaphore](lambda: trio.Semaphore(concurrency))
        self.max_bytes = max_bytes
        self.max_files = max_files
        self._pulls = SingleFlight[tuple[str, str, str], Image](nursery)

    async def pull(self, reference: str, name: str, project: str, report: Report) -> Image:
        """Import an image from a registry, or join the same pull if it is under way.

        The pull continues if the caller is cancelled.
        """
        work = functools.partial(self._pull, reference, name, project)
        return await self._pulls.join((reference, name, project), work, report)

    async def receive(
        self,
        name: str,
        project: str,
        source: str,
        config: bytes | None,
        sizes: list[int] | None,
        placement: Placement | None,
        read: Callable[[], Awaitable[bytes]],
        report: Report,
    ) -> Image:
        """Import archives that a client sends.

        `read` returns their bytes, one archive after the other, and `sizes` says where each ends.
        Without `sizes`, all the bytes are one archive.
        """
        too_large = InvalidArgument(f"it is over {self.max_bytes >> 20} MiB (max_image_mb)")

        async def fetch(directory: Path) -> ImageFiles:
            total = None if sizes is None else sum(sizes)
            received = 0
            piece = b""
            if (total or 0) > self.max_bytes:
                raise too_large
            directory.mkdir()
            lengths = [self.max_bytes] if sizes is None else sizes
            paths = [directory / str(index) for index in range(len(lengths))]
            for path, left in zip(paths, lengths, strict=True):
                async with await trio.open_file(path, "wb") as file:
                    while left and (piece := piece or await read()):
                        written = await file.write(piece[:left])
                        piece = piece[written:]
                        left = left - written
                        received = received + written
                        report(Progress("sending", received, total))
                if left and sizes is not None:
                    raise InvalidArgument("it shrank while it was being read")
            if piece or await read():
                raise InvalidArgument("it grew while it was being read") if sizes else too_large
            return ImageFiles(config, paths)

        return await self._import(name, project, source, fetch, placement, report)

    async def _pull(self, reference: str, name: str, project: str, report: Report) -> Image:
        async def fetch(directory: Path) -> ImageFiles:
            return await self._registries.pull(reference, directory, self.max_bytes, report)

        try:
            async with _report_if_busy(self._downloads[registry_of(reference)], report):
                return await self._import(
                    name, project, f"docker://{reference}", fetch, None, report
                )
        except DSecError as error:
            if reference == "debian":
                raise type(error)(f"{error}. `dsecctl image bootstrap` builds it here") from None
            raise

    async def _import(
        self,
        name: str,
        project: str,
        source: str,
        fetch: Fetch,
        placement: Placement | None,
        report: Report,
    ) -> Image:
        if is_digest(name):
            raise InvalidArgument(f"{name} is a digest, which cannot be given as a name")
        try:
            async with self.scratch_directory() as scratch:
                files = await fetch(scratch / "image")
                config, diff_ids = build.parse_config(files)
                async with self.build_slot(report):
                    layers = await build.build_layers(
                        files.layers,
                        diff_ids,
                        placement,
                        scratch / "built",
                        report,
                        max_bytes=self.max_bytes,
                        max_files=self.max_files,
                    )
                    digests = [layer.digest for layer in layers]
                    image = Image(
                        name=name,
                        digest=image_digest(digests, config),
                        layers=digests,
                        config=config,
                        size_bytes=sum(sum(layer.sizes) for layer in layers),
                        created_at=time.time(),
                        source=source,
                        kind="layer" if placement else "image",
                        project=project,
                    )
                    chunks = scratch / "built/chunks"
                    await publish(self._store, self._catalog, image, layers, chunks, report)
        except (DSecError, OSError) as error:
            log.warning("import failed", extra={"image": name, "cause": str(error)})
            kind = type(error) if isinstance(error, DSecError) else Unavailable
            raise kind(f"cannot import {source}: {error}") from None
        log.info("image imported", extra={"image": name, "digest": image.digest})
        return image

    def build_slot(self, report: Report) -> trio.Semaphore:
        """Return the semaphore to hold while building and publishing layers."""
        return _report_if_busy(self._builds, report)

    @contextlib.asynccontextmanager
    async def scratch_directory(self) -> AsyncIterator[Path]:
        directory = Path(tempfile.mkdtemp(prefix=self._scratch_prefix, dir=self._scratch))
        try:
            yield directory
        finally:
            with trio.CancelScope(shield=True):
                await run_cleanup(remove_tree, directory)
