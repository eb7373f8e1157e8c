"""The handler that makes a grader, which is a fresh sandbox with some of an agent's changes.

The SDK's `verify` then writes the grader's files, runs its command and stops it.
"""

import contextlib
import posixpath
from collections.abc import Sequence

from dsec.dsecd.backends.base import Copy
from dsec.dsecd.backends.changes import snapshot_subject
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.lifecycle import copies, guards, mounts
from dsec.dsecd.lifecycle.copies import GraderOptions
from dsec.dsecd.outcomes.rules import facts_of_verdict
from dsec.dsecd.sandboxes import commands
from dsec.dsecd.sandboxes.registry import fork_requests
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.network.rules import parse_rules
from dsec.lazyfs.names import canonical_name
from dsec.lazyfs.snapshots.inodes import Refused
from dsec.lazyfs.snapshots.selection import GraderFiles
from libdsec.errors import InvalidArgument
from libdsec.protocol import operations, replies, requests
from libdsec.results import ungradable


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


@handles(operations.VERIFY)
async def verify(context: Context, request: requests.Verify) -> replies.Grader:
    """Return the new grader's id, or why the agent's work cannot be graded."""
    node, call = context.node, context.call
    images = node.host.images
    agent = context.running(request.id)
    files = GraderFiles(
        paths=_absolute(agent, "paths", request.paths),
        exclude=list(request.exclude),
        reserved=_absolute(agent, "files and fetch_files", request.reserved),
        workdir=agent.info.workdir,
        hidden=agent.info.hidden_paths,
        protected=agent.info.protected_paths,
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
        for path in taken.dropped:
            agent.tally.note("escaping_link", path)
        copy = Copy(local_layers=taken.layers)
        fork = copies.for_fork(info, setup, copy, call, request_id, sandbox_id)
        spec = copies.for_grader(fork, info, options)
        grader = await node.manager.create(spec, None, call.report)
    call.undo = node.manager.undo_creates(grader.info.id)
    return {"id": grader.info.id}
