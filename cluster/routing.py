"""Decides whether a request is allowed, and where it goes.

Both follow from its entry in the table of operations. An operation that has none is refused.
"""

import random
from collections.abc import Awaitable, Callable
from typing import Any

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
from libdsec.protocol import operations
from libdsec.protocol.decoding import decode
from libdsec.protocol.entry import AnyOperation, Destination, Operation, RequestT

_MAX_OWN_REQUEST_BYTES = 128 << 10
_ID_DIGITS = 32


async def _refuse_drain(route: OwnRoute) -> None:
    raise InvalidArgument("in a cluster, name the node: `dsecctl cluster drain NODE`")


Handler = Callable[[OwnRoute], Awaitable[object]]


def _decoding(
    operation: Operation[RequestT, Any], handler: Callable[[OwnRoute, RequestT], Awaitable[object]]
) -> dict[AnyOperation, Handler]:
    """Return the entry in HANDLERS for a handler that takes its operation's checked arguments."""
    return {
        operation: lambda route: handler(route, decode(operation.request, route.request.arguments))
    }


HANDLERS: dict[AnyOperation, Handler] = {
    operations.NODE_INFO: fan_out.node_info,
    operations.NODE_LOAD: fan_out.node_load,
    operations.LIST: fan_out.list_rows,
    operations.LIST_ROLLOUTS: fan_out.list_rows,
    operations.SUMMARIES: fan_out.list_rows,
    operations.JOB_CATEGORIES: fan_out.job_categories,
    operations.PAUSE_JOB: fan_out.change_job,
    operations.RESUME_JOB: fan_out.change_job,
    operations.STOP_JOB: fan_out.change_job,
    operations.FETCH_IMAGE: fan_out.fetch_image,
    operations.DRAIN: _refuse_drain,
    operations.LIST_NODES: membership.list_nodes,
    **_decoding(operations.DRAIN_NODE, membership.drain_node),
    **_decoding(operations.RESERVE_NODE, membership.reserve_node),
    **_decoding(operations.FORGET_NODE, membership.forget_node),
    **_decoding(operations.CREATE_PROJECT, delegation.create_project),
    **_decoding(operations.UPDATE_PROJECT, delegation.update_project),
    **_decoding(operations.REMOVE_PROJECT, delegation.remove_project),
    operations.LIST_PROJECTS: delegation.list_projects,
    **_decoding(operations.ISSUE_TOKEN, delegation.issue_token),
    **_decoding(operations.REVOKE_TOKEN, delegation.revoke_token),
    operations.LIST_TOKENS: delegation.list_tokens,
}
"""The handler of each operation that is not simply passed on to one node."""


def _opens_the_network(rules: object) -> bool:
    """Return whether there are network rules, other than ones that only deny."""
    if isinstance(rules, dict):
        return any(rule is not False for rule in rules.values())
    return bool(rules)


def _check_permissions(operation: AnyOperation, request: Request) -> None:
    principal = request.principal
    if operation.permission:
        principal.require(operation.permission)
    if operation.asks_for_access:
        is_on_a_sandbox = operation.route is Destination.SANDBOX
        sandboxes = [request.arguments] if is_on_a_sandbox else run_args_of(request)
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
        route.request = request._replace(arguments=request.arguments | {field: full_id})
        body: list[object] = [request.operation, request.id, route.request.arguments]
        if request.resumed:
            body.append(request.resumed)
        packed = msgpack.packb(body)
        if len(packed) > MAX_PACKED_REQUEST_BYTES:
            raise InvalidArgument("the request is too large")
        _forward_to_owner(route, full_id, packed)

    route.start_task(resolve_and_forward)


def _choose_any_node(route: Route) -> WatchedNode:
    """Choose the node for a call that is about no sandbox."""
    if route.request.operation == operations.FNCALL.name:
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
    upstreams = node.shard_upstreams or [node.upstream]
    in_flight = sum(each.in_flight for each in upstreams if each)
    return int(node.status["calls_waiting"] + in_flight)


def _answer(route: OwnRoute, handler: Handler) -> None:
    """Run one of the coordinator's own handlers in a task, and reply with what it returns."""

    async def answer() -> None:
        async with route.view.own_call_limits[route.request.principal.project]:
            route.end(wire.REPLY, await handler(route))

    if route.size > _MAX_OWN_REQUEST_BYTES:  # The request may be copied for each node.
        raise InvalidArgument(f"such a request may take {_MAX_OWN_REQUEST_BYTES} bytes")
    route.start_task(answer)


def begin(client: RouteClient, number: int, request: Request) -> None:
    """Check a new request, give it a route, and start that. A DSecError is the call's answer."""
    operation = operations.OPERATIONS.get(request.operation)
    if operation is None:
        name = request.operation[:64]
        raise Unsupported(f"this coordinator has no operation {name!r}; upgrade it")
    _check_permissions(operation, request)
    if operation is operations.GIVE_UP and request.arguments.get("id") is None:
        _answer(client.add(OwnRoute(client, number, request)), fan_out.give_up)
    elif operation is operations.FORK:
        _forward_by_id(client.add(ForkRoute(client, number, request)), "id")
    elif operation.route is Destination.SANDBOX:
        _forward_by_id(client.add(Route(client, number, request)), "id")
    elif operation.route is Destination.PLACEMENT:
        client.add(CreateRoute(client, number, request)).start()
    elif operation.route is Destination.ROLLOUT:
        _forward_by_id(client.add(Route(client, number, request)), "rollout")
    elif operation.route is Destination.CLAIMED_NODE:
        change = image_changes.ImageChangeRoute(client, number, request, _choose_any_node)
        client.add(change).start()
    elif operation.route is Destination.ANY_NODE:
        route = client.add(Route(client, number, request))
        route.forward(_choose_any_node(route))
    else:
        _answer(client.add(OwnRoute(client, number, request)), HANDLERS[operation])
