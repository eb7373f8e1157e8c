"""Each operation's permission, and where it goes. One that is not here is refused."""

import random
from collections.abc import Awaitable, Callable
from typing import Any

import msgpack

from dsec.cluster import delegation, fan_out, image_changes, membership
from dsec.cluster.creating import Creating, Forking, needs_of, parts_of
from dsec.cluster.placement import Needs
from dsec.cluster.route import OwnRoute, Request, Route, RouteClient
from dsec.cluster.upstream import NodeLost
from dsec.cluster.view import FORGOTTEN, MOVED
from dsec.cluster.watcher import Member
from libdsec import checks, wire
from libdsec.errors import InvalidArgument, NotFound, SandboxLost, Unsupported, again

_MOST_OWN_BYTES = 128 << 10
_ID_DIGITS, _NODE_DIGITS = 32, 12


def _each(names: str, permission: str | None) -> dict[str, str | None]:
    return dict.fromkeys(names.split(), permission)


# With None, any token will do. Whatever shows what ran in a sandbox, or its output, needs "run".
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


async def _drain(route: OwnRoute) -> None:
    raise InvalidArgument("in a cluster, name the node: `dsecctl cluster drain NODE`")


OWN: dict[str, tuple[Callable[[OwnRoute], Awaitable[object]], str | None]] = {
    "node_info": (fan_out.info, None),
    "node_load": (fan_out.load, None),
    "list": (fan_out.rows, None),
    "list_rollouts": (fan_out.rows, None),
    **dict.fromkeys(("pause_job", "resume_job", "stop_job"), (fan_out.job, "run")),
    "fetch_image": (fan_out.fetch, "images"),
    "drain": (_drain, "admin"),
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
_WITH_MORE = frozenset(("create", "start_rollout", "fncall", "verify", "set_network_rules"))


def _check(request: Request) -> None:
    operation, arguments, holder = request.operation, request.arguments, request.holder
    if operation not in PERMISSIONS:
        raise Unsupported(f"this coordinator has no operation {operation[:64]!r}; upgrade it")
    if permission := PERMISSIONS[operation]:
        holder.need(permission)
    if operation in _WITH_MORE:
        for part in [arguments] if operation in ON_A_SANDBOX else parts_of(request):
            rules: Any = part.get("network_rules") or part.get("rules")
            if rules and not (
                isinstance(rules, dict) and {*map(repr, rules.values())} == {"False"}
            ):
                holder.need("network")
            if part.get("gpus"):
                holder.need("gpu")


def _to_its_node(route: Route, whole: str, packed: bytes) -> None:
    view = route.view
    moved = view.etcd.records.get(MOVED + whole)
    if moved and not moved["has_arrived"]:
        route.end(wire.ERROR, again(f"sandbox {whole[:12]} is moving to another node"))
    elif member := view.watcher.members.get(moved["node"] if moved else whole[-_NODE_DIGITS:]):
        route.go_to(member, packed) if isinstance(route, Forking) else route.forward(
            member, None, packed
        )
    elif moved or FORGOTTEN + whole[-_NODE_DIGITS:] in view.etcd.records:
        raise SandboxLost(f"the node of {whole[:12]} has left the cluster", "node_stopped")
    else:
        raise NotFound(f"there is no sandbox or rollout {whole!r}")


def _by_id(route: Route, field: str) -> None:
    request = route.request
    given = request.arguments.get(field)
    if isinstance(given, str) and len(given) == _ID_DIGITS:
        return _to_its_node(route, given, b"")

    async def by_prefix() -> None:
        whole = await fan_out.whole_id(route, prefix, is_rollout=field == "rollout")
        again_from = [request.resumed] if request.resumed else []
        body = (request.operation, request.id, request.arguments | {field: whole}, *again_from)
        if len(packed := msgpack.packb(body)) > wire.MAX_FRAME_BYTES - 16:
            raise InvalidArgument("the request is too large")
        _to_its_node(route, whole, packed)

    prefix = checks.text(field, given, 64)
    return route.go_on_with(by_prefix)


def _any_node(route: Route) -> Member:
    """A function call goes anywhere. Any other repeat goes where its first try went, if it can."""
    request, view = route.request, route.view
    if request.operation == "fncall":
        able = view.placer.able(needs := needs_of(request.holder.project, parts_of(request)))
        if not able:
            view.placer.check_memory(needs)
        if not able and needs.gpus and view.placer.able(Needs(needs.project)):
            raise Unsupported(f"gpus is {needs.gpus}, and no node that is up has that many")
        chosen = min(random.choices(able, k=3), key=_calls_at) if able else None
    else:
        able = view.placer.able(Needs(request.holder.project))
        able = able or [each for each in view.watcher.up if each.pool is None]
        chosen = max(
            able, key=lambda x: int(x.id, 16) ^ int.from_bytes(request.id[:6]), default=None
        )
    if not chosen:
        raise NodeLost("no node takes such calls now")
    return chosen


def _calls_at(member: Member) -> int:
    return int(
        member.status["calls_waiting"] + (member.upstream.in_flight if member.upstream else 0)
    )


def _answer(route: OwnRoute, handler: Callable[[OwnRoute], Awaitable[object]]) -> None:
    async def answer() -> None:
        async with route.view.own_calls[route.request.holder.project]:
            route.end(wire.REPLY, await handler(route))

    if route.size > _MOST_OWN_BYTES:  # it may be copied for each node
        raise InvalidArgument(f"such a request may take {_MOST_OWN_BYTES} bytes")
    route.go_on_with(answer)


def begin(client: RouteClient, number: int, request: Request) -> None:
    """It raises DSecErrors."""
    _check(request)
    operation = request.operation
    if operation == "give_up" and request.arguments.get("id") is None:
        _answer(client.add(OwnRoute(client, number, request)), fan_out.give_up)
    elif operation in ON_A_SANDBOX:
        _by_id(
            client.add((Forking if operation == "fork" else Route)(client, number, request)), "id"
        )
    elif operation in CREATES:
        client.add(Creating(client, number, request)).start()
    elif operation in ON_A_ROLLOUT:
        _by_id(client.add(Route(client, number, request)), "rollout")
    elif operation in image_changes.OPERATIONS:
        client.add(image_changes.ImageChange(client, number, request, _any_node)).start()
    elif operation in ON_ANY_NODE:
        route = client.add(Route(client, number, request))
        route.forward(_any_node(route))
    else:
        _answer(client.add(OwnRoute(client, number, request)), OWN[operation][0])
