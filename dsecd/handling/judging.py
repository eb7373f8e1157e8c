"""Checks a request for platform faults, before its handler runs and after."""

import errno
import time

from dsec.dsecd.faults import evidence
from dsec.dsecd.handling.context import Arguments, Context, WireHandler
from dsec.dsecd.sandboxes.sandbox import Sandbox
from libdsec.errors import FileError, InvalidArgument, SessionEnded, Unavailable


def judged(handler: WireHandler) -> WireHandler:
    """Wrap a handler so that it raises Unavailable in place of what a platform fault has spoilt.

    A handler that has better evidence than the clock makes the second check itself.
    """

    async def judged_handler(context: Context, arguments: Arguments) -> object:
        judge, call = context.node.judge, context.call
        sandbox = context.find(arguments.get("id"))
        if not isinstance(sandbox, Sandbox) or sandbox.info.state == "ended":
            return await handler(context, arguments)
        if not call.may_have_begun:  # Work that is under way must be resumed, and is judged then.
            await judge.report_earlier_fault(sandbox, call)
        start = time.monotonic()
        try:
            reply = await handler(context, arguments)
        except (InvalidArgument, SessionEnded, FileError) as error:
            # These are the sandbox's answers, and an outage can bring each of them about.
            if not call.is_judged:
                timed_out = isinstance(error, FileError) and error.number == errno.ETIMEDOUT
                failed = evidence.of_work_since(start, has_failed=True, timed_out=timed_out)
                await judge.check(sandbox, call, failed)
            raise
        except Unavailable as error:
            if call.needs_sandbox_awake and not call.is_judged:  # A failed copy harms no original.
                raise judge.note_failed_call(sandbox, call, error) from None
            raise
        try:
            if not call.is_judged:
                await judge.check(sandbox, call, evidence.of_work_since(start))
        except BaseException:
            if call.undo:
                call.undo.run()
            raise
        return reply

    return judged_handler
