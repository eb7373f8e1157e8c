"""The calls of a sandbox that only VMs have."""

from typing import Literal

from libdsec._exchange import ProgressHandler
from libdsec._inputs import to_bytes
from libdsec._requester import Requester
from libdsec.protocol import operations
from libdsec.results import Snapshot


class VmCalls:
    """The methods of `Sandbox` that save a VM and use its console, screen, keyboard and pointer."""

    id: str
    _requester: Requester

    async def save(self, name: str, *, on_progress: ProgressHandler | None = None) -> Snapshot:
        """Store the VM's memory and disks, for `client.restore`. It goes on, or stays paused."""
        arguments = {"id": self.id, "name": name}
        return await self._requester.call(operations.SAVE, arguments, on_progress=on_progress)

    async def screenshot(self) -> bytes:
        """Return a full VM's screen, as PNG."""
        return await self._requester.output(operations.SCREENSHOT, {"id": self.id})

    async def type_text(self, text: str) -> None:
        """Type text on a full VM's keyboard, which has the US layout."""
        await self._requester.call(operations.KEYBOARD, {"id": self.id, "text": text})

    async def press_keys(self, *keys: str) -> None:
        """Press keys together, such as "ctrl", "alt", "f2"."""
        await self._requester.call(operations.KEYBOARD, {"id": self.id, "keys": keys})

    async def point(
        self,
        x: float,
        y: float,
        action: Literal["move", "click", "press", "release"] = "move",
        button: Literal["left", "middle", "right", "wheel-up", "wheel-down"] = "left",
    ) -> None:
        """Move a full VM's pointer, and then act. `x` and `y` run from 0 to 1, from top left."""
        arguments = {"id": self.id, "x": x, "y": y, "action": action, "button": button}
        await self._requester.call(operations.POINTER, arguments)

    async def read_console(self) -> bytes:
        """Return the last MiB that the serial console has shown since the VM started or resumed."""
        return await self._requester.output(operations.READ_CONSOLE, {"id": self.id})

    async def write_console(self, data: str | bytes) -> None:
        await self._requester.call(
            operations.WRITE_CONSOLE, {"id": self.id, "data": to_bytes("data", data)}
        )
