"""The confinement of an executor, which runs function calls, as one ordered list of actions."""

import os
import stat

from dsec.dsecd._native import lib
from dsec.isolation.backend import Spec
from dsec.isolation.cgroups import CgroupTree
from dsec.isolation.container_plan import ContainerPlanner
from dsec.isolation.id_ranges import IdRange
from dsec.isolation.plan import CWD, Action, Fd
from dsec.isolation.plan_parts import (
    DIRECTORY,
    ENTER_NEW_NAMESPACES,
    HOSTS,
    INERT,
    MASKED_IN_PROC,
    OPEN_OOM_SCORE,
    READ_ONLY,
    capabilities,
    change_directories,
    extra_devices,
    usual_devices,
)

_FORK_SERVER_CAPABILITIES = capabilities("SYS_ADMIN", "SYS_CHROOT")
# With SYS_PTRACE, the executor writes its answers to `sysinfo` and `sched_getaffinity` into a call.
_EXECUTOR_CAPABILITIES = _FORK_SERVER_CAPABILITIES | capabilities(
    "NET_ADMIN", "SETUID", "SETGID", "KILL", "DAC_OVERRIDE", "SYS_PTRACE"
)


def masks_for_calls(spec: Spec) -> list[str]:
    """Return the paths to cover in each call's /proc. A directory's path ends with a slash.

    Each costs a mount for every call, so those that only the host's root can read are left out.
    """
    shown = ["driver"] if spec.accelerator else []
    paths = filter(os.path.exists, (f"/proc/{n}" for n in MASKED_IN_PROC if n not in shown))
    readable = [path for path in paths if os.stat(path).st_mode & stat.S_IROTH]
    return [f"{path}/" if os.path.isdir(path) else path for path in readable]


def plan_executor(
    planner: ContainerPlanner, cgroups: CgroupTree, spec: Spec, ids: IdRange
) -> list[Action]:
    """Return an executor's plan.

    After the id range's lock, it comes with descriptors of the executor's channel, a file with the
    key, its program and its library. Each call copies the mounts that are made here, so they are
    few. The executor makes the rest for each call.
    """
    cgroup = f"{spec.qos}/{spec.id}"
    named = [("channel", Fd.THIRD), ("key", Fd.FOURTH), ("library", Fd.SIXTH)]
    named += [("score", Fd.OOM_SCORE), *cgroups.inherited()]
    return [
        ("mkdir", CWD, spec.id, 0o700),
        *cgroups.birth_actions(cgroup, is_nested=True),
        *cgroups.command_actions(cgroup, ids.root),
        *cgroups.limit_actions(cgroup, spec.limits),
        ("clone", Fd.BIRTH_CGROUP),
        ("setsid",),
        ("become", ids.creator),
        ("userns", Fd.USER_NAMESPACE, Fd.HOST_PROC, ids.id_map),
        ("file-owner", ids.root),
        *change_directories(spec.id),
        *planner.take_layers(spec),
        *ENTER_NEW_NAMESPACES,
        *planner.mount_root(spec),
        ("ensure", Fd.ROOT, "tmp", stat.S_IFDIR | 0o1777),
        ("mount", "tmpfs", "/root/dev", lib.MS_NOSUID, "mode=755,size=1m,nr_inodes=1k"),
        ("chdir", CWD, "/root/dev"),
        *usual_devices(),
        *extra_devices(spec),
        ("open-inside", Fd.DIRECTORY, Fd.ROOT, "etc"),
        ("chdir", Fd.DIRECTORY, "."),
        ("ensure", Fd.DIRECTORY, "hosts", stat.S_IFREG | 0o644),
        ("unlink", "hosts"),
        ("create", CWD, "hosts", HOSTS.format(hostname=spec.hostname)),
        ("mount", "proc", "/root/proc", INERT, ""),
        ("open", Fd.DIRECTORY, CWD, "/root/proc/sys", DIRECTORY),
        ("move", "/sys", "/root/sys"),
        ("hostname", spec.hostname),
        ("pivot", "/root"),
        *(("restrict", path, READ_ONLY) for path in ("/", "/dev")),
        OPEN_OOM_SCORE,
        ("file-owner", ids.creator),
        ("setns", Fd.USER_NAMESPACE),
        ("write", Fd.DIRECTORY, "user/max_user_namespaces", 0),
        ("capabilities", _EXECUTOR_CAPABILITIES, _FORK_SERVER_CAPABILITIES),
        ("inherit", Fd.SECOND),
        *(("inherit", fd) for _, fd in named),
        ("exec", Fd.FIFTH, " ".join(["executor", *(f"{n}={v}" for n, v in named)])),
    ]
