"""Has QEMU copy into a disk all that it still reads from its backing file."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

import trio

from dsec.isolation.vm.monitor import QemuError

_POLL_S = 0.02
_LONGEST_STALL_S = 300

Call = Callable[[str, object], Awaitable[object]]
"""Runs a QMP command, and returns its result, which cannot be trusted."""


class _Job(NamedTuple):
    has_ended: bool
    progress: object
    error: object


async def _find_job(call: Call, name: str) -> _Job | None:
    jobs = await call("query-jobs", None)
    for job in jobs if isinstance(jobs, list) else ():
        if isinstance(job, dict) and job.get("id") == name:
            has_ended = job.get("status") == "concluded"
            return _Job(has_ended, job.get("current-progress"), job.get("error"))
    return None


async def complete(call: Call, disk: str, base: str | None) -> None:
    """Return once the node `disk` needs nothing below it but the node `base`, if there is one."""
    if await _find_job(call, disk) is None:  # An earlier daemon may have begun it.
        arguments = {"job-id": disk, "device": disk, "auto-dismiss": False}
        if base:
            arguments |= {"base-node": base, "backing-file": ""}
        await call("block-stream", arguments)
    progress = None
    deadline = trio.current_time() + _LONGEST_STALL_S
    while (job := await _find_job(call, disk)) and not job.has_ended:
        if job.progress != progress:
            progress = job.progress
            deadline = trio.current_time() + _LONGEST_STALL_S
        elif trio.current_time() > deadline:
            raise QemuError(f"its saved disk has given nothing for {_LONGEST_STALL_S} s")
        await trio.sleep(_POLL_S)
    await call("job-dismiss", {"id": disk})
    if job is None or job.error:
        raise QemuError(f"its saved disk cannot be read: {ascii(job and job.error)[:200]}")
