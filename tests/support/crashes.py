"""Python source that the tests of core dumps run in sandboxes, on the host and in the lab."""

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
