"""What a coordinator asks of a node for its own ends. `docs/protocol.md` lists these."""

import contextlib
import importlib.metadata
import os
from typing import Any, Self

from dsec.dsecd.api import repeats
from dsec.dsecd.api.registry import Arguments
from dsec.dsecd.cluster import moves
from dsec.dsecd.cluster.claims import Claim, Claims
from dsec.dsecd.cluster.revoked import HeardRevocations
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.core.usage import Headroom
from dsec.dsecd.node import Node
from dsec.lazyfs.names import canonical_name
from libdsec.errors import DSecError, Unsupported


class Services:
    def __init__(
        self, node: Node, claims: Claims, revocations: HeardRevocations, abilities: dict[str, Any]
    ) -> None:
        self._revocations = revocations
        self._node, self._claims, self._abilities = node, claims, abilities

    @classmethod
    async def start(
        cls, node: Node, config: Config, claims: Claims, revocations: HeardRevocations
    ) -> Self:
        backends = [name for name, each in node.manager.backends.items() if each.is_available()]
        gpus = 0
        with contextlib.suppress(DSecError):
            gpus = await node.host.gpus.count()
        abilities = {"backends": backends, "gpus": gpus, "labels": config.labels}
        abilities |= {"version": importlib.metadata.version("dsec"), "run": os.urandom(8)}
        abilities |= {"memory_mb": node.host.memory.budget.largest_limit_mb}
        return cls(
            node, claims, revocations, abilities | {"capacity": node.host.admission.capacity}
        )

    def _status(self, arguments: Arguments) -> object:
        node, memory = self._node, self._node.host.memory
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
        """Ids, each with whether it is still there."""
        node = self._node
        if not is_rollout:
            return [
                (each, each in node.sandboxes.by_id)
                for each in node.sandboxes.ids(prefix, project)[:2]
            ]
        plans = (each.plan for each in node.rollouts.by_id.values())
        return [(x.id, True) for x in plans if x.project == project and x.id.startswith(prefix)][:2]

    async def serve(self, name: str, request_id: bytes, arguments: Arguments) -> object:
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
                self._revocations.take(arguments["revocations"])
                return None
            case "resolve":
                return self._resolve(**arguments)
            case "digests":
                names = [*map(canonical_name, arguments["names"])]
                images = await node.host.images.layers.catalog.get_all(names, arguments["project"])
                return [each.digest for each in images]
            case "drain":
                if not node.replies.get(request := repeats.name_of("", name, request_id)):
                    node.host.admission.drain(arguments["enabled"])
                    node.replies.add(request)
                return await moves.movable(node) if arguments["enabled"] else []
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
                return arguments["id"] in node.sandboxes.by_id or bool(
                    node.trajectories.find(arguments["id"])
                )
        raise Unsupported(f"this node has no service {name!r}; upgrade it")
