"""The handler that runs a command to its end."""

import contextlib
import dataclasses

from dsec.dsecd.api import programs, results
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.node import Node
from dsec.dsecd.outcomes import rules, verdicts
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation import aether_frames as frames
from libdsec.errors import DSecError
from libdsec.protocol import operations, requests
from libdsec.results import Result


@handles(operations.RUN)
async def run(context: Context, request: requests.Run) -> Result:
    with await context.awake(request.id) as sandbox:
        shell_flag, argv = programs.words(sandbox, request)
        settings = programs.settings(request, shell_flag)
        program = programs.program(sandbox, request, argv)
        frame = frames.run(context.call.request_id, settings, program, request.input or b"")
        ends = verdicts.OutputEnds(context.call) if sandbox.setup.verify_step else None
        result = await results.run_to_end(context, sandbox, request, frame, user=request.user)
        if ends and sandbox.setup.verify_step:
            _record_verdict(context.node, sandbox, ends.shorten(result, sandbox.secrets))
        return result


def _record_verdict(node: Node, grader: Sandbox, verdict: Result) -> None:
    """Put the result of a grader's first command in its agent's log and summary."""
    step, grader.setup = grader.setup.verify_step, dataclasses.replace(grader.setup, verify_step="")
    with contextlib.suppress(DSecError):  # The node may have forgotten the agent.
        agent = node.sandboxes.info(grader.info.graded)
        if not grader.info.rollout:  # A worker could ask for any verdict.
            node.outcomes.note_now(agent, **rules.facts_of_verdict(verdict, grader.secrets))
        if trajectory := node.trajectories.find(agent.id):
            trajectory.add_verdict(bytes.fromhex(step), verdict, grader.secrets)
