"""The calls that go to every node, and whose answers are put together."""

import importlib.metadata
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import trio

from dsec.cluster.route import OwnRoute, Route
from dsec.cluster.upstream import NodeLost
from dsec.cluster.watcher import Member
from libdsec.errors import DSecError, InvalidArgument, NotFound, Unavailable
from libdsec.results import NodeInfo

T = TypeVar("T")

VERSION = importlib.metadata.version("dsec")


async def on_each(members: Iterable[Member], work: Callable[[Member], Awaitable[T]]) -> list[T]:
    """The first error is raised once all have ended."""
    results: list[T] = []
    errors: list[DSecError] = []

    async def one(member: Member) -> None:
        try:
            results.append(await work(member))
        except DSecError as error:
            errors.append(error)

    async with trio.open_nursery() as nursery:
        for member in [*members]:
            nursery.start_soon(one, member)
    if errors:
        raise errors[0]
    return results


async def call(member: Member, request: object, preface: object = None) -> tuple[Any, bytearray]:
    if not member.upstream:
        raise NodeLost(f"the node {member.record['name']} cannot be reached")
    return await member.upstream.call(request, preface)


async def _relay(route: Route, member: Member) -> tuple[Any, bytearray]:
    operation, request_id, arguments, resumed, _, holder = route.request
    request = (operation, request_id, arguments, *([[0, 0, 0]] if resumed else ()))
    return await call(member, request, (holder.project, None, False, None))


def _reachable(route: Route) -> list[Member]:
    """One that has only just gone is waited for."""
    members = route.view.watcher.members.values()
    return [x for x in members if x.upstream or (x.may_return_soon and x.abilities)]


async def _replies(route: Route, members: Iterable[Member]) -> list[Any]:
    return [reply for reply, _ in await on_each(members, lambda each: _relay(route, each))]


def _total(replies: list[dict[str, Any]]) -> dict[str, Any]:
    sums: Counter[str] = Counter()
    for reply in replies:
        sums.update(
            {name: value for name, value in reply.items() if isinstance(value, int | float)}
        )
    texts = {
        name: value for each in replies for name, value in each.items() if isinstance(value, str)
    }
    return {**(replies[0] if replies else {}), **sums, **texts}


async def rows(route: OwnRoute) -> None:
    for member in _reachable(route):
        await route.write((await _relay(route, member))[1])


async def job(route: OwnRoute) -> object:
    replies = await _replies(route, reachable := _reachable(route))
    project = route.request.holder.project
    for member in {*route.view.watcher.members.values()}.difference(reachable):
        if project in member.last_projects:
            raise Unavailable(
                f"it is done on all nodes but {member.record['name']}, which cannot be reached"
            )
    if not replies:
        raise Unavailable("no node can be reached")
    return _total(replies) if route.request.operation == "pause_job" else sum(replies)


async def load(route: OwnRoute) -> object:
    if not (replies := await _replies(route, route.view.watcher.up)):
        raise Unavailable("no node can be reached")
    return _total(replies) | {"memory_pressure": max(each["memory_pressure"] for each in replies)}


async def info(route: OwnRoute) -> object:
    """By the nodes' last reports."""
    up, project = route.view.watcher.up, route.request.holder.project
    sandboxes = round(route.view.quotas.used(project)[0])
    cleaning = sum(each.status["cleaning"] for each in up)
    is_draining = bool(up) and all(each.status["is_draining"] for each in up)
    return vars(NodeInfo("cluster", VERSION, os.getpid(), 0, sandboxes, cleaning, is_draining))


async def fetch(route: OwnRoute) -> None:
    await _replies(route, (each for each in route.view.watcher.up if each.pool is None))


async def give_up(route: OwnRoute) -> None:
    await _replies(route, route.view.watcher.up)


async def whole_id(route: Route, prefix: str, *, is_rollout: bool) -> str:
    arguments = {
        "prefix": prefix,
        "project": route.request.holder.project,
        "is_rollout": is_rollout,
    }
    answers = await on_each(_reachable(route), lambda x: call(x, ("resolve", bytes(16), arguments)))
    pairs = [pair for found, _ in answers for pair in found]
    ids = {x for x, is_live in pairs if is_live} or {x for x, _ in pairs}
    kind = "rollout" if is_rollout else "sandbox"
    if not ids:
        raise NotFound(f"there is no {kind} {prefix[:64]!r}")
    if len(ids) > 1:
        raise InvalidArgument(f"several {kind} ids start with {prefix!r}; give more of it")
    return str(ids.pop())
