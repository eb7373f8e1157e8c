"""The machine that a function call sees, which has the size of its memory limit.

`_native/executor/machine.h` says how it is shown. The cgroup files are plain ones that hold only
limits. The executor's real cgroup would also show what earlier calls have used.
"""

import functools
from pathlib import Path
from typing import NamedTuple

from dsec.isolation import machine_view
from dsec.isolation.backend import Limits

_PERIOD_US = 100_000
_UNLIMITED_V1 = 0x7FFF_FFFF_FFFF_F000
_DIRECTORY = ".machine"
_ALL_MEMORY = ("MemTotal", "MemFree", "MemAvailable", "CommitLimit")
_AS_ON_THE_HOST = ("Hugepagesize", "VmallocTotal")


class Machine(NamedTuple):
    """The size that a call is shown."""

    memory_bytes: int
    cpus: int

    @classmethod
    def for_limit(cls, memory_bytes: int) -> "Machine":
        """Return the machine for a memory limit.

        It has as many CPUs as a container with that limit on memory, and none on CPUs.
        """
        limits = Limits(memory_bytes, cpu_cores=None, pids=0, shm_bytes=0, disk_bytes=None)
        return cls(memory_bytes, machine_view.visible_cpus(limits))


def _meminfo(machine: Machine) -> str:
    """Return the host's rows, with the figures of a machine whose memory is all free."""
    lines = []
    for line in Path("/proc/meminfo").read_text().splitlines():
        name = line.partition(":")[0]
        if name not in _AS_ON_THE_HOST:
            number = machine.memory_bytes >> 10 if name in _ALL_MEMORY else 0
            unit = " kB" if line.endswith(" kB") else ""
            line = f"{name + ':':<15} {number:>8}{unit}"
        lines.append(line + "\n")
    return "".join(lines)


@functools.lru_cache(maxsize=64)
def files_of(machine: Machine, cgroup_version: int, max_pids: int) -> dict[str, str]:
    """Return the texts that describe the machine, by their paths below /sys/fs."""
    cpus = f"0-{machine.cpus - 1}" if machine.cpus > 1 else "0"
    quota_us = machine.cpus * _PERIOD_US
    limits: dict[str, int | str]
    if cgroup_version == 2:
        limits = {
            "cgroup.controllers": "cpuset cpu memory pids",
            "memory.max": machine.memory_bytes,
            "memory.high": "max",
            "memory.swap.max": 0,
            "cpu.max": f"{quota_us} {_PERIOD_US}",
            "cpuset.cpus.effective": cpus,
            "pids.max": max_pids,
        }
    else:
        limits = {
            "memory/memory.limit_in_bytes": machine.memory_bytes,
            "memory/memory.soft_limit_in_bytes": _UNLIMITED_V1,
            "memory/memory.memsw.limit_in_bytes": machine.memory_bytes,
            "cpu/cpu.cfs_quota_us": quota_us,
            "cpu/cpu.cfs_period_us": _PERIOD_US,
            "cpuset/cpuset.cpus": cpus,
            "pids/pids.max": max_pids,
        }
    return {
        f"{_DIRECTORY}/meminfo": _meminfo(machine),
        f"{_DIRECTORY}/cpuinfo": machine_view.cpuinfo(machine.cpus),
        f"{_DIRECTORY}/online": f"{cpus}\n",
        **{f"cgroup/{name}": f"{value}\n" for name, value in limits.items()},
    }
