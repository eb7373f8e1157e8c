"""The handlers for graders. A grader is a fresh sandbox with some of an agent's changes.

The SDK's `verify` then writes the grader's files, runs its command and stops it.
"""

import contextlib
import dataclasses
import posixpath
from collections.abc import Mapping, Sequence

from dsec.dsecd.backends.base import Copy
from dsec.dsecd.backends.changes import snapshot_subject
from dsec.dsecd.core.tally import MAX_SUBJECTS
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.lifecycle import copies, guards, mounts
from dsec.dsecd.lifecycle.copies import GraderOptions
from dsec.dsecd.node import Node
from dsec.dsecd.outcomes import verdicts
from dsec.dsecd.outcomes.rules import facts_of_verdict
from dsec.dsecd.sandboxes import commands
from dsec.dsecd.sandboxes.registry import fork_requests
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.network.rules import parse_rules
from dsec.lazyfs.names import canonical_name
from dsec.lazyfs.snapshots.inodes import Refused
from dsec.lazyfs.snapshots.selection import GraderFiles
from libdsec.errors import DSecError, InvalidArgument
from libdsec.protocol import operations, replies, requests
from libdsec.results import Result, ungradable


def _absolute(agent: Sandbox, name: str, paths: Sequence[bytes]) -> list[str]:
    if any(map(commands.starts_at_home, paths)):  # The agent could move its home, in /etc/passwd.
        raise InvalidArgument(f"a path in {name} starts with ~; write the home directory out")
    return [
        posixpath.join(agent.info.workdir, each.decode(errors="surrogateescape")) for each in paths
    ]


def _still_hidden(agent: Sandbox, reveal: object) -> list[str]:
    """Return those of the agent's hidden paths that stay hidden in the grader."""
    revealed = guards.checked("reveal", reveal or [])
    for path in revealed:
        if path not in agent.info.hidden_paths:
            raise InvalidArgument(f"reveal has {path!r}, which is not one of the hidden_paths")
    return [each for each in agent.info.hidden_paths if each not in revealed]


def _note_findings(agent: Sandbox, findings: Mapping[str, str]) -> dict[str, bool]:
    """Record each finding as an event. Return the changed hooks, and whether each was left out."""
    hooks: dict[str, bool] = {}
    for path, finding in findings.items():
        agent.tally.note("escaping_link" if finding == "dropped_link" else "changed_hook", path)
        if finding != "dropped_link" and len(hooks) < MAX_SUBJECTS:
            hooks[path] = finding != "kept_hook"
    return hooks


@handles(operations.VERIFY)
async def verify(context: Context, request: requests.Verify) -> replies.Grader:
    """Return the new grader's id, or why the agent's work cannot be graded."""
    node, call = context.node, context.call
    images = node.host.images
    agent = context.running(request.id)
    starting_paths = _absolute(agent, "starting_files", [*request.starting_hooks])
    files = GraderFiles(
        paths=_absolute(agent, "paths", request.paths),
        exclude=list(request.exclude),
        reserved=_absolute(agent, "files and fetch_files", request.reserved),
        workdir=agent.info.workdir,
        hidden=agent.info.hidden_paths,
        protected=agent.info.protected_paths,
        kept_hooks=None if request.keep_hooks is None else list(request.keep_hooks),
        starting_hooks=dict(zip(starting_paths, request.starting_hooks.values(), strict=True)),
    )
    await mounts.refuse_to_grade(agent.stack.directories, agent.info, files.paths)
    rules = parse_rules(request.network_rules or {})
    hidden = _still_hidden(agent, request.reveal)
    node.host.admission.check_open(for_a_grader=True)
    names = [canonical_name(each) for each in request.layers]
    tests = await images.layers.catalog.get_all(names, agent.info.project)
    options = GraderOptions(
        tests=tests,
        rules=rules,
        hidden_paths=hidden,
        qos=request.qos or agent.info.qos,
        verify_step=call.request_id.hex(),
        awaits_report=request.awaits_report,
    )
    [request_id] = fork_requests(call.request_id, 1)
    sandbox_id = node.sandboxes.id_beside(request_id, agent.info.id)
    backend = node.manager.backend_of(agent)
    async with (
        snapshot_subject(node.host, backend, agent, call.report) as subject,
        contextlib.AsyncExitStack() as held,
    ):
        info, setup = agent.info, agent.setup  # Both may change while the copy is being made.
        try:
            taken = await images.snapshots.copy_for_grader(subject, files, tests, held)
        except Refused as refusal:
            agent.tally.note("limit", "verify")
            if not call.rollout:
                facts = facts_of_verdict(ungradable(str(refusal)), agent.secrets)
                node.outcomes.note_now(agent.info, **facts)
            return {"refusal": str(refusal)}
        hooks = _note_findings(agent, taken.findings)
        copy = Copy(local_layers=taken.layers)
        fork = copies.for_fork(info, setup, copy, call, request_id, sandbox_id)
        spec = copies.for_grader(fork, info, options)
        grader = await node.manager.create(spec, None, call.report)
    call.undo = node.manager.undo_creates(grader.info.id)
    reply: replies.Grader = {"id": grader.info.id}
    if hooks:
        reply["hooks"] = hooks
    if starting_paths:
        reply["restore"] = [taken.findings.get(x) == "hook_to_restore" for x in starting_paths]
    return reply


@handles(operations.RECORD_VERDICT)
async def record_verdict(context: Context, request: requests.RecordVerdict) -> None:
    """Take the verdict of a grader whose client had a test report to read first."""
    grader = context.find(request.id)
    if isinstance(grader, Sandbox) and grader.setup.verify_step and grader.setup.awaits_report:
        fields = {each.name: getattr(request, each.name) for each in dataclasses.fields(Result)}
        record(context.node, grader, verdicts.shortened(Result(**fields), grader.secrets))


def record(node: Node, grader: Sandbox, verdict: Result) -> None:
    """Put a grader's verdict in its agent's log and summary."""
    step, grader.setup = grader.setup.verify_step, dataclasses.replace(grader.setup, verify_step="")
    with contextlib.suppress(DSecError):  # The node may have forgotten the agent.
        agent = node.sandboxes.info(grader.info.graded)
        if not grader.info.rollout:  # A worker could ask for any verdict.
            node.outcomes.note_now(agent, **facts_of_verdict(verdict, grader.secrets))
        if trajectory := node.trajectories.find(agent.id):
            trajectory.add_verdict(bytes.fromhex(step), verdict, grader.secrets)
