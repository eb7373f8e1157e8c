"""Answers the requests that a coordinator makes for itself. `docs/protocol.md` lists them."""

import contextlib
import importlib.metadata
import os
from typing import Any, Self

from dsec.dsecd.cluster import moves
from dsec.dsecd.cluster.claims import Claim, Claims
from dsec.dsecd.cluster.revoked import HeardRevocations
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.core.usage import Headroom
from dsec.dsecd.handling import repeats
from dsec.dsecd.handling.context import Arguments
from dsec.dsecd.node import Node
from dsec.lazyfs.names import canonical_name
from libdsec.errors import DSecError, Unsupported
from libdsec.memory_limits import SANDBOX_DEFAULT_MB


class Services:
    """Reports the node's status, stores claims and revocations, finds sandboxes and moves VMs."""

    def __init__(
        self, node: Node, claims: Claims, revocations: HeardRevocations, abilities: dict[str, Any]
    ) -> None:
        self._revocations = revocations
        self._node = node
        self._claims = claims
        self._abilities = abilities

    @classmethod
    async def start(
        cls, node: Node, config: Config, claims: Claims, revocations: HeardRevocations
    ) -> Self:
        """Find out what this node can run, which each status reports, and return the services."""
        backends = [name for name, each in node.manager.backends.items() if each.is_available()]
        gpus = 0
        with contextlib.suppress(DSecError):
            gpus = await node.host.gpus.count()
        abilities = {
            "backends": backends,
            "gpus": gpus,
            "labels": config.labels,
            "version": importlib.metadata.version("dsec"),
            "run": os.urandom(8),  # By this, a coordinator notices that the daemon has restarted.
            "memory_mb": node.host.memory.budget.largest_limit_mb,
            "default_memory_mb": node.host.memory.budget.default_limit_mb(SANDBOX_DEFAULT_MB),
            "capacity": node.host.admission.capacity,
        }
        return cls(node, claims, revocations, abilities)

    def _status(self, arguments: Arguments) -> object:
        """Note the projects' headroom, and report the node's abilities and load.

        The list of warm images is left out if the coordinator's hash of it is current.
        """
        node = self._node
        memory = node.host.memory
        for project, amounts in arguments["headroom"].items():
            node.host.usage.headroom[project] = Headroom.from_wire(amounts)
        warm_hash = hash(frozenset(node.host.images.warm))
        return {
            "abilities": self._abilities,
            "is_draining": node.host.admission.draining or node.host.admission.closing,
            "memory_used": 1 - memory.read().available / memory.capacity,
            "cleaning": node.manager.cleaner.pending,
            "calls_waiting": node.functions.slots.waiting,
            "usage": node.host.usage.report(),
            "warm_hash": warm_hash,
            "warm": None if warm_hash == arguments["warm_hash"] else [*node.host.images.warm],
        }

    def _resolve(self, prefix: str, project: str, is_rollout: bool) -> list[tuple[str, bool]]:
        """Return up to two ids with that prefix, each with whether it is still there."""
        node = self._node
        if is_rollout:
            plans = [journal.plan for journal in node.rollouts.by_id.values()]
            ids = [plan.id for plan in plans if plan.project == project]
            return [(each, True) for each in ids if each.startswith(prefix)][:2]
        ids = node.sandboxes.ids(prefix, project)[:2]
        return [(each, each in node.sandboxes.by_id) for each in ids]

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
                return self._status(arguments)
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
                return self._resolve(**arguments)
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
                infos = (each.info for each in node.sandboxes.by_id.values())
                return arguments["group"] in ([x.project, x.job, x.group] for x in infos)
            case "has":
                sandbox_id = arguments["id"]
                is_here = sandbox_id in node.sandboxes.by_id
                return is_here or bool(node.trajectories.find(sandbox_id))
        raise Unsupported(f"this node has no service {name!r}; upgrade it")
