"""Takes memory back from an idle guest through its virtio balloon."""

from collections.abc import Callable

import trio

from dsec.isolation.vm.runner import Runner

_LEFT_FREE_BYTES = 64 << 20
_TIMEOUT_S = 5


async def inflate_briefly(runner: Runner, free_bytes: int, is_wanted: Callable[[], bool]) -> None:
    """Inflate the balloon over most of the guest's free memory, and then deflate it."""
    whole = runner.hardware.ram_bytes
    target = min(whole, max(_LEFT_FREE_BYTES, whole - free_bytes + _LEFT_FREE_BYTES))
    await runner.call("balloon", {"value": target})
    deadline = trio.current_time() + _TIMEOUT_S
    while is_wanted() and trio.current_time() < deadline:
        if await runner.call("query-balloon") == {"actual": target}:
            break
        await trio.sleep(0.05)
    await runner.call("balloon", {"value": whole})
