"""The table of operations."""

import errno
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from dsec.dsecd.api.repeats import at_most_once
from dsec.dsecd.core.call import Call
from dsec.dsecd.faults import evidence
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.sandbox import Sandbox
from libdsec.errors import FileError, InvalidArgument, SessionEnded, Unavailable

Arguments = dict[str, Any]
Handler = Callable[[Node, Call, Arguments], Awaitable[object]]


class Operation(NamedTuple):
    handler: Handler
    fields: frozenset[str]
    is_step: bool


OPERATIONS: dict[str, Operation] = {}


def _judged(handler: Handler) -> Handler:
    """Wrap a handler so that it raises Unavailable in place of what a platform fault has spoilt."""

    async def judged_handler(node: Node, call: Call, arguments: Arguments) -> object:
        sandbox = node.sandboxes.find(arguments.get("id"))
        if not isinstance(sandbox, Sandbox) or sandbox.info.state == "ended":
            return await handler(node, call, arguments)
        if not call.may_have_begun:  # work that is under way must be taken up, and is judged then
            await node.judge.report_earlier_fault(sandbox, call)
        start = time.monotonic()
        try:
            reply = await handler(node, call, arguments)
        except (InvalidArgument, SessionEnded, FileError) as error:
            # These are the sandbox's answers, and an outage can bring each of them about.
            if not call.is_judged:
                timed_out = isinstance(error, FileError) and error.number == errno.ETIMEDOUT
                failed = evidence.of_work_since(start, has_failed=True, timed_out=timed_out)
                await node.judge.check(sandbox, call, failed)
            raise
        except Unavailable as error:
            if call.needs_sandbox_awake and not call.is_judged:  # a failed copy harms no original
                raise node.judge.note_failed_call(sandbox, call, error) from None
            raise
        try:
            if not call.is_judged:
                await node.judge.check(sandbox, call, evidence.of_work_since(start))
        except BaseException:
            if call.undo:
                call.undo.run()
            raise
        return reply

    return judged_handler


def operation(
    name: str, *fields: str, logged: bool = True, judged: bool = False
) -> Callable[[Handler], Handler]:
    """Registers a handler, with the names of all the arguments that it understands.

    One that takes a sandbox's `id` is a step in its trajectory, unless it is not `logged`. One
    that runs or reads something in the sandbox is `judged`: it is checked for platform faults
    before and after. A handler that has better evidence than the clock makes the second check
    itself.
    """

    def register(handler: Handler) -> Handler:
        served = at_most_once(name, _judged(handler) if judged else handler, is_judged=judged)
        OPERATIONS[name] = Operation(served, frozenset(fields), logged and "id" in fields)
        return handler

    return register
