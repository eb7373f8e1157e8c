"""Reads a frozen sandbox's changes: all of them, or only those since an earlier copy."""

import contextlib
import functools
import os
import time
from dataclasses import dataclass

from dsec.lazyfs.building.erofs import Inode, Layout
from dsec.lazyfs.layer_view import LayerView, is_within
from dsec.lazyfs.snapshots import manifest, stamps
from dsec.lazyfs.snapshots.changes import Changes, add_missing_directories, read_link
from dsec.lazyfs.snapshots.credential_files import Homes
from dsec.lazyfs.snapshots.increments import Increment, NeedsWholeCopy
from dsec.lazyfs.snapshots.inodes import Directory, Spool, open_top
from dsec.lazyfs.snapshots.jobs import GraderFilter, Part, ResidueFilter, Source, Workspace
from dsec.lazyfs.snapshots.links import LinkTargets
from dsec.lazyfs.snapshots.manifest import Manifest
from dsec.lazyfs.snapshots.residue import Rules
from dsec.lazyfs.snapshots.selection import Selection
from dsec.lazyfs.snapshots.tracking import NeedsAllNames, Tracker
from libdsec.rooted_paths import resolve

_DEAD_BYTES_ALWAYS_ALLOWED = 16 << 20
_MAX_DEAD_RANGES = 512
"""Each costs a stored copy up to two reads of the store, to blank it."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The tree of a new layer, whose files' content is in the spool."""

    root: Inode
    dropped: list[tuple[str, str]]
    increment: Increment | None = None
    """This is None if the sandbox's file system does not allow for increments."""
    builds_on_earlier: bool = False
    filters: str = ""

    def manifest(self, layout: Layout) -> Manifest | None:
        if self.increment is None:
            return None
        return self.increment.manifest(layout, self.filters, self.dropped)


def dead_ranges(increment: Increment) -> list[tuple[int, int, int]]:
    """Return the content that an increment hides, each range as a layer, a start and an end."""
    ranges: list[tuple[int, int, int]] = []
    for layer, start, size in sorted((f.layer, f.offset, f.size) for f in increment.dead_files):
        if ranges and (ranges[-1][0], ranges[-1][2]) == (layer, start):
            ranges[-1] = (layer, ranges[-1][1], start + size)
        elif size:
            ranges.append((layer, start, start + size))
    return ranges


class _Reader:
    """Reads one sandbox's changes through its filter, as often as it takes."""

    def __init__(
        self,
        source: Source,
        workspace: Workspace,
        spool: Spool,
        filter: ResidueFilter | GraderFilter | None,
        stack: contextlib.ExitStack,
    ) -> None:
        self._source = source
        self._workspace = workspace
        self._spool = spool
        self._grader = filter if isinstance(filter, GraderFilter) else None
        overlay = source.overlay
        self._view = open_top(overlay.view, overlay.first_id, stack)
        self.upper = open_top(overlay.upper, overlay.first_id, stack)
        self._merged = [open_top(layer, 0, stack) for layer in reversed(source.merged)]
        self._fixups = [open_top(layer, 0, stack) for layer in reversed(source.fixups)]
        self._links = functools.partial(read_link, self._view)
        self._image = LayerView(source.below)
        self._rules = None
        self._part = filter.part if isinstance(filter, ResidueFilter) else Part()
        self.filters = repr(self._grader and self._grader.files)
        if isinstance(filter, ResidueFilter):
            real = functools.partial(resolve, read_link=self._links)
            homes = Homes(self._view, self._image, filter.variables, real)
            self._rules = Rules(filter.exclude, filter.keep, real, homes)
            self.filters = self._rules.description

    def _is_in_part(self, path: str) -> bool:
        without, only = self._part
        if without and is_within(path, without):
            return False
        return not only or is_within(path, only) or any(is_within(each, [path]) for each in only)

    def _selection(self, grader: GraderFilter, view: Directory) -> Selection:
        asked = grader.files
        tests = LayerView(grader.tests)
        targets = LinkTargets(
            self._image, tests, view, asked.hidden, asked.protected, asked.workdir
        )
        return Selection(self._image, self._links, view, targets, asked)

    def read_tree(self, tracker: Tracker | None) -> tuple[Inode, Changes]:
        """Return the tree of the changes, with the record of what was read."""
        source = self._source
        max_files = self._workspace.max_files
        selection = self._grader and self._selection(self._grader, self._view)
        is_wanted = selection.is_to_be_read if selection else self._is_in_part
        self._spool.empty()
        changes = Changes(
            self._spool, self._view, source.below, self._rules, max_files, is_wanted, tracker
        )
        root = changes.read([self.upper, *self._merged])
        changes.add_other_names(root, source.overlay.link_index)
        if selection:
            selection.narrow(root)
            changes.dropped = [*selection.findings.items()]
        if self._fixups:
            below = [each for each in source.below if each not in source.fixups]
            fixups = Changes(self._spool, None, below, None, max_files).read(self._fixups)
            add_missing_directories(root, fixups)
        return root, changes

    def read_tracked(self, tracker: Tracker) -> Reading:
        root, changes = self.read_tree(tracker)
        if self._rules:
            tracker.note_unstable(self._rules.judged_by_git)
        increment = Increment(root, tracker, self._image)
        if tracker.skipped_directories and any(
            inode in increment.new_files for inode in changes.files_with_unseen_names()
        ):
            raise NeedsAllNames
        if tracker.earlier:
            self._check_is_worth_it(increment)
        return Reading(
            root=increment.root,
            dropped=changes.dropped + tracker.dropped_in_skipped_directories(),
            increment=increment,
            builds_on_earlier=tracker.earlier is not None,
            filters=self.filters,
        )

    def _check_is_worth_it(self, increment: Increment) -> None:
        live, dead = increment.sizes()
        if live > self._workspace.max_bytes:
            raise NeedsWholeCopy  # which is refused with the name of a file
        if dead > max(live, _DEAD_BYTES_ALWAYS_ALLOWED):
            raise NeedsWholeCopy
        # A stored layer can be read raw, and only content can be blanked in it. It can also be put
        # over other layers, where a whiteout for one of its own files would delete one of theirs.
        is_stored = self._rules is not None
        if is_stored and not increment.hides_only_content:
            raise NeedsWholeCopy
        if is_stored and len(dead_ranges(increment)) > _MAX_DEAD_RANGES:
            raise NeedsWholeCopy

    def read_since(self, earlier: Manifest | None) -> Reading:
        """Read the changes in the cheapest way that gives the right result."""
        link_index = self._source.overlay.link_index
        open_files = stamps.OpenFiles(self.upper, link_index)
        found = None
        # Which of its links a grader gets depends on the whole tree, so it skips no directory.
        if not self._grader:
            with contextlib.suppress(stamps.TooLarge):
                found = stamps.Stamps(self.upper, link_index, self._workspace.max_files)
        tracker = functools.partial(Tracker, open_files=open_files, stamps=found)
        if earlier and earlier.filters == self.filters:
            with contextlib.suppress(NeedsWholeCopy):
                with contextlib.suppress(NeedsAllNames):
                    return self.read_tracked(tracker(earlier, may_skip_directories=True))
                return self.read_tracked(tracker(earlier, may_skip_directories=False))
        return self.read_tracked(tracker(None, may_skip_directories=False))


def read(
    source: Source, workspace: Workspace, spool: Spool, filter: ResidueFilter | GraderFilter | None
) -> Reading:
    """Copy the changes into the spool. Once this has returned, the sandbox may run again."""
    began_ns = time.time_ns()
    with contextlib.ExitStack() as stack:
        reader = _Reader(source, workspace, spool, filter, stack)
        if not (source.may_have_increments and stamps.has_reliable_change_times(reader.upper)):
            root, changes = reader.read_tree(None)
            return Reading(root=root, dropped=changes.dropped)
        earlier = None
        if source.earlier_manifest and os.path.exists(source.earlier_manifest):
            earlier = manifest.load(source.earlier_manifest)
        reading = reader.read_since(earlier)
    stamps.wait_for_tick_after(began_ns)
    return reading
