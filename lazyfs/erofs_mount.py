"""Mounts a file as EROFS: directly where the kernel does that soundly, or through a loop device.

Linux can mount a file directly since 6.12. At first it took a read of the file that was cut short,
as by a SIGKILL of the reader, for a read of zeros. Those zeros then stayed in the page cache, for
every sandbox on the layer. Distributions have mended that at different versions, so it is tried.
"""

import errno
import functools
import stat
import tempfile
from pathlib import Path

from dsec.dsecd import _native
from dsec.dsecd._native import lib
from dsec.lazyfs import page_cache
from dsec.lazyfs.building.erofs import BLOCK, Inode, Layout

FLAGS = lib.MS_RDONLY | lib.MS_NODEV


@functools.cache
def _fails_short_reads(scratch: Path) -> bool:
    """Mount an image that ends in the middle of a file, and say whether reading that file fails."""
    root = Inode(stat.S_IFDIR | 0o700, entries={b"file": Inode(stat.S_IFREG | 0o600, size=BLOCK)})
    with tempfile.TemporaryDirectory(dir=scratch) as directory:
        image = Path(directory, "image")
        image.write_bytes(Layout(root).metadata() + bytes(BLOCK // 2))
        try:
            _native.mount(image, Path(directory), "erofs", FLAGS)
        except OSError as error:
            if error.errno != errno.ENOTBLK:
                raise
            return False
        try:
            Path(directory, "file").read_bytes()
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return True
        finally:
            _native.unmount(Path(directory))
    return False


def mount_erofs(file: Path, target: Path, options: bytes = b"") -> Path:
    """Mount a file, and return what the kernel reads: the file itself, or its loop device.

    `options` apply only if the file is mounted directly.
    """
    if _fails_short_reads(target.parent):
        try:
            _native.mount(file, target, "erofs", FLAGS, options)
        except OSError as error:
            if error.errno != errno.ENOTBLK:  # which means that the file is on an overlay
                raise
        else:
            return file
    return _native.mount_through_loop_device(file, target, "erofs", FLAGS)


def mount_served(file: Path, metadata_bytes: int, target: Path) -> None:
    """Mount a file of the layer server.

    It is read with direct I/O, as a loop device reads it too. Otherwise the kernel would read ahead
    in the file, and a read of cached chunks could wait for the store.
    """
    page_cache.warm_metadata(mount_erofs(file, target, b"directio"), metadata_bytes)


def mount_tree(tree: Inode, target: Path) -> None:
    """Write a tree as an EROFS file beside `target`, and mount it. The file stays."""
    file = target.with_suffix(".erofs")
    file.write_bytes(Layout(tree).metadata())
    mount_erofs(file, target)
