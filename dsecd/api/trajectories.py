"""Reading a sandbox's log."""

import trio

from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.core.call import Call
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.trajectories import records, secrets
from dsec.dsecd.trajectories.trajectory import Trajectory
from libdsec import checks, wire
from libdsec.errors import NotFound

_PAGE_BYTES = 4 << 20


def _page(trajectory: Trajectory, offset: int) -> tuple[bytes, int]:
    """It blocks. Gives rows, as `docs/protocol.md` has them, and where the next page begins."""
    rows: list[object] = []
    end = offset
    with trajectory.file.reader(secrets.show) as read:
        for record in trajectory.file.scan(offset):
            if record.kind == records.BEGIN:
                rows.append(["begin", record.id, *read(record.at)[:3]])
            elif record.kind == records.DATA:
                data = records.Data(*read(record.at))
                rows.append(["data", record.id, data.stream, data.content])
            elif record.kind == records.END:
                time, outcome, _, *completeness = records.End(*read(record.at))
                rows.append(["end", record.id, time, outcome, *completeness])
            elif record.kind == records.ENDED:
                rows.append(["ended", record.id, *read(record.at)])
            if (end := record.end) > offset + _PAGE_BYTES:
                break
    return b"".join(map(wire.encode_row, rows)), end


def _find(node: Node, prefix: str) -> tuple[str, Trajectory]:
    if trajectory := node.trajectories.find(prefix):
        return prefix, trajectory
    found = node.sandboxes.find(prefix)
    sandbox_id = found.info.id if isinstance(found, Sandbox) else found.id
    if trajectory := node.trajectories.find(sandbox_id):
        return sandbox_id, trajectory
    why = "it has been removed" if node.trajectories.is_on else "log_trajectories is false"
    raise NotFound(f"the node has no log of sandbox {sandbox_id[:12]}: {why}")


@operation("trajectory", "id", "offset", "follow", logged=False)
async def read_trajectory(node: Node, call: Call, arguments: Arguments) -> object:
    sandbox_id, trajectory = _find(node, checks.text("id", arguments.get("id")))
    offset = checks.integer("offset", arguments.get("offset", 0), 0, trajectory.file.size)
    follow = checks.flag("follow", arguments.get("follow", False))

    def may_grow() -> bool:
        is_live = sandbox_id in node.sandboxes.by_id and not trajectory.is_closed
        return follow and (is_live or trajectory.open_steps > 0)

    while offset == trajectory.file.size and may_grow():
        await trajectory.changed.park()
    rows, end = await trio.to_thread.run_sync(_page, trajectory, offset)
    has_more = end > offset and (end < trajectory.file.size or may_grow())
    await call.write(wire.STDOUT, rows)
    return {"id": sandbox_id, "offset": end, "has_more": has_more}
