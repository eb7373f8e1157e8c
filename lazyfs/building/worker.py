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
from dsec.lazyfs.building.erofs import Inode
from dsec.lazyfs.building.job import BuildJob
from dsec.lazyfs.building.tree import Tree
from libdsec.errors import InvalidArgument, Unavailable

_SMALL_LAYER_BYTES = 8 << 20
_FREE_LAYERS = 8


class Builder:
    """Applies an image's archives in turn, and writes the layers that they come to."""

    def __init__(self, job: BuildJob, spool: BinaryIO, chunks: BinaryIO) -> None:
        self._job = job
        self._spool = spool
        self._chunks = chunks
        at = job.at
        self._tree = Tree(None if at is None else at.encode(errors="surrogateescape"))
        self._files = self._read = self._pending_bytes = 0
        self._has_pending = False
        self._progress = ProgressReporter()
        self.layers = 0

    def _entries(self, file: io.BufferedReader, diff_id: str | None) -> list[Entry]:
        max_bytes = self._job.max_bytes
        max_files = self._job.max_files
        entries = []
        for info, content in read_archive(file, diff_id):
            self._files += 1
            if self._spool.tell() + info.size > max_bytes:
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
        start = self._spool.tell()
        entries = self._entries(file, diff_id)
        size = self._spool.tell() - start
        small = _SMALL_LAYER_BYTES << max(0, self.layers - _FREE_LAYERS)
        if self._has_pending and max(size, self._pending_bytes) >= small:
            self._write_layer()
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
        if is_root_tarball and not has(b"etc") and (has(b"manifest.json") or has(b"oci-layout")):
            raise BadArchive(
                "it is a saved image, not a root; put docker-archive: or oci-archive: before it"
            )
        self._write_layer()
        self._chunks.flush()

    def _write_layer(self) -> None:
        self._spool.flush()
        self._progress = ProgressReporter()  # so that the new stage is reported at once
        index = write_chunks(
            self._tree.take_changes(),
            self._spool.fileno(),
            self._chunks,
            lambda: self._progress.report("packing", self._chunks.tell()),
        )
        with open(f"{self.layers}.index", "xb") as file:
            file.write(index.encode())
        self.layers += 1
        self._pending_bytes = 0
        self._has_pending = False


def _confine(directory: Path) -> None:
    """Become nobody, with `directory` as the root. No module can be loaded after this."""
    os.chown(directory, NOBODY, NOBODY)
    os.chroot(directory)
    os.chdir("/")
    sys.path.clear()
    sys.meta_path.clear()
    become_user(NOBODY)


def _build(job: BuildJob) -> int:
    files = [open(path, "rb") for path in job.archives]  # noqa: SIM115
    _confine(job.directory)
    where = ""
    try:
        with open("spool", "x+b") as spool, open("chunks", "xb") as chunks:
            os.unlink("spool")
            builder = Builder(job, spool, chunks)
            for index, (file, diff_id) in enumerate(zip(files, job.diff_ids, strict=True)):
                where = f"layer {index + 1} of {len(files)}: " if len(files) > 1 else ""
                builder.apply(file, diff_id)
            where = ""
            builder.finish()
    except MemoryError:
        raise InvalidArgument(f"{where}its headers are too large") from None
    except (BadArchive, ValueError) as error:
        raise InvalidArgument(f"{where}{error}") from None
    except OSError as error:
        raise Unavailable(f"the node could not unpack it: {error}") from None
    return builder.layers


if __name__ == "__main__":
    serve_jobs(_build, is_spent=lambda: True)
