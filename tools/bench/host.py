"""Describes the machine and the build, for the record of a run."""

import contextlib
import importlib.resources
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any


def cores() -> int:
    return len(os.sched_getaffinity(0))


def memory_mb() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20


def commit() -> str:
    return importlib.resources.files("dsec").joinpath("commit").read_text().strip()


def _first_line(*command: str | Path) -> str | None:
    with contextlib.suppress(OSError):
        return subprocess.run(command, capture_output=True, text=True).stdout.partition("\n")[0]
    return None


def describe(state_dir: Path, cgroup_version: int) -> dict[str, Any]:
    """Return the facts about this machine that can explain a run's figures."""
    cpus = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpus)
    return {
        "processor": model[1] if model else None,
        "architecture": platform.machine(),
        "cores": cores(),
        "memory_mb": memory_mb(),
        "is_virtual": " hypervisor" in cpus,
        "has_kvm": os.path.exists("/dev/kvm"),
        "file_system": _first_line("findmnt", "-no", "FSTYPE", "--target", state_dir),
        "kernel": platform.release(),
        "cgroup_version": cgroup_version,
        "python": platform.python_version(),
        "peers": [
            _first_line(x, "--version") for x in ("crun", "runc", "bwrap") if shutil.which(x)
        ],
    }
