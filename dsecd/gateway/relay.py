"""Carries a connection's bytes, once it has been allowed."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Awaitable, Callable

import h11
import trio
from trio.socket import SocketType

from dsec.dsecd.gateway import pumps, readiness
from dsec.dsecd.gateway.preambles import Preamble

_PIPE_BYTES = 1 << 20
_MAX_SPARE_PIPES = 16
_SPLICE = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK
_spare_pipes: list[tuple[int, int]] = []


def _new_pipe() -> tuple[int, int]:
    pipe = os.pipe()
    with contextlib.suppress(OSError):  # past a limit for each user, they stay small
        fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return pipe


async def _step_over_urgent_mark(source: SocketType, target: SocketType) -> bool:
    """Copy some bytes by a plain read, and return False at the end of the stream.

    splice stops for good at TCP's urgent mark, and only a read gets past it.
    """
    with contextlib.suppress(BlockingIOError):
        stream = trio.SocketStream(target)
        data = os.read(source.fileno(), 1 << 16)
        await stream.send_all(data)
        return bool(data)
    return True


async def _move_some(source: SocketType, target: SocketType) -> bool:
    """Splice the bytes that are ready, and return False at the end of the stream.

    A connection holds a pipe only while its data waits in it.
    """
    pipe = _spare_pipes.pop() if _spare_pipes else _new_pipe()
    left = 0
    try:
        left = moved = os.splice(source.fileno(), pipe[1], _PIPE_BYTES, flags=_SPLICE)
        is_busy = moved >= pumps.BULK_BYTES
        while left:
            try:
                left -= os.splice(pipe[0], target.fileno(), left, flags=_SPLICE)
            except BlockingIOError:
                await readiness.wait_writable(target)
            if is_busy and not left and pumps.has_free_thread():
                is_busy = False
                left = _PIPE_BYTES  # If the turn fails, the pipe may hold anything.
                left = await pumps.splice(source, pipe, target)
        return moved > 0
    except BlockingIOError:
        return await _step_over_urgent_mark(source, target)
    finally:
        is_small = fcntl.fcntl(pipe[1], fcntl.F_GETPIPE_SZ) < _PIPE_BYTES
        if left or is_small or len(_spare_pipes) >= _MAX_SPARE_PIPES:
            os.close(pipe[0])
            os.close(pipe[1])
        else:
            _spare_pipes.append(pipe)


async def pump(source: SocketType, target: SocketType, first: bytes = b"") -> None:
    """Send `first` and then all of `source` to `target`, and shut down `target`'s sending half."""
    if first:
        await trio.SocketStream(target).send_all(first)
    while True:
        await readiness.wait_readable(source)
        if not await _move_some(source, target):
            break
    with contextlib.suppress(OSError):  # it has gone already
        target.shutdown(socket.SHUT_WR)


async def both(*halves: Callable[[], Awaitable[None]]) -> None:
    """Run the two directions of a connection until both have ended."""
    async with trio.open_nursery() as nursery:
        for half in halves:
            nursery.start_soon(half)


def is_upgrade_request(request: h11.Request) -> bool:
    return dict(request.headers).get(b"upgrade", b"").lower() == b"websocket"


def _head(request: h11.Request, is_upgrade: bool, origin: bytes) -> bytes:
    """Return the request's head, rewritten so that no other request can follow it."""
    dropped = {b"connection", b"upgrade", b"keep-alive"}
    if b"transfer-encoding" in dict(request.headers):
        dropped.add(b"content-length")
    target = origin + request.target
    lines = [b"%s %s HTTP/%s" % (request.method, target, request.http_version)]
    lines += (
        b"%s: %s" % each for each in request.headers.raw_items() if each[0].lower() not in dropped
    )
    if is_upgrade:
        lines += [b"Connection: Upgrade", b"Upgrade: websocket"]
    else:
        lines.append(b"Connection: close")
    return b"\r\n".join([*lines, b"", b""])


async def one_request(
    inner: SocketType, outer: SocketType, preamble: Preamble, origin: bytes
) -> None:
    """Relay one HTTP request and its response, or the WebSocket that it opens.

    The request is encoded anew, and nothing may follow it, so the server sees no Host header that
    the gateway has not checked. If `outer` leads to a proxy, `origin` is what goes before the
    request's path, such as `http://example.com:80`.
    """
    request = preamble.request
    parser = preamble.parser
    stream = trio.SocketStream(outer)
    assert request and parser
    headers = dict(request.headers)
    is_chunked = b"transfer-encoding" in headers and request.http_version == b"1.1"
    is_upgrade = is_upgrade_request(request)

    async def send() -> None:
        await stream.send_all(_head(request, is_upgrade, origin))
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                await stream.send_all(
                    b"%x\r\n%s\r\n" % (len(event.data), event.data) if is_chunked else event.data
                )
            else:
                parser.receive_data(await inner.recv(_PIPE_BYTES // 4))
        await stream.send_all(b"0\r\n\r\n" if is_chunked else b"")

    async def send_and_drop_the_rest() -> None:
        with contextlib.suppress(trio.BrokenResourceError):  # a server may answer early, and close
            await send()
        while await inner.recv(1 << 16):
            pass
        scope.deadline = trio.current_time() + 60  # it may have closed only its own half

    if b"transfer-encoding" in headers and not is_chunked:
        raise h11.RemoteProtocolError("HTTP/1.0 has no chunks")
    with trio.CancelScope() as scope:
        if not is_upgrade:
            await both(send_and_drop_the_rest, lambda: pump(outer, inner))
            return
        await send()
        start = b""
        while len(start) < 13 and (data := await outer.recv(1 << 16)):
            start += data
        if not start.startswith(b"HTTP/1.1 101 "):
            await pump(outer, inner, start)
            return
        await both(
            lambda: pump(inner, outer, parser.trailing_data[0]), lambda: pump(outer, inner, start)
        )
