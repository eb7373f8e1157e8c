"""Takes memory back from idle guests while the node is short of it."""

import contextlib
from collections.abc import Callable

import trio

from dsec.isolation.vm.machine import Machine
from libdsec.errors import DSecError

_LEFT_FREE = 64 << 20
_TIMEOUT_S = 5


async def squeeze(machine: Machine, goes_on: Callable[[], bool]) -> None:
    """Inflates its balloon and lets it go again. What the host has dropped stays dropped until the
    guest next uses it, so the guest loses nothing but its cached files.
    """
    if (
        not (machine.hardware.has_balloon and machine.hardware.has_aether)
        or machine.aether.is_paused
    ):
        return
    with contextlib.suppress(DSecError):  # it has ended
        async with machine.awake() as runner:
            whole = machine.hardware.ram_bytes
            free_kib = (await machine.ask(machine.planner.drop_caches()))[1:2]
            target = min(whole, max(_LEFT_FREE, whole - (sum(free_kib) << 10) + _LEFT_FREE))
            await runner.call("balloon", {"value": target})
            give_up = trio.current_time() + _TIMEOUT_S
            while goes_on() and trio.current_time() < give_up:
                if await runner.call("query-balloon") == {"actual": target}:
                    break
                await trio.sleep(0.05)
            await runner.call("balloon", {"value": whole})
