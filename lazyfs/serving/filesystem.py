"""The FUSE file system: one directory, in which each open layer is a file named by its digest."""

import errno
import os
import stat
from pathlib import Path
from typing import Any

import pyfuse3

from dsec.dsecd import _native
from dsec.lazyfs.serving.layer import Layer
from dsec.lazyfs.serving.open_layers import OpenLayers

_MAX_READS = 4096
_CONTROLS = Path("/sys/fs/fuse/connections")


class LayerFiles(pyfuse3.Operations):
    """Answers the kernel's FUSE requests from the open layers. Reads never come here."""

    def __init__(self, layers: OpenLayers) -> None:
        super().__init__()
        self._layers = layers

    def _layer(self, inode: int) -> Layer:
        opening = self._layers.by_inode.get(inode)
        if opening is None or opening.layer is None:
            raise pyfuse3.FUSEError(errno.ENOENT)
        return opening.layer

    async def getattr(self, inode: Any, ctx: Any = None) -> pyfuse3.EntryAttributes:
        entry = pyfuse3.EntryAttributes()
        entry.st_ino = inode
        entry.entry_timeout = 0
        entry.attr_timeout = 10**9
        if inode == pyfuse3.ROOT_INODE:
            entry.st_mode = pyfuse3.ModeT(stat.S_IFDIR | 0o500)
        else:
            entry.st_mode = pyfuse3.ModeT(stat.S_IFREG | 0o400)
            entry.st_size = self._layer(inode).file.size
        return entry

    async def lookup(self, parent_inode: Any, name: bytes, ctx: Any) -> pyfuse3.EntryAttributes:
        opening = self._layers.by_digest.get(f"sha256:{os.fsdecode(name)}")
        return await self.getattr(opening.inode if opening else 0)

    async def open(self, inode: Any, flags: Any, ctx: Any) -> pyfuse3.FileInfo:
        handle = self._layer(inode).file.handle
        self._layers.by_inode[inode].users += 1
        return pyfuse3.FileInfo(fh=pyfuse3.FileHandleT(handle))

    async def release(self, fh: Any) -> None:
        self._layers.release(self._layers.by_handle[fh])


def mount(files: LayerFiles, directory: Path) -> None:
    """Mount the file system in the caller's own mount namespace."""
    # No other user has a path to it, but QEMU is handed descriptors of its files.
    pyfuse3.init(files, str(directory), {"ro", "allow_other", "fsname=dsec-layers", "subtype=dsec"})
    # By default, 12 reads that wait for the store would hold up all others, cached or not.
    *_, ours = (
        line
        for line in Path("/proc/self/mountinfo").read_bytes().splitlines()
        if b" - fuse.dsec " in line
    )
    connection = ours.split()[2].partition(b":")[2].decode()
    if not (_CONTROLS / connection).exists():
        _native.mount(Path("fusectl"), _CONTROLS, "fusectl", 0)
    for name in ("max_background", "congestion_threshold"):
        (_CONTROLS / connection / name).write_text(str(_MAX_READS))
