"""Finds the deleted files that a container's processes keep alive.

Such a file takes space on the disk, and is in no directory. /proc shows most of what can hold one:
each thread's descriptors, working directory and root, and each process's program and mappings. It
does not show what is in a descriptor that is in flight on a Unix socket, or what a Landlock rule
names, or the deleted directories above a deleted file. For those there are only signs.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dsec.dsecd._native import lib

_MAX_LINKS = 200_000
"""A sandbox can make more descriptors than could ever be looked at."""
_LANDLOCK_MARK = "/memfd:used-landlock"
"""aether opens this once a process of its sandbox has made a Landlock ruleset."""
_IN_FLIGHT = re.compile(rb"^scm_fds:\s*[1-9]", re.MULTILINE)
_WRITTEN = re.compile(rb"^write_bytes: (\d+)", re.MULTILINE)


class DeletedFiles(NamedTuple):
    """What the deleted files that were found take on the disk."""

    size: int
    entries: int
    may_be_more: bool
    """Whether there are signs of holders that cannot be looked into."""


def _names_in(directory: str) -> list[str]:
    with contextlib.suppress(OSError):  # the process has gone
        return os.listdir(directory)
    return []


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read(4096)
    return b""


def _links_of(pid: int) -> Iterator[str]:
    """Yield the links in /proc to all the files that a process holds.

    This goes by the threads, since /proc shows nothing for a process whose first thread has ended.
    """
    has_listed_mappings = False
    last_listed = 0
    for thread in map(int, _names_in(f"/proc/{pid}/task")):
        yield from (f"/proc/{thread}/cwd", f"/proc/{thread}/root")
        if not (last_listed and lib.share_descriptors(last_listed, thread)):
            last_listed = thread
            yield from (f"/proc/{thread}/fd/{name}" for name in _names_in(f"/proc/{thread}/fd"))
        if not has_listed_mappings and (mappings := _names_in(f"/proc/{thread}/map_files")):
            has_listed_mappings = True
            yield f"/proc/{thread}/exe"
            yield from (f"/proc/{thread}/map_files/{name}" for name in mappings)


def find(pids: Iterable[int], directory: str) -> DeletedFiles:
    """Measure the deleted files that these processes hold on `directory`'s disk. This blocks."""
    disk_size = os.statvfs(directory).f_blocks  # a file in memory reports another size
    sizes: dict[int, int] = {}
    may_be_more = False
    for number, link in enumerate(link for pid in pids for link in _links_of(pid)):
        if number == _MAX_LINKS:
            may_be_more = True
            break
        with contextlib.suppress(OSError):  # it has been closed meanwhile
            file = os.stat(link)
            if stat.S_ISSOCK(file.st_mode):
                may_be_more |= bool(_IN_FLIGHT.search(_read(link.replace("/fd/", "/fdinfo/"))))
            elif file.st_nlink:
                continue
            elif os.statvfs(link).f_blocks == disk_size:
                # A mapping and a descriptor of one file may report different devices.
                sizes[file.st_ino] = file.st_blocks * 512
                may_be_more |= stat.S_ISDIR(file.st_mode)
            else:
                may_be_more |= os.readlink(link).startswith(_LANDLOCK_MARK)
    return DeletedFiles(sum(sizes.values()), len(sizes), may_be_more)


def bytes_written(pids: Iterable[int]) -> int:
    """Return how much these processes, and their reaped children, have ever written."""
    found = (_WRITTEN.search(_read(f"/proc/{pid}/io")) for pid in pids)
    return sum(int(each[1]) for each in found if each)
