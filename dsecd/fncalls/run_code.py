"""SandboxFusion's `POST /run_code`, as an ASGI application."""

import base64
import binascii
import hmac
import json
import logging
import math
import socket
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from dsec.dsecd.budget import Unread
from dsec.dsecd.fncalls.arguments import Function
from dsec.dsecd.fncalls.functions import Fields, Functions
from dsec.dsecd.fncalls.run_code_settings import RunCodeSettings
from libdsec import checks
from libdsec.errors import DSecError, InvalidArgument, Unavailable, Unsupported

log = logging.getLogger("dsec.fncalls")

Receive = Callable[[], Awaitable[Any]]
Answer = tuple[int, object]

_MAX_BODY_BYTES, _MAX_OUTPUT_BYTES, _DEFAULT_MB = 64 << 20, 1 << 20, 4096
_GRACE_S = 8
"""verl waits 10 s beyond the two time limits, and retries only if it is told 504 by then."""
_UPLOAD_PATIENCE_S, _MOST_REQUESTS = 60, 2048


def _text(name: str, value: object) -> bytes:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be text")
    return value.encode(errors="surrogatepass")


def _files(given: object) -> list[list[bytes]]:
    if not isinstance(given, dict):
        raise InvalidArgument("files must map paths to base64")
    try:
        return [
            [_text("a path", path), base64.b64decode(_text("a file", content))]
            for path, content in given.items()
            if content is not None
        ]
    except binascii.Error as error:
        raise InvalidArgument(f"a file is not in base64: {error}") from None


def _step(fields: Fields) -> dict[str, Any]:
    code, outcome = fields["exit_code"], fields["outcome"]
    return {
        "status": "TimeLimitExceeded" if outcome == "timed_out" else "Finished",
        "execution_time": fields["duration_s"],
        "return_code": {"timed_out": None, "exited": code}.get(outcome, 128 - code),
        "stdout": fields["stdout_bytes"].decode(errors="replace"),
        "stderr": fields["stderr_bytes"].decode(errors="replace"),
    }


def _response(status: str, message: str = "", **more: object) -> dict[str, Any]:
    empty: dict[str, Any] = {
        "compile_result": None,
        "run_result": None,
        "executor_pod_name": None,
        "files": {},
    }
    return {"status": status, "message": message} | empty | more


def _of_result(fields: Fields) -> dict[str, Any]:
    compiled, has_run = fields.get("compile_result"), fields["outcome"] != "compile_error"
    if compiled and not has_run:  # one that wrote no program has failed too
        compiled = compiled | {"exit_code": fields["exit_code"]}
    return _response(
        "Failed" if fields["exit_code"] else "Success",
        compile_result=compiled and _step(compiled),
        run_result=_step(fields) if has_run else None,
        files={k: base64.b64encode(v).decode() for k, v in fields.get("files", {}).items()},
    )


class RunCode:
    def __init__(self, settings: RunCodeSettings, functions: Functions) -> None:
        self._settings, self._functions = settings, functions
        self._requests, self._is_stopping = 0, False
        self._running = weakref.WeakSet[trio.CancelScope]()

    async def turn_away(self) -> None:
        """Answers all with 504, since a dropped connection would count as a failure."""
        self._is_stopping = True
        for scope in self._running:
            scope.cancel()
        with trio.move_on_after(2):
            while self._requests:
                await trio.sleep(0.01)
        await trio.sleep(0.05)  # for the answers to be written

    def _is_allowed(self, header: bytes) -> bool:
        """Clients that set no header can have the token as the password in their URL."""
        scheme, _, given = header.partition(b" ")
        try:
            given = (
                base64.b64decode(given).partition(b":")[2] if scheme.lower() == b"basic" else given
            )
        except binascii.Error:
            return False
        token = self._settings.token
        return token is None or hmac.compare_digest(given, token.encode())

    def _function(self, request: dict[str, Any]) -> Function:
        language, memory = request.get("language"), request.get("memory_limit_MB") or -1
        checks.text("language", language, 64)
        checks.number("memory_limit_MB", memory, -(1 << 30), 1 << 30)
        args = {
            "container_image": self._settings.container_image,
            "layers": self._settings.layers,
            "language": "python" if language == "python_gpu" else language,
            "preload": self._settings.preload if language in ("python", "python_gpu") else None,
            "gpus": int(language in ("python_gpu", "cuda")),
            "timeout": checks.seconds("run_timeout", request.get("run_timeout", 10)),
            "compile_timeout": checks.seconds(
                "compile_timeout", request.get("compile_timeout", 10)
            ),
            "memory_limit_mb": max(8, int(memory)) if memory > 0 else _DEFAULT_MB,
            "max_output_bytes": _MAX_OUTPUT_BYTES,
            "fetch_files": request.get("fetch_files"),
        }
        function = Function(args, self._functions.languages)
        # What could not have its whole time is not begun.
        function.queue_timeout = (
            _GRACE_S + function.compile_timeout * (not function.recipe.compile) - 1
        )
        return function

    async def _run(self, body: bytearray, arrived_at: float) -> Answer:
        results: list[Fields] = []

        async def deliver(number: int, fields: Fields) -> None:
            results.append(fields)

        try:
            request = json.loads(body)
        except (ValueError, RecursionError):
            request = None
        try:
            if not isinstance(request, dict):
                raise InvalidArgument("the body must be a JSON object")
            function = self._function(request)
            files = function.files(
                _text("code", request.get("code")), _files(request.get("files") or {})
            )
            stdin = _text("stdin", request.get("stdin") or "")
        except (InvalidArgument, Unsupported, UnicodeError) as error:
            return 422, {"detail": str(error)}
        due = arrived_at + function.compile_timeout + function.timeout + _GRACE_S
        with trio.move_on_at(-math.inf if self._is_stopping else due) as scope:
            self._running.add(scope)
            await self._functions.run(function, files, [stdin], deliver, Unread())
            return 200, _of_result(results[0])
        raise Unavailable("the node is stopping, or was too busy to finish it in time")

    async def _serve(self, size: int, receive: Receive) -> Answer | None:
        """None if the caller has gone."""
        arrived_at, body = trio.current_time(), bytearray()
        if not await self._functions.content.take(size, arrived_at + _GRACE_S):
            raise Unavailable("the node holds too many requests")
        try:
            with trio.fail_after(_UPLOAD_PATIENCE_S):
                message: dict[str, Any] = {"more_body": True}
                while message.get("more_body"):
                    body += (message := await receive()).get("body", b"")
            answer, failure = None, None
            async with trio.open_nursery() as nursery:

                async def notice_leaving() -> None:
                    while message["type"] != "http.disconnect":
                        message.update(await receive())
                    nursery.cancel_scope.cancel()

                nursery.start_soon(notice_leaving)
                try:
                    answer = await self._run(body, arrived_at)
                except Exception as error:
                    failure = error
                nursery.cancel_scope.cancel()
            if failure:
                raise failure
            return answer
        finally:
            self._functions.content.give_back(size)

    async def _answer(self, scope: dict[str, Any], receive: Receive) -> Answer | None:
        route, headers = (scope["method"], scope["path"]), dict(scope["headers"])
        if route == ("GET", "/v1/ping"):
            return 200, "pong"
        if not self._is_allowed(headers.get(b"authorization", b"")):
            return 401, {"detail": "give the token, as a bearer token or as the password"}
        if b"origin" in headers:  # or any page in a browser on this host could run code here
            return 403, {"detail": "browsers are not served"}
        if route != ("POST", "/run_code"):
            return 404, {"detail": "only POST /run_code is served"}
        if (
            not (length := headers.get(b"content-length", b"")).isdigit()
            or int(length) > _MAX_BODY_BYTES
        ):
            return 413, {"detail": f"give a Content-Length, of at most {_MAX_BODY_BYTES}"}
        self._requests += 1
        try:
            if self._requests > _MOST_REQUESTS:  # each takes one of the daemon's descriptors
                raise Unavailable(f"the node has {_MOST_REQUESTS} requests in hand")
            return await self._serve(int(length), receive)
        except Unsupported as error:
            return 200, _response("SandboxError", str(error))
        except Exception as error:
            if not isinstance(error, DSecError | trio.TooSlowError):
                log.exception("request crashed", extra={"operation": "run_code"})
            return 504, {"detail": str(error)}
        finally:
            self._requests -= 1

    async def __call__(
        self, scope: dict[str, Any], receive: Receive, send: Callable[[Any], Awaitable[None]]
    ) -> None:
        while scope["type"] == "lifespan":
            await send({"type": (await receive())["type"] + ".complete"})
        if scope["type"] == "http" and (answer := await self._answer(scope, receive)):
            body = json.dumps(answer[1]).encode()
            headers = [
                (b"content-type", b"application/json"),
                (b"content-length", b"%d" % len(body)),
            ]
            await send({"type": "http.response.start", "status": answer[0], "headers": headers})
            await send({"type": "http.response.body", "body": body})


def listen(settings: RunCodeSettings) -> socket.socket:
    host, port = settings.address
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        raise Unavailable(f"run_code.address: cannot listen on {host}:{port}: {error}") from None


async def serve(listener: socket.socket, application: Any) -> None:
    import hypercorn.trio  # late: most daemons never need it

    config = hypercorn.Config()
    config.backlog = 4096
    config.errorlog = logging.getLogger("dsec.run_code")
    config.errorlog.setLevel(logging.WARNING)
    config.include_server_header, config.graceful_timeout = False, 0
    while True:
        config.bind = [f"fd://{listener.dup().detach()}"]
        try:
            await hypercorn.trio.serve(application, config, mode="asgi")
        except Exception:  # which must not be the daemon's end
            log.exception("the HTTP server crashed")
        await trio.sleep(1)
