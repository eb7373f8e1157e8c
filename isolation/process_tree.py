"""What a container and an executor have in common: a PID 1, cgroups and a directory."""

import contextlib
import logging
import os
import signal
from pathlib import Path

import trio

from dsec.dsecd._native import remove_tree
from dsec.dsecd.common.blocking import run_cleanup
from dsec.dsecd.common.helper_process import children_of
from dsec.isolation.cgroups import CgroupTree

log = logging.getLogger("dsec.sandbox")

_KILL_TIMEOUT_S = 30
_KILL_ALL_AFTER_S = 2


def is_stopped(pid: int) -> bool:
    """Say whether a signal or a debugger has stopped a process. Raise OSError if it has gone."""
    state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    return state in (b"T", b"t")


def child_in_cgroup(name: str) -> int:
    """Return the id of this process's child, alive or dead, in the cgroup of that name, or 0."""
    for pid in children_of(os.getpid()):
        with contextlib.suppress(OSError):  # It may have been reaped meanwhile.
            if f"/{name}" in Path(f"/proc/{pid}/cgroup").read_text("latin-1"):
                return pid
    return 0


class ProcessTree:
    """The processes below one PID 1, with the means to kill them and to remove what they leave."""

    __slots__ = ("_cgroup", "_cgroups", "_directory", "_is_stuck", "_pidfd", "pid")

    def __init__(self, directory: str, cgroups: CgroupTree, cgroup: str) -> None:
        self.pid = 0
        """The host's id of PID 1 if that is our child, whose id lasts until we reap it. Else 0."""
        self._directory = directory
        self._cgroups = cgroups
        self._cgroup = cgroup
        self._is_stuck = False
        self._pidfd: int | None = None
        """This refers to a PID 1 that is not our child, from its kill until it has gone."""

    def cgroup(self, controller: str) -> Path:
        return self._cgroups.limits_directory(controller, self._cgroup)

    def kill(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)  # The kernel then kills its whole pid namespace.
            return
        if self._pidfd is None and (pid := self._cgroups.aether_pid(self._cgroup)):
            with contextlib.suppress(OSError):  # It may have gone.
                self._pidfd = os.pidfd_open(pid)
        self._cgroups.kill_sandbox(self._cgroup)

    async def wait(self, timeout_s: float = _KILL_TIMEOUT_S) -> str:
        """Wait until the processes that were killed have gone, and say how PID 1 ended.

        A process that waits in the kernel, on a dead disk for example, cannot be killed. So after
        the timeout this returns anyway, and a task of its own reaps and removes what is left.
        """
        if not self._is_stuck:
            with trio.move_on_after(timeout_s):
                return await self._reap(poll_s=0.002)
            self._is_stuck = True
            log.error("a sandbox's process cannot be killed", extra={"cgroup": self._cgroup})
            trio.lowlevel.spawn_system_task(self._remove_once_gone)
        return "one of its processes is stuck in the kernel, and cannot be killed"

    async def _reap(self, poll_s: float) -> str:
        if not self.pid:
            # A process leaves its cgroup before it has finished exiting.
            if self._pidfd is not None:
                await trio.lowlevel.wait_readable(self._pidfd)
                os.close(self._pidfd)
                self._pidfd = None
            while self._cgroups.is_running(self._cgroup):
                await trio.sleep(poll_s)
            return "how is known only to its parent, an earlier daemon"
        pidfd = os.pidfd_open(self.pid)
        try:
            with trio.move_on_after(_KILL_ALL_AFTER_S) as timeout:
                await trio.lowlevel.wait_readable(pidfd)
            if timeout.cancelled_caught:
                self._cgroups.kill_sandbox(self._cgroup)  # in case one of them is blocking PID 1
                await trio.lowlevel.wait_readable(pidfd)
        finally:
            os.close(pidfd)
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.pid = 0
        return f"it was killed by signal {-code}" if code < 0 else f"it exited with {code}"

    async def _remove_once_gone(self) -> None:
        try:
            await self._reap(poll_s=1)
            await run_cleanup(self._remove_now)
        except OSError as error:
            log.error("cannot remove a sandbox", extra={"cause": str(error)})

    def remove(self) -> None:
        """Remove the cgroups and the directory, unless `wait` has had to leave that for later."""
        if not self._is_stuck:
            self._remove_now()

    def _remove_now(self) -> None:
        try:
            self._cgroups.remove_sandbox(self._cgroup)
        finally:
            remove_tree(self._directory)
