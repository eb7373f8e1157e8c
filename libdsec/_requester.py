"""Makes single calls over a transport, and puts input into their requests."""

import os
from dataclasses import dataclass
from typing import Any

from libdsec import wire
from libdsec._connection import Call, Connection
from libdsec._exchange import Exchange, ProgressHandler, Sink, Source
from libdsec._transport import Transport, is_readable
from libdsec.protocol.entry import AnyOperation, Operation, ReplyT


class Requester:
    """What a client and its handles send their requests through.

    Each method takes an entry of `libdsec.protocol.operations`, and the arguments in their form on
    the wire. The node checks them.
    """

    is_replay_session = False

    def __init__(self, transport: Transport) -> None:
        self.transport = transport

    def _complete(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments with whatever this requester adds to all of them."""
        return arguments

    async def call(
        self,
        operation: Operation[Any, ReplyT],
        arguments: dict[str, Any],
        *,
        source: Source | None = None,
        sink: Sink | None = None,
        on_progress: ProgressHandler | None = None,
        timeout: float | None = None,
    ) -> ReplyT:
        """Return a request's reply, or raise its error. `Exchange` explains the options."""
        exchange = Exchange(
            operation,
            self._complete(arguments),
            source=source,
            sink=sink,
            on_progress=on_progress,
            timeout=timeout,
        )
        await self.transport.perform([exchange])
        return operation.read_reply(exchange.outcome())

    async def collect(
        self,
        operation: Operation[Any, ReplyT],
        arguments: dict[str, Any],
        *,
        source: Source | None = None,
    ) -> tuple[ReplyT, bytes]:
        """Return a request's reply, and all that came on its streams before that."""
        pieces: list[bytes] = []

        async def sink(stream: int, data: wire.Buffer) -> None:
            pieces.append(bytes(data))

        exchange = Exchange(
            operation,
            self._complete(arguments),
            source=source,
            sink=sink,
            restart=pieces.clear if operation.restartable else None,
        )
        await self.transport.perform([exchange])
        return operation.read_reply(exchange.outcome()), b"".join(pieces)

    async def output(self, operation: AnyOperation, arguments: dict[str, Any]) -> bytes:
        """Return what a request sends on its streams, for one whose reply says nothing."""
        _, output = await self.collect(operation, arguments)
        return output

    async def rows(self, operation: AnyOperation, arguments: dict[str, Any]) -> list[Any]:
        """Return a listing. It can outgrow a frame, so it comes as a stream of msgpack values."""
        return wire.decode_rows(await self.output(operation, arguments))

    async def hold(
        self, operation: AnyOperation, arguments: dict[str, Any]
    ) -> tuple["Hold", bytes]:
        """Start a call that stays open, and return it with the id that it sends first."""
        exchange = Exchange(operation, self._complete(arguments))
        connection = await self.transport.perform([exchange], hold=True)
        if exchange.error or not exchange.call:
            self.transport.release(connection)
            raise exchange.error or AssertionError
        return Hold(self.transport, connection, exchange.call), exchange.reply


@dataclass(frozen=True)
class Hold:
    """A call that stays open, so that the node notices if the client goes."""

    transport: Transport
    connection: Connection
    call: Call

    async def end(self) -> None:
        await self.connection.abandon([self.call])
        self.transport.release(self.connection)


def attach_input(arguments: dict[str, Any], data: bytes) -> Source | None:
    """Put the start of `data` in the request, and return a source for the rest, if there is any."""
    arguments["input"] = data[: wire.INLINE_BYTES]
    if len(data) <= wire.INLINE_BYTES:
        return None
    arguments["more_input"] = True
    rest = memoryview(data)[wire.INLINE_BYTES :]

    async def source() -> memoryview:
        nonlocal rest
        piece, rest = rest[: wire.CHUNK_BYTES], rest[wire.CHUNK_BYTES :]
        return piece

    return source


def attach_file(arguments: dict[str, Any], fd: int) -> Source:
    """Give the request an input that is streamed from a descriptor, and return its source."""
    arguments |= {"input": b"", "more_input": True}

    async def source() -> bytes | None:
        return os.read(fd, wire.CHUNK_BYTES) if is_readable(fd, 0) else None

    return source
