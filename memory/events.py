"""Waits for the kernel to say that memory is getting short."""

import contextlib
import os
import select
from pathlib import Path

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.memory.cgroup import MemoryCgroup
from libdsec.errors import Unavailable

# Stalled microseconds, in a window. Without CAP_SYS_RESOURCE only the second is allowed.
_TRIGGERS = (b"some 25000 500000\0", b"some 100000 2000000\0")
_WITHOUT_THREAD_S = 0.25


class PressureEvents:
    """Wakes a task when the host stalls for memory, or when a cgroup's use becomes high.

    On v1, the use is high each time that it passes one of the thresholds. On v2, it is high at
    `memory.high`.
    """

    def __init__(self, cgroup: MemoryCgroup, thresholds: range) -> None:
        self._cgroup = cgroup
        self._stack = contextlib.ExitStack()
        self._poll = self._stack.enter_context(select.epoll())
        self._nudge = self._eventfd()
        self._watch_stalls()
        if cgroup.is_v1:
            for threshold in thresholds:
                self._subscribe(self._nudge, "usage_in_bytes", str(threshold))
            self._subscribe(self._nudge, "pressure_level", "low,local")
        else:
            self._file = self._open(cgroup.directory / "memory.events.local", os.O_RDONLY)
            self._poll.register(self._file, select.EPOLLPRI)

    def close(self) -> None:
        self._stack.close()

    def _open(self, path: Path, flags: int) -> int:
        fd = os.open(path, flags)
        self._stack.callback(os.close, fd)
        return fd

    def _eventfd(self) -> int:
        fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._stack.callback(os.close, fd)
        self._poll.register(fd, select.EPOLLIN)
        return fd

    def _watch_stalls(self) -> None:
        """Watch the whole host's stalls, since other programs may be using up its memory."""
        for trigger in _TRIGGERS:
            with contextlib.suppress(OSError):
                fd = self._open(Path("/proc/pressure/memory"), os.O_RDWR | os.O_NONBLOCK)
                os.write(fd, trigger)
                self._poll.register(fd, select.EPOLLPRI)
                return

    def _subscribe(self, eventfd: int, name: str, argument: str) -> None:
        with (self._cgroup.directory / f"memory.{name}").open() as file:
            request = f"{eventfd} {file.fileno()} {argument}"
            (self._cgroup.directory / "cgroup.event_control").write_text(request)

    def nudge(self) -> None:
        """Wake the waiting task now."""
        os.eventfd_write(self._nudge, 1)

    async def wait(self, most_s: float | None) -> None:
        """Wait for an event, or for that long.

        The kernel reports a stall to only one poll, which trio's own would use up. So a thread
        polls.
        """
        try:
            await run_blocking(self._poll.poll, most_s, abandon_on_cancel=True)
        except Unavailable:  # No thread could be started, so look again soon.
            await trio.sleep(_WITHOUT_THREAD_S)
        except trio.Cancelled:
            self.nudge()
            raise
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._nudge)
        if not self._cgroup.is_v1:
            os.pread(self._file, 4096, 0)
