"""Answers model calls from an inference server that has OpenAI's API."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from libdsec.errors import InvalidArgument, Unavailable
from libdsec.model_calls import Answer, ModelCall, request_of

_NOT_THE_WORKERS_FAULT = (401, 403, 404, 408, 429)
_LAST_EVENTS = {
    "completions": rb"\A\[DONE\]",
    "messages": rb'"message_stop"',
    "responses": rb'"response\.(completed|incomplete)"',
}
"""For each route that generates text."""


class Forwarder:
    """A policy for `Rollout.serve`. If the server fails it raises, and the call goes on waiting.

    `extra` is laid over each request. `attach` makes the attachment from the response, or from the
    list of a stream's chunks.
    """

    def __init__(
        self,
        base_url: str,
        *,
        api_key: str | None = None,
        extra: Mapping[str, Any] | None = None,
        attach: Callable[[Any], Any] | None = None,
        timeout: float = 3600,
    ) -> None:
        if not base_url.startswith(("http://", "https://")):
            raise InvalidArgument(f"base_url must be such as http://HOST:8000/v1, not {base_url!r}")
        self._base_url = base_url.rstrip("/")
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._extra, self._attach, self._timeout = extra, attach, timeout

    def _fetch(self, call: ModelCall) -> tuple[int, str, bytes]:
        import http.client  # late: they take longer to import than the rest of the SDK
        import urllib.error
        import urllib.request

        body = call.body or None
        if self._extra and (fields := request_of(call)):
            body = json.dumps({**fields, **self._extra}).encode()
        url = self._base_url + call.path.removeprefix("/v1")
        request = urllib.request.Request(url, body, self._headers, method=call.method)
        try:
            try:
                response = urllib.request.urlopen(request, timeout=self._timeout)
            except urllib.error.HTTPError as refusal:
                response = refusal
            with response:
                kind = response.headers.get("Content-Type", "application/json")
                return response.status, kind, response.read()
        except (OSError, http.client.HTTPException) as error:
            raise Unavailable(f"the inference server at {url} failed: {error}") from None

    def __call__(self, call: ModelCall) -> Answer:
        status, content_type, body = self._fetch(call)
        if status >= 500 or status in _NOT_THE_WORKERS_FAULT:
            said = body[:500].decode(errors="replace")
            raise Unavailable(f"the inference server answered {status}: {said}")
        attachment = None
        last = _LAST_EVENTS.get(call.path.partition("?")[0].rpartition("/")[2])
        if status == 200 and last and content_type.startswith("text/event-stream"):
            events = [line[5:].strip() for line in body.splitlines() if line.startswith(b"data:")]
            if not any(re.search(last, each) for each in events[-2:]):
                raise Unavailable("the inference server's stream broke off")
            if self._attach:
                attachment = self._attach([json.loads(e) for e in events if e != b"[DONE]"])
        elif status == 200 and last and self._attach:
            attachment = self._attach(json.loads(body))
        return Answer(body, attachment, status, content_type)
