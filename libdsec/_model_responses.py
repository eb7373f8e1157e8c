"""Reads the body of an inference server's HTTP 200, which may still report a failure.

A server sends the status before it generates anything. What goes wrong later shows only in the
body: as an error object, as a choice that was aborted, or as a stream that lacks its last event.
The formats are OpenAI's completions and responses, and Anthropic's messages.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_DONE = b"[DONE]"
_LAST_EVENT_TYPES = {
    "messages": ("message_stop",),
    "responses": ("response.completed", "response.incomplete"),
}
_ABORTED = ("abort", "error")
_INVALID_REQUEST_TYPES = ("invalid_request_error", "request_too_large")


class BrokenResponse(Exception):
    """The body is not a whole answer. The message says what the server did."""


@dataclass
class ErrorResponse(Exception):
    """The body reports an error in the place of an answer, or of the rest of one."""

    document: dict[str, Any]
    """The JSON object that holds the error."""
    is_first: bool
    """Nothing came before it, so the server may not have begun to generate."""

    def status(self) -> int:
        """Return the HTTP status that the error stands for, or 500 if it does not say."""
        error = self.document.get("error")
        fields = error if isinstance(error, dict) else self.document
        if isinstance(code := fields.get("code"), int) and 400 <= code < 600:
            return code
        return 400 if fields.get("type") in _INVALID_REQUEST_TYPES else 500


def read_response(route: str, body: bytes) -> dict[str, Any] | list[dict[str, Any]]:
    """Return the response, or the chunks of a stream. `route` is the last word of the path."""
    if body.lstrip().startswith(b"{"):
        return _checked(_json_object(body), is_first=True)
    chunks: list[dict[str, Any]] = []
    is_done = False
    for name, data in _server_sent_events(body):
        if name == b"error" and not data.startswith(b"{"):
            raise ErrorResponse({"error": data.decode(errors="replace")}, is_first=not chunks)
        if data == _DONE:
            is_done = True
        elif name == b"error":
            raise ErrorResponse(_json_object(data), is_first=not chunks)
        else:
            chunks.append(_checked(_json_object(data), is_first=not chunks))
    if route in _LAST_EVENT_TYPES:
        is_whole = any(chunk.get("type") in _LAST_EVENT_TYPES[route] for chunk in chunks)
    else:
        is_whole = is_done and bool(chunks) and _every_choice_has_finished(chunks)
    if not is_whole:
        raise BrokenResponse("broke off before the end of its answer")
    return chunks


def _server_sent_events(body: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the name and the data of each event that has any data."""
    name, data = b"", []
    for line in [*body.splitlines(), b""]:
        field, _, value = line.partition(b":")
        if field == b"event":
            name = value.strip()
        elif field == b"data":
            data.append(value.strip())
        elif not line:
            if any(data):
                yield name, b"\n".join(data)
            name, data = b"", []


def _json_object(data: bytes) -> dict[str, Any]:
    try:
        document = json.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise BrokenResponse("broke off, or sent something that is not a JSON object")
    return document


def _choices(document: dict[str, Any]) -> list[dict[str, Any]]:
    choices = document.get("choices")
    return [x for x in choices if isinstance(x, dict)] if isinstance(choices, list) else []


def _checked(document: dict[str, Any], *, is_first: bool) -> dict[str, Any]:
    """Return a response or a chunk, unless it says that the server has failed."""
    # An event of the responses route holds the whole response.
    inner = document.get("response")
    response = inner if isinstance(inner, dict) else document
    if response.get("error") or "error" in (document.get("object"), document.get("type")):
        raise ErrorResponse(response, is_first)
    if response.get("status") in ("failed", "cancelled"):
        raise BrokenResponse(f"gave a response whose status is {response['status']!r}")
    for choice in _choices(document):
        if choice.get("finish_reason") in _ABORTED:
            raise BrokenResponse(f"stopped with the finish reason {choice['finish_reason']!r}")
    return document


def _every_choice_has_finished(chunks: list[dict[str, Any]]) -> bool:
    """Return whether each choice has had a finish reason.

    A proxy may add `[DONE]` to a stream that has broken off, but it adds no finish reason.
    """
    begun, finished = set(), set()
    for chunk in chunks:
        for choice in _choices(chunk):
            if "finish_reason" in choice:
                index = str(choice.get("index"))
                begun.add(index)
                if choice["finish_reason"]:
                    finished.add(index)
    return begun == finished
