"""The calls of a client that only a cluster has. `docs/cluster.md` describes them."""

from collections.abc import Mapping, Sequence

from libdsec._requester import Requester
from libdsec.protocol import operations
from libdsec.results import ClusterNode, Project, Token, from_wire


class ClusterCalls:
    """The methods of `DSecClient` that manage a cluster's nodes, projects and tokens."""

    _requester: Requester

    async def list_nodes(self) -> list[ClusterNode]:
        return [
            from_wire(ClusterNode, row)
            for row in await self._requester.rows(operations.LIST_NODES, {})
        ]

    async def drain_node(self, node: str, enabled: bool = True) -> int:
        """Stop placing sandboxes on a node, and move its paused VMs. Return how many moved."""
        return await self._requester.call(operations.DRAIN_NODE, {"node": node, "enabled": enabled})

    async def reserve_node(self, node: str, project: str | None) -> None:
        """Let only a project and those below it get new sandboxes on a node. None undoes that."""
        await self._requester.call(operations.RESERVE_NODE, {"node": node, "project": project})

    async def forget_node(self, node: str) -> None:
        """Remove a node that is down for good. Its sandboxes are lost, and their keys are free."""
        await self._requester.call(operations.FORGET_NODE, {"node": node})

    async def create_project(
        self,
        name: str,
        *,
        permissions: Sequence[str] | None = None,
        quotas: Mapping[str, float] | None = None,
    ) -> Project:
        """Make a project.

        By default it has all its maker's permissions but "admin", and only its parents' quotas.
        """
        arguments = {"name": name, "permissions": permissions, "quotas": quotas}
        return await self._requester.call(operations.CREATE_PROJECT, arguments)

    async def update_project(
        self,
        name: str,
        *,
        permissions: Sequence[str] | None = None,
        quotas: Mapping[str, float | None] | None = None,
    ) -> Project:
        """Change the settings that are given. A quota of None is lifted."""
        arguments = {"name": name, "permissions": permissions, "quotas": quotas}
        return await self._requester.call(operations.UPDATE_PROJECT, arguments)

    async def remove_project(self, name: str) -> None:
        """Remove a project with its tokens. It must have no sandboxes and no subprojects."""
        await self._requester.call(operations.REMOVE_PROJECT, {"name": name})

    async def list_projects(self) -> list[Project]:
        """Return the caller's own project, and then those below it."""
        return [
            from_wire(Project, row)
            for row in await self._requester.rows(operations.LIST_PROJECTS, {})
        ]

    async def issue_token(
        self,
        project: str,
        *,
        permissions: Sequence[str] | None = None,
        ttl: float | None = None,
        note: str = "",
    ) -> Token:
        """Make a token. By default it lasts 30 days, and it never outlasts the caller's own."""
        arguments = {"project": project, "permissions": permissions, "ttl": ttl, "note": note}
        return await self._requester.call(operations.ISSUE_TOKEN, arguments)

    async def revoke_token(self, id: str) -> None:
        """Revoke a token, and also those that were made with it."""
        await self._requester.call(operations.REVOKE_TOKEN, {"token": id})

    async def list_tokens(self) -> list[Token]:
        """Return the tokens that the caller may revoke."""
        return [
            from_wire(Token, row) for row in await self._requester.rows(operations.LIST_TOKENS, {})
        ]
