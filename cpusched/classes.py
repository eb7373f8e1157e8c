"""Sets up the CPU classes: best-effort sandboxes give way, and graders get a larger share."""

import errno
import os
from pathlib import Path

from dsec.dsecd._native import ffi, lib
from dsec.isolation.cgroups import CgroupTree, child_of_class
from libdsec.errors import Unavailable

GRADERS_WEIGHT = 4
_PR_SCHED_CORE = 62
_PR_SCHED_CORE_CREATE = 1
_PR_SCHED_CORE_SCOPE_THREAD_GROUP = 1


def set_up(cgroups: CgroupTree) -> None:
    """Make best-effort sandboxes give way to latency-sensitive ones.

    Their cgroup is idle only beside its sibling, so the host's own work does not starve it.
    """
    (cgroups.root("cpu") / "best_effort/cpu.idle").write_text("1")


def give_graders_share(limits: Path) -> None:
    """Give a sandbox several times the CPU share of the others in its class, but never all.

    `limits` is its cgroup in the `cpu` controller.
    """
    if (limits / "cpu.shares").exists():
        (limits / "cpu.shares").write_text(str(GRADERS_WEIGHT * 1024))
    else:
        (child_of_class(limits) / "cpu.weight").write_text(str(GRADERS_WEIGHT * 100))


def keep_cores_apart(pid: int) -> None:
    """Keep a process and its later descendants from sharing a core with any other task.

    This uses the kernel's core scheduling, and does nothing on a host without it.
    """
    result = lib.control_process(
        _PR_SCHED_CORE, _PR_SCHED_CORE_CREATE, pid, _PR_SCHED_CORE_SCOPE_THREAD_GROUP
    )
    # EINVAL: the kernel lacks core scheduling. ENODEV: each core has only one thread.
    if result < 0 and ffi.errno not in (errno.EINVAL, errno.ENODEV):
        raise Unavailable(f"cannot turn core scheduling on: {os.strerror(ffi.errno)}")
