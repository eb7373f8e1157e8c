"""Reaching a service on a sandbox's loopback."""

import errno
import math
import time

import h11
import trio

from dsec.dsecd.api import ops
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.common.tasks import in_background
from dsec.dsecd.core.call import Call
from dsec.dsecd.node import Node
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Op
from libdsec import checks, wire
from libdsec.errors import FileError, InvalidArgument

_MAX_HEADERS = 1000
_MAX_HEADER_BYTES = 256 << 10


def _port(arguments: Arguments) -> tuple[int, bytes]:
    port = checks.integer("port", arguments.get("port"), 1, 65535)
    return port, b"localhost:%d" % port


@operation("connect", "id", "port")
async def connect(node: Node, call: Call, arguments: Arguments) -> None:
    """It sends the connection's id, and lasts as long as the connection is to."""
    port, place = _port(arguments)
    with await ops.awake(node, call, arguments) as sandbox:
        # It is not judged at its end, when nobody waits for its answer. Reads from it are.
        if not call.may_have_begun:
            await node.judge.report_earlier_fault(sandbox, call)
        async with await ops.start(sandbox, call, frames.connect(call.request_id, port)) as op:
            sandbox.connected_at[call.request_id] = time.monotonic()
            try:
                await ops.connected(op, place)
                await call.write(wire.STDOUT, call.request_id.hex().encode())
                await op.result()
            finally:
                sandbox.connected_at.pop(call.request_id, None)
                op.forget()


def _request(arguments: Arguments, place: bytes) -> tuple[h11.Connection, bytes]:
    method = checks.word("method", arguments.get("method")).upper()
    headers = []
    for pair in checks.items("headers", arguments.get("headers"), _MAX_HEADERS):
        if len(checks.items("a header", pair, 2)) != 2:
            raise InvalidArgument("a header must be a name and a value")
        headers.append((checks.data("a header", pair[0]), checks.data("a header", pair[1])))
    size = checks.integer("size", arguments.get("size"), 0, 1 << 62)
    given = {name.lower() for name, _ in headers}
    if given & {b"content-length", b"transfer-encoding"}:
        raise InvalidArgument("Content-Length and Transfer-Encoding follow from the body")
    defaults = [(b"Host", place), (b"Connection", b"close")]
    headers = [pair for pair in defaults if pair[0].lower() not in given] + headers
    if size or method in (b"POST", b"PUT", b"PATCH"):
        headers.append((b"Content-Length", b"%d" % size))
    parser = h11.Connection(h11.CLIENT, _MAX_HEADER_BYTES)
    try:
        target = checks.word("path", arguments.get("path"), 64 << 10)
        head = parser.send(h11.Request(method=method, target=target, headers=headers))
    except h11.LocalProtocolError as error:
        raise InvalidArgument(f"this is not a valid HTTP request: {error}") from None
    if len(head) > _MAX_HEADER_BYTES:
        raise InvalidArgument(f"the request's headers pass {_MAX_HEADER_BYTES} bytes")
    return parser, head


async def _send(op: Op, call: Call, arguments: Arguments, data: bytes) -> None:
    """A server may answer, and close, before it has read it all."""
    if await op.write(0, [data], last=False) and arguments.get("more_input"):
        await ops.feed(op, call, len(data))


async def _receive(op: Op, call: Call, parser: h11.Connection, most: int, place: bytes) -> object:
    reply = None
    offset = 0
    while True:
        try:
            event = parser.next_event()
        except h11.RemoteProtocolError as error:
            if not offset:
                raise FileError(errno.ECONNRESET, place, "Closed without an answer") from None
            raise FileError(errno.EPROTO, place, f"Not valid HTTP: {str(error)[:200]}") from None
        if event is h11.NEED_DATA:
            data = await op.read(0, offset, wire.CHUNK_BYTES)
            if data.offset != offset:
                raise op.lost("the node restarted during the response")
            if data.errno and not data.content:
                raise FileError(data.errno, place)
            offset += len(data.content)
            parser.receive_data(bytes(data.content))
            if offset > 2 * most + _MAX_HEADER_BYTES:  # what is not the body must end too
                raise FileError(errno.EFBIG, place, "The response is larger than max_bytes")
        elif isinstance(event, h11.Response):
            if len(event.headers) > _MAX_HEADERS:
                raise FileError(errno.EPROTO, place, f"More than {_MAX_HEADERS} headers")
            reply = {"status": event.status_code, "headers": event.headers.raw_items()}
        elif isinstance(event, h11.Data):
            if call.sent[wire.STDOUT] + len(event.data) > most:
                raise FileError(errno.EFBIG, place, "The response is larger than max_bytes")
            await call.write(wire.STDOUT, bytes(event.data))
            await trio.lowlevel.checkpoint()
        elif isinstance(event, h11.EndOfMessage):
            return reply
        elif not isinstance(event, h11.InformationalResponse):
            raise FileError(errno.EPROTO, place, "The server left HTTP; use connect()")
        else:
            await trio.lowlevel.checkpoint()


@operation(
    "http",
    *("id", "port", "method", "path", "headers", "size", "input", "more_input"),
    *("timeout", "max_bytes"),
    judged=True,
)
async def http(node: Node, call: Call, arguments: Arguments) -> object:
    port, place = _port(arguments)
    parser, head = _request(arguments, place)
    first = head + ops.first_input(arguments)[1]
    most = checks.integer("max_bytes", arguments.get("max_bytes"), 0, 1 << 60)
    timeout = arguments.get("timeout")
    seconds = math.inf if timeout is None else checks.seconds("timeout", timeout)
    with (
        await ops.awake(node, call, arguments) as sandbox,
        ops.timeout_scope(sandbox, call, seconds) as patience,
        patience,
    ):
        async with await ops.start(sandbox, call, frames.connect(call.request_id, port)) as op:
            op.forget()
            await ops.connected(op, place)
            async with in_background(_send, op, call, arguments, first):
                return await _receive(op, call, parser, most, place)
    raise FileError(errno.ETIMEDOUT, place, f"No whole answer in {timeout} s")
