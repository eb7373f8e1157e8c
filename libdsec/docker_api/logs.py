"""The handlers that pass on the output of a container's own process: `logs` and `attach`."""

import contextlib
import itertools
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence

import anyio

from libdsec.docker_api import streams
from libdsec.docker_api.container import Container
from libdsec.docker_api.descriptions import timestamp
from libdsec.docker_api.exchange import Exchange, content_type_of
from libdsec.docker_api.processes import Output, Piece, Run, Status
from libdsec.docker_api.streams import Stream
from libdsec.docker_api.tasks import task_group
from libdsec.errors import DSecError, NotFound, SandboxEnded
from libdsec.http_server import HttpError

_MAX_LINE_BYTES = 16 << 10
"""As under Docker, a longer line is passed on in parts."""
_LINES_AT_ONCE = 4096


def _asked_streams(exchange: Exchange) -> set[int]:
    return streams.chosen_streams(stdout=exchange.flag("stdout"), stderr=exchange.flag("stderr"))


async def _written_so_far(output: Output) -> AsyncIterator[list[Piece]]:
    with contextlib.suppress(NotFound):  # The node has dropped an old run.
        yield await output.read(wait=False)
        totals = output.totals
        while not output.has_reached(totals):
            yield await output.read(wait=False)


@contextlib.contextmanager
def _ended_by_removal() -> Iterator[None]:
    """Pass over the sandbox's end in a block that loses no output by it, unless it was a fault."""
    try:
        yield
    except SandboxEnded as error:
        if error.retryable:
            raise


class _Lines:
    """Cuts pieces of output into lines, each with the time at which it began."""

    def __init__(self, chosen: Collection[int]) -> None:
        self._chosen = chosen
        self._unfinished: dict[int, Piece] = {}

    def of(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            if piece.stream not in self._chosen:
                continue
            if piece.missed:
                notice = f"\n[DSec dropped {piece.missed} bytes here]\n".encode()
                yield from self._cut(Piece(piece.stream, piece.time_ns, notice))
            yield from self._cut(piece)

    def _cut(self, piece: Piece) -> Iterator[Piece]:
        begun = self._unfinished.pop(piece.stream, piece._replace(data=b""))
        data, time_ns = begun.data + piece.data, begun.time_ns
        start = 0
        while start < len(data):
            end = data.find(b"\n", start, start + _MAX_LINE_BYTES) + 1 or start + _MAX_LINE_BYTES
            line = Piece(piece.stream, time_ns, data[start:end])
            if end > len(data):
                self._unfinished[piece.stream] = line
            else:
                yield line
            start, time_ns = end, piece.time_ns

    def rest(self) -> list[Piece]:
        """Return the lines that have no end."""
        return [self._unfinished.pop(each) for each in [*self._unfinished]]


class _LogWriter:
    """Writes the lines that a request for logs selects."""

    def __init__(self, exchange: Exchange, container: Container) -> None:
        self._exchange = exchange
        self._container = container
        self._has_times = exchange.flag("timestamps")
        self._since_s = exchange.number("since") or 0
        self.until_s = exchange.number("until") or math.inf

    def selected(self, lines: Iterable[Piece]) -> Iterator[Piece]:
        return (each for each in lines if self._since_s <= each.time_ns / 1e9 <= self.until_s)

    def _encoded(self, line: Piece) -> bytes:
        data = f"{timestamp(line.time_ns)} ".encode() + line.data if self._has_times else line.data
        return data if self._container.has_terminal else streams.frame(line.stream, data)

    async def write(self, lines: Iterable[Piece]) -> None:
        selected = self.selected(lines)
        while batch := [*itertools.islice(selected, _LINES_AT_ONCE)]:
            await self._exchange.write(b"".join(map(self._encoded, batch)))


async def logs(exchange: Exchange, container: Container) -> None:
    chosen = _asked_streams(exchange)
    if not chosen:
        raise HttpError(400, "choose at least one stream")
    tail = exchange.text("tail")
    writer = _LogWriter(exchange, container)
    with container.streaming_to(exchange.peer):
        status = await container.status()
        container.check_trusted()
        follows = exchange.flag("follow") and status.is_running
        await exchange.begin(content_type_of(is_framed=not container.has_terminal))
        async with exchange.while_connected():
            lines = _Lines(chosen)
            outputs = [Output(container.sandbox, each.id) for each in status.runs]
            last = deque[Piece](maxlen=int(tail[:9])) if tail.isdecimal() else None
            async for batch in _lines_so_far(outputs, lines, keeps_last_open=follows):
                if last is None:
                    await writer.write(batch)
                else:
                    last.extend(writer.selected(batch))
            await writer.write(last or ())
            if follows:
                with anyio.move_on_after(writer.until_s - time.time()):
                    while not outputs[-1].is_finished:
                        await writer.write(lines.of(await outputs[-1].read(wait=True)))
                    with _ended_by_removal():
                        await container.status()
                await writer.write(lines.rest())
                container.check_trusted()
    await exchange.end()


async def _lines_so_far(
    outputs: Sequence[Output], lines: _Lines, *, keeps_last_open: bool
) -> AsyncIterator[Iterable[Piece]]:
    for output in outputs:
        async for pieces in _written_so_far(output):
            yield lines.of(pieces)
        if not (keeps_last_open and output is outputs[-1]):
            yield lines.rest()


async def _pass_on(stream: Stream, pieces: list[Piece]) -> None:
    if missed := sum(each.missed for each in pieces):
        raise HttpError(500, f"{missed} bytes of output were dropped before they were read")
    await stream.send(pieces)


async def _follow(
    exchange: Exchange, container: Container, stream: Stream, run: Run, output: Output, keys: bytes
) -> None:
    """Pass on one run's output to its end, and the client's input meanwhile."""
    async with task_group() as tasks:
        if exchange.flag("stdin") and container.config.get("OpenStdin"):
            closes_input = bool(container.config.get("StdinOnce")) and not container.has_terminal
            process = container.process_of(run)
            tasks.start_soon(lambda: stream.feed(process, closes_input=closes_input, keys=keys))
        while not output.is_finished:
            await _pass_on(stream, await output.read(wait=True))
        tasks.cancel_scope.cancel()
    with _ended_by_removal():
        await container.status()  # Its binds are copied out before the client goes on.
    container.check_trusted()


async def _earlier_output(container: Container, status: Status, stream: Stream) -> Output | None:
    """Pass on all that has been written, and return the reader of the last run."""
    output = None
    for run in status.runs:
        output = Output(container.sandbox, run.id)
        async for pieces in _written_so_far(output):
            await _pass_on(stream, pieces)
    return output


async def _next_run_if_any(container: Container, status: Status) -> Run | None:
    with _ended_by_removal():
        return await container.next_run(status)
    return None


async def attach(exchange: Exchange, container: Container) -> None:
    keys = streams.detach_keys(exchange.text("detachKeys")) if container.has_terminal else b""
    with container.streaming_to(exchange.peer):
        status = await container.status()
        container.check_trusted()
        if status.is_paused:
            raise HttpError(409, f"container {container.id} is paused, unpause it first")
        output = None
        if status.is_running and not exchange.flag("logs"):
            output = Output(container.sandbox, status.runs[-1].id)
            await output.skip_all()
        is_framed = not container.has_terminal
        stream = await Stream.open(exchange, _asked_streams(exchange), is_framed=is_framed)
        try:
            async with exchange.while_connected():
                if exchange.flag("logs"):
                    output = await _earlier_output(container, status, stream)
                # One that asks for the logs of a container that has exited has come too late.
                if not exchange.flag("stream") or (status.result and exchange.flag("logs")):
                    return
                if status.is_running and output:
                    await _follow(exchange, container, stream, status.runs[-1], output, keys)
                elif run := await _next_run_if_any(container, status):
                    output = Output(container.sandbox, run.id)
                    await _follow(exchange, container, stream, run, output, keys)
        except (DSecError, HttpError) as error:
            await stream.send_error(str(error))
            raise
