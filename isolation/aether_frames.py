"""Encodes and parses the frames on a sandbox's channel.

`_native/common/protocol.h` has their numbers, and `docs/protocol.md` their payloads. What arrives
is untrusted: a frame either parses into plain values or raises BadFrame.
"""

import struct
from typing import Any, NamedTuple

from dsec.dsecd._native import lib
from libdsec.wire import Buffer

NO_ID = bytes(16)
MAX_PAYLOAD: int = lib.AETHER_MAX_PAYLOAD
MAX_CHUNK: int = lib.AETHER_MAX_CHUNK

_HEADER = struct.Struct("<II16s")
_U32 = struct.Struct("<I")
_PAIR = struct.Struct("<II")
_HELLO = struct.Struct("<IIQI")
_RUN = struct.Struct("<IQQQ")
_DONE = struct.Struct("<IIIIQQQQQQQ")
_WAITS = struct.Struct("<QQQQQII")
_U64 = struct.Struct("<Q")
_OUTPUT = struct.Struct("<QQQI")
_READ = struct.Struct("<IQI")
_DATA = struct.Struct("<IIQI")
_LISTED = struct.Struct("<16sIIIQI")
_POSITION = struct.Struct("<QI")
_READ_BOTH = struct.Struct("<QQI")
_BOTH = struct.Struct("<IQQ")
_PIECE = struct.Struct("<IQQI")


class BadFrame(Exception):
    """A sandbox has sent bytes that are not a valid frame."""


class Hello(NamedTuple):
    """The first frame that aether sends on each connection."""

    version: int
    is_ready: bool
    idle_s: float
    is_paused: bool = False


class Output(NamedTuple):
    """The summary of one output stream that comes with a result, and its first bytes."""

    total: int
    """How many bytes the stream has had, whether they were retained or not."""
    kept: int
    start: bytes


class Data(NamedTuple):
    """A piece of an output stream, in answer to a READ."""

    stream: int
    errno: int
    """The errno that ended the stream, or 0."""
    offset: int
    content: Buffer


class Piece(NamedTuple):
    """Bytes of one output stream that arrived together."""

    stream: int
    time_ns: int
    offset: int
    content: Buffer


class Both(NamedTuple):
    """Pieces of both output streams in the order of their arrival, in answer to a READ_BOTH."""

    has_ended: bool
    totals: tuple[int, int]
    pieces: list[Piece]


class Listed(NamedTuple):
    """One retained process, in answer to a LIST."""

    id: bytes
    pid: int
    flags: int
    done: bool
    started_ns: int
    argv: list[bytes]


class Settings(NamedTuple):
    """The settings of a command, whether it is a process of its own or runs in a session.

    Of each output, the first `head` and the last `tail` bytes are retained.
    """

    flags: int
    timeout_ms: int
    head: int
    tail: int


class Program(NamedTuple):
    """What a new process runs, as which user and where."""

    user: bytes
    cwd: bytes
    argv: list[bytes]
    environment: list[bytes]


class Waits(NamedTuple):
    """What a command's clock has measured, as `_native/aether/op.h` describes it."""

    io_ns: int
    io_moved_on_at_ns: int
    daemon_ns: int
    daemon_moved_on_at_ns: int
    aether_stalled_ns: int
    was_starved: int
    rules_out_kills: int = 0


class Done(NamedTuple):
    """The result of an operation."""

    failure: int
    errno: int
    ending: int
    wait_status: int
    oom_kills: int
    duration_ns: int
    cpu_ns: int
    stalled_ns: int
    memory_stalled_ns: int
    asked_ns: int
    """This and `finished_ns` are on the sandbox's monotonic clock."""
    finished_ns: int
    outputs: tuple[Output, Output]
    waits: Waits | None = None
    """This is None if the operation had no clock, or if its aether is of the first release."""


def frame(kind: int, op_id: bytes, *fields: bytes) -> bytes:
    payload = b"".join(fields)
    return _HEADER.pack(len(payload), kind, op_id) + payload


def id_of(whole_frame: bytes) -> bytes:
    return whole_frame[_HEADER.size - len(NO_ID) : _HEADER.size]


def split(whole_frame: bytes) -> tuple[int, Buffer]:
    """Return a frame's type and its payload."""
    return _HEADER.unpack_from(whole_frame)[1], memoryview(whole_frame)[_HEADER.size :]


def timeout_of(whole_frame: bytes) -> float | None:
    """Return a command's timeout in seconds, or None.

    Only a command that starts at once, and never waits for its caller, counts as having one.
    """
    kind, payload = split(whole_frame)
    if kind != lib.FRAME_RUN:
        return None
    settings = Settings._make(_RUN.unpack_from(payload))
    if settings.flags & lib.OP_LOSSLESS:
        return None
    return settings.timeout_ms / 1000 or None


def any_timeout_of(whole_frame: bytes) -> float | None:
    """Return the timeout in seconds of any command, even one that is queued in a session."""
    kind, payload = split(whole_frame)
    if kind not in (lib.FRAME_RUN, lib.FRAME_SESSION_EXEC):
        return None
    return Settings._make(_RUN.unpack_from(payload)).timeout_ms / 1000 or None


def _sized(data: bytes) -> bytes:
    return _U32.pack(len(data)) + data


def _text(text: bytes) -> bytes:
    return _sized(text + b"\0")


def _texts(texts: list[bytes]) -> bytes:
    return _sized(b"\0".join([*texts, b""]))


def setup(key: bytes, user: bytes, workdir: bytes) -> bytes:
    return frame(lib.FRAME_SETUP, NO_ID, key, _text(user), _text(workdir))


def _program(program: Program) -> bytes:
    user, cwd, argv, environment = program
    return b"".join((_text(user), _text(cwd), _texts(argv), _texts(environment)))


def run(op_id: bytes, settings: Settings, program: Program, input: bytes, size: int = 0) -> bytes:
    """Encode a RUN frame. `size` is that of a terminal, as rows << 16 | columns."""
    return frame(
        lib.FRAME_RUN,
        op_id,
        _RUN.pack(*settings),
        _U32.pack(size),
        _program(program),
        _sized(input),
    )


def session(op_id: bytes, program: Program) -> bytes:
    return frame(lib.FRAME_SESSION, op_id, _program(program))


def session_exec(
    op_id: bytes, settings: Settings, session_id: bytes, text: bytes, input: bytes
) -> bytes:
    return frame(
        lib.FRAME_SESSION_EXEC, op_id, _RUN.pack(*settings), session_id, _text(text), _sized(input)
    )


def connect(op_id: bytes, port: int) -> bytes:
    return frame(lib.FRAME_CONNECT, op_id, _U32.pack(port))


def accept(op_id: bytes, port: int, *, ends_with_daemon: bool) -> bytes:
    """Encode an ACCEPT frame. Port 0 stands for the abstract Unix socket `dsec`."""
    return frame(lib.FRAME_ACCEPT, op_id, _PAIR.pack(port, ends_with_daemon))


def pause(paused: bool, held: bool = False) -> bytes:
    return frame(lib.FRAME_PAUSE, NO_ID, _U32.pack(paused) + _U32.pack(held))


def credit(nanoseconds: int, *, is_answer: bool) -> bytes:
    return frame(lib.FRAME_CREDIT, NO_ID, _U64.pack(nanoseconds) + _U32.pack(is_answer))


def release(op_id: bytes, delivered: bool) -> bytes:
    return frame(lib.FRAME_RELEASE, op_id, _U32.pack(not delivered))


def control(op_id: bytes, action: int, argument: int) -> bytes:
    return frame(lib.FRAME_CONTROL, op_id, _PAIR.pack(action, argument))


def file(
    op_id: bytes,
    *,
    flags: int,
    action: int,
    argument: int,
    max_entries: int,
    user: bytes,
    path: bytes,
    input: bytes,
) -> bytes:
    numbers = struct.pack("<IIQQ", flags, action, argument, max_entries)
    return frame(lib.FRAME_FILE, op_id, numbers, _text(user), _text(path), _sized(input))


def write_head(op_id: bytes, offset: int, size: int, last: bool) -> bytes:
    """Encode the part of a WRITE frame that goes before its `size` bytes of data."""
    head = _POSITION.pack(offset, last) + _U32.pack(size)
    return _HEADER.pack(len(head) + size, lib.FRAME_WRITE, op_id) + head


def read(op_id: bytes, stream: int, offset: int, max_size: int) -> bytes:
    return frame(lib.FRAME_READ, op_id, _READ.pack(stream, offset, max_size))


def read_both(op_id: bytes, offsets: tuple[int, int], wait: bool) -> bytes:
    return frame(lib.FRAME_READ_BOTH, op_id, _READ_BOTH.pack(*offsets, wait))


def _unpack(layout: struct.Struct, payload: Buffer, at: int = 0) -> tuple[Any, ...]:
    if len(payload) < at + layout.size:
        raise BadFrame("a frame is too short")
    return layout.unpack_from(payload, at)


def _slice(payload: Buffer, at: int, size: int) -> Buffer:
    if len(payload) < at + size:
        raise BadFrame("a frame holds less than it says")
    return payload[at : at + size]


def parse_number(payload: Buffer) -> int:
    """Parse the payload of an ACCEPTED frame, which is a pid."""
    return int(_unpack(_U32, payload)[0])


def parse_moment(payload: Buffer) -> float:
    """Parse the payload of a PROCESSES_UNTIL frame into seconds on the monotonic clock."""
    return float(_unpack(_U64, payload)[0] / 1e9)


def parse_hello(payload: Buffer) -> Hello:
    version, is_ready, idle_ms, is_paused = _unpack(_HELLO, payload)
    return Hello(version, bool(is_ready), idle_ms / 1000, bool(is_paused))


def parse_pair(payload: Buffer) -> tuple[int, int]:
    """Parse the two numbers of a REFUSED, EVENT, LAUNCHED or ACTION_FAILED frame."""
    first, second = _unpack(_PAIR, payload)
    return first, second


def parse_wrote(payload: Buffer) -> tuple[int, bool]:
    """Parse a WROTE frame into how much input has come, and whether all of it was taken."""
    offset, is_open = _unpack(_POSITION, payload)
    return offset, bool(is_open)


def parse_data(payload: Buffer) -> Data:
    stream, errno, offset, size = _unpack(_DATA, payload)
    if stream > 1:
        raise BadFrame("there is no such stream")
    return Data(stream, errno, offset, _slice(payload, _DATA.size, size))


def parse_both(payload: Buffer) -> Both:
    has_ended, first_total, second_total = _unpack(_BOTH, payload)
    pieces = []
    at = _BOTH.size
    while at < len(payload):
        stream, time_ns, offset, size = _unpack(_PIECE, payload, at)
        if stream > 1:
            raise BadFrame("there is no such stream")
        pieces.append(Piece(stream, time_ns, offset, _slice(payload, at + _PIECE.size, size)))
        at += _PIECE.size + size
    return Both(bool(has_ended), (first_total, second_total), pieces)


def parse_listing(payload: Buffer) -> list[Listed]:
    listing = []
    at = 0
    while at < len(payload):
        op_id, pid, flags, done, started, size = _unpack(_LISTED, payload, at)
        argv = bytes(_slice(payload, at + _LISTED.size, size)).removesuffix(b"\0").split(b"\0")
        listing.append(Listed(op_id, pid, flags, bool(done), started, argv))
        at += _LISTED.size + size
    return listing


def parse_done(payload: Buffer) -> Done:
    fields = _unpack(_DONE, payload)
    at = _DONE.size
    outputs = []
    for _ in range(2):
        total, kept, offset, size = _unpack(_OUTPUT, payload, at)
        if not size <= kept <= total:
            raise BadFrame("a result holds more output than there was")
        start = _slice(payload, at + _OUTPUT.size, size)
        outputs.append(Output(total, kept, b"" if offset else bytes(start)))
        at += _OUTPUT.size + size
    waits = Waits._make(_unpack(_WAITS, payload, at)) if at < len(payload) else None
    return Done._make((*fields, (outputs[0], outputs[1]), waits))


class FrameReader:
    """Turns a byte stream, cut anywhere, into each frame's type, id and payload."""

    __slots__ = ("_held", "_missing")

    def __init__(self) -> None:
        self._held: list[Buffer] = []
        self._missing = 0

    def feed(self, data: Buffer) -> list[tuple[int, bytes, Buffer]]:
        """Take more bytes, and return the frames that they complete."""
        if self._held:
            self._held.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return []
            data = b"".join(self._held)
            self._held = []
        rest = memoryview(data)
        frames: list[tuple[int, bytes, Buffer]] = []
        end = _HEADER.size
        while len(rest) >= _HEADER.size:
            size, kind, op_id = _HEADER.unpack_from(rest)
            if size > MAX_PAYLOAD:
                raise BadFrame(f"a frame of {size} bytes passes the limit")
            end = _HEADER.size + size
            if end > len(rest):
                break
            frames.append((kind, op_id, rest[_HEADER.size : end]))
            rest = rest[end:]
            end = _HEADER.size
        if rest:
            self._held = [rest]
            self._missing = end - len(rest)
        return frames
