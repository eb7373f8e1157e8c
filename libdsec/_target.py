"""Something that lasts in a sandbox: a process, a session or a connection."""

import contextlib
from dataclasses import dataclass
from typing import Any

from libdsec._inputs import Content, to_content
from libdsec._link import Link, attach_input
from libdsec._scripted_link import is_preemption
from libdsec.errors import SandboxEnded


@dataclass(frozen=True)
class Target:
    link: Link
    sandbox_id: str
    id: str

    def arguments(self, **more: object) -> dict[str, Any]:
        return {"id": self.sandbox_id, "target": self.id, **more}

    async def call(self, operation: str, **more: object) -> Any:
        return await self.link.call(operation, self.arguments(**more))

    async def write(self, data: Content) -> None:
        arguments = self.arguments()
        source = attach_input(arguments, to_content("data", data))
        await self.link.call("write", arguments, source=source)

    def outlasts(self, *exception: object) -> bool:
        """Whether it is left as it is by a block that ends so."""
        return self.link.is_scripted and any(map(is_preemption, exception))

    async def close(self) -> None:
        with contextlib.suppress(SandboxEnded):
            await self.link.shielded(self.call("close"))
