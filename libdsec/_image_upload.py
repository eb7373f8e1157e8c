"""Reads a local image or layer with the caller's own rights, and streams it to the node."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

from libdsec import wire
from libdsec._directory_tar import directory_tar
from libdsec._exchange import ProgressHandler
from libdsec._programs import run_program
from libdsec._requester import Requester
from libdsec.errors import InvalidArgument, NotFound, Unsupported
from libdsec.image_directory import (
    MAX_CONFIG_BYTES,
    ImageFiles,
    copy_arguments,
    directory_size,
    leave_out,
    read_layout,
    skopeo,
    skopeo_complaint,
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
        reader = _Reader(requester, source, Path(scratch), on_progress)
        if transport == "docker-daemon":
            await reader.save_from_docker(rest)
        count = await _stored_archives(requester, await reader.inspect("--config", "--raw"))
        try:
            return await send_image(requester, await reader.copy(count), source, name, on_progress)
        except NotFound:
            if not count:
                raise
        # The store has lost the lower archives since it was asked.
        return await send_image(requester, await reader.copy(0), source, name, on_progress)


async def _stored_archives(requester: Requester, config: bytes) -> int:
    """Return how many of the lowest archives of the image with this configuration are stored."""
    if len(config) > MAX_CONFIG_BYTES:
        return 0  # The import will say so.
    try:
        return await requester.call(operations.STORED_ARCHIVES, {"config": config})
    except Unsupported:  # The node has not been upgraded yet, and takes all the archives.
        return 0


class _Reader:
    """Reads one local image with skopeo, into the directory `scratch`."""

    def __init__(
        self, requester: Requester, source: str, scratch: Path, on_progress: ProgressHandler
    ) -> None:
        self._requester = requester
        self._given = source
        self._source = source
        self._scratch = scratch
        self._on_progress = on_progress

    async def _run(self, command: list[str]) -> bytes:
        """Run a program, and return its standard output."""
        log = self._scratch / "log"
        output = self._scratch / "output"

        def report_size() -> None:
            self._on_progress(Progress("reading", directory_size(self._scratch)))

        if await run_program(self._requester, command, log, report_size, output=output) != 0:
            complaint = skopeo_complaint(log.read_bytes())
            raise InvalidArgument(f"cannot read {self._given}: {complaint}")
        return output.read_bytes()

    async def save_from_docker(self, reference: str) -> None:
        """Have Docker's own client export the image. Most skopeos are too old for its daemon."""
        program = shutil.which("docker")
        if program is None:
            raise Unsupported(f"reading {self._given} needs the `docker` command")
        saved = self._scratch / "saved.tar"
        await self._run([program, "image", "save", f"--output={saved}", "--", reference])
        self._source = f"docker-archive:{saved}"

    async def inspect(self, *options: str) -> bytes:
        return await self._run([*skopeo(self._scratch), "inspect", *options, "--", self._source])

    async def copy(self, skipped: int) -> ImageFiles:
        """Copy the image, but for its `skipped` lowest archives."""
        layout = self._scratch / f"without-{skipped}"
        if skipped:
            leave_out(layout, json.loads(await self.inspect())["Layers"], skipped)
        await self._run([*skopeo(self._scratch), *copy_arguments(self._source, layout)])
        return read_layout(layout, skipped)


def _pieces(paths: list[Path]) -> Generator[bytes, None, None]:
    for path in paths:
        with path.open("rb") as file:
            while piece := file.read(wire.CHUNK_BYTES):
                yield piece


async def stream_archive(
    requester: Requester,
    operation: Operation[Any, ImageInfo],
    arguments: dict[str, Any],
    pieces: Generator[bytes, None, None],
    on_progress: ProgressHandler,
) -> ImageInfo:
    """Make a request whose input is the pieces of an archive."""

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
    arguments: dict[str, Any] = {
        "name": name,
        "source": source,
        "config": image.config,
        "sizes": sizes,
    }
    if image.skipped:
        arguments["skipped"] = image.skipped
    return await stream_archive(
        requester, operations.UPLOAD_IMAGE, arguments, _pieces(image.layers), on_progress
    )


async def upload_layer(
    requester: Requester, arguments: dict[str, Any], on_progress: ProgressHandler
) -> ImageInfo:
    source = Path(arguments["source"])
    if not arguments["source"] or not (source.is_dir() or source.is_file()):
        raise NotFound(f"{arguments['source']!r} is not a directory or a tarball")
    pieces = directory_tar(str(source)) if source.is_dir() else _pieces([source])
    return await stream_archive(requester, operations.UPLOAD_LAYER, arguments, pieces, on_progress)
