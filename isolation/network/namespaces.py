"""Working in another network namespace. These act on the calling thread alone."""

import contextlib
import os
from collections.abc import Iterator

from dsec.dsecd._native import ffi, lib

_OWN = "/proc/thread-self/ns/net"


@contextlib.contextmanager
def inside(namespace_fd: int | None) -> Iterator[None]:
    """None stands for a new one. What is opened there stays there."""
    with open(_OWN, "rb", buffering=0) as home:
        kind = lib.CLONE_NEWNET
        if lib.unshare(kind) if namespace_fd is None else lib.setns(namespace_fd, kind):
            raise OSError(ffi.errno, os.strerror(ffi.errno))
        try:
            yield
        finally:
            if lib.setns(home.fileno(), kind):
                os.abort()  # the thread would go on to other work in the wrong place


def new() -> int:
    with inside(None):
        return os.open(_OWN, os.O_RDONLY)
