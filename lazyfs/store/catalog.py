"""Maps the names in the store to images, each a stack of layers with its settings."""

import contextlib
import dataclasses
import fnmatch
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import trio

from dsec.dsecd.common.tasks import for_each
from dsec.lazyfs.names import is_digest
from dsec.lazyfs.store import listing, upkeep
from dsec.lazyfs.store.access import Store, encode_record
from dsec.lazyfs.store.index import layer_key
from dsec.lazyfs.store.objects import MARKER
from libdsec.errors import DSecError, InvalidArgument, NotFound, Unavailable
from libdsec.image_directory import STEP_PREFIX
from libdsec.projects import ROOT, lineage
from libdsec.results import ImageInfo, from_wire

FRESH_S = 0.5
"""A node trusts a name for this long. Whoever changes one waits as long, so all see the change."""
_MAX_REMEMBERED = 4096
_AT_ONCE = 16


def image_digest(layers: Sequence[str], config: dict[str, Any]) -> str:
    identity = json.dumps([layers, config], sort_keys=True).encode()
    return f"sha256:{hashlib.sha256(identity).hexdigest()}"


def directory_of(project: str) -> str:
    """Return what stands for a project in the store's keys."""
    return project.replace("/", ".")


def _searched(project: str, name: str) -> list[str]:
    """Return the projects in which a name is looked up. A build's steps are not handed down."""
    return [project] if name.startswith(STEP_PREFIX) else lineage(project)


def name_key(name: str, project: str = ROOT) -> str:
    return f"names/{directory_of(project)}/{hashlib.sha256(name.encode()).hexdigest()}"


def _entry_key(name: str, kind: str, project: str) -> str:
    return listing.entry_key(directory_of(project), kind, listing.entry_of(name))


def manifest_key(digest: str, project: str = ROOT) -> str:
    return f"manifests/{directory_of(project)}/{digest.removeprefix('sha256:')}"


@dataclass(frozen=True, kw_only=True)
class Image:
    """The store's record of an image, or of a layer that `layer build` has made."""

    name: str
    digest: str
    layers: list[str]
    """The digests of its layers, lowest first."""
    config: dict[str, Any]
    size_bytes: int
    created_at: float
    source: str
    kind: Literal["image", "layer"] = "image"
    base_layers: int | None = None
    """For a snapshot, how many layers its chain began with. The rest may be merged."""
    saved_vm: dict[str, Any] | None = None
    """For a saved VM, its record. The machine's memory and disks are the last layer."""
    project: str = ROOT

    def info(self) -> ImageInfo:
        return from_wire(ImageInfo, vars(self))

    def encode(self) -> bytes:
        return encode_record(**vars(self))


def keys_of(image: Image) -> set[str]:
    """Return the store's keys of an image's manifest and of its layers."""
    return {manifest_key(image.digest, image.project), *map(layer_key, image.layers)}


def parse_image(record: dict[str, Any]) -> Image:
    image = from_wire(Image, record)
    if image.digest != image_digest(image.layers, image.config):
        raise ValueError("it does not match its digest")
    return image


@dataclass
class _Lookup:
    began: float
    done: trio.Event = dataclasses.field(default_factory=trio.Event)
    outcome: Image | DSecError | None = None
    is_being_renewed: bool = False


Name = tuple[str, str]
"""A project, and a name in it."""


class Catalog:
    """Looks up, lists, writes and removes the names in a store.

    Each name must be canonical, or a digest. A project has its own names, and also sees those of
    its parents.
    """

    def __init__(self, store: Store, nursery: trio.Nursery) -> None:
        self._store = store
        self._nursery = nursery
        self._lookups: dict[Name, _Lookup] = {}
        self._preparing_listing = trio.Lock()
        self._has_prepared_listing = False

    async def find(self, name: str, project: str = ROOT) -> Image | None:
        """Return the image of this name, or None. A burst of creates shares one lookup."""
        return await self._find((project, name), trio.current_time())

    async def _find(self, name: Name, now: float) -> Image | None:
        for moment in (now - FRESH_S, now):  # what was missing may have been published since
            lookup = self._lookup_since(name, moment)
            if not lookup.done.is_set():
                await lookup.done.wait()
            if isinstance(lookup.outcome, Image):
                if now > lookup.began + FRESH_S / 2 and not lookup.is_being_renewed:
                    lookup.is_being_renewed = True
                    self._nursery.start_soon(self._renew, name, lookup)
                return lookup.outcome
        if isinstance(lookup.outcome, DSecError):
            raise type(lookup.outcome)(*lookup.outcome.args)
        return None

    def _is_fresh(self, name: Name, now: float) -> bool:
        """Return whether `_find` would return an image without waiting."""
        lookup = self._lookups.get(name)
        return bool(lookup and isinstance(lookup.outcome, Image) and lookup.began >= now - FRESH_S)

    async def _learn(self, name: Name, image: Image | None) -> None:
        """Tell a subclass that the store has given this image for the name, or none."""

    def _lookup_since(self, name: Name, moment: float) -> _Lookup:
        lookup = self._lookups.get(name)
        if lookup is None or lookup.began < moment:
            self._lookups.pop(name, None)
            if len(self._lookups) >= _MAX_REMEMBERED:
                del self._lookups[next(iter(self._lookups))]
            lookup = self._lookups[name] = _Lookup(trio.current_time())
            self._nursery.start_soon(self._look_up, name, lookup)
        return lookup

    async def _renew(self, name: Name, old: _Lookup) -> None:
        """Repeat a lookup before it expires, so that no create waits for a name in steady use."""
        new = _Lookup(trio.current_time())
        await self._look_up(name, new)
        if self._lookups.get(name) is old and isinstance(new.outcome, Image):
            self._lookups[name] = new

    async def _look_up(self, name: Name, lookup: _Lookup) -> None:
        try:
            lookup.outcome = await self._read(*name)
        except DSecError as error:
            lookup.outcome = error
        lookup.done.set()
        if not isinstance(lookup.outcome, DSecError):
            self._nursery.start_soon(self._learn, name, lookup.outcome)

    async def _read(self, project: str, name: str) -> Image | None:
        def parse(record: dict[str, Any]) -> Image:
            image = parse_image(record)
            if name not in (image.name, image.digest):
                raise ValueError("it is another's")
            return image

        for each in _searched(project, name):
            key = (manifest_key if is_digest(name) else name_key)(name, each)
            if image := await self._store.record(key, parse):
                return image
        if not await self._store.exists(MARKER):
            raise Unavailable(f"the store {self._store.url} has gone")
        return None

    def expect(self, names: list[str], project: str) -> None:
        """Start looking up these names concurrently, ahead of `get_all`."""
        for name in names:
            self._lookup_since((project, name), trio.current_time() - FRESH_S)

    async def get_all(self, names: list[str], project: str) -> list[Image]:
        now = trio.current_time()
        images = []
        for name in names:
            if (image := await self._find((project, name), now)) is None:
                raise NotFound(f"there is no image or layer {name!r} in the store")
            images.append(image)
        return images

    async def own_images(self, project: str) -> list[Image]:
        """Return all that a project itself has stored."""
        keys = (each.key for each in await self._store.listing(f"names/{directory_of(project)}"))
        found = await for_each(keys, lambda key: self._store.record(key, parse_image), _AT_ONCE)
        return [*filter(None, found)]

    async def page(
        self, project: str, kind: str, pattern: str, after: str | None, limit: int | None
    ) -> list[Image]:
        """Return, in order, the images or layers after the name `after` that match a pattern."""
        await self._prepare_listing()
        directories = [*map(directory_of, _searched(project, pattern))]
        found: dict[str, Image] = {}

        async def read(entry: str) -> None:
            for directory in directories:
                image = await self._store.record(listing.record_key(directory, entry), parse_image)
                if image:
                    if image.kind == kind and fnmatch.fnmatchcase(image.name, pattern):
                        found[entry] = image
                    elif image.kind != kind:  # A node of the first release may have replaced it.
                        await self._ensure_listed(image)
                    return

        last = listing.entry_of(after) if after else ""
        while limit is None or len(found) < limit:
            most = None if limit is None else limit - len(found)
            entries = await listing.read_entries(
                self._store, directories, kind, pattern, last, most
            )
            await for_each(entries, read, _AT_ONCE)
            if most is None or len(entries) < most:
                break
            last = entries[-1]
        return [found[entry] for entry in sorted(found)]

    async def _prepare_listing(self) -> None:
        """Add to the listing what nodes of the first release have published, once in a process.

        Only the first listing of a store waits for that. The other repairs are for the time of a
        rolling upgrade, which ends with a daemon's start.
        """
        async with self._preparing_listing:
            if self._has_prepared_listing:
                return
            if await listing.is_complete(self._store):
                self._nursery.start_soon(self._repair_listing)
            else:
                await upkeep.repair_listing(self._store)
            self._has_prepared_listing = True

    async def _repair_listing(self) -> None:
        with contextlib.suppress(DSecError):  # `gc` repairs it too.
            await upkeep.repair_listing(self._store)

    async def _ensure_listed(self, image: Image) -> None:
        entry = _entry_key(image.name, image.kind, image.project)
        if not await self._store.exists(entry):
            await self._store.write(entry, b"")

    async def put(self, image: Image) -> None:
        """Write an image's manifest and name. The caller must lease the manifest and layers."""
        await self._store.write(manifest_key(image.digest, image.project), image.encode())
        keys = [name_key(image.name, each) for each in _searched(image.project, image.name)]
        is_replaced = any([await self._store.exists(key) for key in keys])
        await self._ensure_listed(image)
        await self._store.write(keys[0], image.encode())
        await self._ensure_listed(image)  # The entry may have been removed while it had no record.
        if is_replaced:
            await trio.sleep(FRESH_S + self._store.objects.stale_s)
        await self._learn((image.project, image.name), image)

    async def remove(self, name: str, project: str) -> None:
        if is_digest(name):
            raise InvalidArgument("a digest cannot be removed; remove its names, and run gc")
        key = name_key(name, project)
        if not await self._store.exists(key):
            where = "the store" if project == ROOT else f"the project {project} itself"
            raise NotFound(f"there is no image or layer {name!r} in {where}")
        await self._store.remove(key)
        for kind in listing.KINDS:
            await listing.remove_entry(self._store, _entry_key(name, kind, project))
        await trio.sleep(FRESH_S + self._store.objects.stale_s)
        await self._learn((project, name), None)
