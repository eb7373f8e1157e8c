"""Running a command to its end."""

from dsec.dsecd.api import ops, programs, results
from dsec.dsecd.api.programs import PROGRAM_FIELDS, SETTINGS_FIELDS
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.core.call import Call
from dsec.dsecd.node import Node
from dsec.isolation import aether_frames as frames


@operation(
    "run", "id", "argv", "script", "more_input", *PROGRAM_FIELDS, *SETTINGS_FIELDS, judged=True
)
async def run(node: Node, call: Call, arguments: Arguments) -> object:
    with await ops.awake(node, call, arguments) as sandbox:
        shell, argv = programs.words(sandbox, arguments)
        settings, data = programs.settings(arguments, shell)
        program = programs.program(sandbox, arguments, argv)
        request = frames.run(call.request_id, settings, program, data)
        return await results.run_to_end(node, sandbox, call, arguments, request)
