"""Ties each operation in the table to its handler, with the guards that its entry asks for."""

from collections.abc import Awaitable, Callable

from dsec.dsecd.handling.context import Arguments, Context, WireHandler
from dsec.dsecd.handling.judging import judged
from dsec.dsecd.handling.repeats import at_most_once
from libdsec.protocol import replies
from libdsec.protocol.decoding import decode
from libdsec.protocol.entry import Operation, ReplyT, RequestT

Handler = Callable[[Context, RequestT], Awaitable[ReplyT]]

HANDLERS: dict[str, WireHandler] = {}
"""Each guarded handler, by its operation's name. Importing `dsecd.api` fills this in."""


def handles(
    operation: Operation[RequestT, ReplyT],
) -> Callable[[Handler[RequestT, ReplyT]], Handler[RequestT, ReplyT]]:
    """Register the decorated function as an operation's handler.

    The function itself is left as it is, so the daemon can also call it directly.
    """

    def register(handler: Handler[RequestT, ReplyT]) -> Handler[RequestT, ReplyT]:
        async def decode_and_handle(context: Context, arguments: Arguments) -> object:
            return replies.to_wire(await handler(context, decode(operation.request, arguments)))

        served = judged(decode_and_handle) if operation.judged else decode_and_handle
        HANDLERS[operation.name] = at_most_once(operation, served)
        return handler

    return register
