"""Moves paused VMs from a node that is being drained to other nodes, through the store.

A VM keeps its id, which names its first node. So each move leaves a record under `MOVED` in etcd,
with the VM's new `node`, the node that it came `from`, and whether it `has_arrived`.
"""

import os
from typing import Any

import trio

from dsec.cluster import fan_out
from dsec.cluster.claims import Claim, digest_of
from dsec.cluster.identity import Record
from dsec.cluster.placement import Requirements
from dsec.cluster.view import MOVED, View
from dsec.cluster.watcher import WatchedNode
from libdsec.errors import DSecError, NoCapacity, Unavailable, Unsupported

_MOVES_AT_ONCE = 4
_SWEEP_INTERVAL_S = 3600


async def _call(node: WatchedNode, service: str, arguments: Record) -> Any:
    """Call a service of a node. One that is about a sandbox goes to its shard."""
    request = (service, os.urandom(16), arguments)
    if "id" in arguments:
        return await fan_out.call_owner(node, arguments["id"], request)
    reply, _ = await fan_out.call(node, request)
    return reply


async def _claim_key(view: View, vm: Record, target: WatchedNode) -> None:
    """Claim the VM's key for its new node, so that a replay no longer needs the old one."""
    digest = digest_of(vm["project"], "create", vm["job"], vm["key"])
    answers = await fan_out.on_each(
        view.watcher.up, lambda node: _call(node, "look", {"digests": [digest]})
    )
    last_attempt = max((attempt for rows in answers for _, _, attempt in rows), default=0)
    claim = Claim(digest, target.id, last_attempt + 1, is_lasting=True)
    await _call(target, "claim", {"claims": [claim]})
    await view.claims.put_all([claim])


def _has_left(record: Record | None, source: WatchedNode) -> bool:
    """Return whether a VM's record shows that its move from the source was completed before."""
    if not record or record["node"] == source.id:
        return False
    return bool(record["has_arrived"] or record["from"] != source.id)


async def _move(view: View, source: WatchedNode, sandbox_id: str) -> bool:
    """Move one VM, or finish a move that was cut short. Return False if there was none to move.

    The record names the one node that may take the VM, before that node is asked to.
    """
    key = MOVED + sandbox_id
    vm = await _call(source, "move_out", {"id": sandbox_id})
    if not vm or _has_left(view.etcd.records.get(key), source):
        await _call(source, "move_done", {"id": sandbox_id})
        return False
    requirements = Requirements(vm["project"], (vm["backend"],))
    refused_by: set[WatchedNode] = set()
    cause = "no other node can run it"
    while True:
        record = view.etcd.records.get(key, {})
        target = view.watcher.nodes.get(record.get("node", ""))
        if record.get("from") != source.id or target is None or target in refused_by:
            target = view.placer.choose(
                requirements, image=None, pool=source.pool, exclude=refused_by | {source}
            )
            if not target:
                raise NoCapacity(
                    f"the VM {sandbox_id[:12]} is saved, and waits for a drain: {cause}"
                )
            under_way = {"node": target.id, "from": source.id, "has_arrived": False}
            if not await view.etcd.put(key, under_way, if_revision=record.get("revision", 0)):
                raise Unavailable(f"another drain is moving the VM {sandbox_id[:12]}")
        try:
            arguments = {"id": sandbox_id, "holder": vm["holder"], "from": source.id}
            await _call(target, "move_in", arguments)
        except (NoCapacity, Unsupported) as error:
            refused_by.add(target)
            cause = str(error)
            continue
        if vm["holder"]:  # The VM holds a key.
            await _claim_key(view, vm, target)
        await view.etcd.put(key, {"node": target.id, "from": source.id, "has_arrived": True})
        await _call(source, "move_done", {"id": sandbox_id})
        return True


async def move_all(view: View, source: WatchedNode, sandbox_ids: list[str]) -> int:
    """Move these VMs off the source, a few at a time, and return how many were moved."""
    remaining = list(sandbox_ids)
    count = 0

    async def keep_moving(node: WatchedNode) -> None:
        nonlocal count
        while remaining:
            if await _move(view, node, remaining.pop()):
                count += 1

    with trio.CancelScope(shield=True):  # A VM that is half moved would stand still.
        await fan_out.on_each([source] * _MOVES_AT_ONCE, keep_moving)
    return count


async def keep_sweeping_records(view: View) -> None:
    """Remove, every hour, the record of each move whose node has neither the VM nor its log."""
    while True:
        await trio.sleep(_SWEEP_INTERVAL_S)
        for key, record in list(view.etcd.records.items()):
            if not key.startswith(MOVED) or not record["has_arrived"]:
                continue
            node = view.watcher.nodes.get(record["node"])
            try:
                if node and not await _call(node, "has", {"id": key.removeprefix(MOVED)}):
                    await view.etcd.put(key, None, if_revision=record["revision"])
            except DSecError:
                continue
