"""Running a command to its end."""

from dsec.dsecd.api import ops, programs, results
from dsec.dsecd.api.programs import PROGRAM_FIELDS, SETTINGS_FIELDS
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.core.call import Call
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation import aether_frames as frames


async def run_to_end(
    node: Node, sandbox: Sandbox, call: Call, arguments: Arguments, request: bytes
) -> object:
    live = bool(arguments.get("live"))
    async with await ops.start(sandbox, call, request) as op:
        done = await ops.finish(op, call, arguments, live_streams=2 if live else 0)
        if done.failure:
            await node.judge.check(sandbox, call, results.evidence_of(done))
        ops.check(done, arguments)
        return await results.deliver(node, sandbox, op, call, done, with_output=not live)


@operation(
    "run", "id", "argv", "script", "more_input", *PROGRAM_FIELDS, *SETTINGS_FIELDS, judged=True
)
async def run(node: Node, call: Call, arguments: Arguments) -> object:
    with await ops.awake(node, call, arguments) as sandbox:
        shell, argv = programs.words(sandbox, arguments)
        settings, data = programs.settings(arguments, shell)
        program = programs.program(sandbox, arguments, argv)
        request = frames.run(call.request_id, settings, program, data)
        return await run_to_end(node, sandbox, call, arguments, request)
