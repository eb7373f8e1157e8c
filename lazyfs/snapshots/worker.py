"""The snapshot worker: a job worker that turns sandboxes' changes into layers."""

import contextlib
import errno
import functools
import os
import resource
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from dsec.dsecd.common.job_main import Kind, ProgressReporter, send, serve_jobs
from dsec.lazyfs.building.chunking import write_chunks
from dsec.lazyfs.building.erofs import BLOCK, Inode, Layout
from dsec.lazyfs.layer_view import LayerView, resolve
from dsec.lazyfs.snapshots import guest_changes
from dsec.lazyfs.snapshots.changes import Changes, add_missing_directories, read_link
from dsec.lazyfs.snapshots.credential_files import Homes
from dsec.lazyfs.snapshots.inodes import DIRECTORY, Directory, DiskQuota, Refused, Spool
from dsec.lazyfs.snapshots.jobs import (
    GraderFilter,
    GuestDiffJob,
    LocalLayerJob,
    Outcome,
    ResidueFilter,
    SnapshotJob,
    Source,
    StoreLayerJob,
)
from dsec.lazyfs.snapshots.links import LinkTargets
from dsec.lazyfs.snapshots.residue import Rules
from dsec.lazyfs.snapshots.selection import BadSelection, Selection
from libdsec.errors import InvalidArgument, NoCapacity, Unavailable

_MAX_KEPT_KIB = 256 << 10
_MAX_REPORTED_PATHS = 10_000
_MAX_REPORTED_BYTES = 1 << 20


def _open(path: str, first_id: int, stack: contextlib.ExitStack) -> Directory:
    fd = os.open(f"{path}/.", DIRECTORY)
    stack.callback(os.close, fd)
    return Directory(fd, first_id)


def _read_sandbox(
    source: Source,
    spool: Spool,
    max_files: int,
    *,
    residue: ResidueFilter | None = None,
    grader: GraderFilter | None = None,
) -> tuple[Inode, Changes]:
    """Copy the changes into the spool, and return their tree with the record of what was read."""
    overlay = source.overlay
    with contextlib.ExitStack() as stack:
        view = _open(overlay.view, overlay.first_id, stack)
        links = functools.partial(read_link, view)
        image = LayerView(source.below)
        rules = selection = None
        if residue:
            real = functools.partial(resolve, read_link=links)
            homes = Homes(view, image, residue.variables, real)
            rules = Rules(residue.exclude, residue.keep, real, homes)
        if grader:
            asked = grader.files
            tests = LayerView(grader.tests)
            targets = LinkTargets(image, tests, view, asked.hidden, asked.protected, asked.workdir)
            selection = Selection(image, links, targets, asked)
        is_wanted = selection.is_wanted if selection else lambda path: True
        changes = Changes(spool, view, source.below, rules, max_files, is_wanted)
        merged = [_open(layer, 0, stack) for layer in reversed(source.merged)]
        root = changes.read([_open(overlay.upper, overlay.first_id, stack), *merged])
        changes.add_other_names(root, overlay.link_index)
        if selection:
            selection.narrow(root)
            changes.dropped = [(path, "link") for path in selection.dropped_links]
    return root, changes


def _read_layers(job: StoreLayerJob, spool: Spool, directories: Sequence[str]) -> Inode:
    below = [each for each in job.source.below if each not in directories]
    with contextlib.ExitStack() as stack:
        layers = [_open(layer, 0, stack) for layer in reversed(directories)]
        return Changes(spool, None, below, None, job.workspace.max_files).read(layers)


def _write_for_store(
    roots: list[Inode], spool: BinaryIO, directory: Path, quota: DiskQuota
) -> None:
    progress = ProgressReporter()
    written = 0

    def on_chunk() -> None:
        nonlocal written
        quota.use(chunks.tell() - written)
        written = chunks.tell()
        progress.report("packing", written)

    with open(directory / "chunks", "xb") as chunks:
        for number, root in enumerate(roots):
            with open(directory / f"{number}.index", "xb") as index:
                index.write(write_chunks(root, spool.fileno(), chunks, on_chunk).encode())


def _outcome(changes: Changes) -> Outcome:
    dropped = {}
    size = 0
    for path, why in changes.dropped[:_MAX_REPORTED_PATHS]:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        size += len(shown.encode())
        if size < _MAX_REPORTED_BYTES:
            dropped[shown] = why
    return Outcome(dropped=dropped, dropped_count=len(changes.dropped))


def _finish_in_place(root: Inode, spool: Spool, file: BinaryIO) -> None:
    """Make the spool a file system that can be mounted."""
    metadata = Layout(root, spool.end).metadata(os.urandom(16))
    file.write(metadata)
    file.seek(0)
    file.write(metadata[:BLOCK])


def _make_from_guest_diff(job: GuestDiffJob, spool: Spool, file: BinaryIO) -> Outcome:
    try:
        with open(job.workspace.directory / "told", "rb") as diff:
            os.unlink(diff.name)
            root = guest_changes.read(diff, spool, job.workspace.max_files)
            _finish_in_place(root, spool, file)
    except (Refused, MemoryError) as error:
        return Outcome(refusal=str(error) or "the changes are too many")
    return Outcome()


def _make_local_layer(job: LocalLayerJob, spool: Spool, file: BinaryIO) -> Outcome:
    try:
        root, changes = _read_sandbox(job.source, spool, job.workspace.max_files, grader=job.grader)
    except (Refused, MemoryError) as error:
        if not job.grader:
            raise
        send(Kind.INPUT_READ)
        return Outcome(refusal=ascii(str(error))[1:-1][-500:] or "the changes are too many")
    send(Kind.INPUT_READ)
    _finish_in_place(root, spool, file)
    return _outcome(changes)


def _make_store_layers(
    job: StoreLayerJob, spool: Spool, file: BinaryIO, quota: DiskQuota
) -> Outcome:
    root, changes = _read_sandbox(job.source, spool, job.workspace.max_files, residue=job.residue)
    send(Kind.INPUT_READ)
    add_missing_directories(root, _read_layers(job, spool, job.fixups))
    roots = [_read_layers(job, spool, job.folded), root] if job.folded else [root]
    file.truncate(spool.end)
    _write_for_store(roots, file, job.workspace.directory, quota)
    return _outcome(changes)


def _make(job: SnapshotJob) -> Outcome:
    workspace = job.workspace
    with open(workspace.directory / "spool", "x+b", buffering=1 << 20) as file:
        quota = DiskQuota(str(workspace.directory), workspace.kept_free)
        spool = Spool(file, workspace.max_bytes, quota)
        match job:
            case GuestDiffJob():
                return _make_from_guest_diff(job, spool, file)
            case LocalLayerJob():
                return _make_local_layer(job, spool, file)
            case StoreLayerJob():
                return _make_store_layers(job, spool, file, quota)


def _run(job: SnapshotJob) -> object:
    try:
        return vars(_make(job))
    except (Refused, BadSelection) as error:
        raise InvalidArgument(f"cannot take the changes: {error}") from None
    except MemoryError:
        raise InvalidArgument("cannot take the changes: they are too many") from None
    except OSError as error:
        kind = NoCapacity if error.errno == errno.ENOSPC else Unavailable
        raise kind(f"cannot take the changes: {error}") from None


def _has_grown() -> bool:
    """Return whether a job was so large that the worker should exit, to give the memory back."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > _MAX_KEPT_KIB


if __name__ == "__main__":
    serve_jobs(_run, is_spent=_has_grown)
