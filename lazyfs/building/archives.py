"""Reads a layer's tar archive strictly: Python's tarfile takes some damage for a normal end."""

import bz2
import gzip
import hashlib
import io
import lzma
import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, Self, cast

import zstandard

_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
_MAX_PADDING = 64 << 20
_GNU_TIMES = re.compile(rb"[0-7 ]{11}[0-7 \0]{13}")


class BadArchive(Exception):
    """The archive is corrupt, truncated, too large, or asks for the impossible."""


class _Content:
    """The archive's uncompressed bytes, hashed as they pass."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._stream: Any = file
        magic = file.peek(10)
        if magic.startswith(b"\x1f\x8b"):
            self._stream = gzip.GzipFile(fileobj=file)
        elif magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":
            self._stream = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
        elif magic.startswith(b"\xfd7zXZ\0"):
            self._stream = lzma.LZMAFile(file)  # noqa: SIM115
        elif magic.startswith(b"BZh") and magic[4:10] == b"1AY&SY":
            self._stream = bz2.BZ2File(file)
        self.hash = hashlib.sha256()

    def read(self, size: int) -> bytes:
        try:
            data: bytes = self._stream.read(size)
        except (OSError, *_DAMAGE) as error:
            raise BadArchive(f"its compressed data is corrupt or truncated ({error})") from None
        self.hash.update(data)
        return data


def read_archive(
    file: io.BufferedReader, diff_id: str | None
) -> Iterator[tuple[tarfile.TarInfo, Iterator[bytes]]]:
    """Yield each entry with its content, and raise BadArchive at any sign of damage.

    `diff_id` is the digest that the uncompressed archive must have, if that is known.
    """

    class Entry(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, tarfile: Any) -> Self:
            return cls._fromtarfile(tarfile)

        @classmethod
        def _fromtarfile(cls, source: Any, **options: bool) -> Self:
            """Read the next header.

            Newer releases of tarfile call this after a long name, and so bypass `frombuf`.
            """
            buf = source.fileobj.read(tarfile.BLOCKSIZE)
            encoding = "utf-8"
            errors = source.errors
            # Some image builders leave out the end marker. The digest vouches for those.
            if len(buf) < tarfile.BLOCKSIZE and not diff_id:
                raise BadArchive("it is truncated, or is not a tar archive")
            if not any(buf):
                buf = bytes(tarfile.BLOCKSIZE)
            try:
                entry: Any = getattr(cls, "_frombuf", cls.frombuf)(buf, encoding, errors, **options)
            except tarfile.HeaderError as error:
                if any(buf):
                    raise BadArchive(f"it is corrupt, or is not a tar archive ({error})") from None
                raise
            if buf[257:265] == b"ustar  \0" and _GNU_TIMES.match(buf, 345):  # no name's prefix
                entry.name = buf[:100].partition(b"\0")[0].decode(encoding, errors).rstrip("/")
            entry.offset = source.fileobj.tell() - tarfile.BLOCKSIZE
            return cast(Self, entry._proc_member(source))

    def lacks_only_padding(entry: tarfile.TarInfo) -> bool:
        """Return whether the archive ends without padding this entry, as `umoci insert` does."""
        stream: Any = archive.fileobj
        if stream.tell() >= archive.offset:
            return False
        return bool(entry.offset_data + entry.size <= stream.seek(archive.offset) < archive.offset)

    def pieces(entry: tarfile.TarInfo) -> Iterator[bytes]:
        try:
            data = archive.extractfile(entry)
            while data is not None and (piece := data.read(1 << 20)):
                yield piece
        except _DAMAGE as error:
            raise BadArchive(f"it is truncated in {entry.name!r} ({error})") from None

    content = _Content(file)
    try:
        with tarfile.open(
            fileobj=cast(IO[bytes], content),
            mode="r|",
            tarinfo=Entry,
            encoding="utf-8",
            bufsize=64 << 10,
        ) as archive:
            while entry := archive.next():
                yield entry, pieces(entry)
                archive.members.clear()  # type: ignore[attr-defined]
                if diff_id and lacks_only_padding(entry):
                    break
            # To its end, where the checksums are. A zeroed header looks like the end marker.
            padding = 0
            while archive.fileobj and (piece := archive.fileobj.read(1 << 20)):
                padding += len(piece)
                if padding > _MAX_PADDING or (not diff_id and piece.strip(b"\0")):
                    raise BadArchive("it is corrupt: it goes on after its end marker")
    except (*_DAMAGE, ValueError, RecursionError) as error:
        raise BadArchive(f"it is corrupt or truncated ({error})") from None
    if diff_id and diff_id != f"sha256:{content.hash.hexdigest()}":
        raise BadArchive("it is corrupt: its digest is not the one in the image's configuration")
