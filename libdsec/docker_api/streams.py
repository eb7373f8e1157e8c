"""Carries a process's input and output on a connection that has left HTTP behind."""

import contextlib
import struct
from collections.abc import Collection, Iterable
from typing import Self

from libdsec import wire
from libdsec.docker_api.exchange import ClientGone, Exchange, Peer
from libdsec.docker_api.processes import Piece
from libdsec.errors import DSecError
from libdsec.http_server import HttpError
from libdsec.process import Process

SYSTEM_ERROR = 3
"""The stream on which Docker's daemon reports that it cannot go on."""
_FRAME_HEAD = struct.Struct(">BxxxI")
_DEFAULT_DETACH_KEYS = "ctrl-p,ctrl-q"
_DEFAULT_TERMINAL = (24, 80)


def frame(stream: int, data: bytes) -> bytes:
    return _FRAME_HEAD.pack(stream, len(data)) + data


def chosen_streams(*, stdout: bool, stderr: bool) -> set[int]:
    return {each for each, is_on in ((wire.STDOUT, stdout), (wire.STDERR, stderr)) if is_on}


def terminal_size(given: object) -> tuple[int, int]:
    """Return the rows and the columns in a `ConsoleSize`, or the usual ones."""
    match given:
        case [int(rows), int(columns)] if rows and columns:
            return rows, columns
    return _DEFAULT_TERMINAL


async def resize(exchange: Exchange, process: Process) -> None:
    rows, columns = exchange.number("h"), exchange.number("w")
    if rows and columns:
        await process.resize(int(rows), int(columns))
    await exchange.reply(200)


def detach_keys(text: str) -> bytes:
    """Return the bytes that keys such as `ctrl-p,ctrl-q` send."""
    keys = bytearray()
    for key in (text or _DEFAULT_DETACH_KEYS).split(","):
        letter = key.removeprefix("ctrl-")
        is_control = letter != key
        if len(letter) != 1 or not letter.isascii() or (is_control and letter < "@"):
            raise HttpError(400, f"{key[:20]!r} is not a key to detach with")
        keys.append(ord(letter) & 0x1F if is_control else ord(letter))
    return bytes(keys)


class _DetachWatch:
    """Looks for the keys that detach, and holds back what may be their start."""

    def __init__(self, keys: bytes) -> None:
        self._keys = keys
        self._held = b""
        self.has_seen_keys = False

    def pass_on(self, data: bytes) -> bytes:
        if not self._keys:
            return data
        data, found, _ = (self._held + data).partition(self._keys)
        self.has_seen_keys = bool(found)
        starts = (self._keys[:size] for size in reversed(range(len(self._keys))))
        self._held = b"" if found else next(each for each in starts if data.endswith(each))
        return data.removesuffix(self._held)


class Stream:
    """A client that is attached to a process. What is sent after it has gone is dropped."""

    def __init__(self, peer: Peer, ahead: bytes, streams: Collection[int], is_framed: bool) -> None:
        self._peer = peer
        self._ahead = ahead
        self._streams = streams
        self._is_framed = is_framed

    @classmethod
    async def open(cls, exchange: Exchange, streams: Collection[int], *, is_framed: bool) -> Self:
        ahead = b""
        with contextlib.suppress(ClientGone):
            ahead = await exchange.take_over(is_framed=is_framed)
        return cls(exchange.peer, ahead, streams, is_framed)

    async def _send(self, parts: Iterable[tuple[int, bytes]]) -> None:
        encoded = [frame(stream, data) if self._is_framed else data for stream, data in parts]
        with contextlib.suppress(ClientGone):
            await self._peer.send(b"".join(encoded))

    async def send(self, pieces: Iterable[Piece]) -> None:
        await self._send((x.stream, x.data) for x in pieces if x.stream in self._streams)

    async def send_error(self, message: str) -> None:
        """Tell the client why its stream ends early, since it is too late for a status."""
        await self._send([(SYSTEM_ERROR, f"{message}\n".encode(errors="replace"))])

    def close(self) -> None:
        self._peer.shut()

    async def feed(self, process: Process, *, closes_input: bool, keys: bytes) -> None:
        """Pass the client's input on, until it ends or has the `keys` that detach.

        If the sandbox fails meanwhile, the reader of the output finds that out too.
        """
        watch = _DetachWatch(keys)
        data = self._ahead
        with contextlib.suppress(DSecError, BrokenPipeError):
            with contextlib.suppress(ClientGone):
                while data := data or await self._peer.receive():
                    if typed := watch.pass_on(data):
                        await process.write(typed)
                    if watch.has_seen_keys:
                        self.close()
                        return
                    data = b""
            if closes_input:
                await process.close_stdin()
        with contextlib.suppress(ClientGone):  # A client may read nothing until it has sent all.
            while await self._peer.receive():
                pass
