"""What all operations in a sandbox share: their user, their input and their result."""

import contextlib
import re
from collections.abc import Callable

import trio

from dsec.dsecd._native import lib
from dsec.dsecd.api.registry import Arguments
from dsec.dsecd.common.tasks import in_background
from dsec.dsecd.core.call import Call
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes import commands
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Op
from dsec.isolation.aether_frames import Done
from libdsec import checks, wire
from libdsec.errors import FileError, InvalidArgument, NotFound

Release = Callable[[bool], None]

STREAMS = (wire.STDOUT, wire.STDERR)


async def awake(node: Node, call: Call, arguments: Arguments) -> Sandbox:
    call.needs_sandbox_awake = True
    return (
        await node.manager.awake(arguments.get("id"))
        if call.wakes
        else node.sandboxes.running(arguments["id"])
    )


def timeout_scope(
    sandbox: Sandbox, call: Call, seconds: float
) -> contextlib.AbstractContextManager[trio.CancelScope]:
    """Give a scope to enter. A pause stops its clock in a call whose trainer may be away."""
    if call.is_kept:
        return sandbox.timeout_while_running(seconds)
    return contextlib.nullcontext(trio.CancelScope(deadline=trio.current_time() + seconds))


def user(arguments: Arguments) -> bytes:
    """Empty for the sandbox's default."""
    given = arguments.get("user")
    return b"" if given is None else checks.user("user", given).encode()


def first_input(arguments: Arguments) -> tuple[int, bytes]:
    """The flags for an operation's input, and the part that came with the request."""
    if "input" not in arguments:
        return 0, b""
    data = checks.data("input", arguments["input"])
    if len(data) > wire.INLINE_BYTES:
        raise InvalidArgument(f"at most {wire.INLINE_BYTES} bytes of input fit in a request")
    more = checks.flag("more_input", arguments.get("more_input", False))
    return lib.OP_INPUT | (lib.OP_MORE_INPUT if more else 0), data


def target(arguments: Arguments, name: str) -> bytes:
    """The id of a process, a session or a connection."""
    text = checks.text(name, arguments.get(name))
    if text == "main":
        return commands.MAIN_PROCESS
    if not re.fullmatch("[0-9a-f]{32}", text):
        raise NotFound(f"there is no {name} {text[:64]!r}")
    return bytes.fromhex(text)


def _expect_refusal(sandbox: Sandbox, call: Call, op_id: bytes) -> None:
    if call.may_have_begun:
        sandbox.instance.expect_repeat(op_id)


async def start(sandbox: Sandbox, call: Call, request: bytes) -> Op:
    _expect_refusal(sandbox, call, op_id := frames.id_of(request))
    return await sandbox.aether.start(op_id, request, call.afterwards.append)


async def join(sandbox: Sandbox, call: Call, target: bytes) -> Op:
    _expect_refusal(sandbox, call, call.request_id)
    return await sandbox.aether.join(call.request_id, target, call.afterwards.append)


async def connected(op: Op, place: bytes) -> None:
    if isinstance(failed := await op.accepted(), Done):
        commands.check(failed, path=place)
        raise FileError(failed.errno, place)


async def feed(op: Op, call: Call, offset: int) -> tuple[int, bool]:
    """Passes on the client's input. Says how far it got, and whether the operation took it all."""
    offset += call.resumed[wire.INPUT]
    while pieces := await call.read():
        if not await op.write(offset, pieces, last=False):
            return offset, False
        offset += sum(map(len, pieces))
    return offset, True


async def _feed_and_close(op: Op, call: Call, offset: int) -> None:
    await op.write((await feed(op, call, offset))[0], [], last=True)


async def _follow(op: Op, call: Call, index: int, finished: trio.Event) -> None:
    stream = STREAMS[index]
    offset = call.sent[stream] = call.resumed[stream]
    while (data := await op.read(index, offset, wire.CHUNK_BYTES)).content:
        if data.offset != offset and not call.is_kept:  # each follower of a kept one looks for gaps
            raise op.lost("output was lost with the connection to the client")
        call.sent[stream], offset = data.offset, data.offset + len(data.content)
        await call.write(stream, data.content)
        await call.flush()  # the next read lets aether drop this
    finished.set()


async def finish(op: Op, call: Call, arguments: Arguments, live_streams: int = 0) -> Done:
    """Gives the result. Meanwhile passes on the rest of the input, and that many outputs."""
    feeding = arguments.get("more_input") and "input" in arguments
    if not feeding and not live_streams:
        return await op.result()
    async with contextlib.AsyncExitStack() as stack:
        if feeding:
            await stack.enter_async_context(
                in_background(_feed_and_close, op, call, len(arguments["input"]))
            )
        finished = [trio.Event() for _ in range(live_streams)]
        for index, event in enumerate(finished):
            await stack.enter_async_context(in_background(_follow, op, call, index, event))
        for event in finished:
            await event.wait()
        return await op.result()
