"""Python source that the tests of core dumps run in sandboxes, on the host and in the lab."""

import resource
from pathlib import Path

CHANGE_THE_LIMIT = """
import contextlib, ctypes, os, platform, resource
resource.setrlimit(resource.RLIMIT_CORE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with contextlib.suppress(PermissionError):  # this one asks for the old value too
    resource.prlimit(os.getpid(), resource.RLIMIT_CORE, (0, 0))
# The C library uses prlimit for both. The older call is there too, and ignores the upper bits.
setrlimit = {"x86_64": 160, "aarch64": 164}[platform.machine()]
kind = ctypes.c_long(1 << 32 | resource.RLIMIT_CORE)
assert ctypes.CDLL(None).syscall(setrlimit, kind, bytes(16)) == 0
"""


def expected_limit():
    """Return a sandbox's core limit. The 0 that sudo sets stays, unless the host has a handler."""
    has_a_handler = Path("/proc/sys/kernel/core_pattern").read_text().startswith("|")
    return int(has_a_handler or resource.getrlimit(resource.RLIMIT_CORE)[1] != 0)
