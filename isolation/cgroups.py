"""The node's tree of cgroups, whose levels are CPU class, sandbox and command.

`docs/internals.md` draws it. On v2 a sandbox's cgroups have one of two layouts:

- In the *flat* one, CLASS/NAME has the limits, and its aether is in CLASS/aethers/NAME, which has
  no controllers. That takes one memory cgroup, which matters since the kernel's memory for each
  grows with the number of all file systems on the host.
- In the *nested* one, CLASS/NAME has the children `init` and `work`, of which `work` has the
  limits. Executors and guests have this, and so do containers that release 0.1.0 has started.
"""

import contextlib
import fcntl
import glob
import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path

from dsec.isolation import host_records
from dsec.isolation.backend import Limits, Usage
from dsec.isolation.cgroup_host import (
    CONTROLLERS,
    UNIFIED,
    Cgroup,
    Delegation,
    find_own_cgroups,
    host_pids,
    is_populated,
    kill_and_remove,
    lowest_limit,
    memory_v1,
    remove_cgroups,
)
from dsec.isolation.plan import CWD, Action, Fd
from libdsec.atomic_files import replace_file
from libdsec.errors import AlreadyExists, Unsupported

CLASSES = ("best_effort", "latency_sensitive")
_AETHERS = "aethers"
_AETHERS_WEIGHT = 10_000
"""All of a class's aethers together get the CPU time of 100 sandboxes, which is the most."""
_PERIOD_US = 100_000
_OWNER = "trusted.dsec.state"
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


def node_pids_limit() -> int:
    """Return the limit on all sandboxes' processes, which leaves the host a quarter of its pids."""
    return host_pids() * 3 // 4


def _quota(limits: Limits) -> int:
    return round((limits.cpu_cores or 0) * _PERIOD_US)


def _max_quota_v1(directory: Path) -> float:
    """Return the highest CPU quota that a cgroup's ancestors allow.

    Version 1 refuses a quota above an ancestor's, whereas version 2 applies the lower one.
    """
    highest = math.inf
    for each in directory.parents:
        with contextlib.suppress(FileNotFoundError):
            if (quota := int((each / "cpu.cfs_quota_us").read_text())) > 0:
                period = int((each / "cpu.cfs_period_us").read_text())
                highest = min(highest, quota * _PERIOD_US // period)
    return highest


def _birth_actions_v2(top: str) -> list[Action]:
    return [
        ("write", CWD, f"{top}/cgroup.subtree_control", "+memory +pids +cpu"),
        ("mkdir", CWD, f"{top}/init", 0o755),
        ("open", Fd.BIRTH_CGROUP, CWD, f"{top}/init", _DIRECTORY),
    ]


def _open_commands_v2(directory: str, owner: int) -> list[Action]:
    return [
        ("mkdir", CWD, directory, 0o755),
        ("open", Fd.COMMANDS_CGROUP, CWD, directory, _DIRECTORY),
        ("chown", Fd.COMMANDS_CGROUP, ".", owner),
    ]


def _work_actions_v2(top: str, owner: int) -> list[Action]:
    return [
        *_open_commands_v2(f"{top}/work", owner),
        # This has the kernel count each command's out-of-memory kills apart.
        ("write", Fd.COMMANDS_CGROUP, "cgroup.subtree_control", "+memory"),
    ]


def _limit_actions_v2(limits: Limits) -> list[Action]:
    return [
        ("write", Fd.COMMANDS_CGROUP, "memory.max", limits.memory_bytes),
        ("write", Fd.COMMANDS_CGROUP, "pids.max", limits.pids),
        ("write", Fd.COMMANDS_CGROUP, "cpu.max", f"{_quota(limits) or 'max'} {_PERIOD_US}"),
    ]


def unified_actions(top: str, limits: Limits, owner: int) -> list[Action]:
    """Return the actions that set up a sandbox's v2 cgroup in a guest, in the nested layout."""
    return [*_birth_actions_v2(top), *_work_actions_v2(top, owner), *_limit_actions_v2(limits)]


def child_of_class(limits: Path) -> Path:
    """Return the v2 cgroup in which a sandbox competes with others, given that of its limits."""
    return limits.parent if limits.name == "work" else limits


def _helpers_of(root: Path) -> Path:
    """Return the helper processes' cgroup, which lies beside the node's and outside its limits."""
    return root.with_name(f"{root.name}-helpers")


def _is_in_use(root: Path) -> bool:
    return is_populated(root) or is_populated(_helpers_of(root))


def _claim(root: Path, state: Path) -> int:
    """Lock a node's cgroup for this state directory's daemon, and return the descriptor.

    A copy of a state directory names the same cgroup, but cannot reach the sandboxes in it, and its
    daemon would kill them as strays. The lock stops that while their own daemon runs. While it is
    away, a note on the cgroup does, which has the device and inode of the original directory.
    """
    identity = b"%d:%d" % (state.stat().st_dev, state.stat().st_ino)
    refusal = AlreadyExists(
        f"{state} is a copy of another node's state directory, and that node is using the cgroup "
        f"{root}. Stop that node and its sandboxes, or give this daemon an empty state directory"
    )
    with contextlib.ExitStack() as on_failure:
        fd = os.open(root, _DIRECTORY)
        on_failure.callback(os.close, fd)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise refusal from None
        is_anothers = _OWNER in os.listxattr(fd) and os.getxattr(fd, _OWNER) != identity
        if is_anothers and _is_in_use(root):
            raise refusal
        os.setxattr(fd, _OWNER, identity)
        on_failure.pop_all()
    return fd


class CgroupTree:
    """Owns the node's cgroups, and reads and controls those of each sandbox, on v1 and v2 alike.

    A sandbox's cgroups are named CLASS/NAME, where NAME is its id unless the container was made
    ahead of time. The launcher makes them, by the actions from here. Each shard has a copy of this
    object, and only the supervisor closes its own.

    `record` is a file that names the tree, so that a later daemon takes it over while sandboxes run
    in it. `free_space` is called if that file cannot be written.
    """

    def __init__(
        self, node_id: str, record: Path, parent: Path | None, free_space: Callable[[], None]
    ) -> None:
        self._record = record
        self._nested: set[str] = set()
        """The names of those that have the nested layout."""
        self.has_cpuset = False
        boot_id = host_records.boot_id()
        recorded = json.loads(record.read_text()) if record.exists() else {}
        roots = {name: Path(path) for name, path in recorded.get("roots", {}).items()}
        self.host_restarted = bool(recorded) and recorded["boot_id"] != boot_id
        if roots and not self.host_restarted and _is_in_use(roots[UNIFIED]):
            roots[UNIFIED].mkdir(mode=0o755, exist_ok=True)
            self._lock = _claim(roots[UNIFIED], record.parent)
            self.roots = roots
            self.version = 2 if len(roots) == 1 else 1
            self._delegation = Delegation(roots[UNIFIED].parent) if self.version == 2 else None
            self._build()
            return
        if roots:
            if roots[UNIFIED].exists():
                os.close(_claim(roots[UNIFIED], record.parent))
            kill_and_remove([*roots.values(), _helpers_of(roots[UNIFIED])])

        own = find_own_cgroups(parent)
        if missing := [
            directory for directory in own.directories.values() if not directory.is_dir()
        ]:
            raise Unsupported(f"parent_cgroup: there is no {missing[0]}; start its service first")
        self.version = own.version
        self._delegation = Delegation(own.directories[UNIFIED]) if own.version == 2 else None
        parents = {UNIFIED: self._delegation.directory} if self._delegation else own.directories
        self.roots = {name: directory / f"dsec-{node_id}" for name, directory in parents.items()}
        self.roots[UNIFIED].mkdir(mode=0o755, exist_ok=True)
        self._lock = _claim(self.roots[UNIFIED], record.parent)
        text = json.dumps({"format": 1, "boot_id": boot_id, "roots": self.roots}, default=str)
        try:
            try:
                replace_file(record, text)
            except OSError:
                free_space()
                replace_file(record, text)
            self._build()
        except BaseException:
            self.close()
            raise

    def _build(self) -> None:
        for root in self.roots.values():
            for directory in (root, *(root / name for name in CLASSES)):
                directory.mkdir(mode=0o755, exist_ok=True)
                if self.version == 2:
                    Cgroup(directory).enable(CONTROLLERS)
        for name in CLASSES if self.version == 2 else ():
            directory = self.roots[UNIFIED] / name
            (directory / _AETHERS).mkdir(mode=0o755, exist_ok=True)
            (directory / _AETHERS / "cpu.weight").write_text(str(_AETHERS_WEIGHT))
            # To start a command, aether needs to be allowed to write this file of the cgroup above
            # both. That lets nobody move a process to a cgroup which is not their own as well.
            (directory / "cgroup.procs").chmod(0o646)
        if not (self.roots[UNIFIED] / "cgroup.kill").exists():
            raise Unsupported("this kernel lacks cgroup.kill; DSec needs Linux 5.19 or later")
        pids = Cgroup(self.root("pids"))
        # An ancestor's limit must not be met first, or the daemon would run out with the sandboxes.
        above = lowest_limit(self.root("pids").parent, "pids.max", host_pids())
        pids.pids_max = min(node_pids_limit(), above * 3 // 4)
        self._max_quota = _max_quota_v1(self.root("cpu"))
        swap = "memory.swap.max" if self.version == 2 else "memory.memsw.limit_in_bytes"
        self._swap_file = swap if (self.root("memory") / swap).exists() else None

    def root(self, controller: str) -> Path:
        """Return the top of the node's tree that has this controller's files."""
        return self.roots.get(controller, self.roots[UNIFIED])

    def needed_paths(self) -> list[Path]:
        """Return the parts of the tree without which no sandbox can be created."""
        paths = [root / name for root in self.roots.values() for name in CLASSES]
        if self.version == 2:  # These files go when their controllers are turned off.
            files = [f"{_AETHERS}/{controller}.max" for controller in CONTROLLERS]
            paths = [directory / file for directory in paths for file in files]
        return paths

    def close(self) -> None:
        """Remove the tree, unless sandboxes or helper processes still run."""
        if _is_in_use(self.roots[UNIFIED]):
            return
        remove_cgroups([*self.roots.values(), _helpers_of(self.roots[UNIFIED])])
        self._record.unlink(missing_ok=True)
        os.close(self._lock)
        if self._delegation:
            self._delegation.undo()

    def take_helper(self, pid: int) -> None:
        """Move a helper process beside the sandboxes, so that it lasts as long as they do."""
        directory = _helpers_of(self.roots[UNIFIED])
        directory.mkdir(mode=0o755, exist_ok=True)
        if self.version == 2 and self._swap_file:  # Every sandbox would wait for its pages.
            (directory / self._swap_file).write_text("0")
        Cgroup(directory).set_property(b"cgroup.procs", pid)

    def _is_flat(self, name: str) -> bool:
        return self.version == 2 and name not in self._nested

    def find_layout(self, name: str) -> None:
        """Look which layout a sandbox has that this process has not started."""
        if self.version == 2 and (self.roots[UNIFIED] / name / "init").exists():
            self._nested.add(name)

    def _aethers(self, name: str) -> str:
        """Return the v2 cgroup that a sandbox's PID 1 is in."""
        top = self.roots[UNIFIED]
        if self._is_flat(name):
            return f"{top}/{name.replace('/', f'/{_AETHERS}/')}"
        return f"{top}/{name}/init" if self.version == 2 else f"{top}/{name}"

    def _tops(self, name: str) -> list[Path]:
        """Return the v2 cgroups that together hold all of a sandbox's processes."""
        top = self.roots[UNIFIED] / name
        return [Path(self._aethers(name)), top] if self._is_flat(name) else [top]

    def remove_sandbox(self, name: str) -> None:
        """Remove a sandbox's cgroups, which must be empty, from every tree."""
        directories = [f"{root}/{name}" for root in self.roots.values()]
        remove_cgroups([*directories, self._aethers(name)] if self._is_flat(name) else directories)
        self._nested.discard(name)

    def kill_sandbox(self, name: str) -> None:
        for top in self._tops(name):
            with contextlib.suppress(FileNotFoundError):
                Cgroup(top).kill = True

    def freeze_sandbox(self, name: str, frozen: bool) -> None:
        for top in self._tops(name):
            with contextlib.suppress(OSError):  # it may be gone by now
                Cgroup(top).freeze = frozen

    def is_frozen(self, name: str) -> bool:
        return all(Cgroup(top).events["frozen"] for top in self._tops(name))

    def sandboxes(self) -> set[str]:
        """Return the names of all sandboxes that have a cgroup."""
        patterns = ("*/*/cgroup.procs", f"*/{_AETHERS}/*/cgroup.procs")
        names = {
            f"{path.relative_to(root).parts[0]}/{path.parent.name}"
            for root in self.roots.values()
            for pattern in patterns
            for path in root.glob(pattern)
        }
        return names - {f"{each}/{_AETHERS}" for each in CLASSES}

    def is_running(self, name: str) -> bool:
        return any(map(is_populated, self._tops(name)))

    def aether_pid(self, name: str) -> int:
        """Return the host's pid of a sandbox's aether, or 0 if it has gone.

        On v2, a new command may be in aether's cgroup for a moment, so this looks for a PID 1.
        """
        try:
            pids = Cgroup(Path(self._aethers(name))).procs
        except OSError:  # The cgroup has been removed.
            return 0
        for pid in pids:
            with contextlib.suppress(OSError):  # Such a command may have ended already.
                if re.search(r"NSpid:.*\t1\n", Path(f"/proc/{pid}/status").read_text("latin-1")):
                    return int(pid)
        return 0

    def limits_directory(self, controller: str, name: str) -> Path:
        """Return the cgroup that holds a sandbox's limit for this controller."""
        return self.root(controller) / (f"{name}/work" if name in self._nested else name)

    def _commands(self, name: str) -> list[Path]:
        return [path for path in self.limits_directory(UNIFIED, name).iterdir() if path.is_dir()]

    def processes(self, name: str) -> list[int]:
        """Return the host's pids of the sandbox's processes, other than aether."""
        pids: list[int] = []
        for command in self._commands(name):
            for directory, _, _ in os.walk(command):
                with contextlib.suppress(OSError):  # it may be gone by now
                    pids += Cgroup(Path(directory)).procs
        return pids

    def is_quiescent(self, name: str) -> bool:
        """Return whether all the sandbox's commands are frozen."""
        try:
            return all(Cgroup(directory).events["frozen"] for directory in self._commands(name))
        except OSError:  # a command's cgroup has just gone
            return not self.is_running(name)

    def memory_peak(self, name: str) -> int:
        directory = self.limits_directory("memory", name)
        if self.version == 2:
            return int(Cgroup(directory).memory_peak)
        return int(memory_v1(directory).max_usage_in_bytes)

    def usage(self, name: str) -> Usage:
        directory = self.limits_directory("memory", name)
        if self.version == 2:
            now = Cgroup(directory).memory_current
        else:
            now = memory_v1(directory).usage_in_bytes
        peak = self.memory_peak(name)
        cpu_us = sum(Cgroup(top).cpu_stat["usage_usec"] for top in self._tops(name))
        threads = Cgroup(self.limits_directory("pids", name)).pids_current
        return Usage(cpu_us / 1e6, now, peak, len(self.processes(name)), threads)

    def stalled_ns(self, name: str) -> int:
        """Return how long the sandbox's threads have waited for a CPU, less its own throttling.

        This is a sum over the threads, and loses the share of one that ends. The cgroup's pressure
        figure would be too low: see `_native/common/cpu_wait.h`.
        """
        waited_ns = 0
        for pid in self.processes(name):
            for path in glob.glob(f"/proc/{pid}/task/*/schedstat"):
                with contextlib.suppress(OSError):  # it has just ended
                    waited_ns += int(Path(path).read_bytes().split()[1])
        words = (self.limits_directory("cpu", name) / "cpu.stat").read_text().split()
        own = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        throttled_ns = own.get("throttled_time", 1000 * own.get("throttled_usec", 0))
        return waited_ns - throttled_ns

    def memory_stalled_ns(self, name: str) -> int:
        """Return the total time in which all the sandbox's work has waited for memory."""
        text = (self.roots[UNIFIED] / name / "memory.pressure").read_text()
        return 1000 * int(text.rpartition("=")[2])

    def set_memory_limit(self, name: str, size: int, *, is_more: bool) -> None:
        """Change a sandbox's memory limit. `is_more` says whether the limit rises."""
        files = ["memory.max"] if self.version == 2 else ["memory.limit_in_bytes"]
        if self.version == 1 and self._swap_file:
            # The kernel never lets the limit on memory plus swap be the lower of the two.
            files.insert(0 if is_more else 1, self._swap_file)
        for file in files:
            (self.limits_directory("memory", name) / file).write_text(str(size))

    def offer_cpuset(self) -> None:
        """Enable that controller for sandboxes too, if the node is on v2 and has it."""
        if self._delegation and self._delegation.add("cpuset"):
            for directory in ("", *CLASSES):
                Cgroup(self.roots[UNIFIED] / directory).enable(["cpuset"])
            self.has_cpuset = True

    def views(self, name: str) -> dict[str, str]:
        """Return the cgroups that a sandbox sees, read-only.

        Each key is a directory below its /sys/fs/cgroup, and each value is TREE/PATH.
        """
        if self.version == 2:
            return {"": f"{UNIFIED}/{name}"}
        return {controller: f"{controller}/{name}" for controller in CONTROLLERS}

    def inherited(self) -> list[tuple[str, int]]:
        """Return the descriptors that the plan opens for aether, each with its argument's name."""
        named = [("commands", Fd.COMMANDS_CGROUP)]
        if self.version == 1:
            named += [("memory", Fd.MEMORY_CGROUP), ("tasks", Fd.MEMORY_TASKS)]
            named += [("join", Fd.PIDS_TASKS), ("join", Fd.CPU_TASKS)]
        return named

    def birth_actions(self, name: str, *, is_nested: bool = False) -> list[Action]:
        """Return the actions that make the cgroup in which a sandbox's PID 1 is born."""
        if is_nested and self.version == 2:
            self._nested.add(name)
            top = f"{self.roots[UNIFIED]}/{name}"
            return [("mkdir", CWD, top, 0o755), *_birth_actions_v2(top)]
        aethers = self._aethers(name)
        return [("mkdir", CWD, aethers, 0o755), ("open", Fd.BIRTH_CGROUP, CWD, aethers, _DIRECTORY)]

    def command_actions(self, name: str, owner: int) -> list[Action]:
        """Return the actions that then make the cgroups for its commands.

        The user `owner` may make and enter their children, but can change no limit.
        """
        top = f"{self.roots[UNIFIED]}/{name}"
        if self._is_flat(name):
            # aether gives commands memory cgroups of their own only once they overlap.
            split: Action = ("chown", Fd.COMMANDS_CGROUP, "cgroup.subtree_control", owner)
            return [*_open_commands_v2(top, owner), split]
        may_move: Action = ("chown", CWD, f"{top}/cgroup.procs", owner)
        if self.version == 2:
            return [may_move, *_work_actions_v2(top, owner)]
        memory, pids, cpu = (f"{self.roots[controller]}/{name}" for controller in CONTROLLERS)
        return [
            may_move,
            ("chown", CWD, top, owner),
            ("open", Fd.COMMANDS_CGROUP, CWD, top, _DIRECTORY),
            *(("mkdir", CWD, directory, 0o755) for directory in dict.fromkeys((memory, pids, cpu))),
            ("open", Fd.MEMORY_CGROUP, CWD, memory, _DIRECTORY),
            ("chown", Fd.MEMORY_CGROUP, ".", owner),
            ("open", Fd.MEMORY_TASKS, Fd.MEMORY_CGROUP, "tasks", os.O_WRONLY),
            ("open", Fd.PIDS_TASKS, CWD, f"{pids}/tasks", os.O_WRONLY),
            ("open", Fd.CPU_TASKS, CWD, f"{cpu}/tasks", os.O_WRONLY),
        ]

    def limit_actions(self, name: str, limits: Limits) -> list[Action]:
        """Return the actions that set the limits on those, in the daemon's mount namespace."""
        if self.version == 2:
            actions = _limit_actions_v2(limits)
            if self._swap_file:
                actions.append(("write", Fd.COMMANDS_CGROUP, self._swap_file, 0))
            return actions
        actions = [
            ("write", Fd.MEMORY_CGROUP, "memory.limit_in_bytes", limits.memory_bytes),
            ("write", CWD, f"{self.roots['pids']}/{name}/pids.max", limits.pids),
        ]
        if self._swap_file:
            actions.append(("write", Fd.MEMORY_CGROUP, self._swap_file, limits.memory_bytes))
        if quota := int(min(_quota(limits), self._max_quota)):
            actions.append(("write", CWD, f"{self.roots['cpu']}/{name}/cpu.cfs_quota_us", quota))
        return actions
