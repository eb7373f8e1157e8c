"""Makes responses and streams in the formats of OpenAI's completions and Anthropic's messages."""

import time
from collections.abc import Iterator
from typing import Any

from libdsec._inputs import to_json
from libdsec.errors import InvalidArgument

Document = dict[str, Any]

_COMPLETIONS = ("chat/completions", "completions")


def response_with(route: str, request: Document, id: str, text: str) -> Document:
    """Return the response in which the model says `text`. Its counts of tokens are 0."""
    shared = {"id": id, "model": request.get("model", "")}
    if route == "messages":
        return shared | {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": text}],
            "stop_reason": "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }
    if route not in _COMPLETIONS:
        raise InvalidArgument(
            f"text answers only a completion or a message; give a whole response for /v1/{route}"
        )
    is_chat = route == "chat/completions"
    said = {"message": {"role": "assistant", "content": text}} if is_chat else {"text": text}
    return shared | {
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "choices": [{"index": 0, **said, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
    }


def chunks_of(route: str, request: Document, response: Document) -> list[Document]:
    """Turn a whole response into the chunks of a stream."""
    parts = response.get("content" if route == "messages" else "choices")
    if not isinstance(parts, list) or not all(isinstance(each, dict) for each in parts):
        whole = "a message" if route == "messages" else "a completion"
        raise InvalidArgument(f"the worker asked for a stream; give its chunks, or {whole}")
    if route == "messages":
        return [*_message_chunks(response)]
    options = request.get("stream_options")
    with_usage = isinstance(options, dict) and bool(options.get("include_usage"))
    return [*_completion_chunks(response, with_usage)]


def events_of(route: str, chunks: list[Document]) -> str:
    """Return the body of a stream, as server-sent events."""
    if route in _COMPLETIONS:
        return "".join(f"data: {each}\n\n" for each in (*map(to_json, chunks), "[DONE]"))
    return "".join(f"event: {each.get('type')}\ndata: {to_json(each)}\n\n" for each in chunks)


def _completion_chunks(response: Document, with_usage: bool) -> Iterator[Document]:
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


def _message_chunks(message: Document) -> Iterator[Document]:
    ending = {name: message.get(name) for name in ("stop_reason", "stop_sequence")}
    usage = {"input_tokens": 0, "output_tokens": 0} | (message.get("usage") or {})
    start = message | dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
    yield {"type": "message_start", "message": start}
    for index, block in enumerate(message["content"]):
        empty, deltas = _split_block(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


def _split_block(block: Document) -> tuple[Document, list[Document]]:
    """Return the fields with which a block of content starts, and the deltas that fill them."""
    kind = block.get("type")
    if kind == "text":
        return {"text": ""}, [{"type": "text_delta", "text": block.get("text", "")}]
    if kind == "thinking":
        return {"thinking": "", "signature": ""}, [
            {"type": "thinking_delta", "thinking": block.get("thinking", "")},
            {"type": "signature_delta", "signature": block.get("signature", "")},
        ]
    if kind in ("tool_use", "server_tool_use"):
        arguments = to_json(block.get("input", {}))
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": arguments}]
    return {}, []
