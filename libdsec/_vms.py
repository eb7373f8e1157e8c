"""The calls of a sandbox that only VMs have."""

from typing import Literal

from libdsec._exchange import ProgressHandler
from libdsec._inputs import to_bytes
from libdsec._link import Link
from libdsec.results import Snapshot, from_wire


class VmCalls:
    id: str
    _link: Link

    async def save(self, name: str, *, on_progress: ProgressHandler | None = None) -> Snapshot:
        """Stores its memory and disks, for `client.restore`. It goes on, or stays paused."""
        reply = await self._link.call(
            "save", {"id": self.id, "name": name}, on_progress=on_progress
        )
        return from_wire(Snapshot, reply)

    async def screenshot(self) -> bytes:
        """A full VM's screen, as PNG."""
        return (await self._link.collect("screenshot", {"id": self.id}))[1]

    async def type_text(self, text: str) -> None:
        """On a full VM's keyboard, which has the US layout."""
        await self._link.call("keyboard", {"id": self.id, "text": text})

    async def press_keys(self, *keys: str) -> None:
        """Together, such as "ctrl", "alt", "f2"."""
        await self._link.call("keyboard", {"id": self.id, "keys": keys})

    async def point(
        self,
        x: float,
        y: float,
        action: Literal["move", "click", "press", "release"] = "move",
        button: Literal["left", "middle", "right", "wheel-up", "wheel-down"] = "left",
    ) -> None:
        """Moves a full VM's pointer, and then acts. `x` and `y` are from 0 to 1, from top left."""
        arguments = {"id": self.id, "x": x, "y": y, "action": action, "button": button}
        await self._link.call("pointer", arguments)

    async def read_console(self) -> bytes:
        """The last MiB that its serial console has shown since it started or was resumed."""
        return (await self._link.collect("read_console", {"id": self.id}))[1]

    async def write_console(self, data: str | bytes) -> None:
        await self._link.call("write_console", {"id": self.id, "data": to_bytes("data", data)})
