"""The handlers for sessions, which are lasting shells. aether has all their state."""

import contextlib
import math

from dsec.dsecd._native import lib
from dsec.dsecd.api import ops, programs, results
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.sandboxes import commands
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Op
from libdsec.errors import NotFound, SessionEnded
from libdsec.protocol import operations, requests
from libdsec.results import Result

_QUIET = frames.Settings(lib.OP_MERGE_STDERR, timeout_ms=0, head=0, tail=commands.SHOWN_BYTES)
_SHELL_INIT = 1
"""The place of the sandbox's `shell_init` among the first commands. It alone may fail."""


async def _prepare(
    context: Context, sandbox: Sandbox, request: requests.OpenSession, shell: Op
) -> None:
    """Run a new shell's first commands, and raise SessionEnded if it does not survive them.

    An empty command shows aether which shell it has. If the sandbox has a `shell_init`, that is
    next, and a last command shows that the shell is still there.
    """
    call = context.call
    init = sandbox.setup.shell_init.encode()
    settings = _QUIET._replace(timeout_ms=math.ceil(request.timeout * 1000))
    output = ""
    for number, text in enumerate([b"", init, b":"] if init else [b""]):
        op_id = call.derived_id(b"%d" % number)
        frame = frames.session_exec(op_id, settings, call.request_id, text, b"")
        async with await ops.start(sandbox, call, frame) as op:
            done = await op.result()
            output = await commands.output_tail(op, done) or output
        if done.ending == lib.ENDED_BY_TIMEOUT:
            await context.node.judge.check(sandbox, call, results.evidence_of(done))
            raise SessionEnded(
                f"the shell did not start in {request.timeout} s: {output or 'no message'}"
            )
        if done.failure or (commands.ending(done)[0] and number != _SHELL_INIT):
            ended = await shell.kill()
            commands.check(ended, user=request.user)
            output = output or await commands.output_tail(shell, ended)
            code, outcome = commands.ending(ended)
            if outcome == "out_of_memory" or done.oom_kills:
                output = "the sandbox is at its memory limit"
            raise SessionEnded(
                f"the shell exited with {code} as it started: {output or 'no message'}"
            )


@handles(operations.OPEN_SESSION)
async def open_session(context: Context, request: requests.OpenSession) -> str:
    call = context.call
    with await context.awake(request.id) as sandbox:
        frame = frames.session(call.request_id, programs.program(sandbox, request, []))
        async with await ops.start(sandbox, call, frame) as shell:
            try:
                await _prepare(context, sandbox, request, shell)
            except BaseException:
                shell.forget()
                raise
            shell.ends_with_block = False
    call.undo = context.node.manager.undo_start(sandbox.info.id, call.request_id)
    return call.request_id.hex()


@handles(operations.RUN_IN_SESSION)
async def run_in_session(context: Context, request: requests.RunInSession) -> Result:
    with await context.awake(request.id) as sandbox:
        frame = frames.session_exec(
            context.call.request_id,
            programs.settings(request),
            ops.op_id_of("session", request.session),
            request.script,
            request.input or b"",
        )
        return await results.run_to_end(context, sandbox, request, frame)


@handles(operations.INTERRUPT)
async def interrupt(context: Context, request: requests.OnSession) -> None:
    with await context.awake(request.id) as sandbox, contextlib.suppress(NotFound):
        session = ops.op_id_of("session", request.session)
        async with await ops.join(sandbox, context.call, session) as op:
            await op.control(lib.CONTROL_INTERRUPT)
