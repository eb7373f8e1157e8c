"""Reads a local image or layer with the caller's own rights, and streams it to the node."""

import contextlib
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

from libdsec import wire
from libdsec._directory_tar import directory_tar
from libdsec._exchange import ProgressHandler
from libdsec._programs import run_program
from libdsec._requester import Requester
from libdsec.errors import InvalidArgument, NotFound
from libdsec.image_directory import (
    ImageFiles,
    directory_size,
    read_image_directory,
    skopeo_complaint,
    skopeo_copy,
)
from libdsec.protocol import operations
from libdsec.protocol.entry import Operation
from libdsec.results import ImageInfo, Progress

_ARCHIVE_TRANSPORTS = ("docker-archive", "oci", "oci-archive")
_TRANSPORTS = (*_ARCHIVE_TRANSPORTS, "docker-daemon")


async def upload_image(
    requester: Requester, source: str, name: str, on_progress: ProgressHandler
) -> ImageInfo:
    transport, colon, rest = source.partition(":")
    if not colon or transport not in _TRANSPORTS:
        if not Path(source).is_file():
            raise NotFound(
                f"{source!r} is not a file. A source is a root tarball, docker://REFERENCE, "
                "docker-archive:FILE, docker-daemon:NAME:TAG or oci:DIRECTORY:TAG"
            )
        return await send_image(
            requester, ImageFiles(None, [Path(source)]), source, name, on_progress
        )
    if transport in _ARCHIVE_TRANSPORTS and not Path(rest.partition(":")[0]).exists():
        raise NotFound(f"cannot read {source}: there is no {rest.partition(':')[0]!r}")
    with tempfile.TemporaryDirectory(prefix="dsec-import-") as scratch:
        directory = Path(scratch, "image")
        await _copy(requester, source, directory, on_progress)
        return await send_image(
            requester, read_image_directory(directory), source, name, on_progress
        )


async def _copy(
    requester: Requester, source: str, directory: Path, on_progress: ProgressHandler
) -> None:
    log = directory.with_name("log")

    def report_size() -> None:
        on_progress(Progress("reading", directory_size(directory)))

    if await run_program(requester, skopeo_copy(source, directory), log, report_size) != 0:
        raise InvalidArgument(f"cannot read {source}: {skopeo_complaint(log.read_bytes())}")


def _pieces(paths: list[Path]) -> Generator[bytes, None, None]:
    for path in paths:
        with path.open("rb") as file:
            while piece := file.read(wire.CHUNK_BYTES):
                yield piece


async def _stream(
    requester: Requester,
    operation: Operation[Any, ImageInfo],
    arguments: dict[str, Any],
    pieces: Generator[bytes, None, None],
    on_progress: ProgressHandler,
) -> ImageInfo:
    async def next_piece() -> bytes:
        return await requester.transport.blocking(lambda: next(pieces, b""))

    arguments["source"] = arguments["source"].encode(errors="replace").decode()
    with contextlib.closing(pieces):
        return await requester.call(
            operation, arguments, source=next_piece, on_progress=on_progress
        )


async def send_image(
    requester: Requester, image: ImageFiles, source: str, name: str, on_progress: ProgressHandler
) -> ImageInfo:
    sizes = [layer.stat().st_size for layer in image.layers]
    arguments = {"name": name, "source": source, "config": image.config, "sizes": sizes}
    return await _stream(
        requester, operations.UPLOAD_IMAGE, arguments, _pieces(image.layers), on_progress
    )


async def upload_layer(
    requester: Requester, arguments: dict[str, Any], on_progress: ProgressHandler
) -> ImageInfo:
    source = Path(arguments["source"])
    if not arguments["source"] or not (source.is_dir() or source.is_file()):
        raise NotFound(f"{arguments['source']!r} is not a directory or a tarball")
    pieces = directory_tar(str(source)) if source.is_dir() else _pieces([source])
    return await _stream(requester, operations.UPLOAD_LAYER, arguments, pieces, on_progress)
