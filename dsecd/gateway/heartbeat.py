"""Shows the daemon that the gateway's event loop runs, and notices afterwards if it did not."""

import time
from collections.abc import Callable

import trio

from dsec.dsecd.gateway.vitals import BEAT_INTERVAL_S, Vitals


class Heartbeat(trio.abc.Instrument):
    """Beats between the steps of tasks, so that a long queue of them does not look like a stall.

    After a stall it calls `on_stall` with its start, before any connection has been served again.
    """

    def __init__(self, vitals: Vitals, on_stall: Callable[[float], None]) -> None:
        self._vitals, self._on_stall = vitals, on_stall

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        vitals, now = self._vitals, time.monotonic()
        if now - vitals.beat_at < BEAT_INTERVAL_S / 2:
            return
        cpu_s = time.process_time()
        if vitals.beat_at and vitals.shows_a_stall(now, cpu_s):
            if not vitals.has_unaccounted_stall:
                vitals.stall_start = vitals.beat_at
            vitals.stall_end = now
            self._on_stall(vitals.beat_at)
            now = time.monotonic()
        vitals.beat_at, vitals.cpu_s_at_beat = now, cpu_s

    async def run(self) -> None:
        trio.lowlevel.add_instrument(self)
        while True:
            await trio.sleep(BEAT_INTERVAL_S)
