"""The handler that runs a command to its end."""

from dsec.dsecd.api import graders, programs, results
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.outcomes import verdicts
from dsec.isolation import aether_frames as frames
from libdsec.protocol import operations, requests
from libdsec.results import Result


@handles(operations.RUN)
async def run(context: Context, request: requests.Run) -> Result:
    with await context.awake(request.id) as sandbox:
        shell_flag, argv = programs.words(sandbox, request)
        settings = programs.settings(request, shell_flag)
        program = programs.program(sandbox, request, argv)
        frame = frames.run(context.call.request_id, settings, program, request.input or b"")
        gives_verdict = sandbox.setup.verify_step and not sandbox.setup.awaits_report
        ends = verdicts.OutputEnds(context.call) if gives_verdict else None
        result = await results.run_to_end(context, sandbox, request, frame, user=request.user)
        if ends and sandbox.setup.verify_step:
            graders.record(context.node, sandbox, ends.shorten(result, sandbox.secrets))
        return result
