"""Running skopeo, and reading the directories into which it copies an image."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from libdsec.errors import InvalidArgument, Unsupported

DOCKER_HUB = "docker.io"
STEP_PREFIX = "dsec-step:"
"""The names of builds' cached steps start with this."""
STEP_LABEL = "dsec-step"
"""The sandbox of a build's step has this label, whose value is the step's key."""
MAX_CONFIG_BYTES = 2 << 20
_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")
_BLOBS = "blobs/sha256"


@dataclass(frozen=True)
class ImageFiles:
    """The local files that an image is imported from."""

    config: bytes | None
    """The OCI image configuration. A root tarball has none."""
    layers: list[Path]
    """Tar archives, lowest first, compressed or not."""
    skipped: int = 0
    """How many more archives lie below those. They were left out, since the store has them."""


def skopeo(scratch: Path) -> list[str]:
    """Return the start of a command that runs skopeo, with its temporary files in `scratch`."""
    program = shutil.which("skopeo")
    if program is None:
        raise Unsupported("reading an image needs skopeo: install the `skopeo` package")
    return [program, "--tmpdir", str(scratch)]


def copy_arguments(source: str, layout: Path, *options: str) -> list[str]:
    """Return skopeo's arguments to copy an image, unchanged, into an OCI layout.

    It leaves alone the blobs that are there already, so a second try goes on from the first.
    """
    options = ("--quiet", "--preserve-digests", "--remove-signatures", *options)
    return ["copy", *options, "--", source, f"oci:{layout}"]


def leave_out(layout: Path, digests: Sequence[str], count: int) -> None:
    """Keep skopeo from copying an image's `count` lowest archives.

    An empty file stands in for each. It cannot for one that the image has again further up.
    """
    (layout / _BLOBS).mkdir(parents=True, exist_ok=True)
    for digest in {*digests[:count]} - {*digests[count:]}:
        if found := _DIGEST.fullmatch(digest):
            (layout / _BLOBS / found[1]).touch()


def skopeo_complaint(stderr: bytes) -> str:
    """Return the message in skopeo's last log line."""
    lines = stderr.decode(errors="replace").strip().splitlines() or ["skopeo gave no reason"]
    found = re.search(r'msg="(.*)"', lines[-1])
    return (found[1].replace('\\"', '"') if found else lines[-1])[:2000]


def directory_size(directory: Path) -> int:
    """Return the size of a directory that is still being filled."""
    size = 0
    for parent, _, names in os.walk(directory):  # Unlike rglob, it skips a directory that goes.
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                size += Path(parent, name).stat().st_size
    return size


def _blob(blobs: Path, descriptor: Any) -> Path:
    found = _DIGEST.fullmatch(descriptor["digest"])
    if found is None or not (blobs / found[1]).is_file():
        raise InvalidArgument(f"the image lacks the blob {descriptor['digest']!r}")
    return blobs / found[1]


def _read_manifest(file: Path, blobs: Path, skipped: int) -> ImageFiles:
    try:
        manifest = json.loads(file.read_bytes())
        config = _blob(blobs, manifest["config"])
        layers = [_blob(blobs, layer) for layer in manifest["layers"] or []]
    except (ValueError, KeyError, TypeError):
        raise InvalidArgument("the manifest is not an OCI or Docker schema 2 image's") from None
    if config.stat().st_size > MAX_CONFIG_BYTES:
        raise InvalidArgument(f"the image's configuration is over {MAX_CONFIG_BYTES} bytes")
    return ImageFiles(config.read_bytes(), layers[skipped:], skipped)


def read_layout(layout: Path, skipped: int) -> ImageFiles:
    """Read the OCI layout that skopeo has written, without its `skipped` lowest archives."""
    descriptor = json.loads((layout / "index.json").read_bytes())["manifests"][-1]
    return _read_manifest(_blob(layout / _BLOBS, descriptor), layout / _BLOBS, skipped)
