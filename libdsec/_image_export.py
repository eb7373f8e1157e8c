"""Writes a stored image in the forms that Docker and registries take."""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

from libdsec import wire
from libdsec._exchange import ProgressHandler
from libdsec._programs import run_program
from libdsec._requester import Requester
from libdsec.errors import InvalidArgument, Unavailable
from libdsec.image_directory import skopeo, skopeo_complaint
from libdsec.protocol import operations
from libdsec.registry_errors import is_away, is_busy
from libdsec.results import Progress

_TRANSPORTS = ("oci:", "oci-archive:", "docker-archive:", "docker://")
_MEDIA_TYPE = "application/vnd.oci.image.{}"


def _add_blob(layout: Path, file: Path, kind: str) -> dict[str, object]:
    """Move a file into an OCI layout, and return its descriptor."""
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    size = file.stat().st_size
    file.rename(layout / "blobs/sha256" / digest)
    return {"mediaType": _MEDIA_TYPE.format(kind), "digest": f"sha256:{digest}", "size": size}


def _finish_layout(layout: Path, archive: Path, description: dict[str, Any]) -> None:
    """Make an OCI layout of one archive, and of a configuration that lacks only its digest."""

    def add_document(document: object, kind: str) -> dict[str, object]:
        (layout / "document").write_text(json.dumps(document))
        return _add_blob(layout, layout / "document", kind)

    (layout / "blobs/sha256").mkdir(parents=True)
    layer = _add_blob(layout, archive, "layer.v1.tar")
    root = {"type": "layers", "diff_ids": [layer["digest"]]}
    config = add_document(description | {"rootfs": root}, "config.v1+json")
    manifest = {
        "schemaVersion": 2,
        "mediaType": _MEDIA_TYPE.format("manifest.v1+json"),
        "config": config,
        "layers": [layer],
    }
    index = {"schemaVersion": 2, "manifests": [add_document(manifest, "manifest.v1+json")]}
    (layout / "index.json").write_text(json.dumps(index))
    (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')


async def export_image(
    requester: Requester, name: str, destination: str, on_progress: ProgressHandler
) -> None:
    if not destination.startswith(_TRANSPORTS):
        raise InvalidArgument(f"a destination starts with one of {', '.join(_TRANSPORTS)}")
    blocking = requester.transport.blocking
    image = (await requester.call(operations.INSPECT_IMAGE, {"name": name})).image
    architecture = await requester.call(operations.ARCHITECTURE, {})
    description = {"architecture": architecture, "os": "linux", "config": image.config}
    with tempfile.TemporaryDirectory(prefix="dsec-export-") as directory:
        scratch = Path(directory)
        program = skopeo(scratch)
        with (scratch / "root.tar").open("wb") as archive:

            async def sink(stream: int, data: wire.Buffer) -> None:
                await blocking(lambda: archive.write(data))
                on_progress(Progress("reading", archive.tell()))

            arguments = {"name": image.digest, "pattern": b"/"}
            await requester.call(operations.READ_IMAGE, arguments, sink=sink)
        layout = scratch / "layout"
        await blocking(lambda: _finish_layout(layout, scratch / "root.tar", description))
        command = [*program, "copy", "--quiet", "--", f"oci:{layout}", destination]
        log = scratch / "log"
        if await run_program(requester, command, log, lambda: on_progress(Progress("writing"))):
            complaint = skopeo_complaint(log.read_bytes())
            kind = Unavailable if is_busy(complaint) or is_away(complaint) else InvalidArgument
            raise kind(f"cannot write {destination}: {complaint}")
