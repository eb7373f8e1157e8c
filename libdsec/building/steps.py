"""A build's requests to the node, and its cache of steps, which are images in the store."""

import contextlib
import hashlib
import json
import tarfile
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from libdsec import wire
from libdsec._exchange import ProgressHandler
from libdsec._image_upload import stream_archive
from libdsec.building import trees
from libdsec.building.trees import Entry, Tree
from libdsec.errors import InvalidArgument, NotFound, Unauthorized
from libdsec.image_directory import STEP_PREFIX
from libdsec.protocol import operations
from libdsec.protocol.replies import Place
from libdsec.results import ImageInfo
from libdsec.sandbox import Sandbox

if TYPE_CHECKING:
    from libdsec.client import DSecClient

_KEY_FORMAT = 1


def key_of(*inputs: object) -> str:
    """Return the digest by which the result of some inputs is found again."""
    return hashlib.sha256(json.dumps([_KEY_FORMAT, inputs], sort_keys=True).encode()).hexdigest()


def _encoded(path: str) -> bytes:
    return path.encode(errors="surrogateescape")


class Steps:
    """Finds, makes and reads the images that a build passes through. Images go by their digests.

    With `force`, nothing is taken from an earlier build.
    """

    def __init__(
        self,
        client: "DSecClient",
        *,
        force: bool = False,
        on_output: Callable[[bytes], object] | None = None,
        on_progress: ProgressHandler | None = None,
    ) -> None:
        self.client = client
        self._requester = client._requester
        self.transport = self._requester.transport
        self.force = force
        self.on_output = on_output or (lambda output: None)
        self.on_progress = on_progress or (lambda progress: None)
        self._bases: dict[str, ImageInfo] = {}
        self._used: set[str] = set()

    def say(self, line: str) -> None:
        self.on_output(f"{line}\n".encode(errors="replace"))

    async def architecture(self) -> str:
        return await self._requester.call(operations.ARCHITECTURE, {})

    async def find(self, name: str) -> ImageInfo | None:
        with contextlib.suppress(NotFound):
            return (await self.client.inspect_image(name)).image
        return None

    async def base(self, name: str) -> ImageInfo:
        """Return a stored image, or pull it. `force` pulls again what came from that name."""
        if name not in self._bases:
            image = await self.find(name)
            if image is None or (self.force and image.source == f"docker://{image.name}"):
                try:
                    image = await self.client.import_image(
                        f"docker://{name}", name, on_progress=self.on_progress
                    )
                except (NotFound, Unauthorized) as error:
                    raise InvalidArgument(str(error)) from None
            self._bases[name] = image
        return self._bases[name]

    async def cached(self, key: str) -> str | None:
        """Return the image that a step has given before, if that may be used."""
        if self.force and key not in self._used:
            return None
        image = await self.find(STEP_PREFIX + key)
        return image.digest if image else None

    async def step(self, key: str, make: Callable[[str], Awaitable[str]]) -> str:
        """Return a step's image. If it is not cached, `make` stores it under the given name."""
        if digest := await self.cached(key):
            self.say("  (cached)")
        digest = digest or await make(STEP_PREFIX + key)
        self._used.add(key)
        return digest

    async def name_image(
        self, name: str, image: str, config: dict[str, Any], source: str
    ) -> ImageInfo:
        """Store an image's files with these settings."""
        settings = json.dumps(config).encode()
        arguments = {"name": name, "source": source, "base": image, "config": settings}
        steps = {"steps": sorted(self._used)}
        return await self._requester.call(operations.EXTEND_IMAGE, arguments | steps)

    async def add_files(self, name: str, image: str | None, entries: Iterable[Entry]) -> str:
        """Store an image that has some more files than another, or than nothing."""
        arguments = {"name": name, "source": "build", "base": image, "has_archive": True}
        archive = trees.archive_of(entries)
        made = await stream_archive(
            self._requester, operations.EXTEND_IMAGE, arguments, archive, self.on_progress
        )
        return made.digest

    async def add_layer(self, name: str, entries: Iterable[Entry]) -> str:
        """Store a layer that can be put over any image."""
        arguments = {"name": name, "source": "build"}
        archive = trees.archive_of(entries)
        made = await stream_archive(
            self._requester, operations.UPLOAD_LAYER, arguments, archive, self.on_progress
        )
        return made.digest

    async def pack(
        self, sandbox: Sandbox, name: str, *, without: Sequence[str] = (), only: str | None = None
    ) -> str:
        """Store a sandbox's disk, with no residue dropped. `PackDiff` explains the paths."""
        arguments: dict[str, Any] = {"id": sandbox.id, "name": name, "keep": ["*"]}
        if only:
            arguments |= {"only": [_encoded(only)], "workdir": only}
        else:
            arguments["without"] = [*map(_encoded, without)]
        made = await self._requester.call(
            operations.PACK_DIFF, arguments, on_progress=self.on_progress
        )
        return made.digest

    async def empty(self) -> str:
        """Return the image that `FROM scratch` starts with."""
        name = f"{STEP_PREFIX}scratch"
        self._used.add("scratch")
        image = await self.find(name)
        return image.digest if image else await self.add_files(name, None, [])

    async def locate(self, image: str, path: str) -> Place:
        arguments = {"name": image, "path": _encoded(path)}
        return await self._requester.call(operations.LOCATE_IN_IMAGE, arguments)

    @contextlib.asynccontextmanager
    async def read(self, image: str, pattern: str) -> AsyncIterator[list[Tree]]:
        """Yield what a pattern matches in an image. The content can be read during the block."""
        with tempfile.TemporaryFile(prefix="dsec-build-") as spool:

            async def sink(stream: int, data: wire.Buffer) -> None:
                await self.transport.blocking(lambda: spool.write(data))

            arguments = {"name": image, "pattern": _encoded(pattern)}
            await self._requester.call(operations.READ_IMAGE, arguments, sink=sink)
            spool.seek(0)
            with tarfile.open(fileobj=spool, mode="r:", encoding="utf-8") as archive:
                yield await self.transport.blocking(lambda: _trees_in(archive))


def _trees_in(archive: tarfile.TarFile) -> list[Tree]:
    """Divide an archive from `read_image` into its matches, each of which has its top first."""
    found: list[Tree] = []
    for entry in trees.entries_of(archive):
        if not (found and entry.path.startswith(f"{found[-1].path}/")):
            found.append(Tree(entry.path, []))
        path = entry.path.removeprefix(found[-1].path)
        found[-1].entries.append(Entry(path, entry.info, entry.open, entry.identity))
    return found
