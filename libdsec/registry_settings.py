"""Composes the registries.conf with which skopeo finds an image."""

import contextlib
import json
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from libdsec.errors import InvalidArgument
from libdsec.image_directory import DOCKER_HUB

DOCKER_SETTINGS = Path("/etc/docker/daemon.json")


def _dockers_mirrors() -> list[str]:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(DOCKER_SETTINGS.read_text()).get("registry-mirrors") or []
    return []


def registry_settings(mirrors: Sequence[str] | None = None) -> str:
    """Return the host's registries.conf, with Docker's short names and mirrors as defaults.

    `mirrors` are the URLs of Docker Hub's mirrors, in place of those that Docker has.
    """
    places = [Path.home() / ".config/containers", Path("/etc/containers")]
    named = [os.environ.get(f"{prefix}REGISTRIES_CONF") for prefix in ("CONTAINERS_", "")]
    paths = [*map(Path, filter(None, named)), *(each / "registries.conf" for each in places)]
    path = next(filter(os.path.isfile, paths), None)
    try:
        text = path.read_text() if path else ""
        own = tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"cannot read {path}: {error}") from None
    if "registries" in own:  # the old format, which takes no additions
        return text
    if "unqualified-search-registries" not in own:
        text = f'unqualified-search-registries = ["{DOCKER_HUB}"]\n{text}'
    if DOCKER_HUB in (x.get("prefix", x.get("location")) for x in own.get("registry", ())):
        return text
    if mirrors is None:
        mirrors = _dockers_mirrors()
    if mirrors:
        text += f'\n[[registry]]\nlocation = "{DOCKER_HUB}"\n'
    for url in map(urlsplit, mirrors):
        text += f"[[registry.mirror]]\nlocation = {json.dumps(url.netloc + url.path.rstrip('/'))}\n"
        if url.scheme == "http":
            text += "insecure = true\n"
    return text
