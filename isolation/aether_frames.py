"""The frames on a sandbox's channel, as `common/protocol.h` defines them.

What arrives is untrusted: a frame either parses into plain values or raises BadFrame.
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
_WAITS = struct.Struct("<QQQQQI")
_U64 = struct.Struct("<Q")
_OUTPUT = struct.Struct("<QQQI")
_READ = struct.Struct("<IQI")
_DATA = struct.Struct("<IIQI")
_LISTED = struct.Struct("<16sIIIQI")
_POSITION = struct.Struct("<QI")


class BadFrame(Exception):
    pass


class Hello(NamedTuple):
    version: int
    is_ready: bool
    idle_s: float
    is_paused: bool = False


class Output(NamedTuple):
    total: int
    """How many bytes the stream has had, kept or not."""
    kept: int
    start: bytes


class Data(NamedTuple):
    stream: int
    errno: int
    """What ended the stream, if its writer did not."""
    offset: int
    content: Buffer


class Listed(NamedTuple):
    id: bytes
    pid: int
    flags: int
    done: bool
    started_ns: int
    argv: list[bytes]


class Settings(NamedTuple):
    """What a command has, be it a process of its own or a session's."""

    flags: int
    timeout_ms: int
    head: int
    tail: int


class Program(NamedTuple):
    user: bytes
    cwd: bytes
    argv: list[bytes]
    environment: list[bytes]


class Waits(NamedTuple):
    """What a command's clock has measured, as `aether/op.h` describes it."""

    io_ns: int
    io_moved_on_at_ns: int
    daemon_ns: int
    daemon_moved_on_at_ns: int
    aether_stalled_ns: int
    was_starved: int


class Done(NamedTuple):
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
    """On the sandbox's monotonic clock, as the next is."""
    finished_ns: int
    outputs: tuple[Output, Output]
    waits: Waits | None = None
    """None if it had no clock, or if its aether is of the first release."""


def frame(kind: int, op_id: bytes, *fields: bytes) -> bytes:
    payload = b"".join(fields)
    return _HEADER.pack(len(payload), kind, op_id) + payload


def id_of(whole_frame: bytes) -> bytes:
    return whole_frame[_HEADER.size - len(NO_ID) : _HEADER.size]


def split(whole_frame: bytes) -> tuple[int, Buffer]:
    """Its type and its payload."""
    return _HEADER.unpack_from(whole_frame)[1], memoryview(whole_frame)[_HEADER.size :]


def timeout_of(whole_frame: bytes) -> float | None:
    """In seconds, for a command that starts at once and never waits for its caller."""
    kind, payload = split(whole_frame)
    if kind != lib.FRAME_RUN:
        return None
    settings = Settings._make(_RUN.unpack_from(payload))
    return None if settings.flags & lib.OP_LOSSLESS else settings.timeout_ms / 1000 or None


def any_timeout_of(whole_frame: bytes) -> float | None:
    """In seconds, for any command, also one that first waits for its turn in a session."""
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
    """`size` is a terminal's: rows << 16 | columns."""
    fields = (_RUN.pack(*settings), _U32.pack(size), _program(program), _sized(input))
    return frame(lib.FRAME_RUN, op_id, *fields)


def session(op_id: bytes, program: Program) -> bytes:
    return frame(lib.FRAME_SESSION, op_id, _program(program))


def session_exec(
    op_id: bytes, settings: Settings, session_id: bytes, text: bytes, input: bytes
) -> bytes:
    fields = (_RUN.pack(*settings), session_id, _text(text), _sized(input))
    return frame(lib.FRAME_SESSION_EXEC, op_id, *fields)


def connect(op_id: bytes, port: int) -> bytes:
    return frame(lib.FRAME_CONNECT, op_id, _U32.pack(port))


def accept(op_id: bytes, port: int, *, ends_with_daemon: bool) -> bytes:
    """Port 0 stands for the abstract Unix socket `dsec`."""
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
    """What goes before the data."""
    head = _POSITION.pack(offset, last) + _U32.pack(size)
    return _HEADER.pack(len(head) + size, lib.FRAME_WRITE, op_id) + head


def read(op_id: bytes, stream: int, offset: int, most: int) -> bytes:
    return frame(lib.FRAME_READ, op_id, _READ.pack(stream, offset, most))


def _unpack(layout: struct.Struct, payload: Buffer, at: int = 0) -> tuple[Any, ...]:
    if len(payload) < at + layout.size:
        raise BadFrame("a frame is too short")
    return layout.unpack_from(payload, at)


def _slice(payload: Buffer, at: int, size: int) -> Buffer:
    if len(payload) < at + size:
        raise BadFrame("a frame holds less than it says")
    return payload[at : at + size]


def parse_number(payload: Buffer) -> int:
    """ACCEPTED."""
    return int(_unpack(_U32, payload)[0])


def parse_moment(payload: Buffer) -> float:
    """PROCESSES_UNTIL, in seconds on the monotonic clock."""
    return float(_unpack(_U64, payload)[0] / 1e9)


def parse_hello(payload: Buffer) -> Hello:
    version, is_ready, idle_ms, is_paused = _unpack(_HELLO, payload)
    return Hello(version, bool(is_ready), idle_ms / 1000, bool(is_paused))


def parse_pair(payload: Buffer) -> tuple[int, int]:
    """REFUSED, NOTED, LAUNCHED and STEP_FAILED."""
    first, second = _unpack(_PAIR, payload)
    return first, second


def parse_wrote(payload: Buffer) -> tuple[int, bool]:
    """How much input has come, and whether all of it was taken."""
    offset, is_open = _unpack(_POSITION, payload)
    return offset, bool(is_open)


def parse_data(payload: Buffer) -> Data:
    stream, errno, offset, size = _unpack(_DATA, payload)
    if stream > 1:
        raise BadFrame("there is no such stream")
    return Data(stream, errno, offset, _slice(payload, _DATA.size, size))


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
        if self._held:
            self._held.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return []
            data, self._held = b"".join(self._held), []
        rest = memoryview(data)
        frames: list[tuple[int, bytes, Buffer]] = []
        end = _HEADER.size
        while len(rest) >= _HEADER.size:
            size, kind, op_id = _HEADER.unpack_from(rest)
            if size > MAX_PAYLOAD:
                raise BadFrame(f"a frame of {size} bytes passes the limit")
            if (end := _HEADER.size + size) > len(rest):
                break
            frames.append((kind, op_id, rest[_HEADER.size : end]))
            rest, end = rest[end:], _HEADER.size
        if rest:
            self._held, self._missing = [rest], end - len(rest)
        return frames
