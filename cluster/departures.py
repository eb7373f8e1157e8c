"""Forgets the enrolled nodes that have gone, since an autoscaler removes hosts and tells nobody.

Until a node is forgotten, it may have the claims that a create has to search for. So a few nodes
that are gone for good would keep all new keys out. Nobody has confirmed that such a node is gone,
and so it is let in again if it does come back.
"""

import contextlib
import logging

import trio

from dsec.cluster.view import FORGOTTEN, View
from dsec.cluster.watcher import LEASES, NODES, WatchedNode
from libdsec.errors import Unavailable

log = logging.getLogger("dsec.coordinator")

_INTERVAL_S = 1
_FORGET_DRAINED_AFTER_S = 10
_REMEMBER_S = 90 * 86400
"""How long the record of a forgotten node is kept, which is as long as a claim can name it."""


def _why_it_is_gone(view: View, node: WatchedNode, forget_after_s: float) -> str | None:
    """Return the reason to forget a node, or None if there is none."""
    if node.upstream or not node.record.get("is_enrolled"):
        return None
    if any(other.record["address"] == node.record["address"] for other in view.watcher.up):
        return "another node has its address"
    down_for_s = trio.current_time() - node.down_since
    was_drained = node.status.get("is_draining") and not node.sandboxes
    if was_drained and down_for_s > _FORGET_DRAINED_AFTER_S:
        return "it was drained, and has stopped"
    # While it has a lease, some coordinator hears from it, and only this one is cut off.
    has_lease = LEASES + node.id in view.etcd.records
    if not has_lease and down_for_s > forget_after_s:
        return f"it has been down for {forget_after_s:g} s"
    return None


async def _forget(view: View, node: WatchedNode, cause: str) -> None:
    record = {"name": node.record["name"], "last_record": node.record}
    lease = await view.etcd.grant_lease(_REMEMBER_S)
    if node.upstream:  # It has come back while etcd was answering.
        return
    await view.etcd.put(FORGOTTEN + node.id, record, if_revision=0, lease=lease)
    if await view.etcd.put(NODES + node.id, None, if_revision=node.record["revision"]):
        log.info("node forgotten", extra={"node": node.id, "cause": cause})


async def keep_forgetting(view: View, forget_after_s: float) -> None:
    """Go through the nodes every second, for ever."""
    while True:
        await trio.sleep(_INTERVAL_S)
        for node in list(view.watcher.nodes.values()):
            if cause := _why_it_is_gone(view, node, forget_after_s):
                with contextlib.suppress(Unavailable):  # The next round tries again.
                    await _forget(view, node, cause)
