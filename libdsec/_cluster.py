"""The calls of a client that only a cluster has. `docs/cluster.md` describes them."""

from collections.abc import Mapping, Sequence

from libdsec._link import Link
from libdsec.results import ClusterNode, Project, Token, from_wire


class ClusterCalls:
    _link: Link

    async def list_nodes(self) -> list[ClusterNode]:
        return [from_wire(ClusterNode, row) for row in await self._link.rows("list_nodes", {})]

    async def drain_node(self, node: str, enabled: bool = True) -> int:
        """It gets no new sandboxes, and its paused VMs move to other nodes. Gives how many did."""
        return int(await self._link.call("drain_node", {"node": node, "enabled": enabled}))

    async def reserve_node(self, node: str, project: str | None) -> None:
        """Only that project and those below it get new sandboxes there. None undoes that."""
        await self._link.call("reserve_node", {"node": node, "project": project})

    async def forget_node(self, node: str) -> None:
        """For one that is down for good. Its sandboxes are lost, and their keys are free."""
        await self._link.call("forget_node", {"node": node})

    async def create_project(
        self,
        name: str,
        *,
        permissions: Sequence[str] | None = None,
        quotas: Mapping[str, float] | None = None,
    ) -> Project:
        """By default it has its maker's permissions but "admin", and only its parents' quotas."""
        arguments = {"name": name, "permissions": permissions, "quotas": quotas}
        return from_wire(Project, await self._link.call("create_project", arguments))

    async def update_project(
        self,
        name: str,
        *,
        permissions: Sequence[str] | None = None,
        quotas: Mapping[str, float | None] | None = None,
    ) -> Project:
        """It changes what is given. A quota of None is lifted."""
        arguments = {"name": name, "permissions": permissions, "quotas": quotas}
        return from_wire(Project, await self._link.call("update_project", arguments))

    async def remove_project(self, name: str) -> None:
        """With its tokens. It must have no sandboxes and no subprojects."""
        await self._link.call("remove_project", {"name": name})

    async def list_projects(self) -> list[Project]:
        """The caller's own, and then those below it."""
        return [from_wire(Project, row) for row in await self._link.rows("list_projects", {})]

    async def issue_token(
        self,
        project: str,
        *,
        permissions: Sequence[str] | None = None,
        ttl: float | None = None,
        note: str = "",
    ) -> Token:
        """By default it lasts 30 days. It never outlasts the caller's own."""
        arguments = {"project": project, "permissions": permissions, "ttl": ttl, "note": note}
        return from_wire(Token, await self._link.call("issue_token", arguments))

    async def revoke_token(self, id: str) -> None:
        """Also those that were made with it."""
        await self._link.call("revoke_token", {"token": id})

    async def list_tokens(self) -> list[Token]:
        """Those that the caller may revoke."""
        return [from_wire(Token, row) for row in await self._link.rows("list_tokens", {})]
