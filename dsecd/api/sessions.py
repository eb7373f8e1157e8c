"""Lasting shells. aether holds all their state."""

import contextlib
import math

from dsec.dsecd._native import lib
from dsec.dsecd.api import ops, programs, results
from dsec.dsecd.api.programs import PROGRAM_FIELDS, SETTINGS_FIELDS
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.core.call import Call
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes import commands
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Op
from libdsec import checks
from libdsec.errors import NotFound, SessionEnded

DEFAULT_TIMEOUT_S = 120
_QUIET = frames.Settings(lib.OP_MERGE_STDERR, timeout_ms=0, head=0, tail=commands.SHOWN_BYTES)


async def _prepare(
    node: Node, sandbox: Sandbox, call: Call, arguments: Arguments, shell: Op
) -> None:
    """The first command shows aether which shell it has, and the last that it has survived."""
    init = sandbox.setup.shell_init.encode()
    patience = checks.seconds("timeout", arguments.get("timeout", DEFAULT_TIMEOUT_S))
    settings = _QUIET._replace(timeout_ms=math.ceil(patience * 1000))
    said = ""
    for number, text in enumerate([b"", init, b":"] if init else [b""]):
        request = frames.session_exec(
            call.derived_id(b"%d" % number), settings, call.request_id, text, b""
        )
        async with await ops.start(sandbox, call, request) as op:
            done = await op.result()
            said = await commands.output_tail(op, done) or said
        if done.ending == lib.ENDED_BY_TIMEOUT:
            await node.judge.check(sandbox, call, results.evidence_of(done))
            raise SessionEnded(f"the shell did not start in {patience} s: {said or 'no message'}")
        if done.failure or (commands.ending(done)[0] and number != 1):
            ended = await shell.kill()
            commands.check(ended, user=arguments.get("user"))
            said = said or await commands.output_tail(shell, ended)
            code, outcome = commands.ending(ended)
            if outcome == "out_of_memory" or done.oom_kills:
                said = "the sandbox is at its memory limit"
            raise SessionEnded(
                f"the shell exited with {code} as it started: {said or 'no message'}"
            )


@operation("open_session", "id", "timeout", *PROGRAM_FIELDS, judged=True)
async def open_session(node: Node, call: Call, arguments: Arguments) -> object:
    with await ops.awake(node, call, arguments) as sandbox:
        request = frames.session(call.request_id, programs.program(sandbox, arguments, []))
        async with await ops.start(sandbox, call, request) as shell:
            try:
                await _prepare(node, sandbox, call, arguments, shell)
            except BaseException:
                shell.forget()
                raise
            shell.ends_with_block = False
    call.undo = node.manager.undo_start(sandbox.info.id, call.request_id)
    return call.request_id.hex()


@operation("run_in_session", "id", "session", "script", "more_input", *SETTINGS_FIELDS, judged=True)
async def run_in_session(node: Node, call: Call, arguments: Arguments) -> object:
    with await ops.awake(node, call, arguments) as sandbox:
        settings, data = programs.settings(arguments)
        session, text = ops.target(arguments, "session"), programs.script(arguments)
        request = frames.session_exec(call.request_id, settings, session, text, data)
        return await results.run_to_end(node, sandbox, call, arguments, request)


@operation("interrupt", "id", "session")
async def interrupt(node: Node, call: Call, arguments: Arguments) -> None:
    with await ops.awake(node, call, arguments) as sandbox, contextlib.suppress(NotFound):
        async with await ops.join(sandbox, call, ops.target(arguments, "session")) as op:
            await op.control(lib.CONTROL_INTERRUPT)
