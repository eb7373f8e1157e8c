"""What the handles on processes, sessions and connections have in common."""

import contextlib
from dataclasses import dataclass
from typing import Any

from libdsec._inputs import Content, to_content
from libdsec._replay_session import is_preemption
from libdsec._requester import Requester, attach_input
from libdsec.errors import SandboxEnded
from libdsec.protocol import operations
from libdsec.protocol.entry import Operation, ReplyT


@dataclass(frozen=True)
class Target:
    """Something that lasts in a sandbox: a process, a session or a connection."""

    requester: Requester
    sandbox_id: str
    id: str

    def arguments(self, **more: object) -> dict[str, Any]:
        return {"id": self.sandbox_id, "target": self.id, **more}

    async def call(self, operation: Operation[Any, ReplyT], **more: object) -> ReplyT:
        return await self.requester.call(operation, self.arguments(**more))

    async def write(self, data: Content) -> None:
        arguments = self.arguments()
        source = attach_input(arguments, to_content("data", data))
        await self.requester.call(operations.WRITE, arguments, source=source)

    def outlasts(self, *exception: object) -> bool:
        """Return whether a `with` block that ends with this exception leaves the target running."""
        return self.requester.is_replay_session and any(map(is_preemption, exception))

    async def close(self) -> None:
        with contextlib.suppress(SandboxEnded):
            await self.requester.transport.shielded(self.call(operations.CLOSE))
