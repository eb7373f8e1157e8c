"""What a container and a lane have in common: a PID 1, cgroups and a folder."""

import os
import signal
from pathlib import Path

import trio

from dsec.dsecd._native import remove_tree
from dsec.isolation.cgroups import CgroupTree


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped that process. Raises OSError if it has gone."""
    state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    return state in (b"T", b"t")


class Enclosure:
    __slots__ = ("_cgroup", "_cgroups", "_folder", "pid")

    def __init__(self, folder: str, cgroups: CgroupTree, cgroup: str) -> None:
        self.pid = 0
        """Only if PID 1 is our child, so that it stays its pid until we reap it."""
        self._folder, self._cgroups, self._cgroup = folder, cgroups, cgroup

    def cgroup(self, controller: str) -> Path:
        return self._cgroups.limits_folder(controller, self._cgroup)

    def kill(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)  # the kernel then kills its whole pid namespace
        else:
            self._cgroups.kill_sandbox(self._cgroup)

    async def wait(self) -> str:
        if not self.pid:
            while self._cgroups.is_running(self._cgroup):
                await trio.sleep(0.002)
            return "how is known only to its parent, an earlier daemon"
        pidfd = os.pidfd_open(self.pid)
        try:
            with trio.move_on_after(2) as patience:
                await trio.lowlevel.wait_readable(pidfd)
            if patience.cancelled_caught:
                self._cgroups.kill_sandbox(self._cgroup)  # in case one of them is blocking PID 1
                await trio.lowlevel.wait_readable(pidfd)
        finally:
            os.close(pidfd)
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.pid = 0
        return f"it was killed by signal {-code}" if code < 0 else f"it exited with {code}"

    def remove(self) -> None:
        try:
            self._cgroups.remove_sandbox(self._cgroup)
        finally:
            remove_tree(self._folder)
