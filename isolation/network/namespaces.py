"""Working in another network namespace. These functions act on the calling thread alone."""

import contextlib
import os
from collections.abc import Iterator

from dsec.dsecd._native import ffi, lib

_OWN = {
    lib.CLONE_NEWNET: "/proc/thread-self/ns/net",
    lib.CLONE_NEWUTS: "/proc/thread-self/ns/uts",
}


@contextlib.contextmanager
def inside(namespace_fd: int | None, kind: int = lib.CLONE_NEWNET) -> Iterator[None]:
    """Run the block in a network namespace, or with None in a new one. `kind` may also be UTS.

    A socket that is opened there stays in that namespace afterwards.
    """
    with open(_OWN[kind], "rb", buffering=0) as home:
        status = lib.unshare(kind) if namespace_fd is None else lib.setns(namespace_fd, kind)
        if status:
            raise OSError(ffi.errno, os.strerror(ffi.errno))
        try:
            yield
        finally:
            if lib.setns(home.fileno(), kind):
                os.abort()  # the thread would go on to other work in the wrong namespace


def new() -> int:
    """Make a network namespace, and return a descriptor of it."""
    with inside(None):
        return os.open(_OWN[lib.CLONE_NEWNET], os.O_RDONLY)
