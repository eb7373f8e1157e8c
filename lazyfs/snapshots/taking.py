"""Takes a sandbox's changes, and keeps the stack of layers short however long the chain gets."""

import logging
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import trio

from dsec.lazyfs.importer import Importer
from dsec.lazyfs.joint_work import Report
from dsec.lazyfs.node_layers import NodeLayers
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


@dataclass(frozen=True)
class Subject:
    """A sandbox. Its `stack` is mounted, and its `local` layers, lowest first, are held."""

    id: str
    images: Sequence[Image]
    stack: Stack
    local: Sequence[str]
    held_still: Callable[[], AbstractAsyncContextManager[Sequence[object]]]
    """Gives its overlay's view, upper folder, index and first id."""
    kept_free: float
    """The bytes of the node's disk that a copy must leave."""


class Taken(NamedTuple):
    dropped: Sequence[str] = ()
    refusal: str | None = None
    """What the sandbox holds that cannot go into a layer. Then none has been made."""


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
            async with subject.held_still() as overlay:
                await worker.start(job | {"overlay": overlay, "kept_free": subject.kept_free})
                await worker.hear("read")
            summary: dict[str, Any] = await worker.hear("finished", report)
        return summary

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

    async def make_for_grader(self, subject: Subject, name: str, *select: object) -> Taken:
        """`name` is held, and `select` are a Selection's arguments."""
        return await self._make_local(subject, name, len(subject.stack.folders), select=select)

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
        options = {"for_store": True, "rules": [exclude, keep], "folded": folded}
        options["mending"] = subject.stack.folders[len(digests) :]
        below = len(subject.stack.folders)
        async with self._importer.turn(report), self._importer.scratch_folder() as scratch:
            summary = await self._take(subject, scratch, below, report, **options)

            def read(number: int) -> Index:
                return Index.decode((scratch / f"{number}.index").read_bytes(), None)

            built = [await trio.to_thread.run_sync(read, n) for n in range(1 + bool(folded))]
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
            )
            store, catalog = self._layers.store, self._layers.catalog
            similar = [*earlier, *digests[base:]]
            sent = await publish(
                store, catalog, snapshot, built, scratch / "chunks", report, similar
            )
        log.info("snapshot published", extra={"image": name, "digest": snapshot.digest})
        return Snapshot(name, snapshot.digest, size, sent, **summary), new
