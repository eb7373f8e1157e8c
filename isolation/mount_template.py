"""A launcher's first plan, which builds the tiny mount namespace that each container copies."""

import os
import resource
import stat
from pathlib import Path

from dsec.dsecd._native import lib
from dsec.isolation import core_dumps, pid_1_view
from dsec.isolation.cgroup_host import CONTROLLERS
from dsec.isolation.cgroups import CgroupTree
from dsec.isolation.plan import CWD, Action, Fd
from dsec.isolation.plan_parts import (
    DIRECTORY,
    INERT,
    MAX_LOWER_LAYERS,
    MAX_OPEN_FILES,
    OOM_SCORE,
    READ_ONLY,
    masks,
)

_MASKED_IN_SYS = (
    *("firmware", "hypervisor", "kernel/slab"),
    *("devices/virtual/block", "devices/virtual/dmi", "devices/virtual/powercap"),
)


def _hard_limit(kind: int) -> int:
    return resource.getrlimit(kind)[1] % 2**64  # Python gives -1 for none


def mount_template_plan(template: Path, sandboxes: Path, cgroups: CgroupTree) -> list[Action]:
    """Return a launcher's first plan, which builds the mount template and loads the filters.

    After the channel, it comes with descriptors of aether's program, the seccomp filters, the
    launchers' lock and the watch filter.
    """
    directories = ["root", "empty", "sandboxes", "disk", "layers", "cgroups"]
    directories += ["memory", "dev", "proc", "sys", "sys-fs", "sys-fs/cgroup"]
    directories += [f"layers/{index}" for index in range(MAX_LOWER_LAYERS)]
    directories += [f"cgroups/{name}" for name in cgroups.roots]
    directories += [f"sys-fs/cgroup/{name}" for name in CONTROLLERS]
    open_files = min(_hard_limit(resource.RLIMIT_NOFILE), MAX_OPEN_FILES)
    max_stack = _hard_limit(resource.RLIMIT_STACK)
    core_limit = core_dumps.limit_for_sandboxes()
    reset_oom_score: list[Action] = []
    if int(OOM_SCORE.read_text()) < 0:
        reset_oom_score.append(("write", CWD, str(OOM_SCORE), 0))
    return [
        ("keep", Fd.AETHER, Fd.SECOND),
        ("keep", Fd.LAUNCH_LOCK, Fd.FOURTH),
        ("keep", Fd.WATCH_FILTER, Fd.FIFTH),
        ("rlimit", resource.RLIMIT_NOFILE, open_files, open_files),
        ("rlimit", resource.RLIMIT_STACK, min(8 << 20, max_stack), max_stack),
        ("rlimit", resource.RLIMIT_CORE, core_limit, core_limit),
        # No sandbox may raise its priority, or inherit the daemon's protection from the OOM killer.
        ("rlimit", resource.RLIMIT_RTPRIO, 0, 0),
        ("rlimit", resource.RLIMIT_NICE, 0, 0),
        *reset_oom_score,
        ("open", Fd.HOST_PROC, CWD, "/proc", DIRECTORY),
        ("open", Fd.HOST_MOUNTS, Fd.HOST_PROC, "self/ns/mnt", os.O_RDONLY),
        ("unshare", lib.CLONE_NEWNS | lib.CLONE_NEWNET),
        ("loopback",),
        ("private", "/"),
        ("mount", "tmpfs", str(template), lib.MS_NOSUID | lib.MS_NOEXEC, "mode=755"),
        ("chdir", CWD, str(template)),
        *(("mkdir", CWD, directory, 0o755) for directory in directories),
        ("device", CWD, "null", 1, 3),
        # These cover hidden paths. They are the host's, so no capability in a sandbox opens them.
        ("open", Fd.DIRECTORY, CWD, ".", DIRECTORY),
        ("default", Fd.DIRECTORY, "shut", stat.S_IFDIR),
        ("default", Fd.DIRECTORY, "shut-file", stat.S_IFREG),
        *pid_1_view.template_actions(),
        ("bind", str(sandboxes), "sandboxes"),
        *(("bind", str(root), f"cgroups/{name}") for name, root in cgroups.roots.items()),
        # Whatever is later bound from these is read-only from the start.
        *(("restrict", f"cgroups/{name}", READ_ONLY) for name in cgroups.roots),
        ("restrict", ".", READ_ONLY),
        # One /sys serves all, since each further sysfs mount slows every network namespace's end.
        # It shows the launcher's network namespace, which like theirs has only loopback.
        ("mount", "sysfs", "sys", INERT | lib.MS_RDONLY, ""),
        *masks("/sys", _MASKED_IN_SYS, template=".", root="."),
        ("bind", "sys-fs", "sys/fs"),
        ("pivot", "."),
        ("open", Fd.MOUNT_TEMPLATE, Fd.HOST_PROC, "self/ns/mnt", os.O_RDONLY),
        ("setns", Fd.HOST_MOUNTS),
        ("chdir", CWD, str(sandboxes)),
        # Every sandbox inherits these. no_new_privs stays off, so that su and sudo work.
        ("seccomp", Fd.THIRD),
    ]
