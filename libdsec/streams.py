"""Reads the output of a process or a connection as it is written."""

import codecs
from collections.abc import Awaitable, Callable
from typing import Generic, Literal, Self, TypeVar

from libdsec._inputs import plain
from libdsec._target import Target
from libdsec.errors import InvalidArgument, OutputGap
from libdsec.protocol import operations

T = TypeVar("T", str, bytes)
OnGap = Literal["raise", "skip"]

_READ_BYTES = 1 << 20


def check_on_gap(on_gap: object) -> None:
    if on_gap not in ("raise", "skip"):
        raise InvalidArgument(f'on_gap must be "raise" or "skip", not {on_gap!r}')


class Pieces(Generic[T]):
    """An async iterator that ends when `read` gives an empty piece. It can go on after an error."""

    def __init__(self, read: Callable[[], Awaitable[T]]) -> None:
        self.read: Callable[[], Awaitable[T]] = read

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if piece := await self.read():
            return piece
        raise StopAsyncIteration


class OutputStream:
    """One output of a process. Iterating gives its bytes as they come, until its end."""

    def __init__(
        self, target: Target, stream: int, offset: int = 0, on_gap: OnGap = "raise"
    ) -> None:
        self._target = target
        self._stream = stream
        self._on_gap = on_gap
        self._ahead = bytearray()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.offset = offset
        """The offset of the next byte to be read. `attach_process` can go on from it."""
        self.missed = 0
        """How many bytes have been lost in gaps."""

    def __aiter__(self) -> Pieces[bytes]:
        return Pieces(self.read)

    def text(self) -> Pieces[str]:
        """Iterate over the output as UTF-8, without ever splitting a character."""
        return Pieces(self._read_text)

    def lines(self) -> Pieces[str]:
        """Iterate over the output's lines as UTF-8, each with its newline."""

        async def read() -> str:
            return (await self.readline()).decode(errors="replace")

        return Pieces(read)

    async def read(self, max_bytes: int = _READ_BYTES, *, timeout: float | None = None) -> bytes:
        """Wait for at least one byte, or return b"" at the end. A timeout raises TimeoutError."""
        max_bytes = plain(max_bytes)
        if not isinstance(max_bytes, int) or max_bytes < 1:
            raise InvalidArgument(f"max_bytes must be a whole number above 0, not {max_bytes!r}")
        while not self._ahead and await self._fetch(timeout):
            pass
        return self._take(max_bytes)

    async def readline(self, *, timeout: float | None = None) -> bytes:
        """Read up to a newline, the end, a gap, or 1 MiB. `timeout` bounds each wait for more."""
        while (end := self._ahead.find(b"\n") + 1) == 0:
            if len(self._ahead) >= _READ_BYTES or not await self._fetch(timeout):
                break
        return self._take(min(end or _READ_BYTES, _READ_BYTES))

    async def _read_text(self) -> str:
        while True:
            data = await self.read()
            if (text := self._decoder.decode(data, final=not data)) or not data:
                return text

    def _take(self, count: int) -> bytes:
        data = bytes(memoryview(self._ahead)[:count])
        del self._ahead[:count]
        self.offset += len(data)
        return data

    async def _fetch(self, timeout: float | None) -> bool:
        """Ask for more output, and return whether any came. What precedes a gap is read first."""
        offset = self.offset + len(self._ahead)
        reply = await self._target.call(
            operations.READ,
            stream=self._stream,
            offset=offset,
            max_bytes=_READ_BYTES,
            timeout=timeout,
        )
        if reply is None:
            raise TimeoutError(f"no output came in {timeout} s")
        if offset != self.offset + len(self._ahead):
            return True  # another task was reading too, and got these bytes first
        missed = reply["offset"] - offset
        if missed and self._ahead:
            return False
        self._ahead += reply["data"]
        if missed:
            self.offset += missed
            self.missed += missed
            self._decoder.reset()
            if self._on_gap == "raise":
                raise OutputGap(f"{missed} bytes were dropped before they were read", missed)
        return bool(reply["data"])
