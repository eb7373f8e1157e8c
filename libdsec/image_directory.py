"""Running skopeo, and reading the directory that `skopeo copy SOURCE dir:DIRECTORY` leaves."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from libdsec.errors import InvalidArgument, Unsupported

DOCKER_HUB = "docker.io"
MAX_CONFIG_BYTES = 2 << 20
_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")


@dataclass(frozen=True)
class ImageFiles:
    """The local files that an image is imported from."""

    config: bytes | None
    """The OCI image configuration. A root tarball has none."""
    layers: list[Path]
    """Tar archives, lowest first, compressed or not."""


def skopeo_copy(source: str, directory: Path, *options: str) -> list[str]:
    program = shutil.which("skopeo")
    if program is None:
        raise Unsupported(f"reading {source} needs skopeo: install the `skopeo` package")
    scratch = ["--tmpdir", str(directory.parent)]
    return [program, *scratch, "copy", "--quiet", *options, "--", source, f"dir:{directory}"]


def skopeo_complaint(stderr: bytes) -> str:
    """Return the message in skopeo's last log line."""
    lines = stderr.decode(errors="replace").strip().splitlines() or ["skopeo gave no reason"]
    found = re.search(r'msg="(.*)"', lines[-1])
    return (found[1].replace('\\"', '"') if found else lines[-1])[:2000]


def directory_size(directory: Path) -> int:
    """Return the size of a directory that skopeo is still filling."""
    try:
        return sum(entry.stat().st_size for entry in directory.iterdir())
    except FileNotFoundError:
        return 0


def read_image_directory(directory: Path) -> ImageFiles:
    def blob(descriptor: Any) -> Path:
        found = _DIGEST.fullmatch(descriptor["digest"])
        if found is None or not (directory / found[1]).is_file():
            raise InvalidArgument(f"the image lacks the blob {descriptor['digest']!r}")
        return directory / found[1]

    try:
        manifest = json.loads((directory / "manifest.json").read_bytes())
        config = blob(manifest["config"])
        layers = [blob(layer) for layer in manifest["layers"] or []]
    except (ValueError, KeyError, TypeError):
        raise InvalidArgument("the manifest is not an OCI or Docker schema 2 image's") from None
    if config.stat().st_size > MAX_CONFIG_BYTES:
        raise InvalidArgument(f"the image's configuration is over {MAX_CONFIG_BYTES} bytes")
    return ImageFiles(config.read_bytes(), layers)
