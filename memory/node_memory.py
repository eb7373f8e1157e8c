"""Tracks how much memory the node has left, and takes some back when that is too little."""

import contextlib
import math
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.board import Board, Figure
from dsec.isolation.backend import Instance
from dsec.isolation.cgroup_host import UNIFIED
from dsec.isolation.cgroups import CLASSES, CgroupTree
from dsec.memory.budget import Budget, Reading
from dsec.memory.cgroup import SWAPPINESS, MemoryCgroup, read_numbers
from dsec.memory.events import PressureEvents
from dsec.memory.kernel_cost import KernelCost
from dsec.memory.kills import KillCounter
from dsec.memory.tenants import Occupant, Tenant, Tenants
from libdsec.errors import Unavailable

_FRESH_S = 0.05
_LONGEST_SHORTAGE_S, _MAX_SHORTAGES_KEPT = 10, 1024
_THRASHING = 0.2
_SQUEEZES_AT_ONCE, _SQUEEZE_EVERY_S = 4, 60
_LEAST_WORTH_TAKING = 1 << 20
_SANDBOXES_IN_A_STEP = 64
"""The node's limit follows the number of sandboxes in steps, so that few creates change it."""


@dataclass(slots=True)
class Shortage:
    """An interval, on the monotonic clock, in which the node had under twice its reserve."""

    start: float
    end: float
    missing: int
    """The most that it lacked, counting what it had pushed out to swap."""


class Candidate(NamedTuple):
    """A sandbox that memory may be taken from."""

    instance: Instance
    is_busy: Callable[[], bool]


@contextlib.contextmanager
def _counted(counts: Counter[int], key: int) -> Iterator[None]:
    counts[key] += 1
    try:
        yield
    finally:
        counts[key] -= 1
        if not counts[key]:
            del counts[key]


class NodeMemory:
    """The memory that all sandboxes share, under one limit so that the daemon never competes.

    Admission asks it what is left, and `Lender` shares that out when it is little. Each of the
    daemon's processes has one. It knows that process's tenants, and reads the rest off the board.
    """

    def __init__(self, cgroups: CgroupTree, capacity: int | None, board: Board) -> None:
        self.board = board
        self._largest_limits = board[Figure.LARGEST_LIMIT]
        self._largest_needs = board[Figure.LARGEST_NEED]
        self._kernel_limit = board[Figure.KERNEL_LIMIT]
        """The limit on the node's cgroup, which is 0 until the supervisor has first set it."""
        self._uncharged = board[Figure.UNCHARGED_BYTES]
        self._kernel_cost = KernelCost.on_this_host()
        self._version = cgroups.version
        self.cgroup = MemoryCgroup(cgroups.root("memory"), cgroups.version)
        self._stalls = cgroups.root(UNIFIED) / "memory.pressure"
        total = read_numbers("/proc/meminfo")["MemTotal"] << 10
        self._enclosing = self.cgroup.ancestors_limited_below(total)
        self.budget = Budget.of(min([total, *(x.limit() for x in self._enclosing)]), capacity)
        self._free_beside = total - self.budget.ceiling - self.budget.hosts_share
        """The host's memory beyond an enclosing cgroup. The kernel's cost comes out of it first."""
        self.capacity, self.reserve = self.budget.capacity, self.budget.reserve
        self.tenants = Tenants()
        self.reclaimed = 0
        self._wanted_for_creates = 0
        self.shortages: deque[Shortage] = deque(maxlen=_MAX_SHORTAGES_KEPT)
        self._reading = Reading()
        self._free_outside = 0
        """What the host could still give at the last reading."""
        self._waiting_limits = Counter[int]()
        self._has_a_tenant = trio.Event()
        self._squeezed_at = weakref.WeakKeyDictionary[Instance, float]()
        self._squeezers = trio.Semaphore(_SQUEEZES_AT_ONCE)
        self._is_throttle_off = False
        for directory in (self.cgroup.directory / name for name in CLASSES if self.cgroup.is_v1):
            if (directory / "memory.swappiness").read_text() == "0\n":  # sandboxes inherit it
                MemoryCgroup(directory, 1).write("swappiness", SWAPPINESS)
        # Several, since what is in use at the first may be only cached files.
        thresholds = range(self.capacity - 2 * self.reserve, self.capacity, self.reserve // 2)
        self._events = PressureEvents(self.cgroup, thresholds)
        self.nudge = self._events.nudge
        self.kill_counter = KillCounter(self.cgroup)
        board.listen(self._reclaim_for_others)

    def close(self) -> None:
        self._events.close()
        self.kill_counter.close()

    def of(self, instance: Instance) -> MemoryCgroup:
        return MemoryCgroup(instance.cgroup("memory"), self._version)

    @contextlib.contextmanager
    def expecting(self, limit: int) -> Iterator[None]:
        """Keep headroom for the limit of a create that is under way."""
        try:
            with _counted(self.tenants.expected, limit):
                if limit > self._reading.largest_need + self.reserve:
                    reading = self.read()
                    self._set_reading(reading.taken_at, reading.used, reading.swap_free)
                yield
        except BaseException:
            self._note_limit(0)
            raise

    @contextlib.contextmanager
    def reclaiming_for(self, limit: int) -> Iterator[None]:
        """Have `reclaim_for_creates` make headroom for the limit of a create that waits."""
        try:
            with _counted(self._waiting_limits, limit):
                yield
        finally:
            self._wanted_by_waiting_creates()

    def reclaim_for_creates(self, wanted: int | None = None) -> None:
        """Have all shards push memory out for the creates that wait here.

        `wanted` is how many bytes those that queue for a slot need from now on.
        """
        if wanted is not None:
            self._wanted_for_creates = wanted
        if self._wanted_by_waiting_creates():
            self.nudge()
            self.board.wake_others()

    def _reclaim_for_others(self) -> None:
        if self.board[Figure.WANTED_BYTES].largest():
            self.nudge()

    def add_tenant(
        self,
        occupant: Occupant,
        limit: int,
        *,
        set_held: Callable[[bool], None],
        is_busy: Callable[[], bool],
        is_paused: Callable[[], bool] = lambda: False,
    ) -> None:
        """Count an occupant's limit, from before it runs a program until `remove_tenant`."""
        tenant = Tenant(
            occupant, self._version, limit, is_busy=is_busy, is_paused=is_paused, set_held=set_held
        )
        # A new one has lost nothing yet. Adopted ones come before the counter is first read.
        tenant.kills_seen = self.kill_counter.last_read
        self.tenants.add(tenant)
        self._has_a_tenant.set()
        self._note_limit(limit)

    def change_limit(self, occupant: Occupant, limit: int) -> None:
        tenant = self.tenants.by_occupant[occupant]
        if limit != tenant.limit:
            self.tenants.remove(tenant)
            tenant.limit = limit
            self.tenants.add(tenant)
            self._note_limit(limit)

    def remove_tenant(self, occupant: Occupant) -> None:
        tenant = self.tenants.by_occupant[occupant]
        tenant.release()
        self.tenants.remove(tenant)
        self._note_limit(0)

    async def wait_for_a_tenant(self) -> None:
        if not self.tenants.by_occupant:
            self._has_a_tenant = trio.Event()
            await self._has_a_tenant.wait()

    def _note_limit(self, new_limit: int) -> None:
        """Put the tenants' largest limit on the board, and raise the node's limit if need be."""
        largest = self._largest_limits.own = self.tenants.largest_limit()
        self._largest_needs.own = min(largest, max(self._largest_needs.own, new_limit))
        wanted = self.budget.kernel_limit(largest, int(self._uncharged.of_node))
        must_rise = new_limit and wanted > self._kernel_limit.of_node
        has_cost_changed = self._uncharged_bytes() != self._uncharged.of_node
        if self._kernel_limit.of_node and (must_rise or has_cost_changed):
            self.set_kernel_limits()

    def _uncharged_bytes(self) -> int:
        """Return how much of the node's memory the kernel now takes for its sandboxes."""
        count = int(self.board[Figure.SANDBOXES].total())
        count -= count % _SANDBOXES_IN_A_STEP
        peak = self.board[Figure.PEAK_SANDBOXES]
        peak.of_node = max(peak.of_node, count)
        return max(0, self._kernel_cost.of(count, int(peak.of_node)) - max(0, self._free_beside))

    def _largest_limit(self) -> int:
        """Return the largest limit on the whole node, those of creates under way included."""
        self._largest_limits.own = self.tenants.largest_limit()
        return int(self._largest_limits.largest())

    def set_kernel_limits(self) -> None:
        """Fit the limits on the node's cgroup to its tenants. Adopt an earlier daemon's first."""
        with self.board:
            uncharged = self._uncharged.of_node = self._uncharged_bytes()
            wanted = self.budget.kernel_limit(self._largest_limit(), uncharged)
            with contextlib.suppress(OSError):  # then it is tried again at the next reading
                if wanted != self._kernel_limit.of_node and self._can_set_limit(wanted):
                    self.cgroup.set_limit(wanted)
                    self._kernel_limit.of_node = wanted
            if not self.cgroup.is_v1:
                with contextlib.suppress(OSError):
                    self._set_throttle(int(self._kernel_limit.of_node) or wanted)

    def _set_throttle(self, kernel_limit: int) -> None:
        """On v2, slow sandboxes down near the limit, since only the daemon can swap them out."""
        swap_free = self._reading.swap_free
        can_reclaim = self.board[Figure.CANNOT_RECLAIM].total() < self.board.role.shard_count
        throttles = can_reclaim and swap_free > self.reserve
        high = kernel_limit - self.reserve if throttles else math.inf
        if high != self.board[Figure.KERNEL_THROTTLE].of_node:
            self.cgroup.write("high", int(high) if throttles else "max")
            self.board[Figure.KERNEL_THROTTLE].of_node = high
        self._is_throttle_off = not throttles and bool(swap_free or self.cgroup.swapped())

    def _can_set_limit(self, limit: int) -> bool:
        """Say whether it is safe. A limit below what sandboxes hold would kill some, or block."""
        if not self._kernel_limit.of_node:
            return self.cgroup.footprint() < limit
        return limit > self._kernel_limit.of_node or self.cgroup.used() + self.reserve < limit

    def _read_free_outside(self, host_available: int) -> int:
        free = host_available - self.budget.hosts_share
        for cgroup in self._enclosing:
            limit, used = cgroup.limit(), cgroup.used()
            if limit - used < free:
                free = min(free, limit - used + cgroup.cached())
        return free

    def _swap_free(self, of_host: int) -> int:
        """Return the swap that sandboxes can use. An enclosing cgroup may allow less, or none."""
        return of_host and min([of_host, *(each.swap_left() for each in self._enclosing)])

    def read(self, *, fresh: bool = False) -> Reading:
        """Return what is used and what is left. Any thread may call it."""
        now = time.monotonic()
        if fresh or now > self._reading.taken_at + _FRESH_S:
            # If the daemon is out of descriptors, the last reading stands.
            with contextlib.suppress(OSError):
                self._take_reading(now)
        return self._reading

    def _take_reading(self, now: float) -> None:
        host, used = read_numbers("/proc/meminfo"), self.cgroup.used()
        if used > self.capacity // 4:  # only then, since it adds up every sandbox's numbers
            used -= self.cgroup.cached()
        self._free_outside = self._read_free_outside(host["MemAvailable"] << 10)
        self._set_reading(now, used, self._swap_free(host["SwapFree"] << 10))

    def _set_reading(self, now: float, used: int, swap_free: int) -> None:
        """Work out what is left, from the kernel's figures and the present tenants' limits."""
        last_reading_at = self._reading.taken_at
        self._largest_needs.own = self.tenants.largest_need(negligible=self.reserve)
        self._reading = self.budget.reading(
            now=now,
            used=used,
            free_outside=self._free_outside,
            swap_free=swap_free,
            largest_limit=self._largest_limit(),
            largest_need=int(self._largest_needs.largest()),
            uncharged=int(self._uncharged.of_node),
        )
        if (missing := 2 * self.reserve - self._reading.unclaimed) > 0:
            self._note_shortage(last_reading_at, now, missing + self.cgroup.swapped())

    def deliverable_limit_mb(self) -> int:
        """Return the largest limit that a sandbox can reach, beside the host's other programs."""
        self.read()
        # The sandboxes' cached files are part of what is free outside, and must not count twice.
        return self.budget.deliverable_limit_mb(self.cgroup.footprint() + self._free_outside)

    def headroom_wanted_by(self, limit: int) -> int:
        """Return how much less would be left for creates if a new sandbox had that limit."""
        # A limit that would take much more headroom is not judged by a reading that may be stale.
        reading = self.read(fresh=limit > self._reading.largest_need + self.reserve)
        if limit <= reading.largest_need:
            return 0
        with_it = self.budget.reading(
            now=reading.taken_at,
            used=reading.used,
            free_outside=self._free_outside,
            swap_free=reading.swap_free,
            largest_limit=max(limit, self._largest_limit()),
            largest_need=limit,
            uncharged=int(self._uncharged.of_node),
        )
        return max(0, reading.unclaimed - with_it.unclaimed)

    def _note_shortage(self, last_reading_at: float, now: float, missing: int) -> None:
        latest = self.shortages[-1] if self.shortages else None
        if latest and latest.end >= last_reading_at and now < latest.start + _LONGEST_SHORTAGE_S:
            latest.end, latest.missing = now, max(latest.missing, missing)
        else:
            self.shortages.append(Shortage(max(last_reading_at, now - 1), now, missing))

    @property
    def short_at(self) -> float:
        """When it last had under twice its reserve, on the monotonic clock."""
        return self.shortages[-1].end if self.shortages else -math.inf

    def pressure(self) -> float:
        """Return the share of the last ten seconds in which some sandbox waited for memory."""
        with contextlib.suppress(OSError):
            return float(self._stalls.read_text().split()[1].removeprefix("avg10=")) / 100
        return 0

    def free_for_creates(self) -> int:
        """Return the bytes that new sandboxes may take."""
        reading = self.read()
        # Stalls alone would not do: one sandbox can cause them at its own limit.
        if reading.taken_at < self.short_at + 2 and self.pressure() > _THRASHING:
            return 0
        return reading.available - self.reserve

    def _wanted_by_waiting_creates(self) -> int:
        """Put what this shard's waiting creates lack on the board, and return the node's most."""
        wanted = self.board[Figure.WANTED_BYTES]
        largest_limit = max([0, *self._waiting_limits])
        wanted.own = self._wanted_for_creates + self.headroom_wanted_by(largest_limit)
        return int(wanted.largest())

    def _shortfall(self, reserves: float) -> float:
        reading = self.read(fresh=True)
        wanted = reserves * self.reserve + self._wanted_by_waiting_creates() - reading.unclaimed
        return min(wanted, reading.swap_free)

    def _take_from(self, candidates: list[Candidate]) -> int:
        """Push memory out, and return how much. This blocks.

        Busy sandboxes are left alone until little more than the reserve is left. All shards do this
        at once, so each asks a sandbox for only its own share of what is missing.
        """
        freed, wanted = 0, self._shortfall(2.5)
        for instance, is_busy in candidates:
            if wanted < _LEAST_WORTH_TAKING:
                break
            # More may be wanted meanwhile. The next one gives only once this one has no more.
            has_more = True
            while has_more and wanted >= _LEAST_WORTH_TAKING:
                if is_busy() and self._reading.available > 1.25 * self.reserve:
                    break
                share = max(wanted / self.board.role.shard_count, _LEAST_WORTH_TAKING)
                given = 0
                with contextlib.suppress(OSError):  # it may be gone by now
                    given = self.of(instance).push_out(share, _while_as_it_is(is_busy))
                if given:
                    freed, wanted = freed + given, self._shortfall(2.5)
                has_more = given >= share / 2
        return freed

    def _is_short(self) -> bool:
        available = self.read(fresh=True).available
        return available < 2 * self.reserve + self._wanted_by_waiting_creates()

    def _squeeze_soon(self, candidates: list[Candidate], nursery: trio.Nursery) -> None:
        """Start the idle guests' balloons, which need no swap. A guest can take its time."""
        now = time.monotonic()
        for instance, is_busy in candidates:
            if not instance.has_balloon or is_busy():
                continue
            if now > self._squeezed_at.get(instance, -math.inf) + _SQUEEZE_EVERY_S:
                self._squeezed_at[instance] = now
                nursery.start_soon(self._squeeze, instance, is_busy)

    async def _squeeze(self, instance: Instance, is_busy: Callable[[], bool]) -> None:
        async with self._squeezers:
            with contextlib.suppress(OSError):  # it may be gone by now
                if self._is_short() and not is_busy():
                    before = self.of(instance).used()
                    await instance.squeeze(lambda: not is_busy())
                    self.reclaimed += max(0, before - self.of(instance).used())

    async def reclaim(
        self, longest_idle_first: Callable[[], Iterable[Candidate]], nursery: trio.Nursery
    ) -> None:
        """Take memory from idle sandboxes whenever the node is short. This never returns."""
        while True:
            await self._events.wait(1 if self._is_throttle_off else None)
            if self._is_short():
                self._squeeze_soon([*longest_idle_first()], nursery)
            freed = math.inf
            while freed > _LEAST_WORTH_TAKING and self._shortfall(2) > _LEAST_WORTH_TAKING:
                try:
                    freed = await run_blocking(self._take_from, [*longest_idle_first()])
                except Unavailable:  # No thread could be started.
                    freed = 0
                self.reclaimed += int(freed)
            is_stuck = freed <= _LEAST_WORTH_TAKING
            cannot_reclaim = is_stuck and self._reading.available <= self.reserve
            self.board[Figure.CANNOT_RECLAIM].own = cannot_reclaim
            self.set_kernel_limits()
            await trio.sleep(0.25 if is_stuck else _FRESH_S)


def _while_as_it_is(is_busy: Callable[[], bool]) -> Callable[[], bool]:
    was_busy = is_busy()
    return lambda: was_busy or not is_busy()
