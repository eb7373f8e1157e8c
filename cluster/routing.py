"""Decides whether a request is allowed, and where it goes.

An operation that is in none of the tables here is refused.
"""

import random
from collections.abc import Awaitable, Callable

import msgpack

from dsec.cluster import delegation, fan_out, image_changes, membership
from dsec.cluster.charging import ForkRoute
from dsec.cluster.create_arguments import requirements_of, run_args_of
from dsec.cluster.creating import CreateRoute
from dsec.cluster.placement import CHOICES, Requirements
from dsec.cluster.route import MAX_PACKED_REQUEST_BYTES, OwnRoute, Request, Route, RouteClient
from dsec.cluster.upstream import NodeLost
from dsec.cluster.view import FORGOTTEN, MOVED
from dsec.cluster.watcher import NODE_ID_DIGITS, WatchedNode
from libdsec import checks, wire
from libdsec.errors import InvalidArgument, NotFound, SandboxLost, Unsupported, again

_MAX_OWN_REQUEST_BYTES = 128 << 10
_ID_DIGITS = 32


def _each(names: str, permission: str | None) -> dict[str, str | None]:
    return dict.fromkeys(names.split(), permission)


# Each table maps an operation to the permission that it needs. With None, any token will do.
# Whatever shows what ran in a sandbox, or its output, needs "run".
ON_A_SANDBOX = _each("info stats", None) | _each("pack_diff save", "images")
ON_A_SANDBOX |= _each(
    """attach stop pause resume run open_session run_in_session interrupt spawn processes connect
    read write wait signal resize hang_up close http stat list_dir remove download upload read_file
    write_file fork verify set_network_rules screenshot read_console write_console keyboard pointer
    give_up trajectory events""",
    "run",
)
ON_A_ROLLOUT = _each("rollout_info", None) | _each(
    """attach_rollout model_calls wait_rollout next_model_call answer_model_call stop_rollout
    remove_rollout""",
    "run",
)
CREATES = _each("create restore start_rollout", "run")
ON_ANY_NODE = _each("list_images inspect_image", None) | {"fncall": "fncall", "gc_images": "admin"}
ON_ANY_NODE |= _each("pull_image upload_image upload_layer remove_image forget_prefetch", "images")


async def _refuse_drain(route: OwnRoute) -> None:
    raise InvalidArgument("in a cluster, name the node: `dsecctl cluster drain NODE`")


OWN: dict[str, tuple[Callable[[OwnRoute], Awaitable[object]], str | None]] = {
    "node_info": (fan_out.node_info, None),
    "node_load": (fan_out.node_load, None),
    "list": (fan_out.list_rows, None),
    "list_rollouts": (fan_out.list_rows, None),
    **dict.fromkeys(("pause_job", "resume_job", "stop_job"), (fan_out.change_job, "run")),
    "fetch_image": (fan_out.fetch_image, "images"),
    "drain": (_refuse_drain, "admin"),
    "list_nodes": (membership.list_nodes, "admin"),
    "drain_node": (membership.drain_node, "admin"),
    "reserve_node": (membership.reserve_node, "admin"),
    "forget_node": (membership.forget_node, "admin"),
    "create_project": (delegation.create_project, "delegate"),
    "update_project": (delegation.update_project, "delegate"),
    "remove_project": (delegation.remove_project, "delegate"),
    "list_projects": (delegation.list_projects, None),
    "issue_token": (delegation.issue_token, "delegate"),
    "revoke_token": (delegation.revoke_token, None),
    "list_tokens": (delegation.list_tokens, None),
}
PERMISSIONS = ON_A_SANDBOX | ON_A_ROLLOUT | CREATES | ON_ANY_NODE
PERMISSIONS |= {name: permission for name, (_, permission) in OWN.items()}
_MAY_ASK_FOR_NETWORK_OR_GPUS = frozenset(
    ("create", "start_rollout", "fncall", "verify", "set_network_rules")
)


def _opens_the_network(rules: object) -> bool:
    """Return whether there are network rules, other than ones that only deny."""
    if isinstance(rules, dict):
        return any(rule is not False for rule in rules.values())
    return bool(rules)


def _check_permissions(request: Request) -> None:
    operation = request.operation
    principal = request.principal
    if operation not in PERMISSIONS:
        raise Unsupported(f"this coordinator has no operation {operation[:64]!r}; upgrade it")
    if permission := PERMISSIONS[operation]:
        principal.require(permission)
    if operation in _MAY_ASK_FOR_NETWORK_OR_GPUS:
        sandboxes = [request.arguments] if operation in ON_A_SANDBOX else run_args_of(request)
        for args in sandboxes:
            if _opens_the_network(args.get("network_rules") or args.get("rules")):
                principal.require("network")
            if args.get("gpus"):
                principal.require("gpu")


def _forward_to_owner(route: Route, full_id: str, packed: bytes) -> None:
    """Send a call to the node of a sandbox or a rollout. `packed` is as for `Route.forward`.

    The id ends with its node's id. Only a VM that has been moved has a record that overrides it.
    """
    view = route.view
    moved = view.etcd.records.get(MOVED + full_id)
    if moved and not moved["has_arrived"]:
        route.end(wire.ERROR, again(f"sandbox {full_id[:12]} is moving to another node"))
        return
    node_id = moved["node"] if moved else full_id[-NODE_ID_DIGITS:]
    node = view.watcher.nodes.get(node_id)
    if not node:
        if moved or FORGOTTEN + node_id in view.etcd.records:
            raise SandboxLost(f"the node of {full_id[:12]} has left the cluster", "node_stopped")
        raise NotFound(f"there is no sandbox or rollout {full_id!r}")
    if isinstance(route, ForkRoute):
        route.start(node, packed)
    else:
        route.forward(node, packed=packed)


def _forward_by_id(route: Route, field: str) -> None:
    """Route a call by the id in one of its arguments. The nodes are asked to complete a prefix."""
    request = route.request
    given = request.arguments.get(field)
    if isinstance(given, str) and len(given) == _ID_DIGITS:
        _forward_to_owner(route, given, b"")
        return
    prefix = checks.text(field, given, 64)

    async def resolve_and_forward() -> None:
        full_id = await fan_out.resolve_prefix(route, prefix, is_rollout=field == "rollout")
        body: list[object] = [request.operation, request.id, request.arguments | {field: full_id}]
        if request.resumed:
            body.append(request.resumed)
        packed = msgpack.packb(body)
        if len(packed) > MAX_PACKED_REQUEST_BYTES:
            raise InvalidArgument("the request is too large")
        _forward_to_owner(route, full_id, packed)

    route.start_task(resolve_and_forward)


def _choose_any_node(route: Route) -> WatchedNode:
    """Choose the node for a call that is about no sandbox."""
    if route.request.operation == "fncall":
        node = _choose_for_function_call(route)
    else:
        node = _choose_by_request_id(route)
    if not node:
        raise NodeLost("no node takes such calls now")
    return node


def _choose_for_function_call(route: Route) -> WatchedNode | None:
    """Return the least busy of a few eligible nodes. A repeat may go to another node."""
    placer = route.view.placer
    requirements = requirements_of(route.request.principal.project, run_args_of(route.request))
    if eligible := placer.eligible(requirements):
        return min(random.choices(eligible, k=CHOICES), key=_calls_pending_at)
    placer.check_memory(requirements)
    if requirements.gpus and placer.eligible(Requirements(requirements.project)):
        raise Unsupported(f"gpus is {requirements.gpus}, and no node that is up has that many")
    return None


def _choose_by_request_id(route: Route) -> WatchedNode | None:
    """Choose by rendezvous hashing, so that a repeat goes where the first attempt went."""
    view = route.view
    nodes = view.placer.eligible(Requirements(route.request.principal.project))
    if not nodes:
        nodes = [node for node in view.watcher.up if node.pool is None]
    request_hash = int.from_bytes(route.request.id[:6])
    return max(nodes, key=lambda node: int(node.id, 16) ^ request_hash, default=None)


def _calls_pending_at(node: WatchedNode) -> int:
    in_flight = node.upstream.in_flight if node.upstream else 0
    return int(node.status["calls_waiting"] + in_flight)


def _answer(route: OwnRoute, handler: Callable[[OwnRoute], Awaitable[object]]) -> None:
    """Run one of the coordinator's own handlers in a task, and reply with what it returns."""

    async def answer() -> None:
        async with route.view.own_call_limits[route.request.principal.project]:
            route.end(wire.REPLY, await handler(route))

    if route.size > _MAX_OWN_REQUEST_BYTES:  # The request may be copied for each node.
        raise InvalidArgument(f"such a request may take {_MAX_OWN_REQUEST_BYTES} bytes")
    route.start_task(answer)


def begin(client: RouteClient, number: int, request: Request) -> None:
    """Check a new request, give it a route, and start that. A DSecError is the call's answer."""
    _check_permissions(request)
    operation = request.operation
    if operation == "give_up" and request.arguments.get("id") is None:
        _answer(client.add(OwnRoute(client, number, request)), fan_out.give_up)
    elif operation == "fork":
        _forward_by_id(client.add(ForkRoute(client, number, request)), "id")
    elif operation in ON_A_SANDBOX:
        _forward_by_id(client.add(Route(client, number, request)), "id")
    elif operation in CREATES:
        client.add(CreateRoute(client, number, request)).start()
    elif operation in ON_A_ROLLOUT:
        _forward_by_id(client.add(Route(client, number, request)), "rollout")
    elif operation in image_changes.OPERATIONS:
        change = image_changes.ImageChangeRoute(client, number, request, _choose_any_node)
        client.add(change).start()
    elif operation in ON_ANY_NODE:
        route = client.add(Route(client, number, request))
        route.forward(_choose_any_node(route))
    else:
        handler, _ = OWN[operation]
        _answer(client.add(OwnRoute(client, number, request)), handler)
