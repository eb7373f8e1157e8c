"""Reads single files for a layer: their metadata in the sandbox's ids, and their content."""

import contextlib
import errno
import os
import stat
import struct
from typing import BinaryIO, NamedTuple

from dsec.lazyfs.building.entries import ACLS, MAX_ID, MAX_XATTR_BYTES, NOBODY, is_kept_xattr
from dsec.lazyfs.building.erofs import BLOCK, Inode, device_number, whole_blocks

DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_NOATIME
FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOATIME
_PIECE_BYTES = 1 << 20
_ZEROS = bytes(_PIECE_BYTES)
_ACL_ENTRY = struct.Struct("<HHI")
_ACL_TAGS_WITH_IDS = (0x02, 0x08)
_OWN_IDS = 2**16
_FIRST_SHARED_ID = 2**31


class Refused(Exception):
    """The sandbox holds something that cannot go into a layer."""


class Directory(NamedTuple):
    """An open directory, with the id mapping of the files in it."""

    fd: int
    first_id: int
    """The id that the sandbox's user 0 has in this directory."""


def open_top(path: str, first_id: int, stack: contextlib.ExitStack) -> Directory:
    """Open a layer or an overlay's directory, by a path that the daemon gave. `stack` closes it."""
    fd = os.open(f"{path}/.", DIRECTORY)
    stack.callback(os.close, fd)
    return Directory(fd, first_id)


def descend(top: Directory, path: str, stack: contextlib.ExitStack) -> Directory:
    """Open the directory at a path below `top`, following no link. `stack` closes it."""
    fd = top.fd
    for name in path.split("/")[1:]:
        fd = os.open(name, DIRECTORY, dir_fd=fd)
        stack.callback(os.close, fd)
    return Directory(fd, top.first_id)


def _unshift(number: int, first_id: int) -> int:
    """Convert an id of the host to the sandbox's, as `isolation/id_ranges.py` has laid them out."""
    if not first_id:
        return number if number <= MAX_ID else NOBODY
    if 0 <= number - first_id < _OWN_IDS:
        return number - first_id
    shared = number - _FIRST_SHARED_ID + _OWN_IDS
    return shared if _OWN_IDS <= shared <= MAX_ID else NOBODY


def _portable(name: bytes, value: bytes, first_id: int) -> bytes:
    """Return an extended attribute's value with the host's ids taken out of it."""
    if name == b"security.capability" and value[3:4] == b"\3":  # this revision names a root's id
        return value[:3] + b"\2" + value[4:20]
    if name in ACLS:
        return value[:4] + b"".join(
            _ACL_ENTRY.pack(tag, mode, _unshift(id, first_id) if tag in _ACL_TAGS_WITH_IDS else id)
            for tag, mode, id in _ACL_ENTRY.iter_unpack(value[4:])
        )
    return value


def _xattrs(fd: int, mode: int, first_id: int) -> dict[bytes, bytes]:
    try:
        names = map(os.fsencode, os.listxattr(fd))
    except OSError as error:
        if error.errno == errno.E2BIG:
            raise Refused("it has too many extended attributes") from None
        raise
    kept = {
        name: _portable(name, os.getxattr(fd, name), first_id)
        for name in names
        if is_kept_xattr(name, stat.S_IFMT(mode))
    }
    if sum(len(name) + len(value) + 8 for name, value in kept.items()) > MAX_XATTR_BYTES:
        raise Refused(f"its extended attributes take over {MAX_XATTR_BYTES} bytes")
    return kept


def _bare_inode(info: os.stat_result, first_id: int) -> Inode:
    uid = _unshift(info.st_uid, first_id)
    gid = _unshift(info.st_gid, first_id)
    return Inode(info.st_mode, uid, gid, info.st_mtime_ns)


def directory_inode(directory: Directory) -> Inode:
    inode = _bare_inode(os.fstat(directory.fd), directory.first_id)
    inode.xattrs = _xattrs(directory.fd, inode.mode, directory.first_id)
    inode.entries = {}
    return inode


class DiskQuota:
    """Fails a job before it fills the node's disk.

    It measures the disk as the job goes on, since other jobs and the sandboxes write there too.
    """

    def __init__(self, directory: str, kept_free: float) -> None:
        self._directory = directory
        self._kept_free = kept_free
        self._until_look = 0

    def use(self, size: int) -> None:
        self._until_look -= size
        if self._until_look < 0:
            self._until_look = _PIECE_BYTES
            disk = os.statvfs(self._directory)
            if disk.f_bavail * disk.f_frsize - size < self._kept_free:
                raise OSError(errno.ENOSPC, "the node's disk has no room for a copy of them")


class Spool:
    """A scratch file that collects the content of a new layer's files.

    Each file starts on a block boundary, and the first block is left free.
    """

    def __init__(self, file: BinaryIO, max_bytes: int, quota: DiskQuota) -> None:
        self.end = BLOCK
        self._file = file
        self._max_bytes = max_bytes
        self._quota = quota
        file.seek(BLOCK)

    def empty(self) -> None:
        """Discard all that has been collected."""
        self.end = BLOCK
        self._file.seek(BLOCK)
        self._file.truncate(BLOCK)

    def take(self, directory: Directory, name: str, info: os.stat_result) -> Inode:
        """Return the inode of anything but a directory or a socket, and copy a file's content."""
        inode = _bare_inode(info, directory.first_id)
        if stat.S_ISLNK(info.st_mode):
            inode.target = os.fsencode(os.readlink(name, dir_fd=directory.fd))
        elif not stat.S_ISREG(info.st_mode):
            inode.device = device_number(os.major(info.st_rdev), os.minor(info.st_rdev))
        else:
            try:
                fd = os.open(name, FILE, dir_fd=directory.fd)
            except BlockingIOError:
                raise Refused("a process holds a lease on it") from None
            try:
                inode.xattrs = _xattrs(fd, info.st_mode, directory.first_id)
                inode.size = info.st_size
                inode.source = self.end
                self._copy(fd, info.st_size, info.st_blocks * 512 < info.st_size)
            finally:
                os.close(fd)
        return inode

    def reserve(self, size: int) -> int:
        """Allocate space for a file's content, and return its offset."""
        start = self.end
        self.end = self.end + whole_blocks(size)
        if self.end > self._max_bytes:
            raise Refused(f"the changes come to over {self._max_bytes >> 20} MiB (max_image_mb)")
        return start

    def write_at(self, offset: int, data: bytes) -> None:
        self._file.seek(offset)
        self._quota.use(self._file.write(data))

    def seek_to_end(self) -> None:
        self._file.seek(self.end)

    def _copy(self, fd: int, size: int, is_sparse: bool) -> None:
        start = self.reserve(size)
        at = 0
        while at < size:
            most = min(size - at, _PIECE_BYTES)
            if is_sparse:
                try:
                    at = os.lseek(fd, at, os.SEEK_DATA)
                except OSError as error:
                    if error.errno != errno.ENXIO:
                        raise
                    break
                most = min(os.lseek(fd, at, os.SEEK_HOLE) - at, size - at, _PIECE_BYTES)
                self._file.seek(start + at)
            if not (data := os.pread(fd, most, at)):
                raise OSError(errno.EIO, "a file shrank while it was read")
            at += len(data)
            if _ZEROS.startswith(data):  # a layer does not say where its holes are
                self._file.seek(start + at)
            else:
                self._quota.use(self._file.write(data))
        if is_sparse:
            self.seek_to_end()
        else:
            self._file.write(bytes(-size % BLOCK))
