"""A compose service's volumes: what they ask for, and the layers that give it to a sandbox."""

import collections
import dataclasses
import functools
import itertools
import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from libdsec import docker_options, rooted_paths
from libdsec.adapters._compose_files import is_on, listed, refuse_unknown_keys
from libdsec.adapters._compose_includes import long_form, type_of
from libdsec.args import Mount
from libdsec.building import trees
from libdsec.building.context import Context
from libdsec.building.ignore import Ignore
from libdsec.building.mounts import placed_over
from libdsec.building.steps import Steps, key_of
from libdsec.errors import NotFound, Unsupported
from libdsec.image_directory import STEP_PREFIX

# These are hints for SELinux and for macOS, and change nothing that a program sees.
_OPTIONS_WITHOUT_EFFECT = {"rw", "z", "Z", "cached", "delegated", "consistent", "rprivate"}
_KEYS = {
    "type",
    "source",
    "target",
    "read_only",
    "bind",
    "consistency",
    "options",
    "volume",
    "tmpfs",
}
_NOT_ON_DISK = ("/", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf")


@dataclass(frozen=True)
class Volume:
    """One of a service's volumes. With neither a `name` nor a `path`, it is anonymous."""

    target: str
    is_read_only: bool
    name: str = ""
    path: Path | None = None
    """The real path of the file or the directory that is bound."""
    tmpfs: Mount | None = None
    is_shared: bool = False

    @property
    def is_mounted(self) -> bool:
        """Whether it is a file system of its own. Any other volume is on its service's disk."""
        return self.is_shared or self.tmpfs is not None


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


def _number(given: object) -> int:
    text = str(given)
    return int(text, 8 if text.startswith("0") else 10)


def _tmpfs(given: str) -> Volume:
    target, _, options = given.partition(":")
    mount = docker_options.tmpfs(posixpath.normpath(target), options)
    return Volume(mount["target"], mount.get("read_only", False), tmpfs=mount)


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
    if kind == "tmpfs":
        settings = given.get("tmpfs") or {}
        refuse_unknown_keys("a volume's `tmpfs`", settings, ("size", "mode"))
        words = [f"size={settings['size']}"] if settings.get("size") else []
        if settings.get("mode") is not None:  # It is a number, as YAML writes those.
            words.append(f"mode={_number(settings['mode']):o}")
        return dataclasses.replace(volume, tmpfs=docker_options.tmpfs(target, ",".join(words)))
    if kind != "volume":
        raise Unsupported(f"DSec cannot honour a volume of the type `{kind}`")
    name = given.get("source") or ""
    definition = defined.get(name) or {}
    refuse_unknown_keys(f"the volume {name!r}", definition, ("name", "labels", "driver"))
    if definition.get("driver") not in (None, "local"):
        raise Unsupported(f"DSec cannot honour the driver of the volume {name!r}")
    return dataclasses.replace(volume, name=definition.get("name") or name)


def volumes_of(
    service: Mapping[str, Any],
    defined: Mapping[str, Any],
    directories: Sequence[Path],
    spared: Collection[str],
) -> list[Volume]:
    """Return a service's volumes, outer ones first, except those at the paths in `spared`.

    `defined` is the document's own `volumes`. A relative path starts from the first of
    `directories`, and any path must lead into one of them.
    """
    given = service.get("volumes") or ()
    by_target = {posixpath.normpath(each["target"]): each for each in map(long_form, given)}
    targets = sorted(by_target.keys() - {*map(posixpath.normpath, spared)})
    volumes = {each: _volume(by_target[each], defined, directories) for each in targets}
    volumes |= {each.target: each for each in map(_tmpfs, listed(service.get("tmpfs")))}
    return sorted(volumes.values(), key=lambda each: each.target)


def with_sharing(volumes: Mapping[str, list[Volume]]) -> dict[str, list[Volume]]:
    """Return each service's volumes, with those marked that are mounted more than once."""
    every = [volume for each in volumes.values() for volume in each]
    for one, other in itertools.permutations(every, 2):
        is_written = not (one.is_read_only and other.is_read_only)
        if is_written and one.path and other.path and one.path.is_relative_to(other.path):
            raise Unsupported(f"DSec cannot share {str(one.path)!r} unless it is read-only")
    uses = collections.Counter(each.name for each in every if each.name)
    return {
        service: [dataclasses.replace(each, is_shared=uses[each.name] > 1) for each in own]
        for service, own in volumes.items()
    }


def _is_inside(inner: Volume, outer: Volume) -> bool:
    return inner is not outer and Path(inner.target).is_relative_to(outer.target)


def refuse_nesting(volumes: Sequence[Volume]) -> None:
    """Refuse those of one service's volumes that another would make read-only, or hide."""
    for outer, inner in itertools.combinations(volumes, 2):
        if not _is_inside(inner, outer) or outer.is_mounted:
            continue
        if outer.is_read_only and (inner.is_mounted or not inner.is_read_only):
            raise Unsupported(f"DSec cannot let {inner.target} be written within {outer.target}")
        if outer.path and not (inner.path or inner.is_mounted):
            raise Unsupported(f"DSec cannot put the volume {inner.target} within a bind mount")


async def with_real_targets(steps: Steps, image: str, volumes: list[Volume]) -> list[Volume]:
    """Follow the image's links in each target, by which one volume may lie within a mount."""
    if len(volumes) < 2 or not any(each.is_mounted for each in volumes):
        return volumes
    digest = (await steps.base(image)).digest
    real = []
    for each in volumes:
        path = (await steps.locate(digest, each.target))["path"].decode(errors="surrogateescape")
        real.append(dataclasses.replace(each, target=path or "/"))
    real.sort(key=lambda each: each.target)
    refuse_nesting(real)
    return real


def run_args_for(volumes: Sequence[Volume]) -> tuple[list[Mount], list[str]]:
    """Return the `mounts` and the `protected_paths` that give a service its volumes."""
    mounts: list[Mount] = []
    protected = []
    for each in volumes:
        mount = Mount(type="own", target=each.target, read_only=each.is_read_only)
        if each.tmpfs:
            mounts.append(each.tmpfs | mount | {"type": "tmpfs"})
        elif each.is_shared:
            mounts.append(mount | {"type": "volume", "name": each.name})
        elif _is_covered(each, volumes):
            mounts.append(mount)
        elif each.is_read_only:
            protected.append(each.target)
    return mounts, protected


def _is_covered(volume: Volume, volumes: Sequence[Volume]) -> bool:
    return any(outer.is_mounted and _is_inside(volume, outer) for outer in volumes)


async def layers_for(steps: Steps, image: str, volumes: Sequence[Volume]) -> list[str]:
    """Store the layers that have the bound files, and the directories that must be there."""
    on_disk = [each for each in volumes if not each.is_mounted]
    wanted = [x for x in on_disk if x.path or x.is_read_only or _is_covered(x, volumes)]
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
