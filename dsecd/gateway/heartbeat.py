"""Shows the daemon that the gateway's event loop runs, and notices afterwards if it did not."""

import time
from collections.abc import Callable

import trio

from dsec.dsecd.gateway.liveness import BEAT_INTERVAL_S, Liveness


class Heartbeat(trio.abc.Instrument):
    """Beats between the steps of tasks, so that a long queue of them does not look like a stall.

    After a stall it calls `on_stall` with its start, before any connection has been served again.
    """

    def __init__(self, liveness: Liveness, on_stall: Callable[[float], None]) -> None:
        self._liveness = liveness
        self._on_stall = on_stall

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        liveness = self._liveness
        now = time.monotonic()
        if now - liveness.beat_at < BEAT_INTERVAL_S / 2:
            return
        cpu_s = time.process_time()
        if liveness.beat_at and liveness.shows_a_stall(now, cpu_s):
            if not liveness.has_stall_after(liveness.accounted_until):
                liveness.stall_start = liveness.beat_at
            liveness.stall_end = now
            self._on_stall(liveness.beat_at)
            liveness.stall_end = now = time.monotonic()  # It may have stalled again meanwhile.
        liveness.beat_at = now
        liveness.cpu_s_at_beat = cpu_s

    async def run(self) -> None:
        """Start beating, and wake the loop regularly so that an idle gateway beats too."""
        trio.lowlevel.add_instrument(self)
        while True:
            await trio.sleep(BEAT_INTERVAL_S)
