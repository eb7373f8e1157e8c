"""The files that show a sandbox a machine of its own size.

`_native/aether/machine.h` has the system calls that agree with them.
"""

import functools
import math
import mmap
import os
import re
from pathlib import Path

from dsec.isolation.backend import Limits
from dsec.isolation.plan import CWD, Action, Fd

BYTES_PER_CPU = 1 << 30
_READ_ONLY = 1  # MOUNT_ATTR_RDONLY
_NUMBERED_FIELDS = ("processor", "core id", "apicid", "initial apicid")


@functools.cache
def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0))


def visible_cpus(limits: Limits) -> int:
    """Return how many CPUs a sandbox is shown, which is never more than the node has.

    That is its CPU limit, rounded up. With no such limit, it is one for each GiB of memory.
    """
    if limits.cpu_cores:
        return min(math.ceil(limits.cpu_cores), _usable_cpus())
    return min(max(1, round(limits.memory_bytes / BYTES_PER_CPU)), _usable_cpus())


@functools.cache
def _cpuinfo_of_one(count: int) -> str:
    """Describe the host's first CPU as one of `count` cores in a socket, with "#" as its number."""
    text = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].replace("#", "") + "\n\n"
    values = dict.fromkeys(_NUMBERED_FIELDS, "#")
    values |= {"physical id": "0", "siblings": str(count), "cpu cores": str(count)}
    for field, value in values.items():
        text = re.sub(rf"(?m)^({field}\s*:).*", rf"\g<1> {value}", text)
    return text


def cpuinfo(count: int) -> str:
    """Return the text of /proc/cpuinfo on a machine with that many CPUs."""
    return "".join(_cpuinfo_of_one(count).replace("#", str(cpu)) for cpu in range(count))


def _shows_fewer_cpus(limits: Limits) -> bool:
    return visible_cpus(limits) != os.cpu_count()


def pages(limits: Limits) -> int:
    """Return how many pages of memory the files take."""
    if not _shows_fewer_cpus(limits):
        return 1
    return 2 + math.ceil(len(cpuinfo(visible_cpus(limits)).encode()) / mmap.PAGESIZE)


def _mount(name: str, path: str) -> list[Action]:
    """Return actions that move a new file onto a path in the root, read-only."""
    return [
        ("bind", name, f"/root{path}"),
        ("restrict", f"/root{path}", _READ_ONLY),
        ("unlink", name),
    ]


def actions(limits: Limits) -> list[Action]:
    """Return the actions that mount the files. Their working directory is the sandbox's /dev.

    aether later writes /proc/meminfo through `Fd.MEMINFO`.
    """
    memory: list[Action] = [
        ("create", CWD, "meminfo", ""),
        ("open", Fd.MEMINFO, CWD, "meminfo", os.O_WRONLY),
        *_mount("meminfo", "/proc/meminfo"),
    ]
    if not _shows_fewer_cpus(limits):
        return memory
    count = visible_cpus(limits)
    return [
        *memory,
        ("create-numbered", CWD, "cpuinfo", _cpuinfo_of_one(count), count),
        *_mount("cpuinfo", "/proc/cpuinfo"),
        ("create", CWD, "online", f"0-{count - 1}\n" if count > 1 else "0\n"),
        *_mount("online", "/sys/devices/system/cpu/online"),
    ]
