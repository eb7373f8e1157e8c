"""Takes a sandbox's changes, and keeps the stack of layers short however long the chain gets."""

import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import trio

from dsec.dsecd.common.job_main import Kind
from dsec.dsecd.common.job_pool import JobPool, ignore_progress
from dsec.dsecd.common.single_flight import Report
from dsec.lazyfs.build import read_indexes
from dsec.lazyfs.importer import Importer
from dsec.lazyfs.node_layers import NodeLayers
from dsec.lazyfs.snapshots.credential_files import HOME_VARIABLES
from dsec.lazyfs.snapshots.history import MAX_CHAIN_LAYERS, EarlierCopy, History, layers_to_keep
from dsec.lazyfs.snapshots.inodes import Refused
from dsec.lazyfs.snapshots.jobs import (
    GraderFilter,
    GuestDiffJob,
    LocalLayerJob,
    Outcome,
    Overlay,
    OverlayPaths,
    Part,
    ResidueFilter,
    SnapshotJob,
    Source,
    StoreLayerJob,
    Workspace,
)
from dsec.lazyfs.snapshots.selection import GraderFiles
from dsec.lazyfs.snapshots.stored_chain import StoredChain
from dsec.lazyfs.stacks import MAX_STACK_LAYERS, Stack, layers_of, without_repeats
from dsec.lazyfs.store.catalog import Image, image_digest
from dsec.lazyfs.store.publish import publishing, reader_of
from libdsec.errors import DSecError, InvalidArgument
from libdsec.results import Snapshot

log = logging.getLogger("dsec.images")

_MAX_LAYERS_OVER_BASE = 16
_MAX_LOCAL_LAYERS = 8
_LEAST_CHAIN_LAYERS = 3
"""Older layers are merged if they would leave a copy fewer than this."""
_LEAST_FORKS_AT_ONCE = 4

_Kind = Literal["fork", "grader", "store"]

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
    has_ended: Callable[[], bool]


@dataclass(frozen=True, kw_only=True)
class SnapshotOptions:
    """The image that a snapshot is to be stored as, and what it is to leave out."""

    name: str
    config: dict[str, Any]
    exclude: Sequence[str]
    keep: Sequence[str]
    part: Part
    """With `without`, the layers that the sandbox has over its image are left out too."""


class LocalCopy(NamedTuple):
    """A copy of a sandbox's changes that stays on the node, for a grader or for forks."""

    layers: list[str]
    findings: dict[str, str]
    """For a grader, each path that is to be reported, with its `selection.Finding`."""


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
        self._histories: dict[str, dict[_Kind, History]] = {}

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

    def _history(self, sandbox: SourceSandbox, kind: _Kind | None) -> History:
        """Return a sandbox's earlier copies of a kind. A copy of no kind is not remembered."""
        new = History(self._layers.local, is_local=kind in ("fork", "grader"))
        if kind is None or sandbox.has_ended():
            new.close()
            return new
        return self._histories.setdefault(sandbox.id, {}).setdefault(kind, new)

    def forget(self, sandbox_id: str) -> None:
        """Give up a sandbox's earlier copies. Its next copy, if there is one, will be whole."""
        for history in self._histories.pop(sandbox_id, {}).values():
            history.close()

    def forget_all(self) -> None:
        for sandbox_id in [*self._histories]:
            self.forget(sandbox_id)

    async def _take(
        self,
        sandbox: SourceSandbox,
        kept: int,
        base: EarlierCopy | None,
        job_for: Callable[[Source], SnapshotJob],
        report: Report,
    ) -> Outcome:
        """Run a job on the sandbox's changes, and keep it frozen until they have been read.

        The new copy lies on the lowest `kept` of the sandbox's layers, and replaces the others.
        This raises Refused if a guest reports changes that no layer can hold.
        """
        local = [await self._layers.local.mount(name) for name in sandbox.local]
        directories = [*sandbox.stack.directories, *local]
        manifest = self._layers.local.file(base.manifest) if base and base.manifest else None
        async with self._workers.borrow() as worker:
            async with sandbox.freeze() as held:
                source = Source(
                    overlay=OverlayPaths(held.view, held.upper, held.link_index, held.first_id),
                    below=directories[:kept],
                    merged=directories[kept:],
                    may_have_increments=True,
                    earlier_manifest=Path(manifest) if manifest else None,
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
            async with publishing(self._layers.store, report) as publisher:
                read = reader_of(scratch / "chunks")
                await publisher.publish(self._layers.catalog, image, [index], read)
        return Snapshot(
            image.name, digest, size, publisher.sent, outcome.dropped, outcome.dropped_count
        )

    @contextlib.asynccontextmanager
    async def _local_copy(
        self,
        sandbox: SourceSandbox,
        inherited: Sequence[str],
        most_layers: int,
        grader: GraderFilter | None,
    ) -> AsyncIterator[LocalCopy]:
        """Make a copy that lies on the local layers `inherited`, and hold it for the block."""
        local = self._layers.local
        history = self._history(sandbox, "grader" if grader else "fork")
        kept = len(sandbox.stack.directories) + len(inherited)
        name = secrets.token_hex(16)
        with contextlib.ExitStack() as held:
            # With this lock, one sandbox's forks take only one of the places that all share.
            async with history.lock, self._forks, self._importer.scratch_directory() as scratch:
                base = history.base(min(most_layers, MAX_CHAIN_LAYERS))
                held.enter_context(local.held([name, *history.files_of(base)]))
                workspace = self._workspace(scratch, sandbox.kept_free)

                def job_for(source: Source) -> LocalLayerJob:
                    return LocalLayerJob(workspace=workspace, source=source, grader=grader)

                outcome = await self._take(sandbox, kept, base, job_for, ignore_progress)
                if outcome.refusal:
                    raise Refused(outcome.refusal)
                base = base if outcome.is_increment else None
                layers = [*base.layers] if base else []
                if not outcome.is_empty:
                    local.add(name, scratch / "spool")
                    layers.append(name)
                if outcome.has_manifest:
                    history.add(layers, [*map(local.size, layers)], scratch / "manifest", base)
            yield LocalCopy([*inherited, *layers], outcome.dropped)

    async def copy_for_forks(self, sandbox: SourceSandbox, held: AsyncExitStack) -> list[str]:
        """Return the local layers that the sandbox's forks are to have. `held` holds them."""
        allowed = min(_MAX_LOCAL_LAYERS, MAX_STACK_LAYERS + 1 - len(sandbox.stack.directories))
        if allowed < 1:
            raise InvalidArgument("it has as many layers as can be; fork a snapshot of it")
        sizes = [*map(self._layers.local.size, sandbox.local)]
        kept = layers_to_keep(sizes, max(0, allowed - _LEAST_CHAIN_LAYERS))
        copying = self._local_copy(sandbox, sandbox.local[:kept], allowed - kept, grader=None)
        with _refusal_as_invalid():
            return (await held.enter_async_context(copying)).layers

    async def copy_for_grader(
        self,
        sandbox: SourceSandbox,
        files: GraderFiles,
        tests: Sequence[Image],
        held: AsyncExitStack,
    ) -> LocalCopy:
        """Make a grader's local layers, which `held` holds. `tests` are the layers to go above.

        This raises Refused if the sandbox holds something that cannot go into a layer.
        """
        with contextlib.ExitStack() as stack:
            directories: list[str] = []
            if tests:
                mounted = await self._layers.stacks.acquire(tests, ignore_progress)
                stack.callback(self._layers.stacks.release, mounted, has_run=False)
                directories = [*mounted.directories]
            grader = GraderFilter(files=files, tests=directories)
            most_layers = max(1, MAX_STACK_LAYERS - len(sandbox.stack.digests) - len(directories))
            copying = self._local_copy(sandbox, [], most_layers, grader)
            return await held.enter_async_context(copying)

    async def publish(
        self, sandbox: SourceSandbox, wanted: SnapshotOptions, report: Report
    ) -> Snapshot:
        """Store the sandbox as an image."""
        name = wanted.name
        images = sandbox.images[:1] if wanted.part.without else sandbox.images
        image = images[0]
        directories = sandbox.stack.directories
        digests = [*layers_of(images)] if wanted.part.without else sandbox.stack.digests
        fixups = [] if wanted.part.without else directories[len(digests) :]
        base_layers = min(image.base_layers or len(digests), len(digests), MAX_STACK_LAYERS - 4)
        most_layers = min(base_layers + _MAX_LAYERS_OVER_BASE, MAX_STACK_LAYERS - 1)
        is_too_deep = len(digests) + _LEAST_CHAIN_LAYERS > most_layers
        kept = base_layers if is_too_deep else len(digests)
        folded = [directories[sandbox.stack.digests.index(each)] for each in digests[kept:]]
        homes = {key: sandbox.variables[key] for key in HOME_VARIABLES if key in sandbox.variables}
        residue = ResidueFilter(
            exclude=wanted.exclude, keep=wanted.keep, variables=homes, part=wanted.part
        )
        history = self._history(sandbox, None if any(wanted.part) else "store")
        async with (
            history.lock,
            self._importer.build_slot(report),
            self._importer.scratch_directory() as scratch,
            publishing(self._layers.store, report) as publisher,
        ):

            def job_for(source: Source) -> StoreLayerJob:
                return StoreLayerJob(
                    workspace=self._workspace(scratch, sandbox.kept_free),
                    source=replace(source, fixups=fixups),
                    residue=residue,
                    folded=folded,
                )

            chain = StoredChain(self._layers.store, publisher, history)
            base = await chain.choose_base(most_layers - kept - bool(folded))
            with _refusal_as_invalid(), self._layers.local.held(history.files_of(base)):
                outcome = await self._take(sandbox, len(directories), base, job_for, report)
            try:
                await chain.extend(outcome, scratch, has_folded=bool(folded))
            except DSecError:
                self.forget(sandbox.id)  # The earlier snapshot may be damaged in the store.
                raise
            layers = without_repeats(digests[:kept] + chain.digests)
            stored = Image(
                name=name,
                digest=image_digest(layers, wanted.config),
                layers=layers,
                config=wanted.config,
                size_bytes=sum(each.size_bytes for each in images) + chain.size,
                created_at=time.time(),
                source=f"sandbox:{sandbox.id}",
                base_layers=base_layers,
                project=sandbox.project,
            )
            await chain.publish(self._layers.catalog, stored, scratch, digests[base_layers:])
        log.info("snapshot published", extra={"image": name, "digest": stored.digest})
        return Snapshot(
            name, stored.digest, chain.size, publisher.sent, outcome.dropped, outcome.dropped_count
        )


@contextlib.contextmanager
def _refusal_as_invalid() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise InvalidArgument(f"cannot take the changes: {error}") from None
