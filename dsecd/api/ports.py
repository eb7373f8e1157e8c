"""The handlers that reach a service on a sandbox's loopback."""

import errno
import time

import h11
import trio

from dsec.dsecd.api import ops
from dsec.dsecd.common.tasks import in_background
from dsec.dsecd.core.call import Call
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Op
from libdsec import wire
from libdsec.errors import FileError, InvalidArgument
from libdsec.protocol import operations, replies, requests
from libdsec.protocol.fields import MAX_HEADERS

_MAX_HEADER_BYTES = 256 << 10


def _address(request: requests.Connect) -> bytes:
    return b"localhost:%d" % request.port


@handles(operations.CONNECT)
async def connect(context: Context, request: requests.Connect) -> None:
    """Send the new connection's id on stream 1, and hold the connection until the call ends."""
    call = context.call
    with await context.awake(request.id) as sandbox:
        # The call is not judged at its end, when nobody waits for its answer. Each read is.
        if not call.may_have_begun:
            await context.node.judge.report_earlier_fault(sandbox, call)
        frame = frames.connect(call.request_id, request.port)
        async with await ops.start(sandbox, call, frame) as op:
            sandbox.connected_at[call.request_id] = time.monotonic()
            try:
                await ops.connected(op, _address(request))
                await call.write(wire.STDOUT, call.request_id.hex().encode())
                await op.result()
            finally:
                sandbox.connected_at.pop(call.request_id, None)
                op.forget()


def _encode_head(parser: h11.Connection, request: requests.Http) -> bytes:
    """Return the request line and the headers, with those that the caller may leave out."""
    method = request.method.upper()
    given = {name.lower() for name, _ in request.headers}
    if given & {b"content-length", b"transfer-encoding"}:
        raise InvalidArgument("Content-Length and Transfer-Encoding follow from the body")
    defaults = [(b"Host", _address(request)), (b"Connection", b"close")]
    headers = [(name, value) for name, value in defaults if name.lower() not in given]
    headers += request.headers
    if request.size or method in (b"POST", b"PUT", b"PATCH"):
        headers.append((b"Content-Length", b"%d" % request.size))
    try:
        head = parser.send(h11.Request(method=method, target=request.path, headers=headers))
    except h11.LocalProtocolError as error:
        raise InvalidArgument(f"this is not a valid HTTP request: {error}") from None
    if len(head) > _MAX_HEADER_BYTES:
        raise InvalidArgument(f"the request's headers pass {_MAX_HEADER_BYTES} bytes")
    return head


async def _send(op: Op, call: Call, start: bytes, has_more: bool) -> None:
    """Send the request. A server may answer, and close, before it has read all of it."""
    if await op.write(0, [start], last=False) and has_more:
        await ops.feed(op, call, len(start))


async def _receive(
    op: Op, call: Call, parser: h11.Connection, max_bytes: int, address: bytes
) -> replies.HttpHead:
    """Pass the response's body on to the client, and return its status and headers."""
    head: replies.HttpHead | None = None
    offset = 0
    while True:
        try:
            event = parser.next_event()
        except h11.RemoteProtocolError as error:
            if not offset:
                raise FileError(errno.ECONNRESET, address, "Closed without an answer") from None
            raise FileError(errno.EPROTO, address, f"Not valid HTTP: {str(error)[:200]}") from None
        if event is h11.NEED_DATA:
            data = await op.read(0, offset, wire.CHUNK_BYTES)
            if data.offset != offset:
                raise op.lost("the node restarted during the response")
            if data.errno and not data.content:
                raise FileError(data.errno, address)
            offset += len(data.content)
            parser.receive_data(bytes(data.content))
            if offset > 2 * max_bytes + _MAX_HEADER_BYTES:  # What is not the body must end too.
                raise FileError(errno.EFBIG, address, "The response is larger than max_bytes")
        elif isinstance(event, h11.Response):
            if len(event.headers) > MAX_HEADERS:
                raise FileError(errno.EPROTO, address, f"More than {MAX_HEADERS} headers")
            head = {"status": event.status_code, "headers": event.headers.raw_items()}
        elif isinstance(event, h11.Data):
            if call.sent[wire.STDOUT] + len(event.data) > max_bytes:
                raise FileError(errno.EFBIG, address, "The response is larger than max_bytes")
            await call.write(wire.STDOUT, bytes(event.data))
            await trio.lowlevel.checkpoint()
        elif isinstance(event, h11.EndOfMessage) and head:
            return head
        elif isinstance(event, h11.InformationalResponse):
            await trio.lowlevel.checkpoint()
        else:
            raise FileError(errno.EPROTO, address, "The server left HTTP; use connect()")


@handles(operations.HTTP)
async def http(context: Context, request: requests.Http) -> replies.HttpHead:
    call = context.call
    address = _address(request)
    parser = h11.Connection(h11.CLIENT, _MAX_HEADER_BYTES)
    start = _encode_head(parser, request) + (request.input or b"")
    with (
        await context.awake(request.id) as sandbox,
        ops.timeout_scope(sandbox, call, request.timeout) as timeout,
        timeout,
    ):
        frame = frames.connect(call.request_id, request.port)
        async with await ops.start(sandbox, call, frame) as op:
            op.forget()
            await ops.connected(op, address)
            async with in_background(_send, op, call, start, request.more_input):
                return await _receive(op, call, parser, request.max_bytes, address)
    raise FileError(errno.ETIMEDOUT, address, f"No whole answer in {request.timeout} s")
