"""What the daemon asks of a backend: checking its arguments, and starting and copying sandboxes.

All that is done to a running sandbox goes through its `Instance`, which `isolation/backend.py`
describes. Commands, files, logs and timeouts are written once, above both interfaces.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import trio

from dsec.dsecd.common.single_flight import Report
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.host.host import Host
from dsec.dsecd.host.state import StateDirectory
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.backend import Instance, Overlay, PrepareHost, Spec, Survivor
from dsec.isolation.container import ContainerRuntime
from dsec.isolation.ready_made import ReadyMade
from dsec.lazyfs.stacks import Stack
from dsec.lazyfs.store.catalog import Image

Settings = dict[str, Any] | None
"""A backend's own settings for one sandbox. They are stored as JSON, and only it reads them."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Facilities:
    """The parts of the node that a backend is built on."""

    config: Config
    state: StateDirectory
    host: Host
    judge: Judge
    containers: ContainerRuntime
    """Every sandbox is a container, or runs inside one, and so inherits its confinement."""
    ready_made: ReadyMade
    nursery: trio.Nursery
    is_embedded: bool


class SavedState(Protocol):
    """What a backend has copied from a sandbox, other than layers, for new ones to start from."""

    @property
    def has_processes(self) -> bool:
        """Whether the new sandboxes go on with the original's running programs."""


@dataclass(frozen=True, kw_only=True)
class Copy:
    """A sandbox's state at one moment, from which its forks start."""

    local_layers: Sequence[str] = ()
    """The layers, known only to this node, that lie over the forks' images, lowest first."""
    state: SavedState | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Request:
    """The part of a sandbox's specification that its backend needs in order to prepare for it."""

    settings: Settings
    memory_mb: int
    cores: float | None
    disk_mb: int | None
    local_layers: Sequence[str]
    local_at: int | None
    """How many of the images' layers lie below the local ones, if not all of them do."""
    state: SavedState | None


class Launch(Protocol):
    """A sandbox that its backend is ready to start."""

    @property
    def extra_disk_mb(self) -> int:
        """The size of its disks beyond `disk_limit_mb`, for which the node has to keep room."""

    @property
    def is_emulated(self) -> bool: ...

    async def start(self, spec: Spec, prepare_host: PrepareHost, deadline: float) -> Instance:
        """Start it, and return once commands can run. If this raises, nothing is left."""


class Backend(Protocol):
    """One kind of sandbox. The methods are in the order in which a create calls them."""

    pulls_images: ClassVar[bool]
    """Whether an image that the store lacks is to be looked for in a registry."""
    can_be_saved: ClassVar[bool]
    """Whether its sandboxes can be stored with their memory, and so move between nodes."""

    def __init__(self, facilities: Facilities) -> None: ...

    def is_available(self) -> bool:
        """Say whether this host has the programs that it needs."""

    @staticmethod
    def check_arguments(args: Mapping[str, Any]) -> Settings:
        """Check its own run arguments, and raise Unsupported for any that it cannot enforce."""

    def memory_limit_within(self, stored: Settings, host_mb: int) -> int:
        """Return the largest memory limit with which a sandbox takes no more than that."""

    async def extra_layers(
        self, request: Request, deadline: float, report: Report
    ) -> tuple[Settings, list[Image]]:
        """Find the layers that it needs above the sandbox's own, such as a guest's kernel.

        The settings are returned too, so that a backend can record which ones it chose.
        """

    async def prepare(
        self,
        request: Request,
        images: Sequence[Image],
        stack: Stack,
        held: ExitStack,
        deadline: float,
        report: Report,
    ) -> Launch:
        """Do the slow work that needs no place on the node. `held` lasts until it has started."""

    async def adopt(self, survivor: Survivor) -> Survivor | None:
        """Take over the sandbox in a container that an earlier daemon left running."""

    def changes(self, sandbox: Sandbox, below: Stack) -> AbstractAsyncContextManager[Overlay]:
        """Give what a sandbox has changed in its root, for a snapshot or a grader.

        The changes stay as they are until the block ends. `below` has the sandbox's images.
        """

    def check_has_layers(self) -> None:
        """Raise Unsupported if its sandboxes' roots are not stacks of layers."""

    def copy_for_forks(
        self, parent: Sandbox, name: str, deadline: float, report: Report, *, with_processes: bool
    ) -> AbstractAsyncContextManager[Copy]:
        """Copy a sandbox. The copy lasts until the block ends.

        It is stored under `name`, so that a fork which is asked for again after a restart goes on
        from the same state.
        """
