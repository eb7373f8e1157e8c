"""A worker's calls to the model, and their answers in the forms of OpenAI's API."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgpack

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


def _completion(call: ModelCall, text: str) -> dict[str, Any]:
    route = call.path.partition("?")[0]
    if route not in ("/v1/chat/completions", "/v1/completions"):
        raise InvalidArgument(f"text answers only a completion; give a whole response for {route}")
    is_chat = "chat" in route
    said = {"message": {"role": "assistant", "content": text}} if is_chat else {"text": text}
    return {
        "id": f"{call.rollout[:12]}-{call.number}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": request_of(call).get("model", ""),
        "choices": [{"index": 0, **said, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
    }


def _chunks(response: dict[str, Any], with_usage: bool) -> Iterator[dict[str, Any]]:
    if not isinstance(response.get("choices"), list):
        raise InvalidArgument("the worker asked for a stream; give its chunks, or a completion")
    shared = {name: value for name, value in response.items() if name not in ("choices", "usage")}
    for choice in response["choices"]:
        choice = dict(choice)
        if "message" in choice:
            shared["object"] = "chat.completion.chunk"
            choice["delta"] = delta = dict(choice.pop("message"))
            if calls := delta.get("tool_calls"):
                delta["tool_calls"] = [{"index": n, **each} for n, each in enumerate(calls)]
        yield shared | {"choices": [choice]}
    if with_usage:
        yield shared | {"choices": [], "usage": response.get("usage")}


def _events(call: ModelCall, chunks: list[dict[str, Any]]) -> str:
    if "completions" in call.path:
        return "".join(f"data: {each}\n\n" for each in (*map(to_json, chunks), "[DONE]"))
    return "".join(f"event: {each.get('type')}\ndata: {to_json(each)}\n\n" for each in chunks)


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
        body = _completion(call, body)
    if is_stream and isinstance(body, dict):
        options = request.get("stream_options")
        body = [*_chunks(body, isinstance(options, dict) and bool(options.get("include_usage")))]
    try:
        attachment = msgpack.packb(answer.attachment, default=_plain)
        msgpack.unpackb(attachment, strict_map_key=False)  # a tuple as a key does not come back
        if isinstance(body, list):
            body = _events(call, body).encode()
        elif isinstance(body, dict):
            body = to_json(body).encode()
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgument(f"cannot send the answer: {error}") from None
    content_type = answer.content_type or (_EVENTS if is_stream else _JSON)
    fields = {"number": call.number, "status": answer.status, "content_type": content_type}
    return fields | {"size": len(body)}, body + attachment
