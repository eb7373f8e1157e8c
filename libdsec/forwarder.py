"""Answers model calls from an inference server that has OpenAI's API, or Anthropic's."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from libdsec._inputs import plain, to_json
from libdsec._model_responses import BrokenResponse, ErrorResponse, read_response
from libdsec.errors import InvalidArgument, Unavailable
from libdsec.model_calls import Answer, ModelCall, request_of

_NOT_THE_WORKERS_FAULT = (401, 402, 403, 404, 405, 407, 408, 409, 421, 424, 425, 429, 499)
"""Refusals that come from the server's state or the trainer's settings, whatever was asked."""
_GENERATING_ROUTES = ("completions", "messages", "responses")
_SHOWN_BYTES = 500


def _blames_the_request(status: int) -> bool:
    return 400 <= status < 500 and status not in _NOT_THE_WORKERS_FAULT


class Forwarder:
    """A policy for `Rollout.serve`. If the server fails it raises, and the call goes on waiting.

    `extra` is laid over each request that is not for a count of tokens. `attach` makes the
    attachment from the response, or from the list of a stream's chunks.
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
        self._api_key = api_key
        self._extra = extra
        self._attach = attach
        self._timeout = plain(timeout)

    def _headers(self, call: ModelCall) -> dict[str, str]:
        headers = {"Content-Type": "application/json", **call.headers}
        if self._api_key:
            # Anthropic's own server reads the one, and vLLM and SGLang the other, on every route.
            headers["Authorization"] = f"Bearer {self._api_key}"
            if "anthropic-version" in call.headers:
                headers["X-Api-Key"] = self._api_key
        return headers

    def _fetch(self, call: ModelCall) -> tuple[int, str, bytes]:
        import http.client  # These take longer to import than the rest of the SDK.
        import urllib.error
        import urllib.request

        body = call.body or None
        if self._extra and call.route != "messages/count_tokens" and (fields := request_of(call)):
            body = to_json({**fields, **self._extra}).encode()
        url = self._base_url + call.path.removeprefix("/v1")
        request = urllib.request.Request(url, body, self._headers(call), method=call.method)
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

    def _ask(self, call: ModelCall) -> Answer:
        """Make the call once. An error under HTTP 200 is raised as an `ErrorResponse`."""
        status, content_type, body = self._fetch(call)
        if _blames_the_request(status):
            return Answer(body, None, status, content_type)
        if status != 200:
            said = body[:_SHOWN_BYTES].decode(errors="replace")
            raise Unavailable(f"the inference server answered {status}: {said}")
        route = call.route.rpartition("/")[2]
        try:
            response = read_response(route, body)
        except BrokenResponse as error:
            said = body[-_SHOWN_BYTES:].decode(errors="replace")
            raise Unavailable(f"the inference server {error}: {said!r}") from None
        attachment = None
        if self._attach and route in _GENERATING_ROUTES:
            attachment = self._attach(response)
        return Answer(body, attachment, status, content_type)

    def __call__(self, call: ModelCall) -> Answer:
        # vLLM and SGLang can refuse a prompt that is too long inside a stream, and that is the
        # worker's to see. But some releases of vLLM also give the code 400 to the death of their
        # engine. So a refusal counts only if it comes before any output, and comes twice.
        was_refused = False
        while True:
            try:
                return self._ask(call)
            except ErrorResponse as error:
                text = json.dumps(error.document)
                if not (error.is_first and _blames_the_request(error.status())):
                    raise Unavailable(
                        f"the inference server reported an error: {text[:_SHOWN_BYTES]}"
                    ) from None
                if was_refused:
                    return Answer(text.encode(), None, error.status(), "application/json")
                was_refused = True
