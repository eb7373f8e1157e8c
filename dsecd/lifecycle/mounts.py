"""Checks the run argument `mounts`, and turns it into the mounts of a container's plan."""

import itertools
import posixpath
import stat
from collections.abc import Iterable, Sequence
from typing import Any

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.host import volumes
from dsec.dsecd.host.host import Host
from dsec.isolation.backend import Guards, Mount
from dsec.lazyfs.layer_view import OWN_MOUNT_POINTS, LayerView, ancestors_of, is_within
from libdsec import checks
from libdsec.errors import InvalidArgument, Unavailable
from libdsec.results import SandboxInfo

MAX_MOUNTS = 64
_MAX_TARGET_BYTES = 1024
_KEYS = {
    "tmpfs": {"size_mb", "mode", "uid", "gid", "noexec"},
    "volume": {"name"},
    "own": set(),
}
_MAX_OWNER_ID = 65535


def _checked_mount(given: object, group: str | None) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InvalidArgument("each of mounts must be a map")
    mount = {key: value for key, value in given.items() if value is not None}
    kind = checks.choice("a mount's type", mount.get("type"), _KEYS)
    if unknown := mount.keys() - {"type", "target", "read_only", *_KEYS[kind]}:
        raise InvalidArgument(f"a mount of the type {kind} has no {min(map(str, unknown))[:64]!r}")
    target = checks.text("a mount's target", mount.get("target"), _MAX_TARGET_BYTES)
    if not posixpath.isabs(target):
        raise InvalidArgument(f"the mount's target {target!r} does not start with /")
    for key in {"read_only", "noexec"} & mount.keys():
        checks.flag(f"a mount's {key}", mount[key])
    ranges = {"size_mb": (1, 1 << 30), "mode": (0, 0o7777)}
    for key in {"size_mb", "mode", "uid", "gid"} & mount.keys():
        least, most = ranges.get(key, (0, _MAX_OWNER_ID))
        mount[key] = checks.integer(f"a mount's {key}", mount[key], least, most)
    if kind == "volume":
        checks.text("a volume's name", mount.get("name"), 256)
        if group is None:
            raise InvalidArgument("a volume needs a group, whose sandboxes share it")
    return mount


def checked(value: object, group: str | None) -> list[dict[str, Any]]:
    """Check the argument `mounts` of a sandbox that is in that group."""
    return [_checked_mount(each, group) for each in checks.items("mounts", value, MAX_MOUNTS)]


def _overlap(one: str, other: str) -> bool:
    return is_within(one, [other]) or is_within(other, [one])


def _mount(view: LayerView, info: SandboxInfo, given: dict[str, Any]) -> Mount:
    kind, target = given["type"], given["target"]
    real = view.resolve(target)
    if not real or any(_overlap(real, each) for each in OWN_MOUNT_POINTS):
        raise InvalidArgument(f"nothing can be mounted at {target!r}")
    found = view.find(real)
    if kind == "own" and found is None:
        raise InvalidArgument(f"mounts has {target!r}, which the image and its layers lack")
    for path in ancestors_of(real) if kind == "own" else (*ancestors_of(real), real):
        if (entry := view.find(path)) and not stat.S_ISDIR(entry.info.st_mode):
            raise InvalidArgument(f"nothing can be mounted at {target!r}, since {path!r} is a file")
    # As under Docker, a tmpfs has the mode of the directory that it covers.
    usual_mode = stat.S_IMODE(found.info.st_mode) if found else 0o1777
    return Mount(
        kind=kind,
        target=real,
        is_read_only=given.get("read_only", False),
        volume=volumes.directory_name(info, given["name"]) if kind == "volume" else "",
        size_bytes=given.get("size_mb", info.memory_limit_mb) << 20,
        mode=given.get("mode", usual_mode),
        owner=(given.get("uid", 0), given.get("gid", 0)),
        is_noexec=given.get("noexec", False),
    )


def _resolve(directories: Sequence[str], info: SandboxInfo, guards: Guards) -> list[Mount]:
    view = LayerView(directories)
    found = sorted((_mount(view, info, each) for each in info.mounts), key=lambda x: x.target)
    for one, other in itertools.pairwise(found):
        if one.target == other.target:
            raise InvalidArgument(f"mounts has {one.target!r} twice")
    for mount, path in itertools.product(found, itertools.chain(guards.protected, guards.hidden)):
        if _overlap(mount.target, path):
            raise InvalidArgument(f"the mount at {mount.target!r} overlaps the guarded {path!r}")
    for mount in found:
        if mount.target in guards.pinned:
            raise InvalidArgument(f"the mount at {mount.target!r} is on the way to a guarded path")
    return found


async def _resolved(directories: Sequence[str], info: SandboxInfo, guards: Guards) -> list[Mount]:
    try:
        return await run_blocking(_resolve, directories, info, guards)
    except OSError as error:
        raise Unavailable(f"cannot read the layers' directories: {error}") from None


async def prepare(
    host: Host, directories: Sequence[str], info: SandboxInfo, guards: Guards
) -> tuple[Mount, ...]:
    """Return a sandbox's mounts, outer ones first, and make its volumes, which must be held."""
    if not info.mounts:
        return ()
    found = await _resolved(directories, info, guards)
    targets = {each.target for each in found}
    for each in found:
        if each.volume:
            spare_bytes = host.disk.spare_bytes()
            await host.volumes.prepare(each.volume, directories, each.target, targets, spare_bytes)
    return tuple(found)


async def refuse_to_grade(
    directories: Sequence[str], info: SandboxInfo, paths: Iterable[str]
) -> None:
    """Refuse a grader that is to have files which are in a mount, and so not on the disk."""
    if not info.mounts:
        return
    found = await _resolved(directories, info, Guards())
    for path in paths:
        real = await run_blocking(LayerView(directories).resolve, path)
        for mount in found:
            is_in_tmpfs = mount.kind == "tmpfs" and is_within(real, [mount.target])
            if is_in_tmpfs or (mount.volume and _overlap(real, mount.target)):
                raise InvalidArgument(
                    f"paths has {path!r}, and a grader cannot have the mount at {mount.target!r}"
                )
