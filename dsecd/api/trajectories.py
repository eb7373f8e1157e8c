"""The handler that reads a sandbox's log."""

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.trajectories import records, secrets
from dsec.dsecd.trajectories.trajectory import Trajectory
from libdsec import checks, wire
from libdsec.errors import NotFound
from libdsec.protocol import operations, replies, requests

_PAGE_BYTES = 4 << 20
_PASSED_ON = {records.ENDED: "ended", records.TAIL: "tail", records.VERDICT: "verdict"}
"""The records whose fields go into a row as they are."""


def _page(trajectory: Trajectory, offset: int) -> tuple[bytes, int]:
    """Return a page of rows, as `docs/protocol.md` has them, and where the next page begins.

    This function blocks.
    """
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
            elif record.kind in _PASSED_ON:
                rows.append([_PASSED_ON[record.kind], record.id, *read(record.at)])
            end = record.end
            if end > offset + _PAGE_BYTES:
                break
    return b"".join(map(wire.encode_row, rows)), end


def _find(context: Context, prefix: str) -> tuple[str, Trajectory]:
    """Return a sandbox's whole id and its log, which may outlast the node's record of it."""
    trajectories = context.node.trajectories
    if trajectory := trajectories.find(prefix):
        return prefix, trajectory
    sandbox_id = context.info(prefix).id
    if trajectory := trajectories.find(sandbox_id):
        return sandbox_id, trajectory
    why = "it has been removed" if trajectories.is_on else "log_trajectories is false"
    raise NotFound(f"the node has no log of sandbox {sandbox_id[:12]}: {why}")


@handles(operations.TRAJECTORY)
async def read_trajectory(
    context: Context, request: requests.ReadTrajectory
) -> replies.TrajectoryPage:
    sandbox_id, trajectory = _find(context, request.id)
    offset = checks.integer("offset", request.offset, 0, trajectory.file.size)

    def may_grow() -> bool:
        is_live = sandbox_id in context.node.sandboxes.by_id and not trajectory.is_closed
        return request.follow and (is_live or trajectory.open_steps > 0)

    while offset == trajectory.file.size and may_grow():
        await trajectory.changed.park()
    rows, end = await run_blocking(_page, trajectory, offset)
    has_more = end > offset and (end < trajectory.file.size or may_grow())
    await context.call.write(wire.STDOUT, rows)
    return {"id": sandbox_id, "offset": end, "has_more": has_more}
