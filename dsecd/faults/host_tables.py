"""Tables of the host's kernel that all sandboxes draw on, as a source of outages."""

import contextlib
import math
import time
from pathlib import Path

from dsec.dsecd.faults.outages import Effect, Outage
from dsec.dsecd.sandboxes.sandbox import Sandbox

_MANY_TERMINALS = 128
"""Half of a sandbox's own limit. One that holds as many has a part in the shortage."""
_LEAST_FREE_AIO_SHARE = 1 / 16
"""A program reserves many requests at once, and a database some thousands."""


def _setting(name: str) -> int:
    return int(Path("/proc/sys", name).read_bytes())


def _terminals_have_run_out() -> bool:
    """Say whether the host has no terminal left for a sandbox.

    The reserve is for the host's own /dev/pts, and the kernel never gives out the last one.
    """
    usable = _setting("kernel/pty/max") - _setting("kernel/pty/reserve") - 1
    return _setting("kernel/pty/nr") >= usable


def _aio_has_run_out() -> bool:
    with contextlib.suppress(FileNotFoundError):  # the kernel may be built without it
        return _setting("fs/aio-nr") > _setting("fs/aio-max-nr") * (1 - _LEAST_FREE_AIO_SHARE)
    return False


class HostTableSource:
    """Says when others hold all the host's terminals, or its capacity for asynchronous I/O.

    The kernel counts no refusals for these, so they are checked only after work has failed.
    """

    def __init__(self) -> None:
        self._aio_full_since = math.inf  # in seconds since the epoch

    def poll(self) -> None:
        """Note since when the table for asynchronous I/O has been full. Call this regularly."""
        is_full = _aio_has_run_out()
        self._aio_full_since = min(self._aio_full_since, time.time()) if is_full else math.inf

    def outages(self, sandbox: Sandbox, origin: Sandbox | None, since: float) -> list[Outage]:
        """Return an outage for each table that others have exhausted.

        `origin` is the sandbox that this one grades, or was forked from.
        """
        processes = sandbox.instance.host_processes
        if processes is None:
            return []  # a VM has tables of its own
        found = []
        now = time.monotonic()
        with contextlib.suppress(OSError):  # the sandbox has gone
            if _terminals_have_run_out() and processes.terminals() < _MANY_TERMINALS:
                cause = "the host ran out of terminals (kernel.pty.max)"
                found.append(Outage("terminals", cause, since, now, Effect.EXHAUSTED))
            suspects = [sandbox, origin] if origin else [sandbox]
            if _aio_has_run_out() and all(map(self._cannot_have_filled_aio, suspects)):
                cause = "the host ran out of room for asynchronous I/O (fs.aio-max-nr)"
                found.append(Outage("aio", cause, since, now, Effect.EXHAUSTED))
        return found

    def _cannot_have_filled_aio(self, sandbox: Sandbox) -> bool:
        """Say whether the table was full before the sandbox existed, or the sandbox has no process.

        A process can hide what it holds of that table, so only these two facts clear a sandbox.
        """
        if self._aio_full_since < sandbox.info.created_at:
            return True
        try:
            return not sandbox.instance.processes()
        except OSError:  # It has just gone, and its processes with it.
            return True
