"""The frames between a client and a node. `docs/protocol.md` describes them."""

import io
import os
import re
import struct
from collections.abc import Generator, Iterable, Mapping, MappingView, Sequence
from typing import Any, Final

import msgpack

from libdsec._inputs import plain
from libdsec.results import PlatformFault

VERSION: Final = 1
DEFAULT_SOCKET: Final = "/run/dsec/dsecd.sock"
WORKER_ADDRESS = "unix:@dsec"

MAX_FRAME_BYTES: Final = 4 << 20
MAX_ITEMS: Final = 1 << 16
"""The most items that any one list or map of a frame may have."""
INLINE_BYTES: Final = 256 << 10
"""The most input that travels inside a request."""
CHUNK_BYTES: Final = 1 << 20
"""The most that one DATA frame holds."""
WINDOW_BYTES: Final = 4 << 20
"""How much of a stream may be sent before the receiver has given any credit."""

HELLO: Final = 0
REQUEST: Final = 1
REPLY: Final = 2
ERROR: Final = 3
CANCEL: Final = 4
DATA: Final = 5
CREDIT: Final = 6
EVENT: Final = 7
# Only from a coordinator to a node.
PREFACE: Final = 8
ACK: Final = 9
DROP: Final = 10

INPUT: Final = 0
STDOUT: Final = 1
STDERR: Final = 2

Frame = tuple[int, int, Any]
"""A frame's kind, its call's number and its body."""

Buffer = bytes | memoryview

_LENGTH = struct.Struct(">I")
_LARGE = 64 << 10
_DATA_HEAD = re.compile(
    rb"\x93\x05([\x00-\x7f]|\xcc.|\xcd..|\xce....)\x92([\x00-\x02])\xc6(....)", re.DOTALL
)


class ProtocolError(Exception):
    """A frame is malformed, too large or out of place."""


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, PlatformFault):
        return vars(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | MappingView):
        return list(value)  # type: ignore[arg-type]
    if (converted := plain(value)) is not value:
        return converted
    raise TypeError(f"a value of type {type(value).__name__} is of no use here")


def encode(kind: int, call: int, body: object) -> bytes:
    try:
        payload: bytes = msgpack.packb((kind, call, body), default=_plain, buf_size=1024)
    except (TypeError, ValueError, OverflowError) as error:
        raise ProtocolError(str(error)) from None
    if len(payload) > MAX_FRAME_BYTES:
        raise ProtocolError(f"it takes {len(payload)} bytes, and the limit is {MAX_FRAME_BYTES}")
    return _LENGTH.pack(len(payload)) + payload


def name_unsendable(arguments: object) -> str | None:
    """Name the argument, or the field of one, that `encode` cannot take."""
    if not isinstance(arguments, Mapping):
        return None
    for name, value in arguments.items():
        try:
            encode_row(value)
        except (TypeError, ValueError, OverflowError):
            is_of_fields = name in ("args", "worker", "sandbox")
            return (name_unsendable(value) if is_of_fields else None) or str(name)
    return None


def data_head(call: int, stream: int, size: int) -> bytes:
    """Return what goes before a DATA frame's bytes, so that those need not be copied."""
    head: bytes = msgpack.packb((DATA, call, (stream, b"")), buf_size=32)[:-2]
    head += b"\xc6" + _LENGTH.pack(size)
    return _LENGTH.pack(len(head) + size) + head


def decode(payload: Buffer) -> Frame:
    try:
        frame = msgpack.unpackb(
            payload, max_array_len=MAX_ITEMS, max_map_len=MAX_ITEMS, max_ext_len=0
        )
    except msgpack.StackError:
        raise ProtocolError("a value is nested over 1024 deep") from None
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(
            f"a value is malformed or over a limit: {error or type(error).__name__}"
        ) from None
    if type(frame) is list and len(frame) == 3:
        kind, call, body = frame
        if type(kind) is int and type(call) is int and call >= 0:
            return kind, call, body
    raise ProtocolError("a frame is not [kind, call, body]")


def check(frame: bytes) -> None:
    """Raise if the other end would refuse this frame, and with it the whole connection."""
    decode(frame[_LENGTH.size :])


def split_request(body: Any) -> tuple[str, bytes, dict[str, Any], list[int] | None]:
    """Return a request's operation, id and arguments, and for a repeat its streams' offsets."""
    kinds = (*map(type, body[:3]),) if isinstance(body, list) else ()
    if kinds != (str, bytes, dict) or len(body[1]) != 16:
        raise ProtocolError("a request is not [operation, id, arguments]")
    operation, request_id, arguments, *rest = body
    if not rest:
        return operation, request_id, arguments, None
    match rest:
        case [[int(), int(), int()] as resumed] if 0 <= min(resumed) <= max(resumed) < 1 << 62:
            return operation, request_id, arguments, [*resumed]
    raise ProtocolError("a repeated request's offsets are malformed")


def encode_row(row: object) -> bytes:
    packed: bytes = msgpack.packb(row, default=_plain, buf_size=1024)
    return packed


def decode_rows(stream: bytes | bytearray) -> list[Any]:
    return list(msgpack.Unpacker(io.BytesIO(stream), max_buffer_size=0))


class FrameReader:
    """Turns a byte stream, cut anywhere, into frames.

    A large DATA frame comes out as several, each a view of what was fed, so it is never copied.
    """

    def __init__(self) -> None:
        self._held = bytearray()
        self._needed = 0
        self._data = (0, 0)
        self._data_left = 0

    def feed(self, data: Buffer) -> list[Frame]:
        """Return the frames that this data completes."""
        return [frame for frame, _ in self.feed_with_sizes(data)]

    def feed_with_sizes(self, data: Buffer) -> list[tuple[Frame, int]]:
        """Return the frames that this data completes, each with its length in bytes."""
        if self._held:
            self._held += data
            if len(self._held) < self._needed:
                return []
            data = bytes(self._held)
            self._held = bytearray()
        rest = memoryview(data)
        frames: list[tuple[Frame, int]] = []
        self._needed = 0
        while rest:
            if self._data_left:
                piece, rest = rest[: self._data_left], rest[self._data_left :]
                self._data_left -= len(piece)
                frames.append(((DATA, self._data[0], [self._data[1], piece]), len(piece)))
                continue
            if len(rest) < _LENGTH.size:
                break
            (size,) = _LENGTH.unpack_from(rest)
            if size > MAX_FRAME_BYTES:
                raise ProtocolError(f"a frame of {size} bytes passes the limit, {MAX_FRAME_BYTES}")
            end = _LENGTH.size + size
            head = size > _LARGE and _DATA_HEAD.match(rest, _LENGTH.size)
            if head and (count := _LENGTH.unpack(head[3])[0]) == end - head.end():
                self._data = (msgpack.unpackb(head[1]), head[2][0])  # The call and the stream.
                self._data_left = count
                rest = rest[head.end() :]
            elif end <= len(rest):
                frames.append((decode(rest[_LENGTH.size : end]), size))
                rest = rest[end:]
            else:
                self._needed = end if len(rest) > 32 else 0
                break
        self._held += rest
        return frames


def in_frames(parts: Iterable[bytes]) -> Generator[bytes, None, None]:
    """Yield the same bytes again, in pieces that each fill a frame."""
    gathered = bytearray()
    for part in parts:
        gathered += part
        while len(gathered) >= CHUNK_BYTES:
            yield bytes(gathered[:CHUNK_BYTES])
            del gathered[:CHUNK_BYTES]
    if gathered:
        yield bytes(gathered)
