"""What all operations in a sandbox share: their user, their input and their result."""

import contextlib
import errno
import math
import os
import posixpath
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import trio

from dsec.dsecd._native import lib
from dsec.dsecd.api.registry import Arguments
from dsec.dsecd.core.call import Call
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Op
from dsec.isolation.aether_frames import Done
from dsec.isolation.vm.guest_aether import GuestAether
from libdsec import checks, wire
from libdsec.errors import FileError, InvalidArgument, NotFound, SessionEnded, Unavailable

Release = Callable[[bool], None]

STREAMS = (wire.STDOUT, wire.STDERR)
MAIN_PROCESS = b"main".ljust(16)

_LIMITS = {errno.E2BIG: "More entries than max_entries", errno.EFBIG: "Larger than the limit"}


async def awake(node: Node, call: Call, arguments: Arguments) -> Sandbox:
    call.needs_sandbox_awake = True
    return await node.awake(arguments.get("id")) if call.wakes else node.running(arguments["id"])


@contextlib.contextmanager
def patience(sandbox: Sandbox, call: Call, seconds: float) -> Iterator[trio.CancelScope]:
    """A scope to enter. A pause stops its clock in a kept call, whose trainer may be away."""
    scope = trio.CancelScope(deadline=trio.current_time() + seconds)
    if call.is_kept:
        sandbox.clocks[scope] = seconds
        if sandbox.info.state == "paused":
            scope.deadline = math.inf
    try:
        yield scope
    finally:
        sandbox.clocks.pop(scope, None)


def user(arguments: Arguments) -> bytes:
    """Empty for the sandbox's default."""
    given = arguments.get("user")
    return b"" if given is None else checks.user("user", given).encode()


def starts_at_home(path: bytes) -> bool:
    return path == b"~" or path.startswith(b"~/")


def absolute(sandbox: Sandbox, name: str, path: object, home: str | None) -> bytes:
    """Resolve a path against the workdir, or against `home` if it starts with `~`.

    `home` is the variable HOME. If that is not set, the `~` stays, and aether looks the user's
    home up in the sandbox's own /etc/passwd, as it does to set HOME for a command.
    """
    checked = checks.word(name, path)
    if starts_at_home(checked):
        if not home:
            return checked
        checked = home.encode(errors="surrogateescape").rstrip(b"/") + checked[1:] or b"/"
    return posixpath.join(sandbox.info.workdir.encode(), checked)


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
        return MAIN_PROCESS
    if not re.fullmatch("[0-9a-f]{32}", text):
        raise NotFound(f"there is no {name} {text[:64]!r}")
    return bytes.fromhex(text)


def _expect_refusal(sandbox: Sandbox, call: Call, op_id: bytes) -> None:
    if call.may_have_begun and isinstance(sandbox.aether, GuestAether):
        sandbox.aether.expect_refusal(op_id)


async def start(sandbox: Sandbox, call: Call, request: bytes) -> Op:
    _expect_refusal(sandbox, call, op_id := frames.id_of(request))
    return await sandbox.aether.start(op_id, request, call.afterwards.append)


async def join(sandbox: Sandbox, call: Call, target: bytes) -> Op:
    _expect_refusal(sandbox, call, call.request_id)
    return await sandbox.aether.join(call.request_id, target, call.afterwards.append)


async def connected(op: Op, place: bytes) -> None:
    if isinstance(failed := await op.accepted(), Done):
        check(failed, {}, place)
        raise FileError(failed.errno, place)


async def start_kept(op: Op, arguments: Arguments) -> int:
    """Gives its pid, or 0 if its program could not start. If this raises, it is not kept."""
    try:
        if isinstance(started := await op.accepted(), Done):
            check(started, arguments)
            started = 0
    except BaseException:
        op.forget()
        raise
    op.ends_with_block = False
    return started


@contextlib.asynccontextmanager
async def beside(work: Callable[..., Awaitable[None]], *arguments: object) -> AsyncIterator[None]:
    """Runs `work` for as long as the block does. The first error of either is raised, unwrapped."""
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work, *arguments)
            yield
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from None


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
                beside(_feed_and_close, op, call, len(arguments["input"]))
            )
        finished = [trio.Event() for _ in range(live_streams)]
        for index, event in enumerate(finished):
            await stack.enter_async_context(beside(_follow, op, call, index, event))
        for event in finished:
            await event.wait()
        return await op.result()


def check(done: Done, arguments: Arguments, path: bytes | None = None) -> None:
    """Raises if the operation did not run, unless the sandbox's memory was too full for that."""
    match done.failure:
        case lib.FAILURE_NONE:
            pass
        case lib.FAILURE_USER:
            raise InvalidArgument(f"the sandbox has no user {arguments.get('user')!r}")
        case lib.FAILURE_SESSION_ENDED:
            raise SessionEnded("the session's shell has exited, or the session was closed")
        case lib.FAILURE_TOO_MANY:
            raise InvalidArgument(
                f"the sandbox has {lib.AETHER_MAX_RETAINED} processes, sessions and connections, "
                "which is the limit; close some, or wait for those that have ended"
            )
        case lib.FAILURE_SPECIAL_FILE:
            raise FileError(done.errno, path, "Is a FIFO, a socket or a device")
        case lib.FAILURE_FILE:
            raise FileError(done.errno, path, _LIMITS.get(done.errno))
        case _ if done.errno != errno.ENOMEM:
            raise Unavailable(f"the node could not start the work: {os.strerror(done.errno)}")
