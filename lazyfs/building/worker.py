"""The import builder: a job worker that turns archives into layers.

It never makes a file that an archive names. It confines itself for its job, so it runs only one.
"""

import io
import os
import sys
from pathlib import Path
from typing import BinaryIO

from dsec.dsecd.common.job_main import ProgressReporter, serve_jobs
from dsec.dsecd.common.privileges import become_user
from dsec.lazyfs.building.archives import BadArchive, read_archive
from dsec.lazyfs.building.chunking import write_chunks
from dsec.lazyfs.building.entries import NOBODY, Entry, to_entry
from dsec.lazyfs.building.erofs import Inode, Layout
from dsec.lazyfs.building.erofs_reader import files_of, read_tree
from dsec.lazyfs.building.job import BuildJob, Cut
from dsec.lazyfs.building.tree import Tree
from libdsec.errors import InvalidArgument, Unavailable

_SMALL_LAYER_BYTES = 8 << 20
_FREE_LAYERS = 8
_PIECE_BYTES = 1 << 20


def _read_exactly(fd: int, size: int, offset: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := os.pread(fd, size - len(data), offset + len(data))):
            raise OSError("a stored layer is cut short")
        data += more
    return data


class Builder:
    """Applies an image's archives in turn, and writes the layers that they come to."""

    def __init__(self, job: BuildJob, spool: BinaryIO, chunks: BinaryIO) -> None:
        self._job = job
        self._spool = spool
        self._chunks = chunks
        at = job.at
        self._tree = Tree(
            None if at is None else at.encode(errors="surrogateescape"),
            keeps_kinds=job.is_extension,
        )
        self._archives = job.start.archives
        self._files = job.start.entries
        self._unpacked_bytes = job.start.unpacked_bytes
        self._pending_bytes = job.start.top_bytes
        self._read = self._layers = 0
        self._has_pending = False
        self._progress = ProgressReporter()
        self._stored_files: dict[Inode, int] = {}
        """For each file whose content is only in a stored layer, the descriptor of that layer."""
        self.cuts: list[Cut] = []

    def restore(self, fd: int, metadata_bytes: int) -> None:
        """Apply the next stored layer. Only its metadata is read."""
        if self._has_pending:
            self._end_layer()
        layer = read_tree(_read_exactly(fd, metadata_bytes, 0))
        self._stored_files |= dict.fromkeys(files_of(layer), fd)
        self._tree.restore(layer)
        self._has_pending = True

    def _entries(self, file: io.BufferedReader, diff_id: str | None) -> list[Entry]:
        max_bytes = self._job.max_bytes
        max_files = self._job.max_files
        entries = []
        for info, content in read_archive(file, diff_id):
            self._files += 1
            if self._unpacked_bytes + info.size > max_bytes:
                raise BadArchive(f"it unpacks to over {max_bytes >> 20} MiB (max_image_mb)")
            if self._files > max_files:
                raise BadArchive(f"it holds over {max_files} files (max_image_files)")
            try:
                entry = to_entry(info, self._spool.tell())
                entries.append(entry)
            except (ValueError, ArithmeticError) as error:
                raise BadArchive(f"cannot unpack {info.name[:300]!r}: {error}") from None
            if info.isreg():
                self._spool.writelines(content)
                self._unpacked_bytes += info.size
            if isinstance(inode := entry.inode, Inode):
                inode.uid, inode.gid = self._job.owner or (inode.uid, inode.gid)
                if self._job.mtime is not None:
                    inode.mtime_ns = self._job.mtime * 10**9
            self._progress.report("unpacking", self._read + file.tell())
        self._read += os.fstat(file.fileno()).st_size
        return entries

    def apply(self, file: io.BufferedReader, diff_id: str | None) -> None:
        """Apply the next archive.

        Small neighbours are merged into one layer. No later archive moves a cut between layers, so
        images with the same base share its layers.
        """
        before = self._cut()
        entries = self._entries(file, diff_id)
        size = self._unpacked_bytes - before.unpacked_bytes
        small = _SMALL_LAYER_BYTES << max(0, self._layers - _FREE_LAYERS)
        is_separate = self._job.is_extension or max(size, self._pending_bytes) >= small
        if self._has_pending and is_separate:
            if before == self._job.start:
                self._end_layer()
            else:
                self._write_layer(before)
            self._pending_bytes = 0
        self._archives += 1
        self._has_pending = True
        self._pending_bytes += size
        self._tree.begin_layer()
        for entry in entries:
            try:
                self._tree.add(entry)
            except ValueError as error:
                name = entry.name[:300].decode(errors="replace")
                raise BadArchive(f"cannot unpack {name!r}: {error}") from None

    def finish(self) -> None:
        has = self._tree.has
        is_root_tarball = self._job.diff_ids == [None] and self._job.at is None
        is_saved_image = not has(b"etc") and (has(b"manifest.json") or has(b"oci-layout"))
        if is_root_tarball and is_saved_image and not self._job.is_extension:
            raise BadArchive(
                "it is a saved image, not a root; put docker-archive: or oci-archive: before it"
            )
        self._write_layer(self._cut())
        self._chunks.flush()

    def _cut(self) -> Cut:
        """Return the cut that there would be if the pending layer ended now."""
        return Cut(
            archives=self._archives,
            layers=self._layers + 1,
            top_bytes=self._pending_bytes,
            unpacked_bytes=self._unpacked_bytes,
            entries=self._files,
        )

    def _end_layer(self) -> Inode:
        self._layers += 1
        self._has_pending = False
        return self._tree.take_changes()

    def _copy_from_the_store(self, file: Inode) -> None:
        """Put a stored file's content in the spool, as when it has got another hard link."""
        fd = self._stored_files.pop(file)
        offset = file.source
        file.source = self._spool.tell()
        for done in range(0, file.size, _PIECE_BYTES):
            size = min(_PIECE_BYTES, file.size - done)
            self._spool.write(_read_exactly(fd, size, offset + done))

    def _write_layer(self, cut: Cut) -> None:
        layout = Layout(self._end_layer())
        for file in layout.files:
            if file in self._stored_files:
                self._copy_from_the_store(file)
        self._spool.flush()
        self._progress = ProgressReporter()  # so that the new stage is reported at once
        index = write_chunks(
            layout,
            self._spool.fileno(),
            self._chunks,
            lambda: self._progress.report("packing", self._chunks.tell()),
        )
        with open(f"{len(self.cuts)}.index", "xb") as output:
            output.write(index.encode())
        self.cuts.append(cut)


def _confine(directory: Path) -> None:
    """Become nobody, with `directory` as the root. No module can be loaded after this."""
    os.chown(directory, NOBODY, NOBODY)
    os.chroot(directory)
    os.chdir("/")
    sys.path.clear()
    sys.meta_path.clear()
    become_user(NOBODY)


def _build(job: BuildJob) -> list[Cut]:
    stored = [(os.open(layer.file, os.O_RDONLY), layer.metadata_bytes) for layer in job.stored]
    total = job.start.archives + len(job.archives)
    files = [open(path, "rb") for path in job.archives]  # noqa: SIM115
    _confine(job.directory)
    where = ""
    try:
        with open("spool", "x+b") as spool, open("chunks", "xb") as chunks:
            os.unlink("spool")
            builder = Builder(job, spool, chunks)
            for fd, metadata_bytes in stored:
                builder.restore(fd, metadata_bytes)
            for index, (file, diff_id) in enumerate(zip(files, job.diff_ids, strict=True)):
                where = f"layer {job.start.archives + index + 1} of {total}: " if total > 1 else ""
                builder.apply(file, diff_id)
            where = ""
            builder.finish()
    except MemoryError:
        raise InvalidArgument(f"{where}its headers are too large") from None
    except (BadArchive, ValueError) as error:
        raise InvalidArgument(f"{where}{error}") from None
    except OSError as error:
        raise Unavailable(f"the node could not unpack it: {error}") from None
    return builder.cuts


if __name__ == "__main__":
    serve_jobs(_build, is_spent=lambda: True)
