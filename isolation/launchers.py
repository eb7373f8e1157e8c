"""One shard's launchers, of which there are some for each variant of the seccomp filter."""

import contextlib
import fcntl
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from dsec.dsecd._native import AETHER
from dsec.isolation import seccomp
from dsec.isolation.file_locks import try_to_lock
from dsec.isolation.launcher import Launcher
from dsec.isolation.plan import Action
from libdsec.errors import Unavailable

LAUNCH_TIMEOUT_S = 120.0
_MAX_LAUNCHERS = 8
_MFD_EXEC = 0x10


def sealed(program: Path, mode: int = 0o111) -> int:
    """Return a descriptor of a copy of a program that nothing can change.

    By default no sandbox may read the copy. The kernel then counts the memory of a process that
    runs it as the host's, which shuts that process's /proc entries too.
    """
    flags = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
    try:
        fd = os.memfd_create(program.name, flags | _MFD_EXEC)
    except OSError:
        fd = os.memfd_create(program.name, flags)  # Before Linux 6.3, all are executable.
    with open(fd, "wb") as copy:
        copy.write(program.read_bytes())
        copy.flush()
        os.fchmod(fd, mode)
        seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
        return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)


def wait_for_lock(path: Path) -> int:
    """Wait for the lock on a file or a directory, take it, and return its descriptor. This blocks.

    Launchers inherit such a lock, and so do their children until they have become aether. The
    launchers of a process that was killed thus finish their plans first, and no container can
    appear after its successor has removed the strays.
    """
    fd = os.open(path, os.O_RDONLY)
    if try_to_lock(fd, LAUNCH_TIMEOUT_S):
        return fd
    os.close(fd)
    raise Unavailable("a process of an earlier daemon, such as dsec-launcher, is stuck; kill it")


class Launchers:
    """Starts launchers when they are first needed, and hands them out in turn.

    A launcher passes its filter on, so each variant has launchers of its own. The plain variant has
    one for each of `cores`, up to eight, and each of the rarer ones has one.
    """

    def __init__(self, first_plan: list[Action], lock_fd: int, cores: int) -> None:
        self.key = os.urandom(seccomp.KEY_SIZE)
        self._first_plan = first_plan
        self._lock = lock_fd
        self._plain_count = min(cores, _MAX_LAUNCHERS)
        self._by_variant: dict[seccomp.Variant, Iterator[Launcher]] = {}
        with contextlib.ExitStack() as stack:
            self._aether = sealed(AETHER)
            stack.callback(os.close, self._aether)
            self.watch_filter = seccomp.compile_watch(self.key)
            stack.callback(os.close, self.watch_filter)
            self._resources = stack.pop_all()
        self.close = self._resources.close

    def next(self, variant: seccomp.Variant) -> Launcher:
        if variant not in self._by_variant:
            self._by_variant[variant] = itertools.cycle(self._start(variant))
        return next(self._by_variant[variant])

    def _start(self, variant: seccomp.Variant) -> list[Launcher]:
        """Start all the launchers of a variant. On failure, none is left."""
        with contextlib.ExitStack() as stack:
            rules = seccomp.compile_filter(self.key, variant)
            stack.callback(os.close, rules)
            fds = [self._aether, rules, self._lock, self.watch_filter]
            launchers = [
                stack.enter_context(contextlib.closing(Launcher(self._first_plan, fds)))
                for _ in range(1 if any(variant) else self._plain_count)
            ]
            self._resources.enter_context(stack.pop_all())
        return launchers
