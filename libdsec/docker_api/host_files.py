"""The program that reads and writes a bind mount's source, with the rights of one client.

Its arguments are the action, the path, and the client's uid, gid and further groups. `read` writes
a tar archive to standard output. `write` reads a line with a JSON list of the paths to remove, and
then a tree. A failure is one line on standard error.
"""

import errno
import json
import os
import shutil
import stat
import sys
import tarfile
from collections.abc import Iterator
from typing import IO

from libdsec import tree_entries, wire
from libdsec._unpack import Unpacker

MAX_BYTES = 4 << 30
MAX_ENTRIES = 200_000
CANNOT_COPY = 3
"""The exit code for a source that no copy can stand for."""


class _CannotCopy(Exception):
    """The source holds something that is no file, directory or link, or too much."""


def _walk(path: str, name: str) -> Iterator[tuple[str, str]]:
    yield path, name
    if stat.S_ISDIR(os.lstat(path).st_mode):
        if name.count("/") >= tree_entries.MAX_DEPTH:
            raise _CannotCopy(f"it is over {tree_entries.MAX_DEPTH} directories deep")
        for each in sorted(os.listdir(path)):
            yield from _walk(os.path.join(path, each), f"{name}/{each}")


def _read(top: str, output: IO[bytes]) -> None:
    size = 0
    with tarfile.open(fileobj=output, mode="w|", encoding="utf-8") as archive:
        for count, (path, name) in enumerate(_walk(top, "."), 1):
            info = archive.gettarinfo(path, name)
            if info is None or info.isdev():
                raise _CannotCopy(f"{path!r} is a socket, a FIFO or a device")
            if (size := size + info.size) > MAX_BYTES or count > MAX_ENTRIES:
                raise _CannotCopy(f"it has over {MAX_BYTES} bytes or {MAX_ENTRIES} entries")
            if info.isreg():
                with open(path, "rb") as file:
                    archive.addfile(info, file)
            else:
                archive.addfile(info)


def _remove(top: str, path: str) -> None:
    """Remove one entry below `top`. No link is followed, since a sandbox may have made it."""
    *parents, name = path.split("/")[1:]
    directory = os.open(top, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for each in parents:
            inner = os.open(each, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=directory)
            os.close(directory)
            directory = inner
        if stat.S_ISDIR(os.lstat(name, dir_fd=directory).st_mode):
            os.rmdir(name, dir_fd=directory)
        else:
            os.unlink(name, dir_fd=directory)
    except OSError as error:  # A directory stays if the host has added to it.
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
            raise
    finally:
        os.close(directory)


def _write(top: str, source: IO[bytes]) -> None:
    for path in json.loads(source.readline()):
        _remove(top, path)
    unpacker = Unpacker(os.fsencode(top), MAX_BYTES, MAX_ENTRIES)
    try:
        while piece := source.read(wire.CHUNK_BYTES):
            unpacker.feed(piece)
        unpacker.finish()
    finally:
        unpacker.close()


def _overwrite(top: str, source: IO[bytes]) -> None:
    """Replace a bound file's content in place, as a write through a mount does."""
    with open(os.open(top, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK), "wb") as file:
        shutil.copyfileobj(source, file)


def _resolve(path: str, *, makes_directory: bool) -> None:
    if makes_directory and not os.path.lexists(path):
        os.makedirs(path)
    sys.stdout.buffer.write(os.fsencode(os.path.realpath(path, strict=True)))


def main() -> None:
    action, path, *numbers = sys.argv[1:]
    uid, gid, *groups = map(int, numbers)
    if uid != os.geteuid():
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
    try:
        if action in ("resolve", "make"):
            _resolve(path, makes_directory=action == "make")
        elif os.path.realpath(path) != path:
            # Another container's files may have been copied over a directory on the way.
            raise _CannotCopy("a link has been put in its path")
        elif action == "read":
            _read(path, sys.stdout.buffer)
        elif action == "overwrite":
            _overwrite(path, sys.stdin.buffer)
        else:
            _write(path, sys.stdin.buffer)
    except (OSError, _CannotCopy) as error:
        print(error, file=sys.stderr)
        sys.exit(CANNOT_COPY if isinstance(error, _CannotCopy) else 1)


if __name__ == "__main__":
    main()
