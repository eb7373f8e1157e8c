"""What all of the daemon's helper processes have in common.

A helper is a Python module that runs in a process of its own. It has one of two lifetimes:

- A service outlives the daemon, is adopted by the next one, and is restarted if it dies. `service`
  is the daemon's side of it, and `service_main` the helper's.
- A job worker ends with the daemon, or sooner. `job_pool` is the daemon's side of it, and
  `job_main` the helper's.
"""

import contextlib
import glob
import os
import signal
import sys
from pathlib import Path

import trio

from dsec.dsecd._native import lib

_PR_SET_PDEATHSIG = 1


def helper_command(module: str, *interpreter_options: str) -> list[str]:
    """Return the command that runs `module`, with nothing imported from the working directory."""
    return [sys.executable, "-P", *interpreter_options, "-m", module]


def helper_environment() -> dict[str, str]:
    """Return the daemon's environment without the store's credentials.

    A helper that needs them, as the layer server does, is given them in its settings.
    """
    return {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}


def end_with_parent(parent_pid: int) -> None:
    """Have this process killed when its parent dies, and leave all other signals to the parent."""
    lib.control_process(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0)
    if os.getppid() != parent_pid:
        os._exit(1)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # Its children would inherit SIG_IGN.


def children_of(pid: int) -> list[int]:
    """Return the ids of a process's children, with those that have died and are not reaped."""
    found: list[int] = []
    for path in glob.glob(f"/proc/{pid}/task/*/children"):
        with contextlib.suppress(OSError):  # The thread may have ended.
            found += map(int, Path(path).read_text().split())
    return found


def kill_job_workers() -> None:
    """Kill the children that share this process's session, as launchers and sandboxes do not."""
    for pid in children_of(os.getpid()):
        with contextlib.suppress(OSError):  # It may have been reaped meanwhile.
            if os.getsid(pid) == os.getsid(0):
                os.kill(pid, signal.SIGKILL)


class HelperProcess:
    """A handle on a service's process, which need not be a child of this daemon."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.gone = trio.Event()
        self._pidfd = os.pidfd_open(self.pid)
        self._memory = os.open(f"/proc/{self.pid}/statm", os.O_RDONLY)

    def is_alive(self) -> bool:
        """Return whether the process still has its memory.

        A dying process loses that before its files, so this turns false before a read from it can
        fail.
        """
        try:
            return not os.pread(self._memory, 2, 0).startswith(b"0 ")
        except OSError:
            return False

    def kill(self, number: int = signal.SIGKILL) -> None:
        with contextlib.suppress(OSError):  # it has gone
            signal.pidfd_send_signal(self._pidfd, number)

    async def reap(self) -> None:
        """Kill the process, wait for its end, and set `gone`."""
        self.kill()
        await trio.lowlevel.wait_readable(self._pidfd)
        with contextlib.suppress(ChildProcessError):  # an earlier daemon may have started it
            os.waitid(os.P_PIDFD, self._pidfd, os.WEXITED)
        os.close(self._pidfd)
        os.close(self._memory)
        self._memory = self._pidfd = -1
        self.gone.set()
