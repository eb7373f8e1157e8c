"""What the daemon asks of a backend: a running aether, and the means to destroy it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from dsec.isolation.aether import Aether


@dataclass(frozen=True, slots=True)
class Limits:
    memory_bytes: int
    cpu_cores: float | None
    pids: int
    shm_bytes: int
    disk_bytes: int | None


class Guards(NamedTuple):
    """Paths in the root, with no link on the way."""

    pinned: Sequence[str] = ()
    """They cannot be moved or removed. The deepest come first."""
    protected: Sequence[str] = ()
    hidden: Sequence[str] = ()


class Device(NamedTuple):
    path: str
    """Below /dev."""
    major: int
    minor: int


class Accelerator(NamedTuple):
    devices: tuple[Device, ...]
    driver: str
    """A folder with its libraries and programs."""
    variables: tuple[tuple[str, str], ...]


class VmmOptions(NamedTuple):
    """For a container that runs QEMU. In place of layers it has the host's /usr, read-only."""

    shim: str
    held: Sequence[str]
    """Files that its aether keeps open."""
    has_kvm: bool


@dataclass(frozen=True, slots=True)
class Spec:
    id: str
    layers: list[str]
    """Folders where the layers are mounted, lowest first."""
    limits: Limits
    qos: str
    hostname: str
    user: str
    workdir: str
    ksm: bool
    fixed_layout: bool
    """With `ksm`: its programs' addresses are not random."""
    guards: Guards = Guards()  # noqa: RUF009
    accelerator: Accelerator | None = None
    qemu: VmmOptions | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    cpu_time_s: float
    memory_bytes: int
    memory_peak_bytes: int
    processes: int
    threads: int


class Overlay(NamedTuple):
    """A sandbox's root, by paths that root's other processes can open."""

    view: str
    upper: str
    link_index: str
    first_id: int
    """What the sandbox's id 0 is in all three."""


class Instance(Protocol):
    @property
    def aether(self) -> Aether: ...

    @property
    def has_tap(self) -> bool:
        """Whether its link leads on to a guest, which has the addresses."""

    @property
    def pid(self) -> int:
        """Of the process that all its others start from. It is valid just after the create."""

    def cgroup(self, controller: str) -> Path:
        """The one that holds its limits."""

    def processes(self) -> list[int]:
        """The host's ids of those that its limits apply to."""

    def is_still(self) -> bool:
        """Whether a pause has taken hold."""

    def has_met_pids_limit(self) -> bool: ...

    def is_disk_full(self) -> bool: ...

    def usage(self) -> Usage: ...

    def disk_usage(self, enough: Sequence[float] = (math.inf, math.inf)) -> tuple[int, int]:
        """The bytes and the entries that its changes take on the node's disk. It blocks.

        It may stop counting once either is `enough`.
        """

    def freeze(self, frozen: bool) -> None:
        """It thaws once each freeze has been undone, and on adoption."""

    def is_frozen(self) -> bool:
        """Whether a freeze has taken hold."""

    def open_overlay(self, stack: ExitStack) -> Overlay:
        """It blocks. The paths last as long as `stack`."""

    def open_upper(self, stack: ExitStack) -> str:
        """As `open_overlay`. It may still work once the sandbox has ended."""

    def open_network(self) -> int:
        """A descriptor of the namespace that its link is to end in."""

    def kill(self) -> None:
        """Starts the end of every process in the sandbox."""

    async def wait(self) -> str:
        """Returns once they are all gone, and says how aether ended."""

    def remove(self) -> None:
        """After `wait`, removes all that is left on the host. It blocks."""


class Survivor(NamedTuple):
    """A sandbox that an earlier daemon made, and that is still running."""

    instance: Instance
    idle_s: float
    was_frozen: bool
    """Whether that daemon died with the sandbox frozen, so that it has not run since."""


class Backend(Protocol):
    async def adopt(self, classes: Mapping[str, str]) -> dict[str, Survivor]:
        """Takes over those of these sandboxes, given with their `qos`, that are still running.

        All else that an earlier daemon left is cleared away. Call it once, before any create.
        """

    async def create(self, spec: Spec, settle: Callable[[Instance], None]) -> Instance:
        """Returns once commands can run, after `settle`. If it raises, nothing is left."""
