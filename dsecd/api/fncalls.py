"""The handler for function calls."""

from typing import Any, NamedTuple

import msgpack
import trio

from dsec.dsecd.core.call import Call
from dsec.dsecd.fncalls.arguments import MAX_INPUTS, Function
from dsec.dsecd.fncalls.functions import Fields
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.outcomes.index import CallKind
from libdsec import checks, wire
from libdsec.errors import InvalidArgument, NoCapacity
from libdsec.protocol import operations, requests

_INLINE_BYTES = 16 << 10


class _Content(NamedTuple):
    """What a call's input holds. `Function.files` checks the code and the files."""

    code: object
    files: object
    inputs: list[bytes]


async def _receive_content(call: Call, request: requests.FunctionCall) -> _Content | None:
    """Read the call's input. Return None if an earlier daemon has taken a part of it."""
    body = bytearray(request.input)
    while request.more_input and len(body) <= request.size and (pieces := await call.read()):
        body += b"".join(pieces)
    if len(body) != request.size and call.is_repeated:
        return None
    try:
        code, files, inputs = msgpack.unpackb(body, max_array_len=MAX_INPUTS, max_map_len=0)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise InvalidArgument(
            f"the content is malformed, or has over {MAX_INPUTS} inputs"
        ) from None
    inputs = checks.items("inputs", inputs, MAX_INPUTS)
    return _Content(code, files, [checks.data("stdin", each) for each in inputs])


def _outcome(fields: Fields) -> str:
    """Return the word under which a job counts a call's result."""
    if "error" in fields:
        return "platform_fault"
    if fields["outcome"] == "exited":
        return "failed" if fields["exit_code"] else "succeeded"
    return str(fields["outcome"])


@handles(operations.FNCALL)
async def fncall(context: Context, request: requests.FunctionCall) -> list[Any] | None:
    """Send each result on stream 1, with its input's number. A lone small one is the reply.

    A reply of None asks the client to start again with a new request.
    """
    functions, call = context.node.functions, context.call
    function = Function(request.args, functions.languages, call.caller.project)
    reserved_bytes = request.size if request.more_input else 0
    deadline = trio.current_time() + function.queue_timeout
    if reserved_bytes and not await functions.content.take(reserved_bytes, deadline):
        raise NoCapacity("the queue_timeout passed, with other large calls ahead of this one")
    try:
        content = await _receive_content(call, request)
        if content is None:
            return None
        rows_in_reply: list[object] = []
        write_lock = trio.Lock()

        async def deliver(number: int, fields: Fields) -> None:
            if function.job:
                kind = CallKind(function.job, function.project, _outcome(fields))
                context.node.outcomes.count_call(kind)
            output = len(fields.get("stdout_bytes", b"")) + len(fields.get("stderr_bytes", b""))
            is_small = output < _INLINE_BYTES and not function.fetched and "error" not in fields
            if len(content.inputs) == 1 and is_small:
                rows_in_reply.append((number, fields))
                return
            row = wire.encode_row((number, fields))
            with call.unread.holding(2 * len(row)):
                async with write_lock:
                    await call.write(wire.STDOUT, row)

        await functions.run(
            function,
            function.files(content.code, content.files),
            content.inputs,
            deliver,
            call.unread,
            return_errors=request.return_errors,
        )
        return rows_in_reply
    finally:
        functions.content.give_back(reserved_bytes)
