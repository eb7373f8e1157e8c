"""Answers HTTP requests by making function calls, as a client of the node."""

import base64
import binascii
import contextlib
import dataclasses
import hmac
import logging
import math
import random

import h11
import trio

from dsec.dsecd.common.tasks import task_group
from dsec.dsecd.config.languages import Languages
from dsec.dsecd.config.run_code import RunCodeSettings
from dsec.dsecd.core.budget import WeightedSemaphore
from dsec.dsecd.run_code import translation
from dsec.dsecd.run_code.exchange import CONNECTION_ERRORS, Exchange
from libdsec.args import DSecFnCallArgs
from libdsec.client import DSecClient
from libdsec.errors import DSecError, InvalidArgument, Unavailable, Unsupported
from libdsec.http_server import HttpError
from libdsec.results import FnCallResult

log = logging.getLogger("dsec.run_code")

_MAX_REQUESTS = 4096
_MAX_BODY_BYTES = 64 << 20
_MAX_BYTES_OF_ALL_BODIES = 1 << 30
_MEMORY_WAIT_S = 8
"""A caller that is still sending hears no heartbeat, so it gets 504 before verl would give up."""
_DEFAULT_MEMORY_MB = 4096
_GRACE_S = 8
"""verl waits for a request's two timeouts and 10 s more, if it hears no heartbeat."""
_FIRST_DELAY_S = 0.1
_LONGEST_DELAY_S = 2.0
_RECONNECT_DELAY_S = 0.2
_LOG_INTERVAL_S = 10


class Server:
    """Serves the connections that the process accepts, and holds them while the node is away."""

    def __init__(self, settings: RunCodeSettings, languages: Languages, node_address: str) -> None:
        self.connections = 0
        self._settings = settings
        self._languages = languages
        # `_call` waits for a node that is away, as it does after any other fault.
        self._client = DSecClient(node_address, reconnect_timeout=0)
        self._connect_lock = trio.Lock()
        self._reached_at = -math.inf
        self._body_bytes = WeightedSemaphore(_MAX_BYTES_OF_ALL_BODIES)
        self._requests = 0
        self._logged_at = -math.inf
        self._held: set[trio.CancelScope] = set()
        self._is_stopping = False

    def refuse_requests(self) -> None:
        """Refuse the pending requests, and later ones, so that their callers can go elsewhere."""
        self._is_stopping = True
        for scope in self._held:
            scope.cancel()

    async def serve(self, stream: trio.abc.Stream) -> None:
        """Answer the one request of a connection, and close it."""
        self.connections += 1
        try:
            with contextlib.suppress(*CONNECTION_ERRORS):
                exchange = Exchange(stream)
                try:
                    await self._route(exchange, await exchange.read_head())
                except HttpError as refusal:
                    if exchange.has_begun:
                        await exchange.respond(200, translation.error_response(str(refusal)))
                    else:
                        await exchange.respond(refusal.status, {"detail": str(refusal)})
                await exchange.finish()
        except Exception:  # a bug in one request must not end the others
            log.exception("request crashed", extra={"operation": "run_code"})
        finally:
            self.connections -= 1
            await trio.aclose_forcefully(stream)

    def _is_authorized(self, header: bytes) -> bool:
        """Check the token, which may be a bearer token or the password of basic authentication."""
        if not self._settings.token:
            return True
        scheme, _, given = header.partition(b" ")
        if scheme.lower() == b"basic":
            try:
                given = base64.b64decode(given).partition(b":")[2]
            except binascii.Error:
                return False
        return any(hmac.compare_digest(given, token.encode()) for token in self._settings.token)

    async def _route(self, exchange: Exchange, request: h11.Request) -> None:
        route = (request.method, request.target.partition(b"?")[0])
        headers = dict(request.headers)
        if route == (b"GET", b"/v1/ping"):
            await exchange.respond(200, "pong")
            return
        if not self._is_authorized(headers.get(b"authorization", b"")):
            raise HttpError(401, "give the token, as a bearer token or as the password")
        if b"origin" in headers:  # otherwise any page in a browser on this host could run code
            raise HttpError(403, "browsers are not served")
        if route != (b"POST", b"/run_code"):
            raise HttpError(404, "only POST /run_code is served")
        length = headers.get(b"content-length")
        if length is None or b"transfer-encoding" in headers or int(length) > _MAX_BODY_BYTES:
            raise HttpError(413, f"give a Content-Length, of at most {_MAX_BODY_BYTES}")
        if self._requests >= _MAX_REQUESTS:
            raise HttpError(504, f"the node has {_MAX_REQUESTS} requests in hand")

        self._requests += 1
        try:
            await self._run_code(exchange, int(length))
        finally:
            self._requests -= 1

    async def _run_code(self, exchange: Exchange, size: int) -> None:
        if not await self._body_bytes.take(size, trio.current_time() + _MEMORY_WAIT_S):
            raise HttpError(504, f"the requests in hand take {_MAX_BYTES_OF_ALL_BODIES >> 20} MiB")
        try:
            args = translation.parse_request(
                await exchange.read_body(), self._settings, self._languages
            )
            if result := await self._call_while_caller_waits(exchange, args):
                await exchange.respond(200, translation.result_response(result))
        except (InvalidArgument, UnicodeError) as error:
            raise HttpError(422, str(error)) from None
        except Unsupported as error:
            await exchange.respond(200, translation.error_response(str(error)))
        except DSecError as error:
            self._log_fault("/run_code could not run a program", error)
            raise HttpError(504, str(error)) from None
        finally:
            self._body_bytes.give_back(size)

    async def _call_while_caller_waits(
        self, exchange: Exchange, args: DSecFnCallArgs
    ) -> FnCallResult | None:
        """Make the call and return its result. If the caller leaves, cancel it and return None."""
        holds_requests = self._settings.max_wait_s > 0
        limit_s = math.inf if holds_requests else args.compile_timeout + args.timeout + _GRACE_S

        async def watch_caller() -> None:
            await exchange.keep_caller_waiting(with_heartbeat=holds_requests)
            nursery.cancel_scope.cancel()

        result = None
        held = trio.move_on_after(0 if self._is_stopping else limit_s)
        self._held.add(held)
        try:
            with held:
                async with task_group() as nursery:
                    nursery.start_soon(watch_caller)
                    result = await self._call(args)
                    nursery.cancel_scope.cancel()
        finally:
            self._held.remove(held)
        if result is None and held.cancelled_caught:
            raise Unavailable("the node is stopping, or was too busy to finish it in time")
        return result

    async def _call(self, args: DSecFnCallArgs) -> FnCallResult:
        """Make the call, and retry it after faults for up to `max_wait_s`.

        Time in the node's queue has no limit.
        """
        give_up_at = math.inf
        delay_s = _FIRST_DELAY_S
        if self._reached_at == -math.inf:
            give_up_at = trio.current_time() + self._settings.max_wait_s
            await self._wait_for_node(-math.inf, give_up_at)
        while True:
            try:
                return await self._client.run_fncall(await self._with_memory_limit(args))
            except DSecError as error:
                give_up_at = min(give_up_at, trio.current_time() + self._settings.max_wait_s)
                if not error.retryable or trio.current_time() >= give_up_at:
                    raise
                self._log_fault("/run_code is holding requests", error)
            await self._wait_for_node(trio.current_time(), give_up_at)
            retry_at = trio.current_time() + delay_s * random.uniform(0.5, 1)
            await trio.sleep_until(min(retry_at, give_up_at))
            delay_s = min(2 * delay_s, _LONGEST_DELAY_S)

    async def _with_memory_limit(self, args: DSecFnCallArgs) -> DSecFnCallArgs:
        """Return the arguments with a memory limit: if they have none, a generous one that fits."""
        if args.memory_limit_mb is not None:
            return args
        node_mb = (await self._client.node_load()).memory_bytes >> 20
        return dataclasses.replace(args, memory_limit_mb=min(_DEFAULT_MEMORY_MB, node_mb * 3 // 4))

    async def _wait_for_node(self, since: float, give_up_at: float) -> None:
        """Return once the node has answered after `since`, or raise its error at `give_up_at`.

        One request asks at a time, and the others share its success. If hundreds of them each
        tried to connect, a busy host would leave this process no time for their heartbeats.
        """
        async with self._connect_lock:
            while self._reached_at <= since:
                try:
                    await self._client.open()
                    await self._client.node_info()
                except DSecError as error:
                    if not error.retryable or trio.current_time() >= give_up_at:
                        raise
                    await trio.sleep(_RECONNECT_DELAY_S)
                else:
                    self._reached_at = trio.current_time()

    def _log_fault(self, event: str, error: DSecError) -> None:
        """Log a warning, unless one was logged in the last `_LOG_INTERVAL_S`."""
        if trio.current_time() >= self._logged_at + _LOG_INTERVAL_S:
            self._logged_at = trio.current_time()
            log.warning(event, extra={"cause": str(error), "requests": self._requests})
