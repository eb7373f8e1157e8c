"""Best-effort sandboxes give way to latency-sensitive ones, and graders get a larger share."""

import errno
import os
from pathlib import Path

from dsec.dsecd._native import ffi, lib
from dsec.isolation.cgroups import CgroupTree
from libdsec.errors import Unavailable

GRADERS_WEIGHT = 4
_PR_SCHED_CORE, _CREATE, _THREAD_GROUP = 62, 1, 1


def set_up(cgroups: CgroupTree) -> None:
    """The class is idle only beside its sibling, so the host's own work does not starve it."""
    (cgroups.root("cpu") / "best_effort/cpu.idle").write_text("1")


def give_graders_share(limits: Path) -> None:
    """Give a sandbox several times the CPU share of the others in its class, but never all.

    `limits` is its cgroup in the `cpu` controller. On v2 its siblings are one level up.
    """
    if (limits / "cpu.shares").exists():
        (limits / "cpu.shares").write_text(str(GRADERS_WEIGHT * 1024))
    else:
        (limits.parent / "cpu.weight").write_text(str(GRADERS_WEIGHT * 100))


def keep_cores_apart(pid: int) -> None:
    """From now on, its descendants share a core with no other task, if the host can do that."""
    failed = lib.control_process(_PR_SCHED_CORE, _CREATE, pid, _THREAD_GROUP) < 0
    # Those two mean that the kernel lacks it, or that each core has one thread.
    if failed and ffi.errno not in (errno.EINVAL, errno.ENODEV):
        raise Unavailable(f"cannot turn core scheduling on: {os.strerror(ffi.errno)}")
