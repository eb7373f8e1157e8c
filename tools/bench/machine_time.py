"""Measures the CPU time that work costs the whole machine, with the teardown that it defers."""

import statistics
import time
from collections import defaultdict

from dsec.tools.bench.results.summary import CPU_FIGURE
from dsec.tools.bench.rounds import Sampler, busy_seconds

_POLL_S = 0.1
_MOST_BUSY_WHEN_IDLE_S = 0.025


class Meter:
    """Follows the machine's CPU time through one case, and gives that case's figures for it.

    A machine that does not become idle within `timeout_s` is busy with other work, and then there
    are no figures.
    """

    def __init__(self, timeout_s: float) -> None:
        self.was_never_idle = False
        self._timeout_s = timeout_s
        self._costs_s = defaultdict[str, list[float]](list)

    def wait_until_idle(self) -> float:
        """Wait for the first nearly idle 0.1 s, and return the time at which it began.

        If there is none, return the time of the call, and never wait again.
        """
        called = time.perf_counter()
        while not self.was_never_idle:
            moment = time.perf_counter()
            busy_s = busy_seconds()
            time.sleep(_POLL_S)
            if busy_seconds() - busy_s <= _MOST_BUSY_WHEN_IDLE_S:
                return moment
            self.was_never_idle = moment > called + self._timeout_s
        return called

    def until_idle(self, contender: str, work: Sampler, operations: int) -> Sampler:
        """Make a sampler that times `work` until the machine is idle, and notes what it cost."""

        async def sample() -> float:
            busy_s = busy_seconds()
            started = time.perf_counter()
            await work()
            elapsed = self.wait_until_idle() - started
            self._costs_s[contender].append((busy_seconds() - busy_s) / operations)
            return elapsed

        return sample

    def figures(self) -> dict[str, float]:
        """Return each contender's median cost for one operation."""
        if self.was_never_idle:
            return {}
        return {
            CPU_FIGURE.format(contender): 1e3 * statistics.median(costs)
            for contender, costs in self._costs_s.items()
        }


async def costs(samplers: dict[str, Sampler], operations: int) -> dict[str, float]:
    """Return the figures for what each contender's operation costs the machine.

    Each contender has a turn to itself, since in mixed rounds it would pay for another's teardown.
    """
    meter = Meter(timeout_s=2)
    meter.wait_until_idle()
    for contender, sampler in samplers.items():

        async def repeat(sampler: Sampler = sampler) -> float:
            return sum([await sampler() for _ in range(operations)])

        if not meter.was_never_idle:
            await meter.until_idle(contender, repeat, operations)()
    return meter.figures()
