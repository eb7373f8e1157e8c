"""A compose service's volumes: what they ask for, and the layers that give it to a sandbox."""

import dataclasses
import functools
import itertools
import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from libdsec import rooted_paths
from libdsec.adapters._compose_files import is_on, refuse_unknown_keys
from libdsec.adapters._compose_includes import long_form, type_of
from libdsec.building import trees
from libdsec.building.context import Context
from libdsec.building.ignore import Ignore
from libdsec.building.mounts import placed_over
from libdsec.building.steps import Steps, key_of
from libdsec.errors import NotFound, Unsupported
from libdsec.image_directory import STEP_PREFIX

# These are hints for SELinux and for macOS, and change nothing that a program sees.
_OPTIONS_WITHOUT_EFFECT = {"rw", "z", "Z", "cached", "delegated", "consistent", "rprivate"}
_KEYS = {"type", "source", "target", "read_only", "bind", "consistency", "options", "volume"}
_NOT_ON_DISK = ("/", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf")


@dataclass(frozen=True)
class Volume:
    """One of a service's volumes. With neither a `name` nor a `path`, it is anonymous."""

    target: str
    is_read_only: bool
    name: str = ""
    path: Path | None = None
    """The real path of the file or the directory that is bound."""


def _bound_path(given: Mapping[str, Any], directories: Sequence[Path]) -> Path:
    options = given.get("bind") or {}
    refuse_unknown_keys("a volume's `bind`", options, ("create_host_path", "selinux"))
    source = given["source"]
    path = (directories[0] / source).resolve()
    if source.startswith("~") or not any(path.is_relative_to(x.resolve()) for x in directories):
        raise Unsupported(f"DSec cannot mount the host's {source!r}, which is outside the task")
    if not (path.exists() or is_on(options.get("create_host_path"))):
        raise NotFound(f"there is no {source!r} to mount")
    return path


def _volume(
    given: Mapping[str, Any], defined: Mapping[str, Any], directories: Sequence[Path]
) -> Volume:
    refuse_unknown_keys("a volume", given, _KEYS)
    refuse_unknown_keys("a volume", given.get("volume") or {}, ("labels",))
    options = {word for each in given.get("options", ()) for word in each.split(",")}
    if unknown := options - {"ro", *_OPTIONS_WITHOUT_EFFECT}:
        raise Unsupported(f"DSec cannot honour `{min(unknown)}` on a volume")
    target = posixpath.normpath("/" + given["target"].lstrip("/"))
    volume = Volume(target, "ro" in options or is_on(given.get("read_only")))
    kind = type_of(given)
    if kind == "bind":
        if target in _NOT_ON_DISK or target.split("/")[1] in ("dev", "proc", "sys"):
            raise Unsupported(f"DSec cannot bind anything at {target}")
        return dataclasses.replace(volume, path=_bound_path(given, directories))
    if kind != "volume":
        raise Unsupported(f"DSec cannot honour a volume of the type `{kind}`")
    name = given.get("source") or ""
    definition = defined.get(name) or {}
    refuse_unknown_keys(f"the volume {name!r}", definition, ("name", "labels", "driver"))
    if definition.get("driver") not in (None, "local"):
        raise Unsupported(f"DSec cannot honour the driver of the volume {name!r}")
    return dataclasses.replace(volume, name=definition.get("name") or name)


def volumes_of(
    given: Sequence[Any],
    defined: Mapping[str, Any],
    directories: Sequence[Path],
    spared: Collection[str],
) -> list[Volume]:
    """Return a service's volumes, outer ones first, except those at the paths in `spared`.

    `defined` is the document's own `volumes`. A relative path starts from the first of
    `directories`, and any path must lead into one of them.
    """
    by_target = {posixpath.normpath(each["target"]): each for each in map(long_form, given)}
    targets = sorted(by_target.keys() - {*map(posixpath.normpath, spared)})
    return [_volume(by_target[each], defined, directories) for each in targets]


def refuse_sharing(volumes: Sequence[Volume]) -> None:
    """Refuse volumes through which one mount should see what is written to another."""
    for one, other in itertools.permutations(volumes, 2):
        if one.name and one.name == other.name:
            raise Unsupported(f"DSec cannot share the volume {one.name!r}")
        is_written = not (one.is_read_only and other.is_read_only)
        if is_written and one.path and other.path and one.path.is_relative_to(other.path):
            raise Unsupported(f"DSec cannot share {str(one.path)!r} unless it is read-only")


def refuse_nesting(volumes: Sequence[Volume]) -> None:
    """Refuse those of one service's volumes that another would make read-only, or hide."""
    for outer, inner in itertools.combinations(volumes, 2):
        is_inside = Path(inner.target).is_relative_to(outer.target)
        if is_inside and outer.is_read_only and not inner.is_read_only:
            raise Unsupported(f"DSec cannot let {inner.target} be written within {outer.target}")
        if is_inside and outer.path and not inner.path:
            raise Unsupported(f"DSec cannot put the volume {inner.target} within a bind mount")


async def layers_for(steps: Steps, image: str, volumes: Sequence[Volume]) -> list[str]:
    """Store the layers that have the bound files, and the read-only directories an image lacks."""
    wanted = [each for each in volumes if each.path or each.is_read_only]
    if not wanted:
        return []
    digest = (await steps.base(image)).digest
    layers = []
    for volume in wanted:
        place = await steps.locate(digest, volume.target)
        found = []
        if path := volume.path:
            context = Context(path.parent, Ignore([]))
            pattern = rooted_paths.escape(path.name)
            found = await steps.transport.blocking(functools.partial(context.trees, pattern))
        elif place["existing"] == place["path"]:
            continue  # As under Docker, a new volume starts with the image's files.
        content = await steps.transport.blocking(functools.partial(trees.digest_of, found))
        target = place["path"].decode(errors="surrogateescape")
        key = key_of("volume", target, content)
        entries = placed_over(target, found[0].entries if found else [trees.directory("")])
        layers.append(await steps.cached(key) or await steps.add_layer(STEP_PREFIX + key, entries))
    return layers
