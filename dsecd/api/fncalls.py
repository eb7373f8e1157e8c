"""Function calls."""

from typing import Any

import msgpack
import trio

from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.core.call import Call
from dsec.dsecd.fncalls.arguments import MAX_CONTENT_BYTES, MAX_INPUTS, Function
from dsec.dsecd.fncalls.functions import Fields
from dsec.dsecd.node import Node
from libdsec import checks, wire
from libdsec.errors import InvalidArgument, NoCapacity

_INLINE_BYTES = 16 << 10


async def _content(call: Call, arguments: Arguments, size: int) -> list[Any] | None:
    body = bytearray(checks.data("input", arguments.get("input")))
    while arguments.get("more_input") and len(body) <= size and (pieces := await call.read()):
        body += b"".join(pieces)
    if len(body) != size and call.is_repeated:
        return None
    try:
        code, files, inputs = msgpack.unpackb(body, max_array_len=MAX_INPUTS, max_map_len=0)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise InvalidArgument(
            f"the content is malformed, or has over {MAX_INPUTS} inputs"
        ) from None
    return [
        code,
        files,
        [checks.data("stdin", x) for x in checks.items("inputs", inputs, MAX_INPUTS)],
    ]


@operation("fncall", "args", "size", "input", "more_input", "return_errors")
async def fncall(node: Node, call: Call, arguments: Arguments) -> object:
    """Results go on stream 1, each with its input's number. A lone small one is the reply."""
    functions = node.functions
    function = Function(arguments.get("args"), functions.languages, call.caller.project)
    size = checks.integer(
        "the size of code, files and inputs", arguments.get("size"), 0, MAX_CONTENT_BYTES
    )
    return_errors = checks.flag("return_errors", arguments.get("return_errors", False))
    held = size if arguments.get("more_input") else 0
    deadline = trio.current_time() + function.queue_timeout
    if held and not await functions.content.take(held, deadline):
        raise NoCapacity("the queue_timeout passed, with other large calls ahead of this one")
    try:
        if (content := await _content(call, arguments, size)) is None:
            return None  # an earlier daemon took part of it, so the client starts again
        code, files, inputs = content
        last, turn = list[object](), trio.Lock()

        async def deliver(number: int, fields: Fields) -> None:
            output = len(fields.get("stdout_bytes", b"")) + len(fields.get("stderr_bytes", b""))
            is_small = output < _INLINE_BYTES and not function.fetched and "error" not in fields
            if len(inputs) == 1 and is_small:
                return last.append((number, fields))
            with call.unread.holding(2 * len(row := wire.encode_row((number, fields)))):
                async with turn:
                    return await call.write(wire.STDOUT, row)

        await functions.run(
            function,
            function.files(code, files),
            inputs,
            deliver,
            call.unread,
            return_errors=return_errors,
        )
        return last
    finally:
        functions.content.give_back(held)
