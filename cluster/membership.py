"""The calls on nodes: their own announcements, and an operator's."""

import contextlib
import os
from typing import Any

import trio

from dsec.cluster import fan_out, once
from dsec.cluster.claims import digest_of
from dsec.cluster.identity import Record
from dsec.cluster.placement import Needs
from dsec.cluster.route import OwnRoute
from dsec.cluster.view import FORGOTTEN, MOVED, View
from dsec.cluster.watcher import LEASES, NODES, Member
from libdsec import checks, projects, sockets
from libdsec.errors import (
    DSecError,
    InvalidArgument,
    NoCapacity,
    NotFound,
    Unauthorized,
    Unavailable,
    Unsupported,
)
from libdsec.results import ClusterNode

_LEASE_S, _RENEW_AFTER_S, _RENEWAL_TIMEOUT_S = 30, 8, 5
_MOVES_AT_ONCE = 4
_SWEEP_EVERY_S = 3600


async def announce(view: View, name: str, arguments: Record) -> None:
    """`name` is that in the node's certificate. A lease's id is its node's."""
    node_id = checks.text("node", arguments.get("node"), 12)
    address = checks.text("address", arguments.get("address"), 300)
    if (
        len(node_id) != 12
        or node_id.strip("0123456789abcdef")
        or sockets.place_of(address)[0] != name
    ):
        raise InvalidArgument("a node announces its id, and the address in its certificate")
    if FORGOTTEN + node_id in view.etcd.records:
        raise Unauthorized("this node has been forgotten; it can join again with a new state_dir")
    known = view.etcd.records.get(NODES + node_id, {"name": name})
    if known["name"] != name:
        raise Unauthorized(
            f"{known['name']} has the id {node_id}; `dsecctl cluster forget` frees it"
        )
    is_overflow = checks.flag("is_overflow", arguments.get("is_overflow", False))
    if known.get("address") != address or known.get("is_overflow", False) != is_overflow:
        record = known | {"address": address, "is_overflow": is_overflow}
        await view.etcd.put(NODES + node_id, record, over=known.get("revision", 0))
    lease, member = int(node_id, 16) + 1, view.watcher.members.get(node_id)
    is_fresh = member and trio.current_time() < member.renewed_at + _RENEW_AFTER_S
    if is_fresh and LEASES + node_id in view.etcd.records:
        return
    with (
        trio.move_on_after(_RENEWAL_TIMEOUT_S),
        contextlib.suppress(Unavailable),
    ):  # it comes again
        if not await view.etcd.keep_alive(lease):
            await view.etcd.grant(_LEASE_S, lease)
        if LEASES + node_id not in view.etcd.records:
            await view.etcd.put(LEASES + node_id, {"name": name}, lease=lease)
        if member:
            member.renewed_at = trio.current_time()


async def list_nodes(route: OwnRoute) -> None:
    def describe(member: Member) -> ClusterNode:
        record, has = member.record, member.abilities
        state = "draining" if member.status.get("is_draining") else "up"
        return ClusterNode(
            *(member.id, record["name"], record["address"]),
            state if member.upstream and member.is_admitted else "down",  # type: ignore[arg-type]
            member.sandboxes,
            max(0, member.load),
            has.get("backends", []),
            has.get("gpus", 0),
            has.get("labels", {}),
            record.get("reserved_for"),
        )

    await route.view.watcher.refresh()
    members = sorted(route.view.watcher.members.values(), key=lambda each: each.record["address"])
    await route.write_rows(map(describe, members))


def _named(route: OwnRoute) -> Member:
    text = checks.text("node", route.request.arguments.get("node"), 300)
    members = route.view.watcher.members.values()
    found = [x for x in members if text in (x.record["name"], x.record["address"])]
    found = found or [each for each in members if text and each.id.startswith(text)]
    if len(found) != 1:
        kind = InvalidArgument if found else NotFound
        raise kind(f"{len(found) or 'no'} nodes have the name, address or id {text!r}")
    return found[0]


async def reserve_node(route: OwnRoute) -> None:
    if once.is_done(route):
        return
    member, project = _named(route), route.request.arguments.get("project")
    if project is not None:
        route.view.directory.project(projects.checked_name(project))
    record = member.record | {"reserved_for": project}
    await once.put(route, NODES + member.id, record, over=member.record["revision"])


async def forget_node(route: OwnRoute) -> None:
    if once.is_done(route):
        return
    if (member := _named(route)).upstream:
        raise InvalidArgument(f"{member.record['name']} is up; stop its dsecd first")
    await route.view.etcd.put(FORGOTTEN + member.id, {"name": member.record["name"]})
    await once.put(route, NODES + member.id, None, over=member.record["revision"])


async def _ask(member: Member, service: str, **arguments: object) -> Any:
    return (await fan_out.call(member, (service, os.urandom(16), arguments)))[0]


async def _claim_key(view: View, moved: Record, target: Member) -> None:
    """So that a replay needs the old node no more."""
    digest = digest_of(moved["project"], "create", moved["job"], moved["key"])
    found = await fan_out.on_each(view.watcher.up, lambda x: _ask(x, "look", digests=[digest]))
    attempt = max((row[2] for rows in found for row in rows), default=0) + 1
    claim = (digest, target.id, attempt, True)
    await _ask(target, "claim", claims=[claim])
    await view.claims.put_all([claim])


async def _move(view: View, source: Member, sandbox_id: str) -> bool:
    """The record names the one node that may take it, before that is asked to."""
    key, refused, cause = MOVED + sandbox_id, set[Member](), "no other node can run it"
    moved = await _ask(source, "move_out", id=sandbox_id)
    record = view.etcd.records.get(key)
    is_elsewhere = record and record["node"] != source.id
    if not moved or (
        record and is_elsewhere and (record["has_arrived"] or record["from"] != source.id)
    ):
        await _ask(source, "move_done", id=sandbox_id)
        return False
    needs = Needs(moved["project"], (moved["backend"],))
    while True:
        record = view.etcd.records.get(key, {})
        target = view.watcher.members.get(record.get("node", ""))
        if record.get("from") != source.id or target is None or target in refused:
            if not (target := view.placer.choose(needs, None, source.pool, refused | {source})):
                raise NoCapacity(
                    f"the VM {sandbox_id[:12]} is saved, and waits for a drain: {cause}"
                )
            fields = {"node": target.id, "from": source.id, "has_arrived": False}
            if not await view.etcd.put(key, fields, over=record.get("revision", 0)):
                raise Unavailable(f"another drain is moving the VM {sandbox_id[:12]}")
        try:
            await _ask(
                target, "move_in", id=sandbox_id, holder=moved["holder"], **{"from": source.id}
            )
        except (NoCapacity, Unsupported) as error:
            refused, cause = refused | {target}, str(error)
            continue
        if moved["holder"]:
            await _claim_key(view, moved, target)
        await view.etcd.put(key, {"node": target.id, "from": source.id, "has_arrived": True})
        await _ask(source, "move_done", id=sandbox_id)
        return True


async def drain_node(route: OwnRoute) -> int:
    view, member = route.view, _named(route)
    enabled = checks.flag("enabled", route.request.arguments.get("enabled"))
    left = [*(await fan_out.call(member, ("drain", route.request.id, {"enabled": enabled})))[0]]
    await view.watcher.refresh()
    others = [each for each in view.watcher.up if each.pool == member.pool and each is not member]
    if left and not any(
        "microvm" in x.abilities["backends"] and not x.status["is_draining"] for x in others
    ):
        raise NoCapacity("the node is draining, and no other can take its paused VMs")

    if left:  # no VM is to be ended while etcd could not say where it went
        await view.etcd.put(NODES + member.id, member.record, over=member.record["revision"])

    async def keep_moving(source: Member) -> int:
        count = 0
        while left:
            count += await _move(view, source, left.pop())
        return count

    with trio.CancelScope(shield=True):  # a VM that is half moved would stand still
        return sum(await fan_out.on_each([member] * _MOVES_AT_ONCE, keep_moving))
    raise AssertionError("a shielded scope was cancelled")


async def keep_moves_tidy(view: View) -> None:
    """A forwarding record goes once its node has neither the VM nor its log."""
    while True:
        await trio.sleep(_SWEEP_EVERY_S)
        for key, record in [*view.etcd.records.items()]:
            member = key.startswith(MOVED) and view.watcher.members.get(record["node"])
            try:
                is_settled = member and record["has_arrived"]
                if member and is_settled and not await _ask(member, "has", id=key[len(MOVED) :]):
                    await view.etcd.put(key, None, over=record["revision"])
            except DSecError:
                continue
