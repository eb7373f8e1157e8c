"""Measures how much CPU time the node would give a new sandbox of some class."""

import os
import subprocess
from pathlib import Path

import trio

from dsec.isolation.cgroups import CgroupTree

_SPIN = "ulimit -t 5; while :; do :; done"  # the limit ends it if the daemon dies meanwhile
_MEASURED_FOR_S = 1


def _cpu_time_s(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


async def share_of_a_cpu(cgroups: CgroupTree, qos: str) -> float:
    """Return the share of one CPU that a new sandbox of that class would get, or raise OSError.

    A shell spins for a second to measure it, in a cgroup beside the sandboxes of that class.
    """
    directory = cgroups.root("cpu") / qos / f"probe-{os.urandom(8).hex()}"
    directory.mkdir(mode=0o755)
    try:
        spinner = await trio.lowlevel.open_process(["sh", "-c", _SPIN], stdin=subprocess.DEVNULL)
        try:
            await trio.Path(directory / "cgroup.procs").write_text(str(spinner.pid))
            began = trio.current_time()
            before_s = _cpu_time_s(spinner.pid)
            await trio.sleep(_MEASURED_FOR_S)
            return (_cpu_time_s(spinner.pid) - before_s) / (trio.current_time() - began)
        finally:
            spinner.kill()
            with trio.CancelScope(shield=True):
                await spinner.wait()
    finally:
        directory.rmdir()
