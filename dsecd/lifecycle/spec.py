"""The specification of a sandbox that is to be made, whatever kind of request asks for it."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from dsec.dsecd.backends.base import Request, SavedState
from dsec.dsecd.core.usage import Caller
from dsec.dsecd.host import gpus
from dsec.dsecd.lifecycle.image_settings import Overrides
from dsec.dsecd.sandboxes.sandbox import Setup
from dsec.isolation.network.rules import Rules
from dsec.lazyfs.store.catalog import Image
from libdsec.results import SandboxInfo


class MemoryLimit(enum.Enum):
    """Where a sandbox's memory limit comes from, which decides how the node treats it."""

    GIVEN = enum.auto()
    """The caller has named it. One that is too large for this node is refused."""
    DEFAULT = enum.auto()
    """The node chooses one that it can deliver."""
    INHERITED = enum.auto()
    """This node has granted it to the sandbox's parent already."""
    SAVED = enum.auto()
    """It is that of a saved VM, which may have run on a larger node."""


@dataclass(frozen=True, kw_only=True, slots=True)
class SandboxSpec:
    """All that the manager needs to know to make one sandbox.

    `run_args.py` builds one from a create's arguments. `copies.py` builds those of forks, graders
    and restored VMs.
    """

    request_id: bytes
    """The request that makes it, which is the first step in its trajectory."""
    origin: dict[str, Any]
    """The arguments that its trajectory records for that step."""
    caller: Caller
    info: SandboxInfo
    """A draft of its info. The launch adds what depends on the image, and on its reservation."""
    setup: Setup
    """A draft of its setup, in the same way."""
    rules: Rules
    gpus: gpus.Request
    node_labels: Mapping[str, str] = field(default_factory=dict)
    """The labels that its node must have."""
    memory_limit: MemoryLimit
    memory_up_to_mb: int | None = None
    """How far the node may raise a default limit."""

    overrides: Overrides | None = None
    """For a new sandbox, how its arguments change the image's settings. A copy has its own."""
    images: Sequence[Image] = ()
    """For a copy, its image and then its layers. A new sandbox's are looked up by name."""
    local_at: int | None = None
    """How many of those layers lie below `setup.local_layers`, if not all of them do."""
    state: SavedState | None = None
    has_moved: bool = False
    """Whether it comes from another node, and keeps the id and the log that it had there."""

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def is_grader(self) -> bool:
        return self.info.graded is not None

    def with_memory_limit(self, memory_mb: int) -> Self:
        if memory_mb == self.info.memory_limit_mb:
            return self
        info = dataclasses.replace(self.info, memory_limit_mb=memory_mb)
        return dataclasses.replace(self, info=info)

    def for_backend(self) -> Request:
        return Request(
            settings=self.setup.machine,
            memory_mb=self.info.memory_limit_mb,
            cores=self.info.cpu_cores_limit,
            disk_mb=self.info.disk_limit_mb,
            local_layers=self.setup.local_layers,
            local_at=self.local_at,
            state=self.state,
        )
