"""One HTTP request and its JSON response, on a connection of their own."""

import http
import json
import math

import h11
import trio

_TRANSFER_TIMEOUT_S = 60
_HEARTBEAT_S = 4
"""verl waits for at least 10 s for each piece of a response, and for any number of pieces."""
_HEADERS = [("Content-Type", "application/json"), ("Connection", "close")]

CONNECTION_ERRORS = (trio.BrokenResourceError, trio.TooSlowError, h11.RemoteProtocolError)
"""What an Exchange raises if its caller has gone, is too slow, or does not speak HTTP."""


class Exchange:
    """The server's side of a connection. Call its methods in the order in which they stand."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream
        self._parser = h11.Connection(h11.SERVER)
        self._wants_body = True

    async def _receive(self) -> object:
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            self._parser.receive_data(bytes(await self._stream.receive_some()))
        return event

    async def _send(self, event: h11.Event) -> None:
        with trio.fail_after(_TRANSFER_TIMEOUT_S):
            await self._stream.send_all(self._parser.send(event) or b"")

    async def _send_head(self, status: int, headers: list[tuple[str, str]]) -> None:
        reason = http.HTTPStatus(status).phrase
        await self._send(h11.Response(status_code=status, reason=reason, headers=headers))

    async def read_head(self) -> h11.Request:
        try:
            with trio.fail_after(_TRANSFER_TIMEOUT_S):
                request = await self._receive()
        except h11.RemoteProtocolError as error:
            await self.respond(error.error_status_hint, {"detail": f"bad HTTP: {error}"})
            raise
        if not isinstance(request, h11.Request):
            raise trio.BrokenResourceError
        self._wants_body = request.method != b"HEAD"
        return request

    async def read_body(self) -> bytes:
        """Check the request's Content-Length first, since this reads all that it promises."""
        if self._parser.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        pieces = []
        with trio.fail_after(_TRANSFER_TIMEOUT_S):
            while isinstance(event := await self._receive(), h11.Data):
                pieces.append(event.data)
        return b"".join(pieces)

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
                        await self._send_head(200, _HEADERS)
                    await self._send(h11.Data(b" "))
        except CONNECTION_ERRORS:
            return

    @property
    def has_begun(self) -> bool:
        """Whether the status has been sent."""
        return self._parser.our_state not in (h11.IDLE, h11.SEND_RESPONSE)

    async def respond(self, status: int, content: object) -> None:
        """Send the answer. `status` is not used if the response has begun."""
        body = json.dumps(content).encode()
        if not self.has_begun:
            await self._send_head(status, [*_HEADERS, ("Content-Length", str(len(body)))])
        if self._wants_body:
            await self._send(h11.Data(body))
        await self._send(h11.EndOfMessage())

    async def finish(self) -> None:
        """Drop what is left of the request: a close with unread input would reset the answer."""
        if self._parser.their_state is h11.SEND_BODY:
            with trio.fail_after(_TRANSFER_TIMEOUT_S):
                while isinstance(await self._receive(), h11.Data):
                    pass

    async def _wait_for_end_of_input(self) -> None:
        while await self._stream.receive_some():
            await trio.lowlevel.checkpoint()
