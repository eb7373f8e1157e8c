"""Takes a sandbox's changes, and keeps the stack of layers short however long the chain gets."""

import contextlib
import logging
import time
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.single_flight import Report
from dsec.lazyfs.importer import Importer
from dsec.lazyfs.node_layers import NodeLayers
from dsec.lazyfs.snapshots.credential_files import HOME_VARIABLES
from dsec.lazyfs.snapshots.inodes import Refused
from dsec.lazyfs.snapshots.selection import GraderFiles
from dsec.lazyfs.snapshots.workers import Workers
from dsec.lazyfs.stacks import MAX_LAYERS, Stack
from dsec.lazyfs.store.catalog import Image, image_digest
from dsec.lazyfs.store.index import Index
from dsec.lazyfs.store.publish import publish
from libdsec.errors import InvalidArgument
from libdsec.results import Snapshot

log = logging.getLogger("dsec.images")

_MOST_OVER_BASE = 16
_MOST_LOCAL = 8
_FORKS_AT_ONCE = 4

HeldStill = Callable[[], AbstractAsyncContextManager[Sequence[object]]]
"""Gives an overlay's view, upper folder, index and first id."""


@dataclass(frozen=True)
class Subject:
    """A sandbox. Its `stack` is mounted, and its `local` layers, lowest first, are held."""

    id: str
    project: str
    images: Sequence[Image]
    stack: Stack
    local: Sequence[str]
    held_still: HeldStill
    kept_free: float
    """The bytes of the node's disk that a copy must leave."""
    variables: Mapping[str, str]
    """Its environment, which says where its programs keep their logins."""


class Taken(NamedTuple):
    dropped: Sequence[str] = ()
    refusal: str | None = None
    """What the sandbox holds that cannot go into a layer. Then none has been made."""


def _read_index(folder: Path, number: int) -> Index:
    return Index.decode((folder / f"{number}.index").read_bytes(), None)


class Snapshots:
    def __init__(self, layers: NodeLayers, importer: Importer, nursery: trio.Nursery) -> None:
        self._layers, self._importer = layers, importer
        self._workers = Workers(nursery)
        self._forks = trio.Semaphore(_FORKS_AT_ONCE)
        self._turns = weakref.WeakValueDictionary[str, trio.Lock]()

    async def _take(
        self, subject: Subject, folder: Path, kept: int, report: Report, **more: object
    ) -> dict[str, Any]:
        """The new layer lies on the lowest `kept` of the subject's, and stands for the others."""
        local = [await self._layers.local.mount(name) for name in subject.local]
        folders = [*subject.stack.folders, *local]
        job = {"folder": str(folder), "below": folders[:kept], "merged": folders[kept:], **more}
        job |= {"bytes": self._importer.max_bytes, "files": self._importer.max_files}
        async with self._workers.borrow() as worker:
            try:
                async with subject.held_still() as overlay:
                    await worker.start(job | {"overlay": overlay, "kept_free": subject.kept_free})
                    await worker.hear("read")
            except Refused as error:
                if "select" in more:
                    return {"refusal": str(error)}
                raise InvalidArgument(f"cannot take the changes: {error}") from None
            summary: dict[str, Any] = await worker.hear("finished", report)
        return summary

    @contextlib.asynccontextmanager
    async def as_overlay(
        self, scratch: Path, below: Stack, kept_free: float
    ) -> AsyncIterator[Sequence[object]]:
        """Shows the changes that a guest has told, in `scratch/told`, as a container's are."""
        job = {"folder": str(scratch), "is_told": True, "kept_free": kept_free}
        job |= {"bytes": self._importer.max_bytes, "files": self._importer.max_files}
        async with self._workers.borrow() as worker:
            await worker.start(job)
            if refusal := (await worker.hear("finished")).get("refusal"):
                raise Refused(refusal)
        mounts = self._layers.mounts
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(
                mounts.release, top := await mounts.mount_file(scratch / "spool")
            )
            view = await mounts.mount_overlay([*below.folders, top.folder])
            stack.push_async_callback(mounts.release, view)
            yield view.folder, top.folder, str(scratch / "no-index"), 0

    async def publish_folder(
        self, folder: Path, image: Image, kept_free: float, report: Report
    ) -> Snapshot:
        """Stores `image`, with what the node's own folder holds as one more layer."""
        job: dict[str, Any] = {"below": [], "merged": [], "folded": [], "mending": []}
        job |= {"bytes": 1 << 50, "files": 100, "rules": None, "for_store": True}
        job |= {"overlay": [str(folder), str(folder), f"{folder}/no-index", 0]}
        async with self._importer.turn(report), self._importer.scratch_folder() as scratch:
            async with self._workers.borrow() as worker:
                await worker.start(job | {"folder": str(scratch), "kept_free": kept_free})
                await worker.hear("read")
                summary = await worker.hear("finished", report)
            index = await run_blocking(_read_index, scratch, 0)
            layers, size = [*image.layers, index.digest], sum(index.sizes)
            digest = image_digest(layers, image.config)
            image = replace(image, layers=layers, digest=digest, size_bytes=image.size_bytes + size)
            store, catalog = self._layers.store, self._layers.catalog
            sent = await publish(store, catalog, image, [index], scratch / "chunks", report, [])
        return Snapshot(image.name, digest, size, sent, **summary)

    def layers_for_forks(self, subject: Subject, name: str) -> list[str]:
        """The local layers that its forks will have, `name` being the new one."""
        room = min(_MOST_LOCAL, MAX_LAYERS + 1 - len(subject.stack.folders))
        if room < 1:
            raise InvalidArgument("it has as many layers as can be; fork a snapshot of it")
        return [*subject.local, name] if len(subject.local) < room else [name]

    async def _make_local(self, subject: Subject, name: str, kept: int, **more: object) -> Taken:
        if self._layers.local.has(name):
            return Taken()
        turn = self._turns.setdefault(subject.id, trio.Lock())  # so that one takes only one place
        async with turn, self._forks, self._importer.scratch_folder() as scratch:
            summary = await self._take(
                subject, scratch, kept, lambda progress: None, for_store=False, rules=None, **more
            )
            if "refusal" in summary:
                return Taken(refusal=summary["refusal"])
            self._layers.local.add(name, scratch / "spool")
        return Taken([*summary["dropped"]])

    async def make_for_forks(self, subject: Subject, names: list[str]) -> None:
        """`names` are from `layers_for_forks`, and held."""
        await self._make_local(subject, names[-1], len(subject.stack.folders) + len(names) - 1)

    async def make_for_grader(
        self, subject: Subject, name: str, files: GraderFiles, tests: Sequence[Image]
    ) -> Taken:
        """Make the local layer `name`, which is held. `tests` are the layers to go above it."""
        with contextlib.ExitStack() as stack:
            folders: list[str] = []
            if tests:
                mounted = await self._layers.stacks.acquire(tests, lambda progress: None)
                stack.callback(self._layers.stacks.release, mounted, has_run=False)
                folders = [*mounted.folders]
            kept = len(subject.stack.folders)
            return await self._make_local(subject, name, kept, select=vars(files), tests=folders)

    async def publish(
        self,
        subject: Subject,
        name: str,
        exclude: list[str],
        keep: list[str],
        earlier: Sequence[str],
        report: Report,
    ) -> tuple[Snapshot, list[str]]:
        """Also gives the new layers. `earlier` are those of its last snapshot."""
        image, digests = subject.images[0], subject.stack.digests
        base = min(image.base_layers or len(digests), len(digests), MAX_LAYERS - 4)
        kept = len(digests) if len(digests) < min(base + _MOST_OVER_BASE, MAX_LAYERS - 1) else base
        folded = subject.stack.folders[kept : len(digests)]
        places = {key: subject.variables[key] for key in HOME_VARIABLES if key in subject.variables}
        options = {"for_store": True, "rules": [exclude, keep, places], "folded": folded}
        options["mending"] = subject.stack.folders[len(digests) :]
        below = len(subject.stack.folders)
        async with self._importer.turn(report), self._importer.scratch_folder() as scratch:
            summary = await self._take(subject, scratch, below, report, **options)
            numbers = range(1 + bool(folded))
            built = [await run_blocking(_read_index, scratch, n) for n in numbers]
            new = [index.digest for index in built]
            layers = [*dict.fromkeys(reversed(digests[:kept] + new))][::-1]
            size = sum(built[-1].sizes)
            snapshot = Image(
                name=name,
                digest=image_digest(layers, image.config),
                layers=layers,
                config=image.config,
                size_bytes=sum(each.size_bytes for each in subject.images) + size,
                created_at=time.time(),
                source=f"sandbox:{subject.id}",
                base_layers=base,
                project=subject.project,
            )
            store, catalog = self._layers.store, self._layers.catalog
            similar = [*earlier, *digests[base:]]
            sent = await publish(
                store, catalog, snapshot, built, scratch / "chunks", report, similar
            )
        log.info("snapshot published", extra={"image": name, "digest": snapshot.digest})
        return Snapshot(name, snapshot.digest, size, sent, **summary), new
