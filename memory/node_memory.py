"""How much memory the node has left, and reclaim when that is too little."""

import contextlib
import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import trio

from dsec.isolation.backend import Instance
from dsec.isolation.cgroup_host import UNIFIED
from dsec.isolation.cgroups import CLASSES, CgroupTree
from dsec.isolation.vm.machine import Machine
from dsec.memory import balloon
from dsec.memory.cgroup import SWAPPINESS, MemoryCgroup, read_numbers
from dsec.memory.events import Events
from libdsec.errors import InvalidArgument

_FRESH_S = 0.05
_NOTICED_WITHIN_S = 1
_THRASHING = 0.2
_SQUEEZES_AT_ONCE, _SQUEEZE_EVERY_S = 4, 60
_LEAST_WORTH_TAKING = 1 << 20


class Reading(NamedTuple):
    taken_at: float
    available: int
    """What sandboxes can still take with no swapping."""
    swap_free: int


class Candidate(NamedTuple):
    instance: Instance
    is_busy: Callable[[], bool]


class NodeMemory:
    """All sandboxes together get `capacity`, so the daemon never competes with them."""

    def __init__(self, cgroups: CgroupTree, capacity: int | None) -> None:
        self._version = cgroups.version
        self.cgroup = MemoryCgroup(cgroups.root("memory"), cgroups.version)
        self._stalls = cgroups.root(UNIFIED) / "memory.pressure"
        total = read_numbers(Path("/proc/meminfo"))["MemTotal"] << 10
        total = int(min(total, self.cgroup.limit_above()))
        self._hosts_share = min(max(total // 20, 128 << 20), 4 << 30)
        if capacity and capacity > total:
            raise InvalidArgument(f"memory_mb is more than the {total >> 20} MiB that there are")
        self.capacity = capacity or total - self._hosts_share
        self.reserve = min(max(self.capacity // 16, 16 << 20), 2 << 30)
        self.reclaimed = 0
        self.wanted_for_creates = 0
        self.short_at = -math.inf
        """When it last had under twice its reserve, on the monotonic clock."""
        self._reading = Reading(-math.inf, 0, 0)
        self._ran_out_at: deque[float] = deque(maxlen=1000)
        self._squeezed_at = weakref.WeakKeyDictionary[Machine, float]()
        self._squeezers = trio.Semaphore(_SQUEEZES_AT_ONCE)
        self._is_limited = self._is_throttle_off = False
        for folder in (self.cgroup.folder / name for name in CLASSES if self.cgroup.is_v1):
            if (folder / "memory.swappiness").read_text() == "0\n":  # sandboxes inherit it
                MemoryCgroup(folder, 1).write("swappiness", SWAPPINESS)
        # Several, since what is in use at the first may be only cached files.
        thresholds = range(self.capacity - 2 * self.reserve, self.capacity, self.reserve // 2)
        self._events = Events(self.cgroup, thresholds)
        self.close, self.nudge = self._events.close, self._events.nudge
        self._set_limits()

    def of(self, instance: Instance) -> MemoryCgroup:
        return MemoryCgroup(instance.cgroup("memory"), self._version)

    def _set_limits(self, *, can_reclaim: bool = True) -> None:
        """A limit is not set while adopted sandboxes hold more, since it would kill some."""
        reading = self.read(fresh=True)
        if not self._is_limited and self.cgroup.used() - self.cgroup.cached() < self.capacity:
            with contextlib.suppress(OSError):
                self.cgroup.write("limit_in_bytes" if self.cgroup.is_v1 else "max", self.capacity)
                self._is_limited = True
        if not self.cgroup.is_v1:
            # Only we can swap a sandbox out on v2, so past this they are slowed until we have.
            throttles = can_reclaim and reading.swap_free > self.reserve
            self.cgroup.write("high", self.capacity - self.reserve if throttles else "max")
            self._is_throttle_off = not throttles and bool(
                reading.swap_free or self.cgroup.swapped()
            )

    def read(self, *, fresh: bool = False) -> Reading:
        now = time.monotonic()
        if fresh or now > self._reading.taken_at + _FRESH_S:
            host, used = read_numbers(Path("/proc/meminfo")), self.cgroup.used()
            if used > self.capacity // 2:  # only then, since it adds up every sandbox's numbers
                used -= self.cgroup.cached()
            available = min(self.capacity - used, (host["MemAvailable"] << 10) - self._hosts_share)
            self._reading = Reading(now, max(0, available), host["SwapFree"] << 10)
            if available < 2 * self.reserve:
                self.short_at = now
        return self._reading

    def pressure(self) -> float:
        """The share of the last ten seconds in which some sandbox waited for memory."""
        with contextlib.suppress(OSError):
            return float(self._stalls.read_text().split()[1].removeprefix("avg10=")) / 100
        return 0

    def room(self) -> int:
        """For new sandboxes."""
        reading = self.read()
        # Stalls alone would not do: one sandbox can cause them at its own limit.
        if reading.taken_at < self.short_at + 2 and self.pressure() > _THRASHING:
            return 0
        return reading.available - self.reserve

    def _note_running_out(self) -> None:
        if self._events.has_run_out():
            self.short_at = now = time.monotonic()
            self._ran_out_at.append(now)

    @property
    def last_ran_out_at(self) -> float:
        return self._ran_out_at[-1] if self._ran_out_at else -math.inf

    def has_run_out(self, start: float, end: float) -> bool:
        self._note_running_out()
        return any(start <= moment <= end + _NOTICED_WITHIN_S for moment in self._ran_out_at)

    def _shortfall(self, reserves: float) -> float:
        reading = self.read(fresh=True)
        wanted = reserves * self.reserve + self.wanted_for_creates - reading.available
        return min(wanted, reading.swap_free)

    def _take_from(self, candidates: list[Candidate]) -> int:
        """It blocks. On v1 the kernel itself takes from busy sandboxes, if it has to."""
        freed, wanted = 0, self._shortfall(2.5)
        for instance, is_busy in candidates:
            if wanted < _LEAST_WORTH_TAKING:
                break
            if is_busy() and (self.cgroup.is_v1 or self._reading.available > 1.25 * self.reserve):
                continue
            with contextlib.suppress(OSError):  # it may be gone by now
                if more := self.of(instance).push_out(wanted, _while_as_it_is(is_busy)):
                    freed, wanted = freed + more, self._shortfall(2.5)
        return freed

    def _is_short(self) -> bool:
        return self.read(fresh=True).available < 2 * self.reserve + self.wanted_for_creates

    def _squeeze_soon(self, candidates: list[Candidate], nursery: trio.Nursery) -> None:
        """Balloons need no swap. They are not waited for, since a guest can take its time."""
        now = time.monotonic()
        for instance, is_busy in candidates:
            if not isinstance(instance, Machine) or is_busy():
                continue
            if now > self._squeezed_at.get(instance, -math.inf) + _SQUEEZE_EVERY_S:
                self._squeezed_at[instance] = now
                nursery.start_soon(self._squeeze, instance, is_busy)

    async def _squeeze(self, machine: Machine, is_busy: Callable[[], bool]) -> None:
        async with self._squeezers:
            with contextlib.suppress(OSError):  # it may be gone by now
                if self._is_short() and not is_busy():
                    before = self.of(machine).used()
                    await balloon.squeeze(machine, lambda: not is_busy())
                    self.reclaimed += max(0, before - self.of(machine).used())

    async def reclaim(
        self, longest_idle_first: Callable[[], Iterable[Candidate]], nursery: trio.Nursery
    ) -> None:
        while True:
            await self._events.wait(1 if self._is_throttle_off else None)
            self._note_running_out()
            if self._is_short():
                self._squeeze_soon([*longest_idle_first()], nursery)
            freed = math.inf
            while freed > _LEAST_WORTH_TAKING and self._shortfall(2) > _LEAST_WORTH_TAKING:
                freed = await trio.to_thread.run_sync(self._take_from, [*longest_idle_first()])
                self.reclaimed += int(freed)
                self._note_running_out()
            is_stuck = freed <= _LEAST_WORTH_TAKING
            self._set_limits(can_reclaim=not is_stuck or self._reading.available > self.reserve)
            await trio.sleep(0.25 if is_stuck else _FRESH_S)


def _while_as_it_is(is_busy: Callable[[], bool]) -> Callable[[], bool]:
    was_busy = is_busy()
    return lambda: was_busy or not is_busy()
