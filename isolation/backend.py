"""The interface between the daemon and a running sandbox, whatever isolates it.

`Spec` describes a sandbox that is to be started. `Instance` is one that runs: an aether to send
commands to, and the means to measure, hold and destroy it. Containers and VMs both implement it.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from dsec.isolation.aether import Aether
from dsec.isolation.deleted_files import DeletedFiles
from dsec.isolation.network.reuse import Namespace
from libdsec.results import Fault

VOLUME_FILES = "files"
"""The part of a volume's directory that containers mount."""


@dataclass(frozen=True, slots=True)
class Limits:
    """The most that a sandbox's processes may use together. None means no limit."""

    memory_bytes: int
    cpu_cores: float | None
    pids: int
    shm_bytes: int
    disk_bytes: int | None


class Guards(NamedTuple):
    """The paths that a sandbox may not change or see. None has a symbolic link on its way."""

    pinned: tuple[str, ...] = ()
    """Directories that cannot be moved or removed, the deepest first."""
    protected: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()


class Mount(NamedTuple):
    """A file system that a container has within its root."""

    kind: Literal["tmpfs", "volume", "own"]
    """The last shows a path of the root itself, through a mount that is above it."""
    target: str
    """This has no symbolic link on its way."""
    is_read_only: bool
    volume: str
    """A volume's directory, which lies beside those of the containers."""
    size_bytes: int
    """This and the rest are for a tmpfs."""
    mode: int
    owner: tuple[int, int]
    is_noexec: bool


class Device(NamedTuple):
    """A character device of the host that a sandbox may open."""

    path: str
    """Its path below /dev."""
    major: int
    minor: int


class Accelerator(NamedTuple):
    """All that a sandbox needs from the host to use some GPUs."""

    devices: tuple[Device, ...]
    driver: str
    """A directory with the driver's libraries and programs."""
    variables: tuple[tuple[str, str], ...]


class VmmOptions(NamedTuple):
    """Makes a container the jail of a QEMU. It has the host's /usr, read-only, and no layers."""

    shim: str
    """The library that is loaded into QEMU."""
    held: tuple[str, ...]
    """Files that the jail's aether keeps open."""
    has_kvm: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Spec:
    """Describes a sandbox that is to be started, with every choice already made."""

    id: str
    layers: tuple[str, ...]
    """The directories where its layers are mounted, lowest first."""
    limits: Limits
    qos: str
    hostname: str
    user: str
    workdir: str
    ksm: bool = False
    fixed_layout: bool = False
    """Whether its programs' addresses are not random, so that KSM finds more equal pages."""
    guards: Guards = field(default_factory=Guards)
    mounts: tuple[Mount, ...] = ()
    """The outer ones come first."""
    accelerator: Accelerator | None = None
    qemu: VmmOptions | None = None
    link_chain: str | None = None
    """If it is going to be linked to the router, the firewall's chain for its rules."""
    is_repeatable: bool = False
    """Whether its layers are stored ones, so that others like it are likely to be asked for."""
    is_made_ahead: bool = False
    """Whether no sandbox has been asked for yet, so that `id` and `hostname` are provisional."""


@dataclass(frozen=True, slots=True)
class Usage:
    """What a sandbox's processes use now, and have used so far."""

    cpu_time_s: float
    memory_bytes: int
    memory_peak_bytes: int
    processes: int
    threads: int


class Overlay(NamedTuple):
    """A sandbox's root and its changes, as paths that the node's helper processes can open."""

    view: str
    upper: str
    link_index: str
    first_id: int
    """The host's id for the sandbox's root user, in all three directories."""


class Ending(NamedTuple):
    """Why a sandbox has ended without being told to."""

    reason: str
    fault: Fault
    detail: str
    has_hung: bool = False
    """Whether it stopped answering, as opposed to crashing."""
    noticed_within_s: float = 0
    """How long before now the cause may lie."""


class HostProcesses(Protocol):
    """The view that the host has of a sandbox whose processes run on the host's own kernel.

    Such processes draw on the host's tables and can hold its disk through deleted files. A guest
    has a kernel and a disk of its own, so none of this applies to it.
    """

    def terminals(self) -> int:
        """Count the terminals that it has open."""

    def is_aether_stopped(self) -> bool:
        """Say whether a signal or a debugger has stopped its aether."""

    def find_deleted_files(self, beside: str | None = None) -> DeletedFiles:
        """Measure what it holds outside any directory, on its own disk or on that of `beside`.

        This blocks.
        """

    def bytes_written(self) -> int:
        """Return a lower bound on what its processes have ever written to files. This blocks."""

    def kill_processes(self) -> bool:
        """Kill all but aether, and say whether there were any. The sandbox must be frozen."""

    def open_upper(self, stack: ExitStack) -> str:
        """Return the directory of its changes, which lasts as long as `stack`. This blocks.

        It may still work once the sandbox has ended.
        """

    def open_overlay(self, stack: ExitStack) -> Overlay:
        """Return its root, which lasts as long as `stack`, even past its end. This blocks."""

    def memory_peak_bytes(self) -> int:
        """Return the most that it has had, until its cgroups are removed."""

    def frozen_changes(self) -> AbstractAsyncContextManager[Overlay]:
        """Stop everything in the sandbox, and its commands' clocks, and give its changes."""


class Instance(Protocol):
    """A running sandbox, as the host controls it. The daemon's `Sandbox` has one."""

    @property
    def aether(self) -> Aether:
        """The connection to its first process, which runs its commands."""

    @property
    def runs_commands(self) -> bool:
        """False for a full VM whose disk has no aether, and which offers only its ports."""

    @property
    def is_aether_trusted(self) -> bool:
        """Whether its aether is out of the agent's reach, and reports on the host's kernel.

        Only then can what aether says earn the agent a retry.
        """

    @property
    def host_processes(self) -> HostProcesses | None:
        """The host's view of its processes, or None if they run on a kernel of their own."""

    @property
    def pid(self) -> int:
        """The process that all its others start from. This is valid just after the create."""

    # Measuring.

    def cgroup(self, controller: str) -> Path:
        """Return the cgroup that holds its limits."""

    def processes(self) -> list[int]:
        """Return the host's ids of the processes that its limits apply to."""

    def host_memory_bytes(self, limit_bytes: int) -> int:
        """Return the most memory that it can take on the host, given its commands' limit."""

    def has_met_pids_limit(self) -> bool: ...

    def is_disk_full(self) -> bool: ...

    async def usage(self) -> Usage: ...

    def disk_usage(self, enough: Sequence[float] = (math.inf, math.inf)) -> tuple[int, int]:
        """Count the bytes and the entries that its changes take on the node's disk. This blocks.

        It may stop counting once either number has reached the one in `enough`.
        """

    async def disk_bytes_inside(self) -> int:
        """Return the size of its changes as its own programs see it. Call `usage` first."""

    # Holding and pausing.

    @property
    def hold_stops_timeouts(self) -> bool:
        """Whether its commands' timeouts stand still during `set_held`."""

    def set_held(self, held: bool) -> None:
        """Keep its commands from running, until each hold has been undone or the daemon ends."""

    def freeze(self, frozen: bool) -> None:
        """Freeze all of it, aether too. It thaws once each freeze is undone, and on adoption."""

    def is_frozen(self) -> bool:
        """Say whether a freeze has taken hold."""

    def is_quiescent(self) -> bool:
        """Say whether a pause has taken hold."""

    async def suspend(self, is_wanted: Callable[[], bool]) -> None:
        """Move a paused sandbox's memory to the disk, if it has a way to do that without swap."""

    def is_suspended(self) -> bool: ...

    async def wake(self) -> None:
        """Undo `suspend`."""

    @property
    def has_balloon(self) -> bool:
        """Whether it holds memory that it does not use, which only `squeeze` can free."""

    async def squeeze(self, should_continue: Callable[[], bool]) -> None:
        """Take back the memory that it does not use, for as long as `should_continue` says so."""

    # Its network.

    @property
    def has_tap(self) -> bool:
        """Whether its link leads on to a guest, which has the addresses."""

    @property
    def network_namespace(self) -> Namespace | None:
        """Its network namespace, if the daemon holds that in order to reuse it."""

    def open_network(self) -> int:
        """Open the network namespace that its link is to end in."""

    async def attach_network(self, slot: int) -> None:
        """Finish setting up its link, once the host's side of that slot is in place."""

    # Its operations, and its end.

    def expect_repeat(self, op_id: bytes) -> None:
        """Note that aether may refuse this operation, since an earlier daemon may have run it."""

    def own_ending(self) -> Ending | None:
        """Return why it has ended by itself, if more is known than that its aether has gone."""

    def kill(self) -> None:
        """Start the end of every process in the sandbox."""

    async def wait(self) -> str:
        """Wait until they have all gone, and say how aether ended."""

    def remove(self) -> None:
        """After `wait`, remove all that is left of it on the host. This blocks."""


PrepareHost = Callable[[Instance], None]
"""Gives a new sandbox its CPUs and its scheduling, before its first command can run."""


class Survivor(NamedTuple):
    """A sandbox that an earlier daemon made, and that is still running."""

    instance: Instance
    idle_s: float
    was_frozen: bool
    """Whether that daemon died with the sandbox frozen, so that it has not run since."""
