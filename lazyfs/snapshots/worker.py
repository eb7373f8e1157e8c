"""The snapshot worker: a job worker that turns sandboxes' changes into layers."""

import contextlib
import dataclasses
import errno
import os
import resource
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from dsec.dsecd.common.job_main import Kind, ProgressReporter, send, serve_jobs
from dsec.lazyfs.building.chunking import write_chunks
from dsec.lazyfs.building.erofs import BLOCK, Inode, Layout
from dsec.lazyfs.snapshots import guest_changes
from dsec.lazyfs.snapshots.changes import Changes
from dsec.lazyfs.snapshots.inodes import DiskQuota, Refused, Spool, open_top
from dsec.lazyfs.snapshots.jobs import (
    GuestDiffJob,
    LocalLayerJob,
    Outcome,
    SnapshotJob,
    StoreLayerJob,
)
from dsec.lazyfs.snapshots.reading import Reading, dead_ranges, read
from dsec.lazyfs.snapshots.selection import BadSelection
from libdsec.errors import InvalidArgument, NoCapacity, Unavailable

_MAX_KEPT_KIB = 256 << 10
_MAX_REPORTED_PATHS = 10_000
_MAX_REPORTED_BYTES = 1 << 20


def _read_layers(job: StoreLayerJob, spool: Spool, directories: Sequence[str]) -> Inode:
    below = [each for each in job.source.below if each not in directories]
    with contextlib.ExitStack() as stack:
        layers = [open_top(layer, 0, stack) for layer in reversed(directories)]
        return Changes(spool, None, below, None, job.workspace.max_files).read(layers)


def _write_for_store(
    layouts: list[Layout], spool: BinaryIO, directory: Path, quota: DiskQuota
) -> None:
    progress = ProgressReporter()
    written = 0

    def on_chunk() -> None:
        nonlocal written
        quota.use(chunks.tell() - written)
        written = chunks.tell()
        progress.report("packing", written)

    with open(directory / "chunks", "xb") as chunks:
        for number, layout in enumerate(layouts):
            with open(directory / f"{number}.index", "xb") as index:
                index.write(write_chunks(layout, spool.fileno(), chunks, on_chunk).encode())


def _outcome(reading: Reading, layout: Layout, directory: Path) -> Outcome:
    """Leave the reading's manifest in `directory`, and describe the layer."""
    dropped = {}
    size = 0
    for path, why in reading.dropped[:_MAX_REPORTED_PATHS]:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        size += len(shown.encode())
        if size < _MAX_REPORTED_BYTES:
            dropped[shown] = why
    if manifest := reading.manifest(layout):
        manifest.save(directory / "manifest")
    return Outcome(
        dropped=dropped,
        dropped_count=len(reading.dropped),
        is_increment=reading.builds_on_earlier,
        is_empty=reading.increment is not None and reading.increment.is_empty,
        has_manifest=manifest is not None,
    )


def _finish_in_place(root: Inode, spool: Spool, file: BinaryIO) -> Layout:
    """Make the spool a file system that can be mounted."""
    layout = Layout(root, spool.end)
    metadata = layout.metadata(os.urandom(16))
    file.write(metadata)
    file.seek(0)
    file.write(metadata[:BLOCK])
    return layout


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
        reading = read(job.source, job.workspace, spool, job.grader)
    except (Refused, MemoryError) as error:
        if not job.grader:
            raise
        send(Kind.INPUT_READ)
        return Outcome(refusal=ascii(str(error))[1:-1][-500:] or "the changes are too many")
    send(Kind.INPUT_READ)
    return _outcome(reading, _finish_in_place(reading.root, spool, file), job.workspace.directory)


def _make_store_layers(
    job: StoreLayerJob, spool: Spool, file: BinaryIO, quota: DiskQuota
) -> Outcome:
    reading = read(job.source, job.workspace, spool, job.residue)
    send(Kind.INPUT_READ)
    layouts = [Layout(reading.root)]
    if job.folded and not reading.builds_on_earlier:
        layouts.insert(0, Layout(_read_layers(job, spool, job.folded)))
    file.truncate(spool.end)
    _write_for_store(layouts, file, job.workspace.directory, quota)
    outcome = _outcome(reading, layouts[-1], job.workspace.directory)
    if reading.increment:
        return dataclasses.replace(outcome, dead_ranges=dead_ranges(reading.increment))
    return outcome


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
