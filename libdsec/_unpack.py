"""Writes a stream of entries to a local file or tree.

The stream is hostile. Each name is one step below a directory that is held open, no link is
followed, and no file that exists is opened, so nothing outside the target can be reached. The way
to the target is the caller's, and is taken as it is.
"""

import contextlib
import errno
import os
import stat
import threading
from collections.abc import Generator, Iterator

from libdsec import tree_entries
from libdsec.results import Transfer
from libdsec.tree_entries import Header, malformed

Parser = Generator[int, memoryview, None]
"""A generator that yields the most bytes that it can use, and is sent at least one."""

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_WRITE_BYTES = 128 << 10  # larger writes measured slower
_MAX_SKIPPED = 10_000


def _exactly(count: int) -> Generator[int, memoryview, bytes]:
    data = b""
    while len(data) < count:
        data += yield count - len(data)
    return data


def _take_entry() -> Generator[int, memoryview, tuple[Header, bytes, bytes]]:
    header = Header._make(
        tree_entries.HEADER.unpack((yield from _exactly(tree_entries.HEADER.size)))
    )
    if header.mode > 0o177777:
        raise malformed("an unknown kind of file")
    return (
        header,
        (yield from _exactly(header.name_size)),
        (yield from _exactly(header.target_size)),
    )


@contextlib.contextmanager
def _opened(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def _draft(directory: int, name: bytes) -> Iterator[str]:
    """Provide a temporary name. What is made under it replaces `name` if the block succeeds."""
    draft = f".dsec-{os.urandom(8).hex()}"
    try:
        yield draft
        os.rename(draft, name, src_dir_fd=directory, dst_dir_fd=directory)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft, dir_fd=directory)
        raise


def _kind(directory: int, name: bytes) -> int | None:
    try:
        return stat.S_IFMT(os.stat(name, dir_fd=directory, follow_symlinks=False).st_mode)
    except FileNotFoundError:
        return None


def _set_metadata(fd: int, header: Header) -> None:
    os.fchmod(fd, header.mode & 0o777)  # never set-uid
    os.utime(fd, ns=(header.mtime_ns, header.mtime_ns))


class Unpacker:
    """Writes the tree that it is fed to a path. Its methods may be called from any thread."""

    def __init__(self, path: bytes, max_bytes: int, max_entries: int) -> None:
        self.transfer = Transfer()
        self._path = path
        self._max_bytes = max_bytes
        self._max_entries = max_entries
        self._place: list[bytes] = []
        self._seen = 0
        self._lock = threading.Lock()
        self._parser = self._top()
        self._wanted = next(self._parser)

    def feed(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        with self._lock:
            while rest:
                if not self._wanted:
                    raise malformed("more than one tree")
                piece, rest = rest[: self._wanted], rest[self._wanted :]
                try:
                    self._wanted = self._parser.send(piece)
                except StopIteration:
                    self._wanted = 0
                except OSError as error:
                    place = os.fsdecode(os.path.join(self._path, *self._place))
                    raise OSError(error.errno, error.strerror, place) from None

    def finish(self) -> Transfer:
        if self._wanted:
            raise malformed("only part of the tree")
        return self.transfer

    def close(self) -> None:
        """Remove the file that is being written, if it is not finished."""
        with self._lock:
            self._parser.close()

    def _top(self) -> Parser:
        header, _, target = yield from _take_entry()
        parent, name = os.path.split(self._path)
        if name in (b"", b".", b".."):
            if not stat.S_ISDIR(header.mode):
                raise OSError(errno.EISDIR, "Is a directory; give the path of the copy itself")
            # This is how the caller asks for a link to a directory to be followed.
            parent, name = os.path.split(os.path.realpath(self._path))
        os.makedirs(parent or b".", exist_ok=True)
        with _opened(os.open(parent or b".", os.O_RDONLY | os.O_DIRECTORY)) as directory:
            found = _kind(directory, name or b".")
            if found == stat.S_IFDIR and not stat.S_ISDIR(header.mode):
                raise OSError(errno.EISDIR, "Is a directory; give the path of the copy itself")
            # An earlier download may have planted it; or it is the caller's, such as /dev/stdout.
            if found not in (None, stat.S_IFREG, stat.S_IFMT(header.mode)):
                raise OSError(
                    errno.EEXIST,
                    "Is a link or a special file, and is left alone; a final / follows a link",
                )
            yield from self._entry(directory, name or b".", header, target)

    def _entry(self, directory: int, name: bytes, header: Header, target: bytes) -> Parser:
        if stat.S_ISDIR(header.mode):
            yield from self._directory(directory, name, header)
        elif stat.S_ISREG(header.mode):
            yield from self._file(directory, name, header)
        elif stat.S_ISLNK(header.mode):
            if 0 in target:
                raise malformed("a link to a path with a NUL")
            with _draft(directory, name) as draft:
                os.symlink(target, draft, dir_fd=directory)
        else:
            if len(self.transfer.skipped) < _MAX_SKIPPED:
                self.transfer.skipped.append(os.fsdecode(b"/".join(self._place)))
            return
        self.transfer.entries += 1

    def _file(self, directory: int, name: bytes, header: Header) -> Parser:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with (
            _draft(directory, name) as draft,
            _opened(os.open(draft, flags, 0o600, dir_fd=directory)) as fd,
        ):
            while left := tree_entries.PIECE.unpack((yield from _exactly(tree_entries.PIECE.size)))[
                0
            ]:
                self.transfer.bytes += left
                if self.transfer.bytes > self._max_bytes:
                    raise OSError(errno.EFBIG, "Larger than the limit")
                while left:
                    data = yield left
                    left -= len(data)
                    while data:
                        data = data[os.write(fd, data[:_WRITE_BYTES]) :]
            _set_metadata(fd, header)

    def _directory(self, parent: int, name: bytes, header: Header) -> Parser:
        """Unpack a directory. One that exists is added to, and keeps its own mode."""
        if len(self._place) > tree_entries.MAX_DEPTH:
            raise OSError(errno.ENAMETOOLONG, "Directories are nested too deep")
        if (found := _kind(parent, name)) == stat.S_IFLNK:
            os.unlink(name, dir_fd=parent)
        if is_new := found in (None, stat.S_IFLNK):
            os.mkdir(name, 0o700, dir_fd=parent)
        with _opened(os.open(name, _DIRECTORY, dir_fd=parent)) as directory:
            if is_new:  # now, since after a failure the next try finds it there
                os.fchmod(directory, header.mode & 0o777 | 0o700)
            while True:
                inner, name, target = yield from _take_entry()
                if not inner.mode:
                    break
                if name in (b"", b".", b"..") or b"/" in name or 0 in name:
                    raise malformed(f"the name {name[:100]!r}")
                self._seen += 1
                if self._seen > self._max_entries:
                    raise OSError(errno.E2BIG, "More entries than max_entries")
                self._place.append(name)
                yield from self._entry(directory, name, inner, target)
                self._place.pop()
            if is_new:
                _set_metadata(directory, header)
