"""The handlers of the calls on nodes: a node's enrolment and announcement, and an admin's calls."""

import contextlib
import logging
from typing import Literal

import trio

from dsec.cluster import fan_out, moves, receipts
from dsec.cluster.identity import Record, hash_of, is_hex
from dsec.cluster.node_authority import Holder
from dsec.cluster.route import OwnRoute
from dsec.cluster.view import FORGOTTEN, View
from dsec.cluster.watcher import LEASES, NODE_ID_DIGITS, NODES, WatchedNode
from libdsec import sockets
from libdsec.errors import InvalidArgument, NoCapacity, NotFound, Unauthorized, Unavailable
from libdsec.protocol.cluster_requests import Announce, DrainNode, Enroll, OnNode, ReserveNode
from libdsec.results import ClusterNode

log = logging.getLogger("dsec.coordinator")

_LEASE_S = 30
_RENEW_AFTER_S = 8
_RENEWAL_TIMEOUT_S = 5


def enroll(view: View, secret: Holder, asked: Enroll) -> str:
    """Return a node's certificate for the holder of a join secret.

    The certificate has the secret's serial. So it ends when the secret is revoked, and a host that
    has been revoked cannot come back with a secret from before that.
    """
    if view.revocations.covers(secret.name, secret.serial):
        raise Unauthorized(f"the join secret {secret.name} has been revoked")
    if view.revocations.covers(asked.host, secret.serial):
        raise Unauthorized(f"{asked.host} has been revoked; only a newer join secret admits it")
    certificate = view.node_authority.certify_node(asked.host, asked.public_key, secret.serial)
    log.info("node enrolled", extra={"host": asked.host, "secret": secret.name})
    return certificate


def _may_use_id(view: View, holder: Holder, asked: Announce, known: Record) -> bool:
    """Return whether a node may announce itself under an id that has the record `known`."""
    has_the_name = bool(known["name"] == holder.name)
    if not holder.is_enrolled:
        return has_the_name
    # A join secret yields a certificate for any name, so the name shows nothing.
    if known.get("proof_hash") != hash_of(asked.proof):
        return False
    # A host can come back with another address. By then its old one has stopped announcing it.
    return has_the_name or LEASES + asked.node not in view.etcd.records


async def announce(view: View, holder: Holder, asked: Announce) -> None:
    """Record a node in etcd, and renew its lease."""
    node_id = asked.node
    name = holder.name
    if not is_hex(node_id, digits=NODE_ID_DIGITS) or sockets.place_of(asked.address)[0] != name:
        raise InvalidArgument("a node announces its id, and the address in its certificate")
    forgotten = view.etcd.records.get(FORGOTTEN + node_id, {})
    if forgotten and "last_record" not in forgotten:
        raise Unauthorized("this node has been forgotten; it can join again with a new state_dir")
    stored = view.etcd.records.get(NODES + node_id, {})
    known = stored or forgotten.get("last_record", {})
    if known and not _may_use_id(view, holder, asked, known):
        raise Unauthorized(
            f"{known['name']} has the id {node_id}; a different node needs a new state_dir"
        )
    record = known | {
        "name": name,
        "address": asked.address,
        "is_overflow": asked.is_overflow,
        "is_enrolled": holder.is_enrolled,
    }
    if asked.proof:
        record["proof_hash"] = hash_of(asked.proof)
    if record != {"is_overflow": False, "is_enrolled": False} | stored:
        await view.etcd.put(NODES + node_id, record, if_revision=stored.get("revision", 0))
    if forgotten:
        await view.etcd.put(FORGOTTEN + node_id, None, if_revision=forgotten["revision"])
    # A renewal that fails is tried again at the node's next announcement.
    with trio.move_on_after(_RENEWAL_TIMEOUT_S), contextlib.suppress(Unavailable):
        await _renew_lease(view, node_id, name)


async def _renew_lease(view: View, node_id: str, name: str) -> None:
    node = view.watcher.nodes.get(node_id)
    is_fresh = node and trio.current_time() < node.lease_renewed_at + _RENEW_AFTER_S
    if is_fresh and LEASES + node_id in view.etcd.records:
        return
    lease = int(node_id, 16) + 1  # Every coordinator derives the same id. 0 would mean no lease.
    if not await view.etcd.renew_lease(lease):
        await view.etcd.grant_lease(_LEASE_S, lease)
    if LEASES + node_id not in view.etcd.records:
        await view.etcd.put(LEASES + node_id, {"name": name}, lease=lease)
    if node:
        node.lease_renewed_at = trio.current_time()


def _state_of(node: WatchedNode) -> Literal["up", "draining", "down"]:
    if not (node.upstream and node.is_admitted):
        return "down"
    return "draining" if node.status.get("is_draining") else "up"


def _describe(node: WatchedNode) -> ClusterNode:
    return ClusterNode(
        id=node.id,
        name=node.record["name"],
        address=node.record["address"],
        state=_state_of(node),
        sandboxes=node.sandboxes,
        load=max(0, node.load),
        backends=node.abilities.get("backends", []),
        gpus=node.abilities.get("gpus", 0),
        labels=node.abilities.get("labels", {}),
        reserved_for=node.record.get("reserved_for"),
    )


async def list_nodes(route: OwnRoute) -> None:
    """List all nodes by address, after fresh reports."""
    await route.view.watcher.refresh()
    nodes = sorted(route.view.watcher.nodes.values(), key=lambda node: node.record["address"])
    await route.write_rows(map(_describe, nodes))


def _named_node(view: View, text: str) -> WatchedNode:
    """Return the one node whose name, address or prefix of its id is that text."""
    nodes = view.watcher.nodes.values()
    found = [node for node in nodes if text in (node.record["name"], node.record["address"])]
    if text and not found:
        found = [node for node in nodes if node.id.startswith(text)]
    if not found:
        raise NotFound(f"no nodes have the name, address or id {text!r}")
    if len(found) > 1:
        raise InvalidArgument(f"{len(found)} nodes have the name, address or id {text!r}")
    return found[0]


async def reserve_node(route: OwnRoute, asked: ReserveNode) -> None:
    """Keep a node for one project and those below it, or with no project, free it again."""
    if receipts.is_done(route):
        return
    node = _named_node(route.view, asked.node)
    if asked.project is not None:
        route.view.access.project(asked.project)  # This raises if there is none.
    record = node.record | {"reserved_for": asked.project}
    await receipts.put_once(route, NODES + node.id, record, if_revision=node.record["revision"])


async def forget_node(route: OwnRoute, asked: OnNode) -> None:
    """Remove a node that is down, for good. Its id can never join again."""
    if receipts.is_done(route):
        return
    node = _named_node(route.view, asked.node)
    if node.upstream:
        raise InvalidArgument(f"{node.record['name']} is up; stop its dsecd first")
    await route.view.etcd.put(FORGOTTEN + node.id, {"name": node.record["name"]})
    await receipts.put_once(route, NODES + node.id, None, if_revision=node.record["revision"])


async def drain_node(route: OwnRoute, asked: DrainNode) -> int:
    """Turn a node's draining on or off. Move its paused VMs away, and return how many moved."""
    view = route.view
    node = _named_node(route.view, asked.node)
    drain = ("drain", route.request.id, {"enabled": asked.enabled})
    paused_vms, _ = await fan_out.call(node, drain)
    await view.watcher.refresh()
    if not paused_vms:
        return 0
    others = [other for other in view.watcher.up if other.pool == node.pool and other is not node]
    if not any(map(_takes_vms, others)):
        raise NoCapacity("the node is draining, and no other can take its paused VMs")
    # This write only proves that etcd is up. No VM may be ended while its move cannot be recorded.
    await view.etcd.put(NODES + node.id, node.record, if_revision=node.record["revision"])
    return await moves.move_all(view, node, paused_vms)


def _takes_vms(node: WatchedNode) -> bool:
    return "microvm" in node.abilities["backends"] and not node.status["is_draining"]
