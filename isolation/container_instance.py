"""One container, as the host sees it."""

import contextlib
import math
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Self

import trio

from dsec.dsecd._native import clone_root, lib, measure_tree
from dsec.dsecd.common.blocking import run_blocking, run_cleanup
from dsec.isolation import deleted_files
from dsec.isolation.aether import Aether
from dsec.isolation.backend import Ending, Overlay, Usage
from dsec.isolation.cgroup_host import UNIFIED, Cgroup
from dsec.isolation.cgroups import CgroupTree
from dsec.isolation.container_plan import FIRST_HELD, NAMED_LATER
from dsec.isolation.disks import IMAGE, Disks
from dsec.isolation.id_ranges import first_id_of
from dsec.isolation.network import namespaces
from dsec.isolation.network.reuse import Namespace
from dsec.isolation.plan_parts import etc_files
from dsec.isolation.process_tree import ProcessTree, is_stopped
from libdsec.errors import DSecError, Unavailable

_NEARLY_FULL_BYTES = 256 << 10
_FREEZE_TIMEOUT_S = 120
_MAX_HELD_MOUNTS = 4
"""In a burst of stops, each PID 1 takes its own mounts apart, so that all cores do that work."""

_held_mounts: set[int] = set()


class Container(ProcessTree):
    """A running container. It implements `Instance` and `HostProcesses`, which describe it.

    A VM's QEMU runs in one too, as its jail.
    """

    __slots__ = (
        "_changes_lock",
        "_disks",
        "_freezes",
        "_holds",
        "_mounts_fd",
        "_name_fds",
        "aether",
        "network_namespace",
    )

    runs_commands = True
    is_aether_trusted = True
    hold_stops_timeouts = True
    has_balloon = False
    has_tap = False

    def __init__(
        self, aether: Aether, directory: str, cgroups: CgroupTree, cgroup: str, disks: Disks
    ) -> None:
        super().__init__(directory, cgroups, cgroup)
        self.aether = aether
        self.network_namespace: Namespace | None = None
        self._disks = disks
        self._freezes = 0
        self._holds = 0
        self._mounts_fd: int | None = None
        self._name_fds: tuple[int, ...] = ()
        self._changes_lock: trio.Lock | None = None  # Few containers ever need it.

    @property
    def host_processes(self) -> Self:
        return self

    @property
    def directory(self) -> Path:
        return Path(self._directory)

    def held_files(self, count: int) -> list[str]:
        """Return paths to the first `count` files of `VmmOptions.held`."""
        pid = self._aether_pid()
        return [f"/proc/{pid}/fd/{FIRST_HELD + index}" for index in range(count)]

    def terminals(self) -> int:
        return len(os.listdir(f"/proc/{self._aether_pid()}/root/dev/pts")) - 1  # less ptmx

    def is_aether_stopped(self) -> bool:
        return is_stopped(self._aether_pid())

    def cpu_ns(self) -> int:
        return 1000 * int(Cgroup(self.cgroup(UNIFIED)).cpu_stat["usage_usec"])

    def stalled_ns(self) -> int:
        with contextlib.suppress(OSError):  # it may be gone by now
            return self._cgroups.stalled_ns(self._cgroup)
        return 0

    def memory_stalled_ns(self) -> int:
        with contextlib.suppress(OSError):
            return self._cgroups.memory_stalled_ns(self._cgroup)
        return 0

    def kill(self) -> None:
        """Kill it. Its mounts are held until `remove`, so that a stop need not wait for them."""
        if self.pid and self._mounts_fd is None and len(_held_mounts) < _MAX_HELD_MOUNTS:
            with contextlib.suppress(OSError):  # It may have exited.
                self._mounts_fd = os.open(f"/proc/{self.pid}/ns/mnt", os.O_RDONLY)
                _held_mounts.add(self._mounts_fd)
        super().kill()

    async def destroy(self) -> None:
        """Kill and remove a container that never became a sandbox."""
        self.aether.close(lambda: Unavailable("the sandbox did not start"))
        self._close_names()
        self.kill()
        await self.wait()
        try:
            await run_cleanup(self.remove)
        finally:
            if self.network_namespace:
                self.network_namespace.release()

    def has_exited(self) -> bool:
        """Return whether PID 1, which must be this process's child, has ended."""
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def open_names(self) -> None:
        """Open the places where a container that was made ahead has its name, for `assign`."""
        if self._name_fds:
            return
        for name in NAMED_LATER:
            path = f"/proc/{self.pid}/root/dev/.{name}"
            self._name_fds += (os.open(path, os.O_WRONLY),)
            os.unlink(path)
        self._name_fds += (os.open(f"/proc/{self.pid}/ns/uts", os.O_RDONLY),)

    def _close_names(self) -> None:
        for fd in self._name_fds:
            os.close(fd)
        self._name_fds = ()

    def assign(self, sandbox_id: str, hostname: str) -> None:
        """Make a container that was made ahead a sandbox. Nothing has run in it so far."""
        directory = f"{os.path.dirname(self._directory)}/{sandbox_id}"
        os.rename(self._directory, directory)
        self._directory = directory
        texts = etc_files(hostname)
        self.open_names()
        *files, namespace = self._name_fds
        try:
            for name, fd in zip(NAMED_LATER, files, strict=True):
                os.ftruncate(fd, os.write(fd, texts[name].encode()))
            with namespaces.inside(namespace, lib.CLONE_NEWUTS):
                socket.sethostname(hostname)
        finally:
            self._close_names()
        self.aether.touch()  # From now on it outlives the daemon.

    def processes(self) -> list[int]:
        return self._cgroups.processes(self._cgroup)

    def is_quiescent(self) -> bool:
        return self._cgroups.is_quiescent(self._cgroup)

    def has_met_pids_limit(self) -> bool:
        with (
            contextlib.suppress(OSError),
            open(f"{self.cgroup('pids')}/pids.events", "rb", 0) as events,
        ):
            return not events.read(64).startswith(b"max 0\n")
        return False

    def is_disk_full(self) -> bool:
        with contextlib.suppress(OSError):
            disk = os.statvfs(f"/proc/{self._aether_pid()}/root")
            return (
                disk.f_bavail * disk.f_frsize < _NEARLY_FULL_BYTES
                or disk.f_files > disk.f_favail == 0
            )
        return False

    def _aether_pid(self) -> int:
        return self.pid or self._cgroups.aether_pid(self._cgroup)

    def host_memory_bytes(self, limit_bytes: int) -> int:
        return limit_bytes

    def read_usage(self) -> Usage:
        return self._cgroups.usage(self._cgroup)

    def memory_peak_bytes(self) -> int:
        return self._cgroups.memory_peak(self._cgroup)

    async def usage(self) -> Usage:
        return self.read_usage()

    async def disk_bytes_inside(self) -> int:
        size, _ = await run_blocking(self.disk_usage)
        return size

    def disk_usage(self, enough: Sequence[float] = (math.inf, math.inf)) -> tuple[int, int]:
        if os.path.exists(f"{self._directory}/{IMAGE}"):
            with contextlib.suppress(OSError):  # it may be gone by now
                disk = os.statvfs(f"/proc/{self._cgroups.aether_pid(self._cgroup)}/root")
                return (disk.f_blocks - disk.f_bfree) * disk.f_frsize, 1
        size, entries = measure_tree(self._directory, enough)
        with contextlib.suppress(OSError):
            deleted = self.find_deleted_files()
            size, entries = size + deleted.size, entries + deleted.entries
        return size, entries

    def find_deleted_files(self, beside: str | None = None) -> deleted_files.DeletedFiles:
        pids = [self._aether_pid(), *self.processes()]
        return deleted_files.find(pids, beside or self._directory)

    def bytes_written(self) -> int:
        with contextlib.suppress(OSError):  # it may be gone by now
            return deleted_files.bytes_written([self._aether_pid(), *self.processes()])
        return 0

    def kill_processes(self) -> bool:
        try:
            pids = self.processes()
        except OSError:  # it has gone
            return False
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return bool(pids)

    def set_held(self, held: bool) -> None:
        self._holds += 1 if held else -1
        self.aether.set_held(self._holds > 0)

    def freeze(self, frozen: bool) -> None:
        self._freezes = max(0, self._freezes + (1 if frozen else -1))
        self._cgroups.freeze_sandbox(self._cgroup, self._freezes > 0)

    def is_frozen(self) -> bool:
        return self._cgroups.is_frozen(self._cgroup)

    async def suspend(self, is_wanted: Callable[[], bool]) -> None:
        """Do nothing: a container's memory can go only to swap, which the node sees to."""

    def is_suspended(self) -> bool:
        return False

    async def wake(self) -> None:
        """Do nothing, since a container is never suspended."""

    async def squeeze(self, should_continue: Callable[[], bool]) -> None:
        """Do nothing: the host's kernel knows which of a container's pages are free."""

    @contextlib.asynccontextmanager
    async def frozen_changes(self) -> AsyncIterator[Overlay]:
        aether = self.aether
        self._changes_lock = self._changes_lock or trio.Lock()
        async with self._changes_lock:
            with contextlib.ExitStack() as stack:
                try:
                    aether.check()
                    stack.callback(self.set_held, False)
                    self.set_held(True)
                    await aether.listing(os.urandom(16))  # Its answer shows that it has heard.
                    stack.callback(self.freeze, False)
                    self.freeze(True)
                    await self._wait_until_frozen()
                    yield await run_blocking(self.open_overlay, stack)
                except OSError as error:
                    aether.check()
                    raise Unavailable(f"cannot open the sandbox's changes: {error}") from None
                except DSecError:
                    aether.check()
                    raise
                aether.check()  # The files of one that has ended are being removed.

    async def _wait_until_frozen(self) -> None:
        began = trio.current_time()
        while not self.is_frozen():
            self.aether.check()
            waited = trio.current_time() - began
            if waited > _FREEZE_TIMEOUT_S:
                raise Unavailable("one of its processes is stuck, and cannot be frozen")
            await trio.sleep(min(waited / 2, 0.05))

    def open_overlay(self, stack: contextlib.ExitStack) -> Overlay:
        def path_of(fd: int) -> str:
            stack.callback(os.close, fd)
            return f"/proc/{os.getpid()}/fd/{fd}"

        pid = self._aether_pid()
        first_id = first_id_of(pid)
        view = path_of(clone_root(pid))  # first, since it keeps the sandbox's disk on its device
        changes = path_of(self._disks.open_changes(Path(self._directory)))
        return Overlay(view, f"{changes}/upper", f"{changes}/work/index", first_id)

    def open_upper(self, stack: contextlib.ExitStack) -> str:
        has_own_disk = os.path.exists(f"{self._directory}/{IMAGE}")
        return self.open_overlay(stack).upper if has_own_disk else f"{self._directory}/upper"

    def open_network(self) -> int:
        return os.open(f"/proc/{self._aether_pid()}/ns/net", os.O_RDONLY)

    async def attach_network(self, slot: int) -> None:
        """Do nothing: the host has given the container's end of the link its addresses."""

    def expect_repeat(self, op_id: bytes) -> None:
        """Do nothing: a container's aether is believed whenever it refuses a repeat."""

    def own_ending(self) -> Ending | None:
        return None

    def remove(self) -> None:
        if self._mounts_fd is not None:
            _held_mounts.remove(self._mounts_fd)
            os.close(self._mounts_fd)
            self._mounts_fd = None
        if self.network_namespace and not self._is_stuck:
            self.network_namespace.check()
        try:
            self._disks.release(self._directory)
        finally:
            super().remove()
