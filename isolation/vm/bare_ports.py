"""Connects to the ports of a full VM that has no aether."""

from collections.abc import Awaitable, Callable

import trio

from dsec.dsecd._native import lib
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Aether, Defer, Op
from dsec.isolation.vm.channel import GuestChannel
from dsec.isolation.vm.guest_aether import AetherHost, GuestAether
from libdsec.errors import DSecError, Unsupported


class BarePorts(GuestAether):
    """Stands in for the aether of a full VM that has none, and refuses all but connections.

    QEMU forwards a port of the jail's loopback to the guest, and the jail's aether connects to it.
    """

    def __init__(
        self,
        channel: GuestChannel,
        host: AetherHost,
        jail: Aether,
        forward: Callable[[int], Awaitable[None]],
    ) -> None:
        super().__init__(channel, host, is_adopted=True)
        self._jail = jail
        self._forward = forward

    def send(self, frame: bytes, *rest: object) -> None:
        self._host.note_use()

    async def start(self, op_id: bytes, frame: bytes, defer: Defer | None = None) -> Op:
        self.check()
        kind, payload = frames.split(frame)
        if kind == lib.FRAME_CONNECT:
            await self._forward(frames.parse_number(payload))
        elif kind != lib.FRAME_JOIN:
            raise Unsupported(
                "this VM has no aether; it has only its screen, keys, console and ports"
            )
        return await self._jail.start(op_id, frame, defer)

    def close(self, error: Callable[[], DSecError]) -> None:
        super().close(error)
        self._jail.close(error)

    async def watch(self) -> None:
        await trio.sleep_forever()
