"""A worker's calls to the model, and the trainer's answers to them."""

import json
from dataclasses import dataclass, field
from typing import Any

import msgpack

from libdsec import _model_formats
from libdsec._inputs import to_json
from libdsec.errors import InvalidArgument
from libdsec.results import from_wire

_JSON = "application/json"
_EVENTS = "text/event-stream"


@dataclass(frozen=True)
class ModelCall:
    """An HTTP request that a worker has made to the model, with its answer if it has one."""

    rollout: str
    number: int
    method: str
    path: str
    body: bytes
    asked_at: float
    answered_at: float | None = None
    status: int | None = None
    response: bytes | None = None
    """The body of the answer, as the worker gets it."""
    attachment: Any = None
    is_delivered: bool = False
    """Whether the answer has reached the worker."""
    headers: dict[str, str] = field(default_factory=dict)
    """Those of `anthropic-version`, `anthropic-beta` and `openai-beta` that the worker has sent."""

    @property
    def route(self) -> str:
        """The path without `/v1/` and any query, such as `chat/completions`."""
        return self.path.partition("?")[0].removeprefix("/v1/")

    def json(self) -> Any:
        return json.loads(self.body or b"{}")


@dataclass(frozen=True)
class Answer:
    """A trainer's answer to a model call."""

    body: str | dict[str, Any] | list[dict[str, Any]] | bytes
    """The model's text; a whole response; the chunks of a stream; or the very bytes to send."""
    attachment: Any = None
    """This is stored with the call, and not shown to the worker. Any msgpack value will do."""
    status: int = 200
    content_type: str | None = None


Reply = Answer | str | dict[str, Any] | list[dict[str, Any]] | bytes


def call_from_wire(rollout: str, row: dict[str, Any]) -> ModelCall:
    packed = row.get("attachment")
    attachment = packed and msgpack.unpackb(packed, strict_map_key=False)
    return from_wire(ModelCall, row | {"rollout": rollout, "attachment": attachment})


def request_of(call: ModelCall) -> dict[str, Any]:
    """Return the call's body if that is a JSON object, and else an empty dict."""
    try:
        request = call.json()
    except (ValueError, RecursionError):
        return {}
    return request if isinstance(request, dict) else {}


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy's and torch's arrays
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def encode_answer(call: ModelCall, reply: Reply) -> tuple[dict[str, Any], bytes]:
    """Return the arguments of `answer_model_call`, and its input."""
    answer = reply if isinstance(reply, Answer) else Answer(reply)
    body = answer.body
    request = request_of(call)
    if not isinstance(body, str | dict | list | bytes):
        raise InvalidArgument(f"an answer must be text, a dict, a list or bytes, not {body!r:.50}")
    is_stream = isinstance(body, list) or (bool(request.get("stream")) and answer.status == 200)
    if isinstance(body, str):
        name = f"{call.rollout[:12]}-{call.number}"
        body = _model_formats.response_with(call.route, request, name, body)
    try:
        if is_stream and isinstance(body, dict):
            body = _model_formats.chunks_of(call.route, request, body)
        attachment = msgpack.packb(answer.attachment, default=_plain)
        msgpack.unpackb(attachment, strict_map_key=False)  # a tuple as a key does not come back
        if isinstance(body, list):
            body = _model_formats.events_of(call.route, body).encode()
        elif isinstance(body, dict):
            body = to_json(body).encode()
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgument(f"cannot send the answer: {error}") from None
    content_type = answer.content_type or (_EVENTS if is_stream else _JSON)
    fields = {"number": call.number, "status": answer.status, "content_type": content_type}
    return fields | {"size": len(body)}, body + attachment
