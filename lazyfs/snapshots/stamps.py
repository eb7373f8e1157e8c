"""Tells, without reading them, which files and directories of an overlay cannot have changed.

The evidence is a file's change time, `st_ctime`, which every change sets and no program can set
back. It has two gaps, and this module closes both:

- The clock that gives it advances in ticks, so two changes in one tick get the same time.
- Of the writes through one shared mapping, only the first sets it.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import signal
import time

from dsec.dsecd import _native
from dsec.lazyfs.building.tree import MAX_DEPTH
from dsec.lazyfs.snapshots.inodes import DIRECTORY, FILE, Directory, descend
from dsec.lazyfs.snapshots.manifest import key_of

_CLOCK_REALTIME_COARSE = 5
_LONGEST_TICK_S = 0.05
_MARKS = ("trusted.overlay.opaque", "trusted.overlay.redirect")


def has_reliable_change_times(directory: Directory) -> bool:
    """Say whether the directory's file system dates every change, to less than a second."""
    has_fractions = os.fstat(directory.fd).st_ctime_ns % 10**9 != 0
    return has_fractions and bool(_native.lib.dates_mapped_writes(directory.fd))


def wait_for_tick_after(moment_ns: int) -> None:
    """Wait until any new change would get a later time than `moment_ns`."""
    deadline = time.monotonic() + _LONGEST_TICK_S  # The clock may have been set back.
    while time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) <= moment_ns:
        if time.monotonic() > deadline:
            return
        time.sleep(0.0005)


def _is_open_for_writing(directory_fd: int, name: str) -> bool:
    """Ask the kernel for a read lease, which it refuses while a file is open or mapped to write."""
    try:
        fd = os.open(name, FILE, dir_fd=directory_fd)
        try:
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        finally:
            os.close(fd)
    except OSError:  # Whatever the cause, nothing is known of the file.
        return True
    return False


class OpenFiles:
    """Finds the files of a frozen sandbox that could change later, and keep their change time.

    Only the file in the upper directory knows who has it open. The overlay's view of it does not.
    """

    def __init__(self, upper: Directory, link_index: str) -> None:
        signal.signal(signal.SIGIO, signal.SIG_IGN)  # which the holder of a broken lease gets
        self._upper = upper
        self._device = os.fstat(upper.fd).st_dev
        self.times_in_index: set[int] = set()
        """The change times of the image's hard-linked files that are open for writing."""
        with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
            fd = os.open(link_index, DIRECTORY)
            stack.callback(os.close, fd)
            for entry in stack.enter_context(os.scandir(fd)):
                if entry.is_file(follow_symlinks=False) and _is_open_for_writing(fd, entry.name):
                    self.times_in_index.add(entry.stat(follow_symlinks=False).st_ctime_ns)

    def has(self, directory: Directory, path: str, info: os.stat_result) -> bool:
        """Say whether the regular file at `path`, which was found in `directory`, is one."""
        parent, _, name = path.rpartition("/")
        if info.st_dev == self._device:
            return _is_open_for_writing(directory.fd, name)
        with (
            contextlib.ExitStack() as stack,
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
        ):
            in_upper = descend(self._upper, parent, stack).fd
            os.stat(name, dir_fd=in_upper, follow_symlinks=False)
            return _is_open_for_writing(in_upper, name)
        return info.st_ctime_ns in self.times_in_index


class TooLarge(Exception):
    """The tree has more entries, or is deeper, than a layer may be."""


class Stamps:
    """A hash for each directory of an overlay, which changes whenever anything below it does.

    What a directory shows also depends on the marks of the directories above it, which say where
    its lower half is, and on the index of hard links. Those are its context.
    """

    def __init__(self, upper: Directory, link_index: str, max_entries: int) -> None:
        self._entries_left = max_entries
        self._stamps: dict[bytes, bytes] = {}
        self._contexts: dict[bytes, bytes] = {}
        context = b""
        with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
            fd = os.open(link_index, DIRECTORY)
            stack.callback(os.close, fd)
            context = hashlib.sha256(self._describe(fd)[0]).digest()
        self._scan(upper.fd, "", context)

    def _describe(self, fd: int) -> tuple[bytes, list[str]]:
        try:
            description, subdirectories, count = _native.describe_directory(fd, self._entries_left)
        except OSError as error:
            if error.errno == errno.E2BIG:
                raise TooLarge from None
            raise
        self._entries_left -= count
        return description, subdirectories

    def _scan(self, fd: int, path: str, context: bytes) -> bytes:
        if path.count("/") > MAX_DEPTH:
            raise TooLarge
        try:
            names = os.listxattr(fd)
        except OSError as error:
            if error.errno == errno.E2BIG:
                raise TooLarge from None
            raise
        for mark in _MARKS:
            if mark in names:
                facts = (context, path, mark, os.getxattr(fd, mark))
                context = hashlib.sha256(ascii(facts).encode()).digest()
        description, subdirectories = self._describe(fd)
        stamp = hashlib.sha256(context + description)
        for name in subdirectories:
            inner = os.open(name, DIRECTORY, dir_fd=fd)
            try:
                stamp.update(self._scan(inner, f"{path}/{name}", context))
            finally:
                os.close(inner)
        key = key_of(path)
        self._contexts[key] = context
        self._stamps[key] = stamp.digest()
        return self._stamps[key]

    def of(self, path: str) -> bytes:
        """Return a directory's stamp. One that only lower layers have is stamped by its context."""
        if stamp := self._stamps.get(key_of(path)):
            return stamp
        while (context := self._contexts.get(key_of(path))) is None:
            path = path.rpartition("/")[0]
        return b"lower" + context
