"""Answers the requests that a coordinator makes for itself. `docs/protocol.md` lists them."""

import contextlib
import importlib.metadata
import operator
import os
from typing import Any, Self

import trio

from dsec.dsecd.cluster import moves
from dsec.dsecd.cluster.claims import Claim, Claims
from dsec.dsecd.cluster.revoked import HeardRevocations
from dsec.dsecd.common.tasks import for_each
from dsec.dsecd.handling import repeats
from dsec.dsecd.handling.context import Arguments
from dsec.dsecd.node import Node
from dsec.dsecd.shard import Report, Status
from dsec.lazyfs.names import canonical_name
from libdsec.errors import DSecError, Unsupported
from libdsec.memory_limits import SANDBOX_DEFAULT_MB

_SHARD_ANSWER_S = 1


class Services:
    """Reports the node's status, stores claims and revocations, finds sandboxes and moves VMs."""

    def __init__(
        self, node: Node, claims: Claims, revocations: HeardRevocations, abilities: dict[str, Any]
    ) -> None:
        self._revocations = revocations
        self._node = node
        self._claims = claims
        self._abilities = abilities
        self._run = os.urandom(8)
        self._statuses: dict[int, Status] = {}
        """The last status of each shard."""

    @classmethod
    async def start(cls, node: Node, claims: Claims, revocations: HeardRevocations) -> Self:
        """Find out what this node can run, which each status reports, and return the services."""
        backends = [name for name, each in node.manager.backends.items() if each.is_available()]
        gpus = 0
        with contextlib.suppress(DSecError):
            gpus = await node.host.gpus.count()
        abilities = {
            "backends": backends,
            "gpus": gpus,
            "labels": node.host.labels,
            "version": importlib.metadata.version("dsec"),
            "shards": node.host.role.shard_count,
            "memory_mb": node.host.memory.budget.largest_limit_mb,
            "default_memory_mb": node.host.memory.budget.default_limit_mb(SANDBOX_DEFAULT_MB),
            "capacity": node.host.admission.capacity,
        }
        return cls(node, claims, revocations, abilities)

    async def _ask_shards(self, headroom: dict[str, list[float] | None]) -> list[Status]:
        """Return the shards' statuses. For one that is being replaced, its last one stands."""

        async def ask(number: int) -> None:
            with trio.move_on_after(_SHARD_ANSWER_S), contextlib.suppress(DSecError):
                self._statuses[number] = await self._node.shards[number].status(headroom)

        count = len(self._node.shards)
        await for_each(range(count), ask, count)
        return [status for _, status in sorted(self._statuses.items())]

    async def _status(self, arguments: Arguments) -> object:
        """Note the projects' headroom, and report the node's abilities and load.

        The list of warm images is left out if the coordinator's hash of it is current.
        """
        host = self._node.host
        if not (host.role.is_alone or arguments.get("knows_shards")):
            raise Unsupported("this node has several shards; upgrade the coordinator")
        statuses = await self._ask_shards(arguments["headroom"])
        report = Report.total(each.report for each in statuses)
        usage: dict[str, list[float]] = {}
        for status in statuses:
            for project, amounts in status.usage.items():
                earlier = usage.get(project, [0] * len(amounts))
                usage[project] = [*map(operator.add, earlier, amounts)]
        warm = frozenset(host.images.warm).union(*(each.warm for each in statuses))
        return {
            # By "run", a coordinator notices that the counts of creates have begun anew.
            "abilities": self._abilities | {"run": self._run + repr(report.pids).encode()},
            "is_draining": host.admission.draining or host.admission.closing,
            "memory_used": 1 - host.memory.read().available / host.memory.capacity,
            "cleaning": report.cleaning,
            "calls_waiting": report.calls_waiting,
            "usage": usage,
            "warm_hash": hash(warm),
            "warm": None if hash(warm) == arguments["warm_hash"] else [*warm],
        }

    async def _drain(self, request_id: bytes, enabled: bool) -> list[str]:
        """Turn draining on or off, unless this is a repeat. Return the VMs that are to move."""
        node = self._node
        request = repeats.name_of("", "drain", request_id)
        if not node.replies.get(request):
            node.host.admission.drain(enabled)
            node.replies.add(request)
        return await moves.movable(node) if enabled else []

    async def serve(self, name: str, request_id: bytes, arguments: Arguments) -> object:
        """Do the request with that name, and return its reply."""
        node = self._node
        match name:
            case "status":
                return await self._status(arguments)
            case "claim":
                return self._claims.put([Claim.from_wire(each) for each in arguments["claims"]])
            case "look":
                return self._claims.look_up(arguments["digests"])
            case "list_claims":
                return self._claims.list_recent(arguments["after"], arguments["within_s"])
            case "revoke":
                self._revocations.add(arguments["revocations"])
                return None
            case "resolve":
                return await node.matches(**arguments)
            case "digests":
                names = [canonical_name(each) for each in arguments["names"]]
                images = await node.host.images.layers.catalog.get_all(names, arguments["project"])
                return [each.digest for each in images]
            case "drain":
                return await self._drain(request_id, arguments["enabled"])
            case "move_out":
                return await moves.move_out(node, request_id, arguments["id"])
            case "move_in":
                await moves.move_in(node, request_id, arguments)
                return None
            case "move_done":
                await moves.forget(node, arguments["id"])
                return None
            case "has_group":
                group = arguments["group"]
                return any(await node.on_each_shard(lambda shard: shard.has_group(*group)))
            case "has":
                sandbox_id = arguments["id"]
                is_here = sandbox_id in node.sandboxes.by_id
                return is_here or bool(node.trajectories.find(sandbox_id))
        raise Unsupported(f"this node has no service {name!r}; upgrade it")
