"""Brings images into the store, a few at a time, and pulls each reference only once."""

import contextlib
import dataclasses
import functools
import logging
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import NamedTuple

import trio

from dsec.dsecd._native import remove_tree
from dsec.dsecd.common.blocking import run_cleanup
from dsec.dsecd.common.single_flight import Report, SingleFlight
from dsec.lazyfs import build
from dsec.lazyfs.build import Placement
from dsec.lazyfs.building.job import BuildJob, Cut
from dsec.lazyfs.names import is_digest, registry_of
from dsec.lazyfs.node_layers import NodeLayers
from dsec.lazyfs.registry import Registries
from dsec.lazyfs.stacks import MAX_STACK_LAYERS, without_repeats
from dsec.lazyfs.store import imports
from dsec.lazyfs.store.catalog import Image, image_digest
from dsec.lazyfs.store.imports import Base, chain_id
from dsec.lazyfs.store.index import Index
from dsec.lazyfs.store.publish import publishing, reader_of
from dsec.lazyfs.uploads import Upload
from libdsec.errors import DSecError, InvalidArgument, NotFound, Unavailable
from libdsec.image_directory import ImageFiles
from libdsec.results import Progress

log = logging.getLogger("dsec.images")


class _BaseIsGone(NotFound):
    """Archives were left out of an import, and the store no longer has them."""


class _Request(NamedTuple):
    """What is being imported, and for whom."""

    name: str
    project: str
    source: str
    placement: Placement | None
    report: Report
    is_extension: bool = False


def _report_if_busy(semaphore: trio.Semaphore, report: Report) -> trio.Semaphore:
    """Return the semaphore, after telling the caller if it will have to wait for it."""
    if semaphore.value == 0:
        report(Progress("waiting for other imports"))
    return semaphore


def _base_after(below: Base, index: Index, cut: Cut, digests: list[str]) -> Base:
    """Return the base that ends with a new layer, which may have replaced the last one below."""
    kept = cut.layers - 1
    return Base(
        chain=chain_id(digests[: cut.archives]),
        archives=cut.archives,
        layers=[*below.layers[:kept], index.digest],
        sizes=[*below.sizes[:kept], sum(index.sizes)],
        top_bytes=cut.top_bytes,
        unpacked_bytes=cut.unpacked_bytes,
        entries=cut.entries,
    )


class Importer:
    """Fetches images, builds their layers, and publishes them in the store.

    The names that its methods take must be canonical.
    """

    def __init__(
        self,
        layers: NodeLayers,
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
        self._layers = layers
        self._store = layers.store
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

    async def stored_archives(self, config: bytes, project: str) -> int:
        """Return how many of an image's lowest archives the store has made layers of."""
        base = await imports.find_base(self._store, build.claimed_digests(config), project)
        return base.archives if base else 0

    async def receive(
        self,
        name: str,
        project: str,
        source: str,
        upload: Upload,
        placement: Placement | None,
        report: Report,
    ) -> Image:
        """Import archives that a client sends. Raise NotFound if it has skipped too many."""
        request = _Request(name, project, source, placement, report)
        async with self._importing(request) as scratch:
            files = await upload.save(scratch / "image", self.max_bytes, report)
            return await self._import(request, files, scratch)

    async def extend(self, image: Image, upload: Upload | None, report: Report) -> Image:
        """Store an image whose layers the store has, with an archive applied over them, if any."""
        request = _Request(image.name, image.project, image.source, None, report, is_extension=True)
        if upload and len(image.layers) >= MAX_STACK_LAYERS - 1:
            raise InvalidArgument(f"an image can be built up to {MAX_STACK_LAYERS - 1} layers")
        async with self._importing(request) as scratch, contextlib.AsyncExitStack() as held:
            publisher = await held.enter_async_context(publishing(self._store, report))
            if not await publisher.keep(image.layers):
                raise Unavailable("its base has been removed from the store")
            built: list[Index] = []
            if upload:
                files = await upload.save(scratch / "image", self.max_bytes, report)
                await held.enter_async_context(self.build_slot(report))
                base = dataclasses.replace(imports.NO_BASE, layers=image.layers)
                built, _ = await self._build(request, base, files.layers, [None], scratch / "built")
            layers = without_repeats([*image.layers, *(index.digest for index in built)])
            image = dataclasses.replace(
                image,
                layers=layers,
                digest=image_digest(layers, image.config),
                size_bytes=image.size_bytes + sum(sum(index.sizes) for index in built),
            )
            read = reader_of(scratch / "built/chunks")
            await publisher.publish(self._layers.catalog, image, built, read)
        return image

    async def _pull(self, reference: str, name: str, project: str, report: Report) -> Image:
        request = _Request(name, project, f"docker://{reference}", None, report)
        try:
            async with (
                _report_if_busy(self._downloads[registry_of(reference)], report),
                self._importing(request) as scratch,
            ):
                pull = self._registries.start_pull(reference, scratch, self.max_bytes, report)
                blobs = await pull.list_archives()
                if base := await imports.find_base(self._store, blobs, project):
                    with contextlib.suppress(_BaseIsGone):
                        files = await pull.download(skipped=base.archives)
                        return await self._import(request, files, scratch, blobs, base)
                return await self._import(request, await pull.download(skipped=0), scratch, blobs)
        except DSecError as error:
            if reference == "debian":
                raise type(error)(f"{error}. `dsecctl image bootstrap` builds it here") from None
            raise

    @contextlib.asynccontextmanager
    async def _importing(self, request: _Request) -> AsyncIterator[Path]:
        """Yield a scratch directory, and name the source in any error."""
        if is_digest(request.name):
            raise InvalidArgument(f"{request.name} is a digest, which cannot be given as a name")
        try:
            async with self.scratch_directory() as scratch:
                yield scratch
        except (DSecError, OSError) as error:
            log.warning("import failed", extra={"image": request.name, "cause": str(error)})
            kind = type(error) if isinstance(error, DSecError) else Unavailable
            kind = NotFound if kind is _BaseIsGone else kind
            raise kind(f"cannot import {request.source}: {error}") from None

    async def _import(
        self,
        request: _Request,
        files: ImageFiles,
        scratch: Path,
        blobs: Sequence[str] = (),
        base: Base | None = None,
    ) -> Image:
        """Build and publish an image. A pull gives the digests of its `blobs`, and their `base`."""
        config, diff_ids = build.parse_config(files)
        digests = [*filter(None, diff_ids)]
        # A pull must read every archive whose digest it is to vouch for.
        if not blobs:
            base = await imports.find_base(self._store, digests, request.project)
        if base and base.chain != chain_id(digests[: base.archives]):
            raise InvalidArgument("it is corrupt: its layers are not those in its configuration")
        report = request.report
        async with self.build_slot(report), publishing(self._store, report) as publisher:
            if base is None or not await publisher.keep(base.layers):
                base = imports.NO_BASE
            if base.archives < files.skipped:
                raise _BaseIsGone("the store no longer has its lower layers")
            archives = files.layers[base.archives - files.skipped :]
            built: list[Index] = []
            bases = [base] if base.layers else []
            if archives or not base.layers:
                built, cuts = await self._build(
                    request, base, archives, diff_ids[base.archives :], scratch / "built"
                )
                for index, cut in zip(built, cuts, strict=True):
                    base = _base_after(base, index, cut, digests)
                    bases.append(base)
            image = Image(
                name=request.name,
                digest=image_digest(base.layers, config),
                layers=base.layers,
                config=config,
                size_bytes=sum(base.sizes),
                created_at=time.time(),
                source=request.source,
                kind="layer" if request.placement else "image",
                project=request.project,
            )
            read = reader_of(scratch / "built/chunks")
            await publisher.publish(self._layers.catalog, image, built, read)
        with contextlib.suppress(DSecError):  # The image is stored, and these are only hints.
            for verified in filter(None, (digests, blobs)):
                await imports.remember(self._store, bases, verified, request.project)
        log.info("image imported", extra={"image": request.name, "digest": image.digest})
        return image

    async def _build(
        self,
        request: _Request,
        base: Base,
        archives: list[Path],
        diff_ids: list[str | None],
        directory: Path,
    ) -> tuple[list[Index], list[Cut]]:
        placement = request.placement
        async with self._layers.opened(base.layers) as stored:
            job = BuildJob(
                archives=archives,
                diff_ids=diff_ids,
                stored=stored,
                start=Cut(
                    archives=base.archives,
                    layers=len(base.layers),
                    top_bytes=base.top_bytes,
                    unpacked_bytes=base.unpacked_bytes,
                    entries=base.entries,
                ),
                directory=directory,
                at=placement.at if placement else None,
                owner=placement.owner if placement else None,
                mtime=placement.mtime if placement else None,
                is_extension=request.is_extension,
                max_bytes=self.max_bytes,
                max_files=self.max_files,
            )
            return await build.build_layers(job, request.report)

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
