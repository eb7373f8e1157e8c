"""The handlers for processes that outlive the call that started them. aether has their state.

Reading, writing and closing serve connections to ports too.
"""

import contextlib
import errno
import signal

from dsec.dsecd._native import lib
from dsec.dsecd.api import init_processes, ops, programs, results
from dsec.dsecd.faults import evidence
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.sandboxes import commands
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Op
from libdsec.errors import FileError, InvalidArgument, NotFound
from libdsec.protocol import operations, replies, requests
from libdsec.results import ProcessInfo, Result


def _packed_size(size: tuple[int, int]) -> int:
    """Return a terminal's size as the one number that aether takes."""
    rows, columns = size
    return rows << 16 | columns


async def _join(context: Context, sandbox: Sandbox, request: requests.OnTarget) -> Op:
    return await ops.join(sandbox, context.call, ops.op_id_of("target", request.target))


@handles(operations.SPAWN)
async def spawn(context: Context, request: requests.Spawn) -> replies.Spawned:
    call = context.call
    with await context.awake(request.id) as sandbox:
        flags, argv = programs.words(sandbox, request)
        flags |= lib.OP_RETAIN
        if request.role:
            init_processes.container(context, request.id)
            flags |= lib.OP_INIT if request.role == "init" else lib.OP_NEEDS_INIT
        size = 0
        if request.pty:
            flags |= lib.OP_TERMINAL
            size = _packed_size(request.pty)
        if request.input is None:  # Its input stays open, for `write`.
            flags |= lib.OP_INPUT | lib.OP_MORE_INPUT
        settings = programs.settings(request, flags)
        program = programs.program(sandbox, request, argv, has_terminal=request.pty is not None)
        frame = frames.run(call.request_id, settings, program, request.input or b"", size)
        async with await ops.start(sandbox, call, frame) as op:
            pid = await commands.start_retained(op, user=request.user)
    call.undo = context.node.manager.undo_start(sandbox.info.id, call.request_id)
    return {"id": call.request_id.hex(), "pid": pid}


@handles(operations.PROCESSES)
async def processes(context: Context, request: requests.OnSandbox) -> None:
    with await context.awake(request.id) as sandbox:
        listing = await sandbox.aether.listing(context.call.request_id)
    infos = []
    for each in sorted(listing, key=lambda each: each.started_ns):
        argv = [word.decode(errors="replace") for word in each.argv]
        info = ProcessInfo(
            id="main" if each.id == commands.MAIN_PROCESS else each.id.hex(),
            pid=each.pid,
            argv=["sh", *argv] if each.flags & lib.OP_SHELL else argv,
            pty=bool(each.flags & lib.OP_TERMINAL),
            started_at=each.started_ns / 1e9,
            running=not each.done,
        )
        infos.append(info)
    await context.call.write_rows(infos)


@handles(operations.READ)
async def read(context: Context, request: requests.Read) -> replies.Chunk | None:
    """Return the next output of a process or a connection, or None after the timeout."""
    call, offset = context.call, request.offset
    index = ops.STREAMS.index(request.stream)
    max_bytes = min(request.max_bytes, frames.MAX_CHUNK)
    with (
        await context.awake(request.id) as sandbox,
        ops.timeout_scope(sandbox, call, request.timeout) as timeout,
    ):
        target = ops.op_id_of("target", request.target)
        async with await ops.join(sandbox, call, target) as op:
            data = await op.read_within(timeout, index, offset, max_bytes)
            if data is None:
                return None
        if not data.content and target in sandbox.connected_at:  # Its service may have died.
            connection = evidence.of_work_since(sandbox.connected_at[target])
            await context.node.judge.check(sandbox, call, connection)
    if data.offset < offset:
        raise InvalidArgument(f"the offset is {offset}, but only {data.offset} bytes were written")
    if data.errno and not data.content:
        raise FileError(data.errno)
    return {"offset": data.offset, "data": bytes(data.content)}


@handles(operations.WRITE)
async def write(context: Context, request: requests.Write) -> None:
    data = request.input or b""
    with await context.awake(request.id) as sandbox:
        async with await _join(context, sandbox, request) as op:
            offset = len(data)
            is_taken = not data or await op.write(0, [data], last=False)
            if is_taken and request.more_input:
                offset, is_taken = await ops.feed(op, context.call, offset)
            if not is_taken:
                raise FileError(errno.EPIPE)
            if request.close:
                await op.write(offset, [], last=True)


@handles(operations.WAIT)
async def wait(context: Context, request: requests.Wait) -> Result | None:
    """Return a process's Result, or None after the timeout.

    The call is judged here, with that Result, so that the error for a fault can carry it.
    """
    with (
        await context.awake(request.id) as sandbox,
        ops.timeout_scope(sandbox, context.call, request.timeout) as timeout,
    ):
        async with await _join(context, sandbox, request) as op:
            done = await op.collect(timeout)
            if done is None:
                return None
            if done.failure:  # That may have been long ago.
                await context.node.judge.check(sandbox, context.call, results.evidence_of(done))
            commands.check(done)
            return await results.deliver(context, sandbox, op, done, with_output=True)


def _signal_number(given: str | int) -> int:
    if isinstance(given, int):
        return given
    try:
        return signal.Signals["SIG" + given.upper().removeprefix("SIG")]
    except KeyError:
        raise InvalidArgument(f"there is no signal {given[:20]!r}") from None


@handles(operations.SIGNAL)
async def send_signal(context: Context, request: requests.Signal) -> None:
    number = _signal_number(request.signal)
    with await context.awake(request.id) as sandbox:
        async with await _join(context, sandbox, request) as op:
            if not request.group:
                await op.control(lib.CONTROL_SIGNAL, number)
            elif number == signal.SIGKILL:
                await op.kill()
            else:
                await op.control(lib.CONTROL_SIGNAL_GROUP, number)


@handles(operations.RESIZE)
async def resize(context: Context, request: requests.Resize) -> None:
    with await context.awake(request.id) as sandbox:
        async with await _join(context, sandbox, request) as op:
            await op.control(lib.CONTROL_RESIZE, _packed_size(request.size))


@handles(operations.HANG_UP)
async def hang_up(context: Context, request: requests.OnTarget) -> None:
    with await context.awake(request.id) as sandbox:
        async with await _join(context, sandbox, request) as op:
            await op.control(lib.CONTROL_HANG_UP)


@handles(operations.CLOSE)
async def close(context: Context, request: requests.OnTarget) -> None:
    with await context.awake(request.id) as sandbox, contextlib.suppress(NotFound):
        async with await _join(context, sandbox, request) as op:
            op.forget()
            await op.kill()
