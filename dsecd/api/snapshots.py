"""Snapshots and forks of what a sandbox has on its disk."""

import contextlib
import math

from dsec.dsecd.api import lifecycle
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.backends.changes import snapshot_subject
from dsec.dsecd.common.tasks import for_each
from dsec.dsecd.core.call import Call
from dsec.dsecd.lifecycle import copies
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.registry import MAX_FORKS, fork_requests
from dsec.lazyfs.names import canonical_name, is_digest
from libdsec import checks
from libdsec.errors import InvalidArgument

_MAX_PATTERNS, _MAX_PATTERN_BYTES = 256, 1024


def patterns(name: str, value: object) -> list[str]:
    given = [] if value is None else checks.items(name, value, _MAX_PATTERNS)
    for pattern in given:
        parts = checks.text(f"a pattern in {name}", pattern, _MAX_PATTERN_BYTES).split("/")
        if not pattern or ".." in parts or parts.count("**") > 2:
            raise InvalidArgument(f"{name} has {pattern!r}: it is empty, has .., or has ** thrice")
        if parts[0] == "~":
            raise InvalidArgument(f"{name} has {pattern!r}; write the home folder out")
    return given


@operation("pack_diff", "id", "name", "exclude", "keep", judged=True)
async def pack_diff(node: Node, call: Call, arguments: Arguments) -> object:
    name = canonical_name(checks.text("name", arguments.get("name")))
    if is_digest(name):
        raise InvalidArgument(f"{name} is a digest, which cannot be given as a name")
    exclude, keep = (patterns(each, arguments.get(each)) for each in ("exclude", "keep"))
    sandbox = node.sandboxes.running(arguments.get("id"))
    backend = node.manager.backend_of(sandbox)
    async with snapshot_subject(node.host, backend, sandbox, call.report) as subject:
        snapshot, sandbox.last_snapshot = await node.host.images.snapshots.publish(
            subject, name, exclude, keep, sandbox.last_snapshot, call.report
        )
    return vars(snapshot)


@operation("fork", "id", "count", "processes", "timeout", judged=True)
async def fork(node: Node, call: Call, arguments: Arguments) -> object:
    count = checks.integer("count", arguments.get("count"), 1, MAX_FORKS)
    deadline = lifecycle.deadline_of(arguments)
    with_processes = checks.flag("processes", arguments.get("processes", False))
    requests = fork_requests(call.request_id, count)
    ids = [*map(node.sandboxes.id_for, requests)]
    undo = node.manager.undo_creates(*ids)

    with contextlib.ExitStack() as on_failure:
        on_failure.callback(undo.run)  # An earlier daemon may have made some.
        parent = node.sandboxes.running(arguments.get("id"))
        node.host.admission.check_open()
        async with node.manager.backend_of(parent).copy_for_forks(
            parent,
            call.request_id.hex(),
            deadline or math.inf,
            call.report,
            with_processes=with_processes,
        ) as copy:
            info, setup = parent.info, parent.setup

            async def make(request_id: bytes) -> None:
                sandbox_id = node.sandboxes.id_for(request_id)
                spec = copies.for_fork(info, setup, copy, call, request_id, sandbox_id)
                await node.manager.create(spec, deadline, call.report)

            await for_each(requests, make, count)
        on_failure.pop_all()
    call.undo = undo
    return ids
