"""Turns an image's archives into layers, in a process of its own."""

import functools
import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.oom_score import without_oom_protection
from dsec.dsecd.common.single_flight import Report
from dsec.lazyfs.store.index import Index
from libdsec import wire
from libdsec.errors import InvalidArgument, Unavailable, Unsupported
from libdsec.image_folder import ImageFiles
from libdsec.results import Progress

MAX_LAYERS = 512
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True)
class Placement:
    """For a layer, as against an image."""

    at: str
    owner: tuple[int, int] | None
    mtime: int | None


def parse_config(image: ImageFiles) -> tuple[dict[str, Any], list[str | None]]:
    """The settings that a sandbox starts from, and the digest of each uncompressed archive."""
    if len(image.layers) > MAX_LAYERS:
        raise InvalidArgument(f"the image has over {MAX_LAYERS} layers")
    if image.config is None:
        return {}, [None] * len(image.layers)
    try:
        document = json.loads(image.config)
        config = document.get("config") or {}
        diff_ids = document["rootfs"]["diff_ids"] or []
        texts = [
            *(config.get("Env") or []),
            config.get("User") or "",
            config.get("WorkingDir") or "",
        ]
        if not isinstance(config.get("Env") or [], list) or "\0" in "".join([*texts, *diff_ids]):
            raise ValueError("Env is not a list, or a value holds a NUL")
        wire.check(wire.encode(wire.REPLY, 0, [[config]]))  # listings have to carry it
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        wire.ProtocolError,
    ) as error:
        raise InvalidArgument(f"the image's configuration is malformed: {error!r}") from None
    if len(diff_ids) != len(image.layers):
        raise InvalidArgument("the image's configuration and manifest list different layers")
    if document.get("os", "linux") not in ("linux", ""):
        raise Unsupported(f"the image is for {document['os']!r}, not Linux")
    ours = _ARCHITECTURES.get(platform.machine(), platform.machine())
    if document.get("architecture", ours) not in (ours, ""):
        raise Unsupported(f"the image is for {document['architecture']!r}, and the node is {ours}")
    return config, diff_ids


async def build_layers(
    archives: list[Path],
    diff_ids: list[str | None],
    placement: Placement | None,
    folder: Path,
    limits: dict[str, int],
    report: Report,
) -> list[Index]:
    """Their chunks are left in `folder`, in the file `chunks`."""
    folder.mkdir()
    totals = {"unpacking": sum(archive.stat().st_size for archive in archives)}
    job = {
        "archives": [str(archive) for archive in archives],
        "diff_ids": diff_ids,
        "folder": str(folder),
        "at": placement and placement.at,
        "owner": placement and placement.owner,
        "mtime": placement and placement.mtime,
        **limits,
    }
    run = functools.partial(
        trio.run_process,
        without_oom_protection(
            [sys.executable, "-P", "-X", "utf8", "-m", "dsec.lazyfs.building.worker"]
        ),
        stdin=json.dumps(job).encode(),
        stdout=subprocess.PIPE,
        env={name: value for name, value in os.environ.items() if not name.startswith("AWS_")},
        check=False,
    )
    message: dict[str, Any] = {}
    async with trio.open_nursery() as nursery:
        worker = await nursery.start(run)
        assert isinstance(worker, trio.Process)
        assert worker.stdout is not None
        rest = b""
        async with worker.stdout:
            async for data in worker.stdout:
                *lines, rest = (rest + data).split(b"\n")
                for message in map(json.loads, lines):
                    if stage := message.get("stage"):
                        report(Progress(stage, message["done"], totals.get(stage)))
    if "invalid" in message:
        raise InvalidArgument(message["invalid"])
    if worker.returncode != 0:
        cause = message.get("failed", f"its helper exited with {worker.returncode}")
        raise Unavailable(f"the node could not unpack it: {cause}")

    def read(number: int) -> Index:
        return Index.decode((folder / f"{number}.index").read_bytes(), None)

    return [await run_blocking(read, number) for number in range(message["layers"])]
