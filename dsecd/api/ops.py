"""What the handlers share that start an operation in aether and pass on its input and output."""

import contextlib
import re
from collections.abc import Callable

import trio

from dsec.dsecd._native import lib
from dsec.dsecd.common.tasks import in_background
from dsec.dsecd.core.call import Call
from dsec.dsecd.sandboxes import commands
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Op
from dsec.isolation.aether_frames import Done
from libdsec import wire
from libdsec.errors import FileError, NotFound
from libdsec.protocol import requests

Release = Callable[[bool], None]

STREAMS = (wire.STDOUT, wire.STDERR)
_OP_ID = re.compile("[0-9a-f]{32}")


def timeout_scope(
    sandbox: Sandbox, call: Call, seconds: float
) -> contextlib.AbstractContextManager[trio.CancelScope]:
    """Provide a cancel scope, which the caller still has to enter.

    In a detached call, whose trainer may be away, its clock stops while the sandbox is paused.
    """
    if call.is_replay_step:
        return sandbox.timeout_while_running(seconds)
    return contextlib.nullcontext(trio.CancelScope(deadline=trio.current_time() + seconds))


def user(given: str | int | None) -> bytes:
    """Return a user as aether takes it, which is empty for the sandbox's default."""
    return b"" if given is None else str(given).encode()


def input_flags(request: requests.InlineInput) -> int:
    """Return the flags that tell aether whether there is input, and whether more will follow."""
    if request.input is None:
        return 0
    flags: int = lib.OP_INPUT
    if isinstance(request, requests.StreamedInput) and request.more_input:
        flags |= lib.OP_MORE_INPUT
    return flags


def op_id_of(name: str, text: str) -> bytes:
    """Return aether's id for a process, a session or a connection. `name` is for the error."""
    if text == "main":
        return commands.MAIN_PROCESS
    if not _OP_ID.fullmatch(text):
        raise NotFound(f"there is no {name} {text[:64]!r}")
    return bytes.fromhex(text)


def _expect_refusal(sandbox: Sandbox, call: Call, op_id: bytes) -> None:
    if call.may_have_begun:
        sandbox.instance.expect_repeat(op_id)


async def start(sandbox: Sandbox, call: Call, frame: bytes) -> Op:
    """Send aether a frame that starts an operation. The call holds the handle until it ends."""
    op_id = frames.id_of(frame)
    _expect_refusal(sandbox, call, op_id)
    return await sandbox.aether.start(op_id, frame, call.aether_releases.append)


async def join(sandbox: Sandbox, call: Call, target: bytes) -> Op:
    """Return a further handle on an operation that aether already has."""
    _expect_refusal(sandbox, call, call.request_id)
    return await sandbox.aether.join(call.request_id, target, call.aether_releases.append)


async def connected(op: Op, address: bytes) -> None:
    """Wait until aether has made a connection. Raise FileError, with `address`, if it cannot."""
    answer = await op.accepted()
    if isinstance(answer, Done):
        commands.check(answer, path=address)
        raise FileError(answer.errno, address)


async def feed(op: Op, call: Call, offset: int) -> tuple[int, bool]:
    """Pass on the client's input. Return how far it got, and whether the operation took it all."""
    offset += call.resumed[wire.INPUT]
    while pieces := await call.read():
        if not await op.write(offset, pieces, last=False):
            return offset, False
        offset += sum(map(len, pieces))
    return offset, True


async def _feed_and_close(op: Op, call: Call, offset: int) -> None:
    end, _ = await feed(op, call, offset)
    await op.write(end, [], last=True)


async def _follow(op: Op, call: Call, index: int, finished: trio.Event) -> None:
    """Pass one of the operation's outputs on to the client as it comes."""
    stream = STREAMS[index]
    offset = call.sent[stream] = call.resumed[stream]
    while (data := await op.read(index, offset, wire.CHUNK_BYTES)).content:
        # Each follower of a detached call looks for gaps itself.
        if data.offset != offset and not call.is_replay_step:
            raise op.lost("output was lost with the connection to the client")
        call.sent[stream] = data.offset
        offset = data.offset + len(data.content)
        await call.write(stream, data.content)
        await call.flush()  # The next read lets aether drop this output.
    finished.set()


async def finish(op: Op, call: Call, content: requests.StreamedInput, live_streams: int) -> Done:
    """Wait for an operation's result.

    Meanwhile, pass on the rest of the input, and the first `live_streams` of the outputs.
    """
    is_feeding = content.more_input and content.input is not None
    if not is_feeding and not live_streams:
        return await op.result()
    async with contextlib.AsyncExitStack() as stack:
        if is_feeding:
            await stack.enter_async_context(
                in_background(_feed_and_close, op, call, len(content.input or b""))
            )
        finished = [trio.Event() for _ in range(live_streams)]
        for index, event in enumerate(finished):
            await stack.enter_async_context(in_background(_follow, op, call, index, event))
        for event in finished:
            await event.wait()
        return await op.result()
