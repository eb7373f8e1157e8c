"""Lends the node's headroom to one growing sandbox at a time, while memory is short.

If several sandboxes grew into the headroom together, none could reach its limit, and the kernel
would kill one that had done nothing wrong. So one of them, the borrower, goes on until it gives the
memory back, meets its own limit or stops growing, and the others are held meanwhile. Sandboxes that
grow by little or nothing are left alone.

Each shard watches its own tenants. They agree on the borrower through the board: each shard bids
with its best candidate, and the lowest bid takes the loan when no other shard has it.
"""

import contextlib
import logging
import math
import time
from dataclasses import dataclass

import trio

from dsec.dsecd.common.board import Figure
from dsec.memory.budget import MIB, Reading
from dsec.memory.node_memory import NodeMemory
from dsec.memory.tenants import Tenant

log = logging.getLogger("dsec.memory")

_NOTICEABLE = MIB
_IDLE_LOAN_S, _BUSY_LOAN_S = 1, 10
"""How long a loan outlasts the borrower's last growth, without a call in flight and with one."""
_LONGEST_LOAN_S = 120
_UNSURE = 1e12
"""This is added to the bid, which is a time, of a tenant that may not reach its limit."""
_IDLE_WAIT_S, _BUSY_WAIT_S = 20, 120
"""How long all growers wait before one is killed, if the others are idle and if some are busy."""
_ACTIVE_INTERVAL_S, _QUIET_INTERVAL_S, _LONGEST_INTERVAL_S = 0.01, 0.05, 1
_FASTEST_GROWTH_PER_CPU = 2048 * MIB
"""Bytes in a second. The lender looks again before sandboxes can have filled what is left."""


@dataclass(slots=True)
class _Growth:
    """How one tenant's memory has changed since the node became short."""

    used: int
    footprint: int
    """What it holds other than cached files."""
    baseline: int
    last_step: int
    """Its footprint when it was last seen to grow, or any lower one since."""
    grew_at: float = -math.inf

    @property
    def amount(self) -> int:
        return self.footprint - self.baseline

    def note(self, footprint: int, now: float) -> None:
        self.footprint, self.baseline = footprint, min(self.baseline, footprint)
        if footprint > self.last_step + _NOTICEABLE:
            self.last_step, self.grew_at = footprint, now
        self.last_step = min(self.last_step, footprint)


class Lender:
    """Watches the node's memory, and holds and releases one shard's tenants."""

    def __init__(self, memory: NodeMemory, cpus: int) -> None:
        self._memory, self._fastest_growth = memory, cpus * _FASTEST_GROWTH_PER_CPU
        self._board = memory.board
        self._growth: dict[Tenant, _Growth] = {}
        self._growers: list[Tenant] = []
        self._borrower: Tenant | None = None
        self._lent_at = 0.0
        self._all_held_since: float | None = None
        self._used_at_last_look = 0
        self._changed_at = -math.inf

    async def run(self) -> None:
        """Poll the node's memory, more often as less is left.

        The kernel has no event for a use that leaves out cached files.
        """
        while True:
            if not self._growth:
                self._end_shortage()
                await self._memory.wait_for_a_tenant()
            try:
                interval_s = self._poll()
            except OSError as error:
                log.warning("cannot share out the node's memory", extra={"cause": str(error)})
                interval_s = _LONGEST_INTERVAL_S
            await trio.sleep(min(interval_s, _LONGEST_INTERVAL_S))

    def _poll(self) -> float:
        """Take a reading, act on it, and return the time until the next."""
        reading = self._memory.read(fresh=True)
        self._memory.set_kernel_limits()
        until_short = reading.unclaimed - 2 * self._memory.reserve
        if until_short < 0:
            return self._look(reading)
        self._end_shortage()
        return max(until_short / self._fastest_growth, 2 * _ACTIVE_INTERVAL_S)

    def _end_shortage(self) -> None:
        self._set_growers([])
        self._growth.clear()
        self._borrower = self._all_held_since = None
        for figure in (Figure.LOAN, Figure.LOAN_BID, Figure.LARGEST_HELD_GROWTH):
            self._board[figure].own = 0
        self._board[Figure.HAS_BUSY_TENANT].own = False

    def _look(self, reading: Reading) -> float:
        """Act on a reading of a node that is short, and return the time until the next."""
        now = reading.taken_at
        if abs(reading.used - self._used_at_last_look) > _NOTICEABLE or not self._growth:
            self._used_at_last_look, self._changed_at = reading.used, now
            self._memory.nudge()  # there may be memory to push out
        elif not self._growers:
            self._note_busy_tenants()
            return _ACTIVE_INTERVAL_S if now < self._changed_at + 1 else _QUIET_INTERVAL_S
        self._measure(now)
        newcomers = self._set_growers(self._find_growers())
        self._lend(reading, now)
        for tenant in newcomers:  # after the holds, which are more urgent
            tenant.begin_growth()
        # With thousands of tenants a look takes a while, and must not fill the daemon's time.
        return max(_ACTIVE_INTERVAL_S, 3 * (time.monotonic() - now))

    def _measure(self, now: float) -> None:
        tenants, kill_count = self._memory.tenants, self._memory.kill_counter.read()
        for gone in [each for each in self._growth if each.occupant not in tenants.by_occupant]:
            del self._growth[gone]
        for tenant in tenants:
            with contextlib.suppress(OSError):  # it may be gone by now
                self._measure_tenant(tenant, kill_count, now)

    def _measure_tenant(self, tenant: Tenant, kill_count: int, now: float) -> None:
        cgroup, growth = tenant.cgroup, self._growth.get(tenant)
        used = cgroup.used()
        if growth is None or used != growth.used:
            footprint = cgroup.footprint()
            tenant.largest_footprint = max(tenant.largest_footprint, footprint)
            # On v1 this also forgets a peak that cached files caused, which would make a kill by
            # the kernel in this shortage look like one at the tenant's own limit.
            tenant.update_kills(kill_count, force=cgroup.is_v1)
            growth = self._growth.setdefault(tenant, _Growth(used, footprint, footprint, footprint))
            growth.used = used
            growth.note(footprint, now)

        if tenant.held_since is not None:
            growth.grew_at = now  # It would have grown, had it not been held.
        loan_s = _BUSY_LOAN_S if tenant.is_busy() else _IDLE_LOAN_S
        if now > growth.grew_at + loan_s or tenant.is_paused():
            growth.baseline = growth.last_step  # it keeps what it has

    def _find_growers(self) -> list[Tenant]:
        """Return the tenants that have grown, less the smallest, which share half the reserve."""
        grown = [each for each, growth in self._growth.items() if growth.amount > _NOTICEABLE]
        grown.sort(key=lambda each: self._growth[each].amount)
        allowance = max(self._memory.reserve // 2, 16 * MIB) // self._board.role.shard_count
        for index, tenant in enumerate(grown):
            allowance -= self._growth[tenant].amount
            if allowance < 0:
                return grown[index:]
        return []

    def _set_growers(self, growers: list[Tenant]) -> set[Tenant]:
        """Let go of those that are growers no longer, and return those that are new."""
        for tenant in {*self._growers}.difference(growers).intersection(self._growth):
            tenant.end_growth()
        newcomers = {*growers}.difference(self._growers)
        self._growers = growers
        return newcomers

    def _need(self, tenant: Tenant) -> int:
        return max(0, tenant.limit - self._growth[tenant].footprint)

    def _can_reach_limit(self, tenant: Tenant, free: int) -> bool:
        return self._need(tenant) + self._memory.reserve // 4 <= free

    def _choose_borrower(self, free: int, floor: int, now: float) -> Tenant | None:
        """Keep the borrower while it can go on. Prefer one that is sure to reach its limit.

        Return None also if another shard has the loan, or a better claim to it.
        """

        def bid_of(tenant: Tenant) -> float:
            is_sure = self._can_reach_limit(tenant, free)
            return (tenant.held_since or now) + (0 if is_sure else _UNSURE)

        bids = self._board[Figure.LOAN_BID]
        able = [each for each in self._growers if free > floor or self._can_reach_limit(each, free)]
        best = min(able, key=lambda each: (bid_of(each), self._need(each)), default=None)
        bids.own = bid_of(best) if best else 0
        if self._borrower in able and now < self._lent_at + _LONGEST_LOAN_S:
            return self._borrower
        self._lent_at = now
        is_outbid = any(0 < other < bids.own for other in bids.others())
        return None if is_outbid or any(self._board[Figure.LOAN].others()) else best

    def _lend(self, reading: Reading, now: float) -> None:
        free = reading.free + reading.swap_free
        loans = self._board[Figure.LOAN]
        with self._board:
            self._borrower = borrower = self._choose_borrower(free, reading.floor, now)
            # A loan is what the borrower may still take, and at least 1 so that it is seen.
            most = (reading.used + reading.free) // 2
            loans.own = max(1, min(self._need(borrower), most)) if borrower else 0
        promised = loans.total()
        has_enough_for_all = promised > 0 and free - promised >= reading.margin
        for tenant in self._growers:
            if tenant is borrower or has_enough_for_all:
                tenant.release()
            elif self._growth[tenant].grew_at == now:
                tenant.hold()
        self._kill_if_all_are_stuck(now, is_lent=promised > 0)

    def _kill_if_all_are_stuck(self, now: float, *, is_lent: bool) -> None:
        """Kill the node's largest grower if it is ours, once all have been held for too long."""
        held = [each for each in self._growers if each.held_since is not None]
        largest = max(held, key=lambda each: self._growth[each].amount, default=None)
        growths = self._board[Figure.LARGEST_HELD_GROWTH]
        growths.own = self._growth[largest].amount if largest else 0
        self._note_busy_tenants()
        if is_lent or largest is None or growths.own < growths.largest():
            self._all_held_since = None
        elif self._all_held_since is None:
            self._all_held_since = now
        elif now > self._all_held_since + self._longest_wait_s():
            self._kill(largest)

    def _note_busy_tenants(self) -> None:
        """Say on the board whether a tenant is at work, if any shard has one that is held."""
        if self._board[Figure.LARGEST_HELD_GROWTH].largest():
            is_any_busy = any(each.held_since is None and each.is_busy() for each in self._growth)
            self._board[Figure.HAS_BUSY_TENANT].own = is_any_busy

    def _longest_wait_s(self) -> float:
        """Return how long to wait for memory. A busy tenant may soon free some; an idle one not."""
        return _BUSY_WAIT_S if self._board[Figure.HAS_BUSY_TENANT].largest() else _IDLE_WAIT_S

    def _kill(self, tenant: Tenant) -> None:
        details = {
            "cgroup": str(tenant.cgroup.directory),
            "grown_bytes": self._growth[tenant].amount,
        }
        log.warning("no memory came free, so the largest grower is killed", extra=details)
        tenant.kill_for_shortage()
        tenant.end_growth()
        del self._growth[tenant]  # its files in memory stay, and are no longer growth
        self._growers.remove(tenant)
        self._all_held_since = None
