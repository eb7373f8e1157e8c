"""Takes a sandbox's changes, and keeps the stack of layers short however long the chain gets."""

import contextlib
import logging
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import trio

from dsec.dsecd.common.job_main import Kind
from dsec.dsecd.common.job_pool import JobPool, ignore_progress
from dsec.dsecd.common.single_flight import Report
from dsec.lazyfs.build import read_indexes
from dsec.lazyfs.importer import Importer
from dsec.lazyfs.node_layers import NodeLayers
from dsec.lazyfs.snapshots.credential_files import HOME_VARIABLES
from dsec.lazyfs.snapshots.inodes import Refused
from dsec.lazyfs.snapshots.jobs import (
    GraderFilter,
    GuestDiffJob,
    LocalLayerJob,
    Outcome,
    Overlay,
    OverlayPaths,
    ResidueFilter,
    SnapshotJob,
    Source,
    StoreLayerJob,
    Workspace,
)
from dsec.lazyfs.snapshots.selection import GraderFiles
from dsec.lazyfs.stacks import MAX_STACK_LAYERS, Stack
from dsec.lazyfs.store.catalog import Image, image_digest
from dsec.lazyfs.store.index import Index
from dsec.lazyfs.store.publish import publish
from libdsec.errors import InvalidArgument
from libdsec.results import Snapshot

log = logging.getLogger("dsec.images")

_MAX_LAYERS_OVER_BASE = 16
_MAX_LOCAL_LAYERS = 8
_LEAST_FORKS_AT_ONCE = 4

Freeze = Callable[[], AbstractAsyncContextManager[Overlay]]
"""Keeps a sandbox's files from changing for the length of a block, and yields its overlay."""


@dataclass(frozen=True)
class SourceSandbox:
    """The sandbox whose changes are taken.

    Its `stack` is mounted, and its `local` layers, lowest first, are held.
    """

    id: str
    project: str
    images: Sequence[Image]
    stack: Stack
    local: Sequence[str]
    freeze: Freeze
    kept_free: float
    """The bytes of the node's disk that a copy must leave."""
    variables: Mapping[str, str]
    """Its environment, which says where its programs keep their logins."""


class LocalLayerResult(NamedTuple):
    """The result of making a local layer for a grader or for forks."""

    dropped: Sequence[str] = ()
    refusal: str | None = None
    """What the sandbox holds that cannot go into a layer. If this is set, none was made."""


class Snapshots:
    """Makes layers of sandboxes' changes: local ones for forks and graders, and stored ones."""

    def __init__(
        self, layers: NodeLayers, importer: Importer, cores: int, nursery: trio.Nursery
    ) -> None:
        self._layers = layers
        self._importer = importer
        self._workers = JobPool[SnapshotJob](
            "the snapshot's helper", "dsec.lazyfs.snapshots.worker", nursery
        )
        self._forks = trio.Semaphore(max(_LEAST_FORKS_AT_ONCE, cores // 2))
        self._locks = weakref.WeakValueDictionary[str, trio.Lock]()

    def _workspace(self, scratch: Path, kept_free: float) -> Workspace:
        return Workspace(
            directory=scratch,
            max_bytes=self._importer.max_bytes,
            max_files=self._importer.max_files,
            kept_free=kept_free,
        )

    async def _run(self, job: SnapshotJob, report: Report) -> Outcome:
        async with self._workers.borrow() as worker:
            await worker.submit(job)
            return Outcome(**await worker.result(report))

    async def _take(
        self,
        sandbox: SourceSandbox,
        kept: int,
        job_for: Callable[[Source], SnapshotJob],
        report: Report,
    ) -> Outcome:
        """Run a job on the sandbox's changes, and keep it frozen until they have been read.

        The new layer lies on the lowest `kept` of the sandbox's layers, and replaces the others.
        This raises Refused if a guest reports changes that no layer can hold.
        """
        local = [await self._layers.local.mount(name) for name in sandbox.local]
        directories = [*sandbox.stack.directories, *local]
        async with self._workers.borrow() as worker:
            async with sandbox.freeze() as held:
                overlay = OverlayPaths(held.view, held.upper, held.link_index, held.first_id)
                source = Source(
                    overlay=overlay, below=directories[:kept], merged=directories[kept:]
                )
                await worker.submit(job_for(source))
                await worker.wait_for(Kind.INPUT_READ)
            return Outcome(**await worker.result(report))

    @contextlib.asynccontextmanager
    async def as_overlay(
        self, scratch: Path, below: Stack, kept_free: float
    ) -> AsyncIterator[OverlayPaths]:
        """Mount the changes that a guest has reported, in `scratch/told`, as a container's are."""
        job = GuestDiffJob(workspace=self._workspace(scratch, kept_free))
        outcome = await self._run(job, ignore_progress)
        if outcome.refusal:
            raise Refused(outcome.refusal)
        mounts = self._layers.mounts
        async with contextlib.AsyncExitStack() as stack:
            top = await mounts.mount_file(scratch / "spool")
            stack.push_async_callback(mounts.release, top)
            view = await mounts.mount_overlay([*below.directories, top.directory])
            stack.push_async_callback(mounts.release, view)
            yield OverlayPaths(view.directory, top.directory, str(scratch / "no-index"), first_id=0)

    async def publish_directory(
        self, directory: Path, image: Image, kept_free: float, report: Report
    ) -> Snapshot:
        """Store `image`, with what one of the node's own directories holds as one more layer."""
        overlay = OverlayPaths(
            str(directory), str(directory), str(directory / "no-index"), first_id=0
        )
        async with self._importer.build_slot(report), self._importer.scratch_directory() as scratch:
            workspace = Workspace(
                directory=scratch, max_bytes=1 << 50, max_files=100, kept_free=kept_free
            )
            job = StoreLayerJob(workspace=workspace, source=Source(overlay=overlay))
            outcome = await self._run(job, report)
            [index] = await read_indexes(scratch, 1)
            layers = [*image.layers, index.digest]
            size = sum(index.sizes)
            digest = image_digest(layers, image.config)
            image = replace(image, layers=layers, digest=digest, size_bytes=image.size_bytes + size)
            sent = await self._store(image, [index], scratch, report, similar=[])
        return Snapshot(image.name, digest, size, sent, outcome.dropped, outcome.dropped_count)

    async def _store(
        self, image: Image, built: list[Index], scratch: Path, report: Report, similar: list[str]
    ) -> int:
        store = self._layers.store
        catalog = self._layers.catalog
        return await publish(store, catalog, image, built, scratch / "chunks", report, similar)

    def layers_for_forks(self, sandbox: SourceSandbox, name: str) -> list[str]:
        """Return the local layers that the sandbox's forks will have, `name` being the new one."""
        allowed = min(_MAX_LOCAL_LAYERS, MAX_STACK_LAYERS + 1 - len(sandbox.stack.directories))
        if allowed < 1:
            raise InvalidArgument("it has as many layers as can be; fork a snapshot of it")
        return [*sandbox.local, name] if len(sandbox.local) < allowed else [name]

    async def _make_local(
        self, sandbox: SourceSandbox, name: str, kept: int, grader: GraderFilter | None
    ) -> LocalLayerResult:
        if self._layers.local.has(name):
            return LocalLayerResult()
        # With this lock, one sandbox takes only one of the places that all forks share.
        lock = self._locks.setdefault(sandbox.id, trio.Lock())
        async with lock, self._forks, self._importer.scratch_directory() as scratch:
            workspace = self._workspace(scratch, sandbox.kept_free)

            def job_for(source: Source) -> LocalLayerJob:
                return LocalLayerJob(workspace=workspace, source=source, grader=grader)

            outcome = await self._take(sandbox, kept, job_for, ignore_progress)
            if outcome.refusal:
                return LocalLayerResult(refusal=outcome.refusal)
            self._layers.local.add(name, scratch / "spool")
        return LocalLayerResult([*outcome.dropped])

    async def make_for_forks(self, sandbox: SourceSandbox, names: list[str]) -> None:
        """Make the last of the local layers `names`. They are from `layers_for_forks`, and held."""
        kept = len(sandbox.stack.directories) + len(names) - 1
        with _refusal_as_invalid():
            await self._make_local(sandbox, names[-1], kept, grader=None)

    async def make_for_grader(
        self, sandbox: SourceSandbox, name: str, files: GraderFiles, tests: Sequence[Image]
    ) -> LocalLayerResult:
        """Make the local layer `name`, which is held. `tests` are the layers to go above it."""
        with contextlib.ExitStack() as stack:
            directories: list[str] = []
            if tests:
                mounted = await self._layers.stacks.acquire(tests, ignore_progress)
                stack.callback(self._layers.stacks.release, mounted, has_run=False)
                directories = [*mounted.directories]
            grader = GraderFilter(files=files, tests=directories)
            try:
                return await self._make_local(sandbox, name, len(sandbox.stack.directories), grader)
            except Refused as error:
                return LocalLayerResult(refusal=str(error))

    async def publish(
        self,
        sandbox: SourceSandbox,
        name: str,
        exclude: list[str],
        keep: list[str],
        earlier: Sequence[str],
        report: Report,
    ) -> tuple[Snapshot, list[str]]:
        """Store the sandbox as the image `name`, and return it with the digests of its new layers.

        `earlier` are the new layers of its last snapshot, whose chunks need not be sent again.
        """
        image = sandbox.images[0]
        digests = sandbox.stack.digests
        directories = sandbox.stack.directories
        base = min(image.base_layers or len(digests), len(digests), MAX_STACK_LAYERS - 4)
        is_too_deep = len(digests) >= min(base + _MAX_LAYERS_OVER_BASE, MAX_STACK_LAYERS - 1)
        kept = base if is_too_deep else len(digests)
        folded = directories[kept : len(digests)]
        homes = {key: sandbox.variables[key] for key in HOME_VARIABLES if key in sandbox.variables}
        async with self._importer.build_slot(report), self._importer.scratch_directory() as scratch:

            def job_for(source: Source) -> StoreLayerJob:
                return StoreLayerJob(
                    workspace=self._workspace(scratch, sandbox.kept_free),
                    source=source,
                    residue=ResidueFilter(exclude=exclude, keep=keep, variables=homes),
                    folded=folded,
                    fixups=directories[len(digests) :],
                )

            with _refusal_as_invalid():
                outcome = await self._take(sandbox, len(directories), job_for, report)
            built = await read_indexes(scratch, 2 if folded else 1)
            new = [index.digest for index in built]
            layers = [*dict.fromkeys(reversed(digests[:kept] + new))][::-1]
            size = sum(built[-1].sizes)
            stored = Image(
                name=name,
                digest=image_digest(layers, image.config),
                layers=layers,
                config=image.config,
                size_bytes=sum(each.size_bytes for each in sandbox.images) + size,
                created_at=time.time(),
                source=f"sandbox:{sandbox.id}",
                base_layers=base,
                project=sandbox.project,
            )
            sent = await self._store(stored, built, scratch, report, [*earlier, *digests[base:]])
        log.info("snapshot published", extra={"image": name, "digest": stored.digest})
        snapshot = Snapshot(name, stored.digest, size, sent, outcome.dropped, outcome.dropped_count)
        return snapshot, new


@contextlib.contextmanager
def _refusal_as_invalid() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise InvalidArgument(f"cannot take the changes: {error}") from None
