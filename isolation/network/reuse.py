"""Keeps the network namespaces that ended sandboxes never used, and gives them to new ones.

Making and ending a namespace is the dearest part of a container's life, and the kernel does much of
it under one lock. `_native/common/unused_network.h` says how a namespace is shown to be unused.
"""

import logging
import os
from pathlib import Path
from typing import NamedTuple, Protocol

from dsec.dsecd._native import ffi, lib
from dsec.isolation import id_ranges

log = logging.getLogger("dsec.network")


class Watch(NamedTuple):
    """The descriptors of the list of unused namespaces, and of the program that keeps it true."""

    list_fd: int
    program_fd: int


def start_watch(node_cgroup: Path) -> Watch | None:
    """Begin to note which namespaces get used. Return None if the host does not allow that."""
    cgroup = os.open(node_cgroup, os.O_RDONLY | os.O_DIRECTORY)
    list_fd = lib.unused_network_map(2 * id_ranges.RANGES)
    status = list_fd if list_fd < 0 else lib.unused_network_watch(list_fd, cgroup)
    os.close(cgroup)
    if status >= 0:
        return Watch(list_fd, status)
    if list_fd >= 0:
        os.close(list_fd)
    log.info("network namespaces will not be reused", extra={"cause": os.strerror(-status)})
    return None


class Link(Protocol):
    """A namespace's link to the router, which stays with it from one sandbox to the next."""

    chain: str

    def close(self) -> None: ...


class Namespace:
    """A container's network namespace, which the daemon holds open until `release`."""

    __slots__ = ("_cookie", "_pool", "fd", "is_unused", "link")

    def __init__(self, pool: "NamespacePool", fd: int, cookie: int) -> None:
        self.fd = fd
        self.link: Link | None = None
        self._pool = pool
        self._cookie = cookie
        self.is_unused = False
        """Whether `check` has found that it never had an IP socket, and so has sent nothing."""

    def spoil(self) -> None:
        """Keep it from ever being reused."""
        self.is_unused = False
        lib.unused_network_remove(self._pool.list_fd, self._cookie)

    def check(self) -> None:
        """Find out whether it is unused. Call this once all its processes have gone."""
        self.is_unused = lib.unused_network_check(self._pool.list_fd, self.fd, self._cookie) > 0

    def release(self) -> None:
        """Keep it for another container if `check` has found it unused, or else close it."""
        is_unused, self.is_unused = self.is_unused, False
        if is_unused:
            self._pool.add(self)
        else:
            self.close()

    def close(self) -> None:
        self.spoil()
        os.close(self.fd)
        self._pool.held -= 1
        if self.link:
            self.link.close()


class NamespacePool:
    """One shard's unused namespaces.

    At most `most_spare` are kept without a container. Each that is held takes a descriptor, so
    beyond `most_held` in all, a container's namespace is left to end with it.
    """

    def __init__(self, watch: Watch | None, *, most_spare: int, most_held: int) -> None:
        self.list_fd = watch.list_fd if watch else -1
        self.held = 0
        self._most_spare = most_spare
        self._most_held = most_held if watch else 0
        self._spare: dict[Namespace, None] = {}
        """The oldest comes first."""

    def hold(self, pid: int) -> Namespace | None:
        """Return the namespace of a new container in which nothing has run, if it can be held."""
        if self.held >= self._most_held:
            return None
        try:
            fd = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
        except OSError:
            return None
        cookie = ffi.new("uint64_t *")
        if lib.unused_network_add(self.list_fd, fd, cookie) < 0:
            os.close(fd)
            return None
        self.held += 1
        return Namespace(self, fd, cookie[0])

    def take(self, chain: str | None) -> Namespace | None:
        """Return a spare namespace that is linked with that chain if there is one, or has no link.

        With no chain, the container is to have no link.
        """
        for wanted in (chain, None):
            for namespace in reversed(self._spare):
                if (namespace.link and namespace.link.chain) == wanted:
                    del self._spare[namespace]
                    return namespace
        return None

    def add(self, namespace: Namespace) -> None:
        self._spare[namespace] = None
        self.trim(self._most_spare)

    def trim(self, most: int) -> None:
        """Close the oldest spare namespaces, until no more than that many are left."""
        while len(self._spare) > most:
            oldest = next(iter(self._spare))
            del self._spare[oldest]
            oldest.close()
