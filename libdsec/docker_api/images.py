"""Finds images by the names and the ids that Docker's clients use, and describes them."""

import contextlib
import fnmatch
import re
from collections import defaultdict
from typing import Any

from libdsec.building.builder import NAME_PREFIX
from libdsec.building.steps import Steps
from libdsec.client import DSecClient
from libdsec.docker_api import options
from libdsec.docker_api.descriptions import has_labels, timestamp
from libdsec.docker_api.exchange import Exchange
from libdsec.errors import NotFound
from libdsec.http_server import HttpError
from libdsec.image_directory import DOCKER_HUB, STEP_PREFIX
from libdsec.protocol import operations
from libdsec.results import ImageInfo

UNTAGGED_PREFIX = "dsec-untagged:"
"""An image needs a name in the store, so one that has no tag gets this before its id."""
COMMITTED_FROM = "commit:"
"""A committed image's source is this, and the id of its container's image."""

_ID = re.compile(r"(?:sha256:)?([0-9a-f]{12,64})")
_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}
_MAX_REMEMBERED = 100_000


def tag_of(name: str) -> str | None:
    """Return a stored name as Docker shows it among an image's tags, if it does."""
    if "@" in name or name.startswith((UNTAGGED_PREFIX, NAME_PREFIX, STEP_PREFIX)):
        return None
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def name_of(repository: str, tag: str) -> str:
    """Join a repository and a tag, or a digest."""
    if not tag:
        return repository
    return f"{repository}{'@' if tag.startswith('sha256:') else ':'}{tag}"


def _matches(pattern: str, tag: str) -> bool:
    pattern = pattern.removeprefix(f"{DOCKER_HUB}/").removeprefix("library/")
    return any(fnmatch.fnmatchcase(each, pattern) for each in (tag, tag.rpartition(":")[0]))


def _summary(image: ImageInfo, names: list[str]) -> dict[str, Any]:
    is_commit = image.source.startswith(COMMITTED_FROM)
    return {
        "Id": image.digest,
        "ParentId": image.source.removeprefix(COMMITTED_FROM) if is_commit else "",
        "RepoTags": [*filter(None, map(tag_of, names))],
        "RepoDigests": [each for each in names if "@" in each],
        "Created": int(image.created_at),
        "Size": image.size_bytes,
        "SharedSize": -1,
        "Labels": image.config.get("Labels") or {},
        "Containers": -1,
    }


class Images:
    """The handlers that read, tag and remove images.

    The store cannot list an image's names without reading all names. So this remembers the names
    that it has seen for each id.
    """

    def __init__(self, client: DSecClient) -> None:
        self._client = client
        self._names = defaultdict[str, set[str]](set)
        self._architecture = ""

    async def architecture(self) -> str:
        self._architecture = self._architecture or await Steps(self._client).architecture()
        return self._architecture

    async def check_platform(self, platform: str) -> None:
        if not platform:
            return
        system, _, rest = platform.lower().partition("/")
        asked = rest.partition("/")[0]
        own = await self.architecture()
        if system != "linux" or _ARCHITECTURES.get(asked, asked) not in ("", own):
            options.refuse(f"the invalid platform {platform!r}, since the node is linux/{own}")

    def remember(self, image: ImageInfo) -> ImageInfo:
        self._names[image.digest].add(image.name)
        if len(self._names) > _MAX_REMEMBERED:
            del self._names[next(iter(self._names))]
        return image

    async def all(self) -> dict[str, list[ImageInfo]]:
        """Return the stored names of each id."""
        by_id = defaultdict[str, list[ImageInfo]](list)
        for image in await self._client.list_images():
            if not image.name.startswith(STEP_PREFIX):
                by_id[image.digest].append(self.remember(image))
        return by_id

    async def _stored(self, name: str) -> ImageInfo | None:
        with contextlib.suppress(NotFound):
            arguments = {"name": name, "with_layers": False}
            details = await self._client._requester.call(operations.INSPECT_IMAGE, arguments)
            return self.remember(details.image)
        return None

    async def find(self, reference: str) -> ImageInfo:
        """Return the image that has this name, this id, or an id that starts with this."""
        by_id = _ID.fullmatch(reference)
        image = None
        if not by_id or (reference == by_id[1] and len(reference) < 64):
            image = await self._stored(reference)
        if image is None and by_id:
            start = f"sha256:{by_id[1]}"
            digests = [start] if len(by_id[1]) == 64 else await self.all()
            matches = [each for each in digests if each.startswith(start)]
            image = await self._stored(matches[0]) if len(matches) == 1 else None
        if image is None:
            raise HttpError(404, f"No such image: {reference}")
        return image

    async def _names_of(self, image: ImageInfo) -> list[str]:
        """Return the remembered names that still stand for an image."""
        names = []
        for name in sorted(self._names[image.digest]):
            stored = await self._stored(name)
            if stored and stored.digest == image.digest:
                names.append(name)
            else:
                self._names[image.digest].discard(name)
        return names

    async def list(self, exchange: Exchange) -> None:
        filters = exchange.filters("reference", "dangling", "label")
        patterns = filters.get("reference") or exchange.texts("filter")
        dangling = {each.lower() in ("true", "1") for each in filters.get("dangling", ())}
        found = []
        for images in (await self.all()).values():
            summary = _summary(images[0], [each.name for each in images])
            tags = summary["RepoTags"]
            if dangling and (not tags) not in dangling:
                continue
            if patterns:
                summary["RepoTags"] = [x for x in tags if any(_matches(y, x) for y in patterns)]
            is_named = summary["RepoTags"] or not patterns
            if is_named and has_labels(summary["Labels"], filters.get("label", ())):
                found.append(summary)
        await exchange.reply(200, sorted(found, key=lambda each: -each["Created"]))

    async def inspect(self, exchange: Exchange, reference: str) -> None:
        image = await self.find(reference)
        summary = _summary(image, await self._names_of(image))
        description = {key: summary[key] for key in ("Id", "RepoTags", "RepoDigests", "Size")} | {
            "Parent": summary["ParentId"],
            "Created": timestamp(image.created_at * 1e9),
            "Config": image.config,
            "Architecture": await self.architecture(),
            "Os": "linux",
            "RootFS": {"Type": "layers", "Layers": []},
        }
        await exchange.reply(200, description)

    async def history(self, exchange: Exchange, reference: str) -> None:
        """Give one step, since the store keeps no history."""
        image = await self.find(reference)
        summary = _summary(image, await self._names_of(image))
        step = {key: summary[key] for key in ("Id", "Created", "Size")}
        step |= {"Tags": summary["RepoTags"], "CreatedBy": image.source, "Comment": ""}
        await exchange.reply(200, [step])

    async def add_name(self, image: ImageInfo, name: str) -> None:
        stored = await self._stored(name)
        if stored is None or stored.digest != image.digest:
            steps = Steps(self._client)
            self.remember(await steps.name_image(name, image.digest, image.config, image.source))

    async def tag(self, exchange: Exchange, reference: str) -> None:
        image = await self.find(reference)
        await self.add_name(image, name_of(exchange.text("repo"), exchange.text("tag")))
        await exchange.reply(201)

    async def remove(self, exchange: Exchange, reference: str) -> None:
        image = await self.find(reference)
        by_id = _ID.fullmatch(reference)
        names = [image.name]
        if by_id and image.digest.startswith(f"sha256:{by_id[1]}"):
            names = [each.name for each in (await self.all()).get(image.digest, ())]
            if not names:
                raise HttpError(404, f"No such image: {reference}")
            if len([*filter(tag_of, names)]) > 1 and not exchange.flag("force"):
                raise HttpError(409, f"the image {reference} has several tags (must be forced)")
        elif not any(tag_of(each) for each in await self._names_of(image) if each != image.name):
            names = await self._names_of(image)  # Only the names that stand for no tag are left.
        for name in names:
            await self._client.remove_image(name)
        done = [{"Untagged": tag} for tag in map(tag_of, names) if tag]
        if not await self._names_of(image):
            done.append({"Deleted": image.digest})
        await exchange.reply(200, done)
