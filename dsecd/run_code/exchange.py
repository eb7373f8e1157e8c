"""One HTTP request and its JSON response, on a connection of their own."""

import json
import math

import h11
import trio

from libdsec.http_server import HttpConnection, HttpResponse

_TRANSFER_TIMEOUT_S = 60
_HEARTBEAT_S = 4
"""verl waits for at least 10 s for each piece of a response, and for any number of pieces."""
_HEADERS = [("Content-Type", "application/json"), ("Connection", "close")]

CONNECTION_ERRORS = (trio.BrokenResourceError, trio.TooSlowError, h11.RemoteProtocolError)
"""The errors of an Exchange whose caller has gone, is too slow, or does not speak HTTP."""


class Exchange:
    """The server's side of a connection. Call its methods in the order in which they stand."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream
        self._connection = HttpConnection(stream.receive_some)
        self._response = HttpResponse(self._connection, self._send)

    async def _send(self, data: bytes) -> None:
        with trio.fail_after(_TRANSFER_TIMEOUT_S):
            await self._stream.send_all(data)

    async def read_head(self) -> h11.Request:
        """Return the request's head. If it is not valid HTTP, answer with an error and raise."""
        try:
            with trio.fail_after(_TRANSFER_TIMEOUT_S):
                request = await self._connection.read_head()
        except h11.RemoteProtocolError as error:
            await self.respond(error.error_status_hint, {"detail": f"bad HTTP: {error}"})
            raise
        if request is None:
            raise trio.BrokenResourceError
        return request

    async def read_body(self) -> bytes:
        """Return the body. Check the Content-Length first, since this reads all that it says."""
        await self._response.invite_body()
        with trio.fail_after(_TRANSFER_TIMEOUT_S):
            return await self._connection.read_body()

    async def keep_caller_waiting(self, *, with_heartbeat: bool) -> None:
        """Return when the caller has gone. A heartbeat is a space every few seconds until then.

        JSON may begin with any number of spaces. The first one commits the status to 200.
        """
        try:
            while True:
                with trio.move_on_after(_HEARTBEAT_S if with_heartbeat else math.inf):
                    await self._wait_for_end_of_input()
                    return
                # A send that is cancelled half way would spoil the stream for the answer.
                with trio.CancelScope(shield=True):
                    if not self.has_begun:
                        await self._response.begin(200, _HEADERS)
                    await self._response.write(b" ")
        except CONNECTION_ERRORS:
            return

    @property
    def has_begun(self) -> bool:
        """Whether the status has been sent."""
        return self._response.has_begun

    async def respond(self, status: int, content: object) -> None:
        """Send the answer. `status` is not used if the response has begun."""
        body = json.dumps(content).encode()
        if self.has_begun:
            await self._response.write(body)
            await self._response.end()
        else:
            await self._response.send_whole(status, _HEADERS, body)

    async def finish(self) -> None:
        """Drop what is left of the request: a close with unread input would reset the answer."""
        with trio.fail_after(_TRANSFER_TIMEOUT_S):
            await self._connection.discard_body()

    async def _wait_for_end_of_input(self) -> None:
        while await self._stream.receive_some():
            await trio.lowlevel.checkpoint()
