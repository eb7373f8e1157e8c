"""The calls that go to every node, and whose answers the coordinator combines."""

import contextlib
import importlib.metadata
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import trio

from dsec.cluster.route import OwnRoute, Route
from dsec.cluster.upstream import NO_REQUEST_ID, NodeLost, Upstream, make_preface
from dsec.cluster.watcher import WatchedNode
from libdsec import wire
from libdsec.errors import DSecError, InvalidArgument, NotFound, Unavailable
from libdsec.results import NodeInfo

T = TypeVar("T")

VERSION = importlib.metadata.version("dsec")


async def on_each(
    nodes: Iterable[WatchedNode], work: Callable[[WatchedNode], Awaitable[T]]
) -> list[T]:
    """Run `work` for all the nodes at once, and return the results in the order they came.

    An error cancels nothing. The first one is raised once all the work has ended.
    """
    results: list[T] = []
    errors: list[DSecError] = []

    async def run(node: WatchedNode) -> None:
        try:
            results.append(await work(node))
        except DSecError as error:
            errors.append(error)

    async with trio.open_nursery() as nursery:
        for node in nodes:
            nursery.start_soon(run, node)
    if errors:
        raise errors[0]
    return results


async def _call_on(
    node: WatchedNode, upstream: Upstream | None, request: object, preface: object = None
) -> tuple[Any, bytearray]:
    if not upstream:
        raise NodeLost(f"the node {node.record['name']} cannot be reached")
    return await upstream.call(request, preface)


async def call(node: WatchedNode, request: object, preface: object = None) -> tuple[Any, bytearray]:
    """Call a node as `Upstream.call` does. Raise NodeLost if the node is down."""
    return await _call_on(node, node.upstream, request, preface)


async def call_owner(node: WatchedNode, sandbox_id: str, request: object) -> Any:
    """Call the node's shard that has a sandbox, or is to have it, and return the reply."""
    reply, _ = await _call_on(node, node.upstream_of(sandbox_id), request)
    return reply


def _copy_of_request(route: Route) -> tuple[object, object]:
    """Return a copy of the client's request, and its preface."""
    request = route.request
    body: list[object] = [request.operation, request.id, request.arguments]
    if request.resumed:
        body.append([0, 0, 0])  # It is a repeat, but the coordinator needs all the output again.
    return body, make_preface(request.principal.project)


async def _relay(route: Route, node: WatchedNode) -> tuple[Any, bytearray]:
    """Send a copy of the client's request to one node, and return the reply and the output."""
    return await call(node, *_copy_of_request(route))


async def _replies(route: Route, nodes: Iterable[WatchedNode]) -> list[Any]:
    return [reply for reply, _ in await on_each(nodes, lambda node: _relay(route, node))]


def _nodes_to_ask(route: Route) -> list[WatchedNode]:
    """Return the nodes that are up, and those that have only just gone down.

    Asking one of the latter raises NodeLost, so the client repeats its call until that node is
    back or no longer expected.
    """
    nodes = route.view.watcher.nodes.values()
    return [node for node in nodes if node.upstream or (node.may_return_soon and node.abilities)]


def _merge(replies: list[dict[str, Any]]) -> dict[str, Any]:
    """Add up the replies' numbers. A text is taken from the last reply that has one."""
    sums = defaultdict[str, float](int)
    texts = {}
    for reply in replies:
        for name, value in reply.items():
            if isinstance(value, int | float):
                sums[name] += value
            elif isinstance(value, str):
                texts[name] = value
    return {**replies[0], **sums, **texts}


async def list_rows(route: OwnRoute) -> None:
    """Answer a listing with the rows of one node after another."""
    for node in _nodes_to_ask(route):
        _, rows = await _relay(route, node)
        await route.write(rows)


async def job_categories(route: OwnRoute) -> None:
    """List the categories of jobs, and name each node whose part of them is missing."""
    down = set(route.view.watcher.nodes.values()).difference(_nodes_to_ask(route))
    await list_rows(route)
    for node in down:
        await route.write(wire.encode_row({"missing_node": node.record["name"]}))


async def change_job(route: OwnRoute) -> object:
    """Pause, resume or stop a job on every node.

    The call fails if a node that is down had sandboxes of the project when it last reported.
    """
    asked = _nodes_to_ask(route)
    replies = await _replies(route, asked)
    for node in set(route.view.watcher.nodes.values()).difference(asked):
        if route.request.principal.project in node.projects:
            raise Unavailable(
                f"it is done on all nodes but {node.record['name']}, which cannot be reached"
            )
    if not replies:
        raise Unavailable("no node can be reached")
    return _merge(replies) if route.request.operation == "pause_job" else sum(replies)


async def node_load(route: OwnRoute) -> object:
    """Return the sum of the nodes' loads, with the highest of their memory pressures."""
    replies = await _replies(route, route.view.watcher.up)
    if not replies:
        raise Unavailable("no node can be reached")
    return _merge(replies) | {"memory_pressure": max(each["memory_pressure"] for each in replies)}


async def node_info(route: OwnRoute) -> object:
    """Describe the cluster as if it were one node, from the nodes' last reports."""
    up = route.view.watcher.up
    info = NodeInfo(
        node_id="cluster",
        version=VERSION,
        pid=os.getpid(),
        cgroup_version=0,
        sandboxes=route.view.quotas.count_sandboxes(route.request.principal.project),
        cleaning=sum(node.status["cleaning"] for node in up),
        draining=bool(up) and all(node.status["is_draining"] for node in up),
    )
    return vars(info)


async def fetch_image(route: OwnRoute) -> None:
    """Have every node fetch an image, except the overflow nodes."""
    await _replies(route, [node for node in route.view.watcher.up if node.pool is None])


async def give_up(route: OwnRoute) -> None:
    """Abandon a create. Its client has no sandbox id yet, so every shard of every node is told."""

    async def tell_shards(node: WatchedNode) -> None:
        for upstream in [*node.shard_upstreams] or [node.upstream]:
            with contextlib.suppress(NodeLost):  # The others are still to be told.
                await _call_on(node, upstream, *_copy_of_request(route))

    await on_each(route.view.watcher.up, tell_shards)


async def resolve_prefix(route: Route, prefix: str, *, is_rollout: bool) -> str:
    """Return the one id that starts with the prefix. A live sandbox goes before ended ones."""
    project = route.request.principal.project
    arguments = {"prefix": prefix, "project": project, "is_rollout": is_rollout}
    request = ("resolve", NO_REQUEST_ID, arguments)
    answers = await on_each(_nodes_to_ask(route), lambda node: call(node, request))
    matches = [match for reply, _ in answers for match in reply]
    ids = {full_id for full_id, is_live in matches if is_live}
    if not ids:
        ids = {full_id for full_id, _ in matches}
    kind = "rollout" if is_rollout else "sandbox"
    if not ids:
        raise NotFound(f"there is no {kind} {prefix[:64]!r}")
    if len(ids) > 1:
        raise InvalidArgument(f"several {kind} ids start with {prefix!r}; give more of it")
    return str(ids.pop())
