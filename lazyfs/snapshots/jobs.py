"""What the daemon asks of a snapshot worker, and what it gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from dsec.lazyfs.snapshots.selection import GraderFiles


class Overlay(Protocol):
    """A sandbox's root file system, as paths that a worker can open. Backends provide it."""

    @property
    def view(self) -> str:
        """The merged tree, as the sandbox sees it."""

    @property
    def upper(self) -> str:
        """The upper directory, which holds the sandbox's changes."""

    @property
    def link_index(self) -> str:
        """The index in which overlayfs keeps copied-up hard links. It need not exist."""

    @property
    def first_id(self) -> int:
        """What the sandbox's user id 0 is in all three."""


class OverlayPaths(NamedTuple):
    """An Overlay as plain data, which can be sent to a worker."""

    view: str
    upper: str
    link_index: str
    first_id: int


@dataclass(frozen=True, kw_only=True)
class Workspace:
    """The directory in which a job writes, and the limits on what it takes."""

    directory: Path
    max_bytes: int
    max_files: int
    kept_free: float
    """The bytes of the node's disk that the job must leave."""


@dataclass(frozen=True, kw_only=True)
class Source:
    """The changes that go into a new layer. Layers are given as directories, the lowest first."""

    overlay: OverlayPaths
    below: Sequence[str] = ()
    """The layers on which the new one will lie."""
    merged: Sequence[str] = ()
    """The layers between those and the upper directory, whose content goes into the new one too."""
    fixups: Sequence[str] = ()
    """Layers of `below` that correct directories' metadata. The new layer takes that over."""
    may_have_increments: bool = False
    """Whether the job is to leave a `manifest` in its workspace, if the file system allows."""
    earlier_manifest: Path | None = None
    """The manifest of an earlier copy, to which the new layer may be an increment."""


class Part(NamedTuple):
    """The paths to which a snapshot is limited. Any other change is ignored, deletions too."""

    without: frozenset[str] = frozenset()
    only: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class ResidueFilter:
    """What decides which changes `pack_diff` drops, beside its built-in rules."""

    exclude: Sequence[str]
    keep: Sequence[str]
    variables: Mapping[str, str]
    """The part of the sandbox's environment that says where programs keep their logins."""
    part: Part


@dataclass(frozen=True, kw_only=True)
class GraderFilter:
    """What decides which changes a grader gets."""

    files: GraderFiles
    tests: Sequence[str]
    """The directories of the layers that will lie above the new one."""


@dataclass(frozen=True, kw_only=True)
class LocalLayerJob:
    """Make a layer for forks or for a grader. It is left in `spool`, ready to be mounted."""

    workspace: Workspace
    source: Source
    grader: GraderFilter | None


@dataclass(frozen=True, kw_only=True)
class StoreLayerJob:
    """Make layers for the store. As an import does, it leaves `chunks` and each `N.index`."""

    workspace: Workspace
    source: Source
    residue: ResidueFilter | None = None
    folded: Sequence[str] = ()
    """Layers of `source.below` that become one more new layer, unless it is an increment."""


@dataclass(frozen=True, kw_only=True)
class GuestDiffJob:
    """Turn the changes that a guest has reported, in the file `told`, into a layer in `spool`."""

    workspace: Workspace


SnapshotJob = LocalLayerJob | StoreLayerJob | GuestDiffJob


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The result of any snapshot job."""

    dropped: dict[str, str] = field(default_factory=dict)
    """The paths that were left out, each with the reason. A long list is cut short."""
    dropped_count: int = 0
    refusal: str | None = None
    """What a guest's or a graded sandbox's changes hold that no layer can. Then none was made."""
    is_increment: bool = False
    """Whether the layer has to lie on the earlier copy."""
    is_empty: bool = False
    """Whether it is an increment with nothing in it. Then none was made."""
    has_manifest: bool = False
    dead_ranges: Sequence[Sequence[int]] = ()
    """The content of a stored copy that the increment hides: a layer, a start and an end each."""
