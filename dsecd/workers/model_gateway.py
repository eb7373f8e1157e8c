"""Serves a rollout worker's model calls, which are HTTP requests to a port on its loopback.

aether accepts each connection, and carries its bytes to the daemon. A connection's id, its
request's bytes and its response all follow from the journal, so a new daemon resumes each
connection where the last one left it.
"""

import contextlib
import errno
import json
import re

import h11
import trio

from dsec.dsecd.api import ops
from dsec.dsecd.common.tasks import in_background
from dsec.dsecd.core.call import derived_id
from dsec.dsecd.rollouts.journal import Journal
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Op
from libdsec.errors import FileError, NotFound
from libdsec.http_server import HttpConnection, HttpError, reason_phrase
from libdsec.protocol.fields import MAX_MODEL_BODY_BYTES

PORT = 8411
_MAX_CONNECTIONS = 256
# An inference server has other routes too, which are not the worker's to call.
_ROUTE = re.compile(
    rb"(POST /v1/(chat/completions|completions|responses|embeddings|messages|messages/count_tokens)"
    rb"|GET /v1/models)(\?[\w=&.-]{0,256})?"
)
_KEPT_HEADERS = (b"anthropic-version", b"anthropic-beta", b"openai-beta")
"""These change what a request means. No other header reaches the trainer."""
_CREDENTIAL_HEADER = re.compile(rb"(?im)^([\w-]*(?:authorization|key|token|cookie):)([^\r\n]*)")


class _Gone(Exception):
    """The worker has closed the connection, or nothing more is read from it."""


def _encode_response(status: int, content_type: str, body: bytes) -> bytes:
    """Return a whole response.

    A new daemon goes on with one that an earlier release began to send, so these bytes must not
    depend on h11's version, nor on the request, which is not read again.
    """
    head = f"HTTP/1.1 {status} {reason_phrase(status)}\r\nContent-Type: {content_type}\r\n"
    return f"{head}Content-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode() + body


def _encode_refusal(refusal: HttpError) -> bytes:
    """Return an error response that the clients of OpenAI and of Anthropic both understand."""
    error = {"error": {"message": refusal.message, "type": "invalid_request_error"}}
    return _encode_response(refusal.status, "application/json", json.dumps(error).encode())


def _kept_headers(request: h11.Request) -> dict[str, str]:
    values: dict[str, list[str]] = {}
    for name, value in request.headers:
        if name in _KEPT_HEADERS and value.isascii() and value.decode().isprintable():
            values.setdefault(name.decode(), []).append(value.decode())
    return {name: ",".join(each) for name, each in values.items()}


def _without_credentials(start: bytes) -> bytes:
    """Overwrite the API key in the start of a request, so that the journal does not hold it.

    Nobody reads the key, but the request's size must stay the same.
    """
    head, gap, body = start.partition(b"\r\n\r\n")
    return _CREDENTIAL_HEADER.sub(lambda found: found[1] + b"x" * len(found[2]), head) + gap + body


class _RequestReader:
    """Reads the request of one connection, and keeps its bytes in the journal as they arrive."""

    def __init__(self, journal: Journal, op: Op, number: int) -> None:
        self._journal = journal
        self._op = op
        self._number = number
        saved = b"".join(journal.pieces(number))
        self._connection = HttpConnection(self._receive, saved)
        self._offset = len(saved)
        self._unsaved = b""
        self._body = bytearray()
        self._refusal: HttpError | None = None

    async def read(self) -> tuple[str, str, dict[str, str], bytes]:
        """Return the method, the target, the headers to keep and the body, or raise HttpError.

        A request that is refused is still read to its end, since a client may not read until then.
        """
        try:
            request = await self._connection.read_head()
            if request is None:
                raise _Gone
            if not _ROUTE.fullmatch(b"%s %s" % (request.method, request.target)):
                message = "only the routes of a model under /v1 are served here"
                self._refusal = HttpError(404, message)
            while (piece := await self._connection.read_piece()) is not None:
                self._check_size()
                if not self._refusal:
                    self._body += piece
                await trio.lowlevel.checkpoint()
        except h11.RemoteProtocolError as error:
            raise self._refusal or HttpError(400, f"not valid HTTP: {str(error)[:200]}") from None
        self._check_size()
        if self._refusal:
            raise self._refusal
        headers = _kept_headers(request)
        return request.method.decode(), request.target.decode(), headers, bytes(self._body)

    def _check_size(self) -> None:
        """Mark the request as refused if it is too large, by itself or for the journal's quota."""
        if len(self._body) > MAX_MODEL_BODY_BYTES:
            self._refusal = HttpError(
                413, f"a model call may take {MAX_MODEL_BODY_BYTES >> 20} MiB"
            )
        elif self._journal.file.size + len(self._body) > self._journal.quota:
            self._refusal = HttpError(413, "the rollout's model calls have reached log_quota_mb")

    async def _receive(self) -> bytes:
        """Return the request's next bytes.

        A read lets aether forget the earlier bytes, so those are saved in the journal first.
        """
        self._check_size()
        if self._unsaved and not self._refusal:
            self._journal.received(self._number, self._unsaved)
        data = await self._op.read(0, self._offset, frames.MAX_CHUNK)
        if (
            data.offset != self._offset
            or not data.content
            or self._offset > 4 * MAX_MODEL_BODY_BYTES
        ):
            raise _Gone
        content = bytes(data.content)
        self._unsaved = content if self._connection.request else _without_credentials(content)
        self._offset += len(content)
        return content


class ModelGateway:
    """Puts a rollout worker's model calls in its journal, and delivers the trainer's answers."""

    def __init__(self, journal: Journal, worker: Sandbox) -> None:
        self._journal = journal
        self._worker = worker
        self._connection_limit = trio.Semaphore(_MAX_CONNECTIONS)

    async def _accept(self, number: int, releases: list[ops.Release]) -> Op:
        """Have aether accept the connection with this number, or attach to it if it has already."""
        op_id = derived_id(bytes.fromhex(self._journal.plan.id), b"model %d" % number)
        frame = frames.accept(op_id, PORT, ends_with_daemon=False)
        return await self._worker.aether.start(op_id, frame, releases.append)

    async def serve(self, task_status: trio.TaskStatus[None]) -> None:
        """Resume the journal's open connections, and then serve new ones for ever.

        The task counts as started once aether has been asked to listen.
        """
        async with trio.open_nursery() as nursery:
            for number in [*self._journal.connections]:
                await self._connection_limit.acquire()
                await nursery.start(self._serve_one, number, None)
            listening: trio.TaskStatus[None] | None = task_status
            while True:
                await self._connection_limit.acquire()
                await nursery.start(self._serve_one, self._journal.next_connection, listening)
                listening = None

    async def _serve_one(
        self,
        number: int,
        listening: trio.TaskStatus[None] | None,
        task_status: trio.TaskStatus[None],
    ) -> None:
        """Serve one connection to its end.

        `listening` is signalled once aether has been asked to accept the connection, and
        `task_status` once the connection is open.
        """
        journal = self._journal
        releases: list[ops.Release] = []
        async with await self._accept(number, releases) as op:
            if number in journal.connections:
                task_status.started()
            else:
                if listening:
                    listening.started()
                await ops.connected(op, b"localhost:%d" % PORT)
                if journal.file.size > journal.quota * 5 // 4:
                    raise FileError(errno.EDQUOT, None, "it went on calling past log_quota_mb")
                journal.opened(number)
                task_status.started()
            is_delivered = False
            with contextlib.suppress(_Gone, NotFound):
                is_delivered = await self._exchange(op, number)
            journal.closed(number, is_delivered)
        # aether may forget the operation only now that the journal has its end. Otherwise a new
        # daemon could mistake another connection for this one.
        releases[0](True)
        self._connection_limit.release()

    async def _exchange(self, op: Op, number: int) -> bool:
        """Answer the connection's request, and return whether the worker took the response."""
        journal = self._journal
        try:
            if (call := journal.connections[number].call) is None:
                method, target, headers, body = await _RequestReader(journal, op, number).read()
                call = journal.asked(number, method, target, headers, body)
                self._worker.touch()
        except HttpError as refusal:
            response = _encode_refusal(refusal)
        else:
            async with in_background(self._raise_when_closed, op):
                while (answer_at := journal.calls[call].answer_at) is None:
                    await journal.changed.park()
            answer = journal.file.read(answer_at)
            response = _encode_response(
                answer["status"], answer["content_type"], answer["response"]
            )
        for at in range(0, len(response), frames.MAX_CHUNK):
            if not await op.write(at, [response[at : at + frames.MAX_CHUNK]], last=False):
                return False
        return True

    async def _raise_when_closed(self, op: Op) -> None:
        """Discard further input, and raise _Gone when the worker closes the connection."""
        offset = 0
        while (data := await op.read(0, offset, frames.MAX_CHUNK)).content:
            offset = data.offset + len(data.content)
        raise _Gone
