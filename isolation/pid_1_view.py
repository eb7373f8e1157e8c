"""The directory that covers /proc/1 in a container. `_native/aether/main_process.h` says why."""

import os

from dsec.isolation.plan import CWD, Action, Fd

_TEMPLATE_DIRECTORY = "pid-1"
_MAIN_LINK = "/dev/.main"
_STAND_IN = "/proc/1/.stand-in"
_IO_COUNTERS = ("rchar", "wchar", "syscr", "syscw", "read_bytes", "write_bytes")
_STAND_IN_FILES = {
    "environ": "",
    "smaps": "",
    "smaps_rollup": "",
    "io": "".join(f"{name}: 0\n" for name in (*_IO_COUNTERS, "cancelled_write_bytes")),
}
_STAND_IN_LINKS = {"cwd": "/", "exe": "/bin/sh", **{f"fd/{n}": "/dev/null" for n in range(3)}}
_OF_THE_MAIN_PROCESS = {*_STAND_IN_FILES, "cwd", "exe", "fd", "fdinfo"}


def _target(name: str) -> str:
    if name == "root":
        return "/"
    return f"{_MAIN_LINK}/{name}" if name in _OF_THE_MAIN_PROCESS else f".real/{name}"


def template_actions() -> list[Action]:
    """Return the actions that build the directory in the mount template, the working directory."""
    top = _TEMPLATE_DIRECTORY
    stand_in = f"{top}/.stand-in"
    directories = (top, f"{top}/.real", stand_in, f"{stand_in}/fd", f"{stand_in}/fdinfo")
    return [
        *(("mkdir", CWD, directory, 0o755) for directory in directories),
        *(("symlink", CWD, f"{top}/{name}", _target(name)) for name in os.listdir("/proc/self")),
        *(("create", CWD, f"{stand_in}/{name}", text) for name, text in _STAND_IN_FILES.items()),
        *(("symlink", CWD, f"{stand_in}/{name}", to) for name, to in _STAND_IN_LINKS.items()),
    ]


def actions() -> list[Action]:
    """Return the actions that mount the directory, once a new /proc and /dev are there."""
    return [
        ("symlink", CWD, _MAIN_LINK, _STAND_IN),
        ("tree", Fd.SCRATCH, "/proc/1"),
        ("bind", f"/{_TEMPLATE_DIRECTORY}", "/proc/1"),
        ("attach", Fd.SCRATCH, CWD, "/proc/1/.real"),
    ]
