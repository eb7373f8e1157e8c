"""A grader: a fresh sandbox with some of an agent's changes. The SDK's `verify` drives it."""

import posixpath

from dsec.dsecd.api import snapshots
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.backends.base import Copy
from dsec.dsecd.backends.changes import snapshot_subject
from dsec.dsecd.core.call import Call
from dsec.dsecd.lifecycle import copies, guards
from dsec.dsecd.lifecycle.copies import GraderOptions
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes import commands, common_checks
from dsec.dsecd.sandboxes.registry import fork_requests
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.cgroups import CLASSES
from dsec.isolation.network.rules import Rules
from dsec.lazyfs.snapshots.selection import GraderFiles
from libdsec import checks
from libdsec.errors import InvalidArgument

_MAX_PATHS, _MAX_RESERVED = 256, 8192


def _paths(agent: Sandbox, name: str, value: object, most: int) -> list[str]:
    paths = [checks.word(f"a path in {name}", each) for each in checks.items(name, value, most)]
    if not all(paths):
        raise InvalidArgument(f"a path in {name} is empty")
    if any(map(commands.starts_at_home, paths)):  # the agent could move its home, in /etc/passwd
        raise InvalidArgument(f"a path in {name} starts with ~; write the home folder out")
    return [
        posixpath.join(agent.info.workdir, each.decode(errors="surrogateescape")) for each in paths
    ]


@operation(
    "verify",
    "id",
    "script",
    "paths",
    "layers",
    "exclude",
    "reserved",
    "reveal",
    "network_rules",
    "qos",
    judged=True,
)
async def verify(node: Node, call: Call, arguments: Arguments) -> object:
    """Gives the grader's id, or why the work cannot be graded. `script` is only for the log."""
    agent = node.sandboxes.running(arguments.get("id"))
    paths = _paths(agent, "paths", arguments.get("paths"), _MAX_PATHS)
    reserved = _paths(
        agent, "files and fetch_files", arguments.get("reserved") or [], _MAX_RESERVED
    )
    exclude = snapshots.patterns("exclude", arguments.get("exclude"))
    rules = Rules(arguments.get("network_rules") or {})
    qos = checks.choice("qos", arguments.get("qos", agent.info.qos), CLASSES)
    revealed = guards.checked("reveal", arguments.get("reveal") or [])
    for path in {*revealed}.difference(agent.info.hidden_paths):
        raise InvalidArgument(f"reveal has {path!r}, which is not one of the hidden_paths")
    hidden = [each for each in agent.info.hidden_paths if each not in revealed]
    node.host.admission.check_open(for_a_grader=True)
    names = common_checks.layer_names(arguments.get("layers"))
    tests = await node.host.images.layers.catalog.get_all(names, agent.info.project)
    options = GraderOptions(tests=tests, rules=rules, hidden_paths=hidden, qos=qos)
    [request_id] = fork_requests(call.request_id, 1)
    sandbox_id = node.sandboxes.id_for(request_id)
    local = [call.request_id.hex()]
    backend = node.manager.backend_of(agent)
    async with snapshot_subject(node.host, backend, agent, call.report) as subject:
        copy = Copy(local_layers=local)
        fork = copies.for_fork(agent.info, agent.setup, copy, call, request_id, sandbox_id)
        spec = copies.for_grader(fork, agent.info, options)
        with node.host.images.layers.local.held(local):
            files = GraderFiles(
                paths=paths,
                exclude=exclude,
                reserved=reserved,
                workdir=agent.info.workdir,
                hidden=agent.info.hidden_paths,
                protected=agent.info.protected_paths,
            )
            taken = await node.host.images.snapshots.make_for_grader(
                subject, local[0], files, tests
            )
            if taken.refusal:
                agent.tally.note("limit", "verify")
                return {"refusal": taken.refusal}
            for path in taken.dropped:
                agent.tally.note("escaping_link", path)
            grader = await node.manager.create(spec, None, call.report)
    call.undo = node.manager.undo_creates(grader.info.id)
    return {"id": grader.info.id}
