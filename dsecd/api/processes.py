"""Processes that outlive the call that started them. aether holds all their state.

Reading, writing and closing serve connections to ports too.
"""

import contextlib
import errno
import math
import signal

from dsec.dsecd._native import lib
from dsec.dsecd.api import ops, programs, results
from dsec.dsecd.api.programs import PROGRAM_FIELDS, SETTINGS_FIELDS
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.core.call import Call
from dsec.dsecd.faults import evidence
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes import commands
from dsec.isolation import aether_frames as frames
from libdsec import checks, wire
from libdsec.errors import FileError, InvalidArgument, NotFound
from libdsec.results import ProcessInfo


def _terminal_size(value: object) -> int:
    if len(size := checks.items("a terminal's size", value, 2)) != 2:
        raise InvalidArgument("a terminal's size must be its rows and its columns")
    return checks.integer("rows", size[0], 1, 65535) << 16 | checks.integer(
        "columns", size[1], 1, 65535
    )


def _timeout(arguments: Arguments) -> float:
    given = arguments.get("timeout")
    return math.inf if given is None else checks.number("timeout", given, 0, checks.MAX_SECONDS)


@operation("spawn", "id", "argv", "script", "pty", *PROGRAM_FIELDS, *SETTINGS_FIELDS, judged=True)
async def spawn(node: Node, call: Call, arguments: Arguments) -> object:
    with await ops.awake(node, call, arguments) as sandbox:
        flags, argv = programs.words(sandbox, arguments)
        size = _terminal_size(arguments["pty"]) if "pty" in arguments else 0
        flags |= lib.OP_RETAIN | (lib.OP_TERMINAL if size else 0)
        if "input" not in arguments:
            flags |= lib.OP_INPUT | lib.OP_MORE_INPUT
        settings, data = programs.settings(arguments, flags)
        program = programs.program(sandbox, arguments, argv)
        request = frames.run(call.request_id, settings, program, data, size)
        async with await ops.start(sandbox, call, request) as op:
            pid = await commands.start_retained(op, user=arguments.get("user"))
    call.undo = node.manager.undo_start(sandbox.info.id, call.request_id)
    return {"id": call.request_id.hex(), "pid": pid}


@operation("processes", "id", judged=True)
async def processes(node: Node, call: Call, arguments: Arguments) -> None:
    with await ops.awake(node, call, arguments) as sandbox:
        listing = await sandbox.aether.listing(call.request_id)
    await call.write_rows(
        ProcessInfo(
            id="main" if each.id == commands.MAIN_PROCESS else each.id.hex(),
            pid=each.pid,
            argv=["sh"] * bool(each.flags & lib.OP_SHELL)
            + [word.decode(errors="replace") for word in each.argv],
            pty=bool(each.flags & lib.OP_TERMINAL),
            started_at=each.started_ns / 1e9,
            running=not each.done,
        )
        for each in sorted(listing, key=lambda each: each.started_ns)
    )


@operation("read", "id", "target", "stream", "offset", "max_bytes", "timeout", judged=True)
async def read(node: Node, call: Call, arguments: Arguments) -> object:
    index = checks.integer("stream", arguments.get("stream"), wire.STDOUT, wire.STDERR) - 1
    offset = checks.integer("offset", arguments.get("offset"), 0, 1 << 62)
    most = min(
        checks.integer("max_bytes", arguments.get("max_bytes"), 1, 1 << 62), frames.MAX_CHUNK
    )
    timeout = _timeout(arguments)
    with (
        await ops.awake(node, call, arguments) as sandbox,
        ops.timeout_scope(sandbox, call, timeout) as patience,
    ):
        async with await ops.join(sandbox, call, target := ops.target(arguments, "target")) as op:
            if (data := await op.read_within(patience, index, offset, most)) is None:
                return None
        if not data.content and target in sandbox.connected_at:  # its service may have died
            connection = evidence.of_work_since(sandbox.connected_at[target])
            await node.judge.check(sandbox, call, connection)
    if data.offset < offset:
        raise InvalidArgument(f"the offset is {offset}, but only {data.offset} bytes were written")
    if data.errno and not data.content:
        raise FileError(data.errno)
    return {"offset": data.offset, "data": bytes(data.content)}


@operation("write", "id", "target", "input", "more_input", "close")
async def write(node: Node, call: Call, arguments: Arguments) -> None:
    data = ops.first_input(arguments)[1]
    close = checks.flag("close", arguments.get("close", False))
    with await ops.awake(node, call, arguments) as sandbox:
        async with await ops.join(sandbox, call, ops.target(arguments, "target")) as op:
            offset, taken = len(data), not data or await op.write(0, [data], last=False)
            if taken and arguments.get("more_input"):
                offset, taken = await ops.feed(op, call, offset)
            if not taken:
                raise FileError(errno.EPIPE)
            if close:
                await op.write(offset, [], last=True)


@operation("wait", "id", "target", "timeout")
async def wait(node: Node, call: Call, arguments: Arguments) -> object:
    """It is judged with the process's result, so that a fault's error carries that."""
    timeout = _timeout(arguments)
    with (
        await ops.awake(node, call, arguments) as sandbox,
        ops.timeout_scope(sandbox, call, timeout) as patience,
    ):
        async with await ops.join(sandbox, call, ops.target(arguments, "target")) as op:
            if (done := await op.collect(patience)) is None:
                return None
            if done.failure:  # that may have been long ago
                await node.judge.check(sandbox, call, results.evidence_of(done))
            commands.check(done, user=arguments.get("user"))
            return await results.deliver(node, sandbox, op, call, done, with_output=True)


def _signal(value: object) -> int:
    """By name, since the numbers differ between systems."""
    if isinstance(value, str):
        try:
            return signal.Signals["SIG" + value.upper().removeprefix("SIG")]
        except KeyError:
            raise InvalidArgument(f"there is no signal {value[:20]!r}") from None
    return checks.integer("signal", value, 1, 64)


@operation("signal", "id", "target", "signal", "group")
async def send_signal(node: Node, call: Call, arguments: Arguments) -> None:
    number = _signal(arguments.get("signal"))
    group = checks.flag("group", arguments.get("group", False))
    with await ops.awake(node, call, arguments) as sandbox:
        async with await ops.join(sandbox, call, ops.target(arguments, "target")) as op:
            if group and number == signal.SIGKILL:
                await op.kill()
            else:
                await op.control(lib.CONTROL_SIGNAL_GROUP if group else lib.CONTROL_SIGNAL, number)


@operation("resize", "id", "target", "size")
async def resize(node: Node, call: Call, arguments: Arguments) -> None:
    size = _terminal_size(arguments.get("size"))
    with await ops.awake(node, call, arguments) as sandbox:
        async with await ops.join(sandbox, call, ops.target(arguments, "target")) as op:
            await op.control(lib.CONTROL_RESIZE, size)


@operation("hang_up", "id", "target")
async def hang_up(node: Node, call: Call, arguments: Arguments) -> None:
    with await ops.awake(node, call, arguments) as sandbox:
        async with await ops.join(sandbox, call, ops.target(arguments, "target")) as op:
            await op.control(lib.CONTROL_HANG_UP)


@operation("close", "id", "target")
async def close(node: Node, call: Call, arguments: Arguments) -> None:
    with await ops.awake(node, call, arguments) as sandbox, contextlib.suppress(NotFound):
        async with await ops.join(sandbox, call, ops.target(arguments, "target")) as op:
            op.forget()
            await op.kill()
