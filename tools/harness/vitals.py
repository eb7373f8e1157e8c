"""The vitals log: one line a second on the host's memory, written through to the disk.

If the machine goes down during a test or a benchmark, the last lines say what was running and what
the host was short of. CONTRIBUTING.md describes the fields.
"""

import contextlib
import fcntl
import json
import os
import time
from pathlib import Path

from dsec.isolation.cgroup_host import Cgroup
from dsec.isolation.host_records import boot_id
from dsec.memory.cgroup import MemoryCgroup, read_numbers

MAX_BYTES = 8 << 20
"""A log of this size is renamed to NAME.1, which replaces any older one."""
_UNRECLAIMABLE = ("SUnreclaim", "KernelStack", "PageTables", "Percpu", "Unevictable")


def _pressure() -> dict[str, float]:
    """Return, for each resource, the percentage of the last 10 s in which a task waited for it."""
    shares = {}
    for resource in ("cpu", "memory", "io"):
        with contextlib.suppress(OSError):  # the kernel may have pressure accounting turned off
            average = Path("/proc/pressure", resource).read_text().split()[1]
            shares[resource] = float(average.removeprefix("avg10="))
    return shares


def measure(case: str, memory: MemoryCgroup, pids: Cgroup) -> dict[str, object]:
    """Take one reading of the host, and of the run that these two cgroups hold."""
    host_kib = read_numbers(Path("/proc/meminfo"))
    return {
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "boot_id": boot_id(),
        "run": memory.directory.name,
        "case": case,
        "available_mb": host_kib["MemAvailable"] >> 10,
        "unreclaimable_mb": sum(host_kib[name] for name in _UNRECLAIMABLE) >> 10,
        "dirty_mb": (host_kib["Dirty"] + host_kib["Writeback"]) >> 10,
        "pressure": _pressure(),
        "oom_kills": read_numbers(Path("/proc/vmstat"))["oom_kill"],
        "run_memory_mb": memory.used() >> 20,
        "run_pids": pids.pids_current,
    }


def append(log: Path, reading: dict[str, object]) -> None:
    """Add one line, and return when it is on the disk. Several runs may share a log."""
    with log.open("ab", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        is_new = os.fstat(file.fileno()).st_size == 0
        file.write(json.dumps(reading).encode() + b"\n")
        with contextlib.suppress(FileNotFoundError):  # another run has just renamed it
            if file.tell() >= MAX_BYTES and os.path.samestat(log.stat(), os.fstat(file.fileno())):
                log.rename(f"{log}.1")
        fcntl.flock(file, fcntl.LOCK_UN)
        os.fdatasync(file.fileno())
    if is_new:  # its name must survive a crash too
        directory = os.open(log.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
