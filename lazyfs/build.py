"""Turns an image's archives into layers, in a process of its own."""

import contextlib
import json
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.job_pool import run_job
from dsec.dsecd.common.single_flight import Report
from dsec.lazyfs.building.job import BuildJob, Cut
from dsec.lazyfs.names import is_digest
from dsec.lazyfs.store.index import Index
from libdsec import wire
from libdsec.errors import InvalidArgument, Unsupported
from libdsec.image_directory import MAX_CONFIG_BYTES, ImageFiles
from libdsec.results import Progress

MAX_IMPORTED_LAYERS = 512
"""The most archives that an imported image may have. The import merges small ones."""
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
ARCHITECTURE = _ARCHITECTURES.get(platform.machine(), platform.machine())
"""The node's processor, as images name it."""


@dataclass(frozen=True)
class Placement:
    """Where the files of an imported layer go, and their owner and time. An image has none."""

    at: str
    owner: tuple[int, int] | None
    mtime: int | None


def claimed_digests(config: bytes) -> list[str]:
    """Return the digests that a configuration gives its archives, or none if it is malformed."""
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        return [*map(str, json.loads(config)["rootfs"]["diff_ids"])][:MAX_IMPORTED_LAYERS]
    return []


def checked_settings(config: Any) -> dict[str, Any]:
    """Check the settings that an image's sandboxes start from."""
    try:
        variables = config.get("Env") or []
        texts = [*variables, config.get("User") or "", config.get("WorkingDir") or ""]
        if not isinstance(variables, list) or "\0" in "".join(texts):
            raise ValueError("Env is not a list, or a value holds a NUL")
        if len(json.dumps(config, ensure_ascii=False)) > MAX_CONFIG_BYTES:
            raise ValueError(f"it is over {MAX_CONFIG_BYTES} bytes")
        wire.check(wire.encode(wire.REPLY, 0, [[config]]))  # listings have to carry it
    except (ValueError, TypeError, AttributeError, RecursionError, wire.ProtocolError) as error:
        raise InvalidArgument(f"the image's configuration is malformed: {error!r}") from None
    return dict(config)


def parse_config(image: ImageFiles) -> tuple[dict[str, Any], list[str | None]]:
    """Return the settings that sandboxes start from, and each uncompressed archive's digest."""
    count = image.skipped + len(image.layers)
    if count > MAX_IMPORTED_LAYERS:
        raise InvalidArgument(f"the image has over {MAX_IMPORTED_LAYERS} layers")
    if image.config is None:
        return {}, [None] * count
    try:
        document = json.loads(image.config)
        config = document.get("config") or {}
        diff_ids = document["rootfs"]["diff_ids"] or []
        if "\0" in "".join(diff_ids):
            raise ValueError("a digest holds a NUL")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidArgument(f"the image's configuration is malformed: {error!r}") from None
    if not all(map(is_digest, diff_ids)):
        raise InvalidArgument("the image's configuration gives a layer no SHA-256 digest")
    if len(diff_ids) != count:
        raise InvalidArgument("the image's configuration and manifest list different layers")
    if document.get("os", "linux") not in ("linux", ""):
        raise Unsupported(f"the image is for {document['os']!r}, not Linux")
    ours = ARCHITECTURE
    if document.get("architecture", ours) not in (ours, ""):
        raise Unsupported(f"the image is for {document['architecture']!r}, and the node is {ours}")
    return checked_settings(config), diff_ids


async def build_layers(job: BuildJob, report: Report) -> tuple[list[Index], list[Cut]]:
    """Build the new layers, and return their indexes and the cut after each."""
    job.directory.mkdir()
    totals = {"unpacking": sum(archive.stat().st_size for archive in job.archives)}

    def report_with_total(progress: Progress) -> None:
        report(Progress(progress.stage, progress.done, totals.get(progress.stage)))

    cuts = await run_job(
        "the import's helper", "dsec.lazyfs.building.worker", job, report_with_total
    )
    return await read_indexes(job.directory, len(cuts)), [Cut(*cut) for cut in cuts]


async def read_indexes(directory: Path, count: int) -> list[Index]:
    """Read the indexes that the import builder or a snapshot worker has left in `directory`."""

    def read(number: int) -> Index:
        return Index.decode((directory / f"{number}.index").read_bytes(), None)

    return [await run_blocking(read, number) for number in range(count)]
