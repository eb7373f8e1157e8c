"""The worker's side of model calls: HTTP on its loopback, which aether accepts and carries.

A connection's id, its request's bytes and its response all follow from the journal, so a new daemon
goes on with each where the last one was.
"""

import contextlib
import errno
import http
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
from libdsec.protocol.fields import MAX_MODEL_BODY_BYTES

PORT = 8411
_MAX_CONNECTIONS = 256
# An inference server has other routes too, which are not the worker's to call.
_ROUTE = re.compile(
    rb"(POST /v1/(chat/completions|completions|responses|embeddings|messages)|GET /v1/models)"
    rb"(\?[\w=&.-]{0,256})?"
)
_LOGIN = re.compile(rb"(?im)^([\w-]*(?:authorization|key|token|cookie):)([^\r\n]*)")


class _Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class _Gone(Exception):
    pass


def _response(status: int, content_type: str, body: bytes) -> bytes:
    reason = next((each.phrase for each in http.HTTPStatus if each == status), "Unknown")
    head = f"HTTP/1.1 {status} {reason}\r\nContent-Type: {content_type}\r\n"
    return f"{head}Content-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode() + body


def _without_logins(start: bytes) -> bytes:
    """Overwrite the API key in the start of a request. Nobody reads it, and its size must stay."""
    head, gap, body = start.partition(b"\r\n\r\n")
    return _LOGIN.sub(lambda found: found[1] + b"x" * len(found[2]), head) + gap + body


class ModelGateway:
    def __init__(self, journal: Journal, worker: Sandbox) -> None:
        self._journal, self._worker = journal, worker
        self._places = trio.Semaphore(_MAX_CONNECTIONS)

    async def _accept(self, number: int, afterwards: list[ops.Release]) -> Op:
        op_id = derived_id(bytes.fromhex(self._journal.plan.id), b"model %d" % number)
        frame = frames.accept(op_id, PORT, ends_with_daemon=False)
        return await self._worker.aether.start(op_id, frame, afterwards.append)

    async def serve(self, task_status: trio.TaskStatus[None]) -> None:
        """It has started once aether has been told to listen."""
        async with trio.open_nursery() as nursery:
            for number in [*self._journal.connections]:
                await self._places.acquire()
                await nursery.start(self._serve_one, number, None)
            listening: trio.TaskStatus[None] | None = task_status
            while True:
                await self._places.acquire()
                await nursery.start(self._serve_one, self._journal.next_connection, listening)
                listening = None

    async def _serve_one(
        self,
        number: int,
        listening: trio.TaskStatus[None] | None,
        task_status: trio.TaskStatus[None],
    ) -> None:
        journal = self._journal
        afterwards: list[ops.Release] = []
        async with await self._accept(number, afterwards) as op:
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
        afterwards[0](True)  # only now, or a new daemon could take another connection for this one
        self._places.release()

    async def _exchange(self, op: Op, number: int) -> bool:
        journal = self._journal
        try:
            if (call := journal.connections[number].call) is None:
                call = journal.asked(number, *await self._request(op, number))
                self._worker.touch()
        except _Refused as refusal:
            error = {"error": {"message": refusal.message, "type": "invalid_request_error"}}
            response = _response(refusal.status, "application/json", json.dumps(error).encode())
        else:
            async with in_background(self._notice_end, op):
                while (answer_at := journal.calls[call].answer_at) is None:
                    await journal.changed.park()
            answer = journal.file.read(answer_at)
            response = _response(answer["status"], answer["content_type"], answer["response"])
        for at in range(0, len(response), frames.MAX_CHUNK):
            if not await op.write(at, [response[at : at + frames.MAX_CHUNK]], last=False):
                return False
        return True

    async def _notice_end(self, op: Op) -> None:
        offset = 0
        while (data := await op.read(0, offset, frames.MAX_CHUNK)).content:
            offset = data.offset + len(data.content)
        raise _Gone

    async def _request(self, op: Op, number: int) -> tuple[str, str, bytes]:
        """A request that is refused is still read, since a client may not listen before that."""
        journal = self._journal
        parser = h11.Connection(h11.SERVER)
        for piece in (pieces := journal.pieces(number)):
            parser.receive_data(piece)
        offset, unsaved = sum(map(len, pieces)), b""
        request, body, refusal = None, bytearray(), None
        while True:
            try:
                event = parser.next_event()
            except h11.RemoteProtocolError as error:
                raise refusal or _Refused(400, f"not valid HTTP: {str(error)[:200]}") from None
            if len(body) > MAX_MODEL_BODY_BYTES:
                refusal = _Refused(413, f"a model call may take {MAX_MODEL_BODY_BYTES >> 20} MiB")
            elif journal.file.size + len(body) > journal.quota:
                refusal = _Refused(413, "the rollout's model calls have reached log_quota_mb")
            if event is h11.NEED_DATA:
                if unsaved and not refusal:
                    journal.received(number, unsaved)
                data = await op.read(0, offset, frames.MAX_CHUNK)
                if data.offset != offset or not data.content or offset > 4 * MAX_MODEL_BODY_BYTES:
                    raise _Gone
                parser.receive_data(unsaved := bytes(data.content))
                if request is None:
                    unsaved = _without_logins(unsaved)
                offset += len(unsaved)
            elif isinstance(event, h11.Request):
                request = event
                if not _ROUTE.fullmatch(b"%s %s" % (event.method, event.target)):
                    refusal = _Refused(404, "only the routes of a model under /v1 are served here")
            elif isinstance(event, h11.Data):
                body += b"" if refusal else event.data
                await trio.lowlevel.checkpoint()
            elif refusal or not request:
                raise refusal or _Gone
            else:
                return request.method.decode(), request.target.decode(), bytes(body)
