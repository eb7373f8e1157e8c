"""Finds the daemon's own cgroups on the host, and on v2 enables controllers for children below."""

import contextlib
import errno
import fcntl
import itertools
import os
import re
import shutil
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cgroupspy.controllers import Controller, MemoryController
from cgroupspy.interfaces import BaseFileInterface, DictFile, FlagFile, IntegerFile, ListFile
from cgroupspy.nodes import Node

from dsec.dsecd._native import remove_tree
from libdsec.errors import Unsupported

CONTROLLERS = ("memory", "pids", "cpu")
UNIFIED = "unified"
RUN_PREFIX = "dsec-run-"
"""The name of the cgroup that bounds a whole test or benchmark run starts with this."""
_LEAF = "dsec-host"
_ENABLED_BY_US = "trusted.dsec.enabled."
_IN_SCOPE = "DSEC_IN_SYSTEMD_SCOPE"
_LIMIT_PROPERTIES = {
    "memory.max": "MemoryMax",
    "memory.high": "MemoryHigh",
    "memory.swap.max": "MemorySwapMax",
    "pids.max": "TasksMax",
}


class Cgroup(Controller):  # type: ignore[misc]
    """The files of a v2 cgroup. Those of `pids` are the same on v1."""

    controllers = ListFile("cgroup.controllers")
    subtree_control = BaseFileInterface("cgroup.subtree_control")
    kill = FlagFile("cgroup.kill", writeonly=True)
    freeze = FlagFile("cgroup.freeze")
    events = DictFile("cgroup.events", readonly=True)
    cpu_stat = DictFile("cpu.stat", readonly=True)
    memory_current = IntegerFile("memory.current", readonly=True)
    memory_peak = IntegerFile("memory.peak", readonly=True)
    pids_max = IntegerFile("pids.max")
    pids_current = IntegerFile("pids.current", readonly=True)
    pids_peak = IntegerFile("pids.peak", readonly=True)

    def __init__(self, path: Path) -> None:
        super().__init__(Node(bytes(path)))

    def enable(self, names: tuple[str, ...] | list[str], sign: str = "+") -> None:
        self.subtree_control = " ".join(sign + name for name in names)


def memory_v1(path: Path) -> Any:
    """Return the files of a v1 memory cgroup."""
    return MemoryController(Node(bytes(path)))


@dataclass(frozen=True)
class OwnCgroups:
    """The cgroups below which a daemon builds its tree."""

    version: int
    """The version that holds the controllers. The v2 tree is used either way, to kill and count."""
    directories: dict[str, Path]
    """The v2 cgroup is under UNIFIED, and on v1 the others are under their controllers' names."""

    def directory(self, controller: str) -> Path:
        """Return the cgroup that has this controller's files, on either version."""
        return self.directories.get(controller, self.directories[UNIFIED])


class Mount(NamedTuple):
    """One mount of a cgroup tree, as this process sees it."""

    trees: set[str]
    """This holds UNIFIED or, on v1, the mount's options, which include its controllers' names."""
    root: Path
    """The cgroup that the mount shows at its top."""
    point: Path


def cgroup_mounts() -> list[Mount]:
    """Return the mounts of cgroup trees, of both versions."""
    mounts = []
    for line in Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines():
        fields = [re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), f) for f in line.split(" ")]
        root, point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        if kind in ("cgroup", "cgroup2"):
            trees = {UNIFIED} if kind == "cgroup2" else set(options.split(","))
            mounts.append(Mount(trees, Path(root), Path(point)))
    return mounts


def _own_paths() -> dict[str, str]:
    paths: dict[str, str] = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, names, path = line.split(":", 2)
        paths |= dict.fromkeys((names or UNIFIED).split(","), path)
    return paths


def directories_of(paths: Mapping[str, str]) -> dict[str, Path]:
    """Given a cgroup's path in each of some trees, find those that are mounted here."""
    directories = {}
    for mount in cgroup_mounts():
        for tree in mount.trees & paths.keys():
            if Path(paths[tree]).is_relative_to(mount.root):
                directories[tree] = mount.point / Path(paths[tree]).relative_to(mount.root)
    return directories


def paths_of(directory: Path) -> dict[str, str]:
    """Return a cgroup's path in each tree of its mount, which is the reverse of `directories_of`.

    The result holds in other mount namespaces too.
    """
    mount = [each for each in cgroup_mounts() if directory.is_relative_to(each.point)][-1]
    path = mount.root / directory.relative_to(mount.point)
    return dict.fromkeys(mount.trees & _own_paths().keys(), str(path))


def cgroups_in_each_tree(instead: Path | None = None) -> dict[str, Path]:
    """Return this process's cgroup in every mounted tree, by controller and under UNIFIED."""
    return directories_of({tree: str(instead or path) for tree, path in _own_paths().items()})


def find_own_cgroups(instead: Path | None = None) -> OwnCgroups:
    """Return this process's cgroups, or those at the path `instead` in each tree."""
    in_all_trees = cgroups_in_each_tree(instead)
    directories = {
        name: each for name, each in in_all_trees.items() if name in (*CONTROLLERS, UNIFIED)
    }
    if UNIFIED not in directories:
        raise Unsupported(
            "no cgroup v2 tree is mounted. Beside v1 controllers, mount an empty one: "
            "`mkdir -p /run/cgroup2 && mount -t cgroup2 none /run/cgroup2`"
        )
    if len(directories) == 1:
        return OwnCgroups(2, directories)
    if missing := [name for name in CONTROLLERS if name not in directories]:
        raise Unsupported(f"the cgroup v1 controllers {missing} are not mounted; mount them")
    return OwnCgroups(1, directories)


def host_pids() -> int:
    """Return how many processes and threads the whole host can have."""
    kernel = Path("/proc/sys/kernel")
    return min(int((kernel / name).read_text()) for name in ("pid_max", "threads-max"))


def lowest_limit(cgroup: Path, file: str, ceiling: int) -> int:
    """Return the lowest number in `file` among a cgroup and its ancestors, at most `ceiling`."""
    limits = [ceiling]
    for directory in (cgroup, *cgroup.parents):
        with contextlib.suppress(FileNotFoundError):
            if (text := (directory / file).read_text().strip()) != "max":
                limits.append(int(text))
    return min(limits)


def is_populated(cgroup: Path) -> bool:
    """Return whether any process is in this v2 cgroup, or below it."""
    try:
        return bool(Cgroup(cgroup).events["populated"])
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENODEV):  # It was removed before the open, or after.
            return False
        raise


def remove_cgroups(directories: Iterable[Path | str], timeout_s: float = 30) -> None:
    """Remove trees of cgroups, retrying for up to `timeout_s`.

    A cgroup can stay busy for a moment after its last process has been reaped.
    """
    deadline = time.monotonic() + timeout_s
    for directory in directories:
        while True:
            try:
                remove_tree(directory, cgroup=True)
                break
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.002)


def kill_and_remove(directories: Sequence[Path]) -> None:
    """Remove cgroups that hold the same processes. The one in the v2 tree kills them."""
    for directory in directories:
        if (directory / "cgroup.kill").exists():
            Cgroup(directory).kill = True
    remove_cgroups(directories)


def _is_root(cgroup: Path) -> bool:
    return not (cgroup / "cgroup.type").exists()


def is_delegated(cgroup: Path) -> bool:
    """Return whether a cgroup has the mark that systemd puts on a unit with Delegate=yes."""
    return "trusted.delegate" in os.listxattr(cgroup)


def _scope_like(cgroup: Path) -> list[str]:
    """Return the options of `systemd-run` for a scope with a cgroup's slice and limits."""
    in_the_tree = itertools.dropwhile(lambda part: not part.endswith(".slice"), cgroup.parts)
    slices = list(itertools.takewhile(lambda part: part.endswith(".slice"), in_the_tree))
    options = [f"--slice={slices[-1] if slices else 'system.slice'}"]
    for file, name in _LIMIT_PROPERTIES.items():
        limit = lowest_limit(cgroup, file, sys.maxsize)
        options.append(f"--property={name}={'infinity' if limit == sys.maxsize else limit}")
    with contextlib.suppress(FileNotFoundError):  # The unit lacks the cpu controller.
        quota, period = (cgroup / "cpu.max").read_text().split()
        if quota != "max":
            options.append(f"--property=CPUQuota={100 * int(quota) / int(period):.2f}%")
    return options


def move_to_own_scope() -> None:
    """Start this program again in a delegated systemd scope, unless it is alone in such a unit.

    This applies only under systemd on v2. There, systemd may reset the controllers of a unit that
    it has not delegated, and stops that unit when any process in it is killed for its memory. The
    scope gets the slice and the limits that the program was started under.
    """
    own = find_own_cgroups()
    directory = own.directories[UNIFIED]
    systemd_run = Path("/run/systemd/system").is_dir() and shutil.which("systemd-run")
    if os.environ.pop(_IN_SCOPE, None) or own.version == 1 or not systemd_run:
        return
    if any(part.startswith(RUN_PREFIX) for part in directory.parts):
        return  # a run's cgroup is delegated already, and it is to hold all that the run starts
    if not is_delegated(directory) or Cgroup(directory).procs != [os.getpid()]:
        scope = ["--scope", "--quiet", "--collect", "--property=Delegate=yes"]
        scope += _scope_like(directory)
        command = [systemd_run, *scope, "--", sys.executable, *sys.orig_argv[1:]]
        os.execve(systemd_run, command, os.environ | {_IN_SCOPE: "1"})


def _move_all(source: Path, target: Path) -> None:
    for pid in Cgroup(source).procs:
        with contextlib.suppress(ProcessLookupError):
            Cgroup(target).set_property(b"cgroup.procs", pid)


class Delegation:
    """Enables the controllers for a v2 cgroup's children, and later puts the cgroup back.

    The kernel lets a cgroup other than the root do so only if it has no processes of its own, so
    those are moved to a child.

    Several daemons may share the cgroup, and the last to leave puts it back. So the controllers
    that they enabled are recorded in extended attributes of the cgroup itself.
    """

    def __init__(self, own: Path) -> None:
        self.directory = own.parent if own.name == _LEAF else own
        cgroup = Cgroup(self.directory)
        if missing := [name for name in CONTROLLERS if name not in cgroup.controllers]:
            raise Unsupported(
                f"the cgroup {self.directory} lacks the controllers {missing}. Run dsecd as a "
                "systemd service with Delegate=yes, or add them to its parent's "
                "cgroup.subtree_control"
            )
        self._lock = os.open(self.directory / "cgroup.subtree_control", os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        with (self.directory / "cgroup.procs").open() as mutex:
            fcntl.flock(mutex, fcntl.LOCK_EX)  # so that only one of us is moving processes
            self._enable_controllers()

    def _enable_controllers(self) -> None:
        cgroup = Cgroup(self.directory)
        needed = [name for name in CONTROLLERS if name not in cgroup.subtree_control.split()]
        self._note_as_ours(needed)
        if (self.directory / _LEAF).exists() and not self._ours():
            self._note_as_ours(CONTROLLERS)  # release 0.1.0 turned them on, and kept no notes
        if not needed:
            return
        for tries_left in reversed(range(20)):
            if not _is_root(self.directory):
                (self.directory / _LEAF).mkdir(exist_ok=True)
                _move_all(self.directory, self.directory / _LEAF)
            try:
                cgroup.enable(needed)
                break
            except OSError as error:
                if error.errno != errno.EBUSY or not tries_left:  # EBUSY: a process has forked
                    raise

    def _note_as_ours(self, names: Iterable[str]) -> None:
        for name in names:
            os.setxattr(self.directory, _ENABLED_BY_US + name, b"1")

    def _ours(self) -> list[str]:
        notes = [each for each in os.listxattr(self.directory) if each.startswith(_ENABLED_BY_US)]
        return [each.removeprefix(_ENABLED_BY_US) for each in notes]

    def add(self, name: str) -> bool:
        """Turn on one more controller, and say whether the cgroup has it."""
        cgroup = Cgroup(self.directory)
        if name in cgroup.controllers and name not in cgroup.subtree_control.split():
            self._note_as_ours([name])
            cgroup.enable([name])
        return name in cgroup.controllers

    def undo(self) -> None:
        """Turn off the controllers that DSec turned on, unless another daemon still needs them."""
        with open(self._lock, "rb") as lock, contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            leaf = self.directory / _LEAF
            if any(child != leaf for child in self.directory.glob("dsec-*")):
                return  # sandboxes are running while their daemon is away
            for name in self._ours():
                Cgroup(self.directory).enable([name], "-")
                os.removexattr(self.directory, _ENABLED_BY_US + name)
            # If someone else has turned a controller on, the processes have to stay in the child.
            if leaf.exists() and not Cgroup(self.directory).subtree_control.split():
                _move_all(leaf, self.directory)
                leaf.rmdir()
