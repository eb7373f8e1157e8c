"""Decides which creates may go ahead, by the node's capacity, its memory, and whether it drains."""

import logging
import os
from collections import OrderedDict, deque
from pathlib import Path

import trio

from dsec.memory.node_memory import NodeMemory
from libdsec.errors import NODE_IS_FULL, NoCapacity, Unavailable

log = logging.getLogger("dsec.node")

_ALLOWANCE_BYTES = 16 << 20
"""The memory that is set aside for each create, until a reading shows what it really takes."""
_ALLOWANCE_S = 1
"""How long after a create its allowance lasts."""
_RETRY_S = 0.05
_HEADROOM_RETRY_S = 0.25
GRADERS = object()
"""The name of the graders' queue. The other queues are named by their jobs."""


class Admission:
    """Hands out the node's admission slots, of which each sandbox holds one for its whole life.

    Waiting creates are served in order within a job. Jobs are served in rotation, after any
    graders. A separate limit bounds how many admitted creates launch at once.
    """

    def __init__(
        self, capacity: int, grader_slots: int, memory: NodeMemory, drain_marker: Path
    ) -> None:
        self.draining = drain_marker.exists()
        self.closing = False
        self.waiting = 0
        self._drain_marker = drain_marker
        self.capacity = capacity
        self._memory = memory
        self._grader_slots = grader_slots
        """How many graders may run beyond `capacity`."""
        self._taken = 0
        self._starting = 0
        """How many of the taken slots belong to creates that have not finished."""
        self._allowances_end_at: deque[float] = deque()
        self._queues: OrderedDict[object, OrderedDict[trio.Event, None]] = OrderedDict()
        self._has_waiters = trio.Event()
        # A burst waits here, so that commands are not stuck behind it in the kernel.
        self._most_launches = 4 * len(os.sched_getaffinity(0))
        self._launches = trio.Semaphore(self._most_launches)

    def drain(self, enabled: bool) -> None:
        """Turn draining on or off. The setting survives a restart."""
        try:
            if enabled:
                self._drain_marker.touch()
            else:
                self._drain_marker.unlink(missing_ok=True)
        except OSError as error:
            log.error("a restart will undo this", extra={"cause": str(error)})
        self.draining = enabled
        log.info("draining" if enabled else "no longer draining")

    def check_open(self, *, for_a_grader: bool = False) -> None:
        """Raise if the node takes no new work, because it is shutting down or draining."""
        if self.closing:
            raise Unavailable("the node is shutting down")
        if self.draining and not for_a_grader:  # an agent can be graded only where it is
            raise NoCapacity("the node is draining; `dsecctl drain --undo` ends that")

    def check_capacity(self) -> None:
        """Raise NoCapacity if the node has no slot or memory left, so that a create goes elsewhere.

        Having to wait only for other creates to start is no reason for that.
        """
        if (
            self._taken + self.waiting >= self.capacity
            or self._memory.free_for_creates() < _ALLOWANCE_BYTES
        ):
            raise NoCapacity(NODE_IS_FULL)

    def _would_close_the_node(self, limit: int) -> bool:
        """Return whether keeping headroom for that limit would be what keeps other creates out."""
        wanted = self._memory.headroom_wanted_by(limit)
        return (
            wanted > self._memory.reserve
            and self._memory.free_for_creates() - wanted < _ALLOWANCE_BYTES
        )

    async def wait_for_headroom(self, limit: int, deadline: float, *, may_refuse: bool) -> None:
        """Keep a create with a large memory limit aside until it fits, so that others can pass."""
        if not self._would_close_the_node(limit):
            return
        if may_refuse:
            raise NoCapacity(NODE_IS_FULL)
        with self._memory.reclaiming_for(limit), trio.move_on_at(deadline):
            while self._would_close_the_node(limit):
                self._memory.nudge()
                await trio.sleep(_HEADROOM_RETRY_S)
            return
        raise NoCapacity(
            "the node had no room before the timeout: it is short of memory for a limit of "
            f"{limit >> 20} MiB"
        )

    def _promised_bytes(self) -> int:
        """Return the sum of the allowances of new sandboxes, which readings may not show yet."""
        while self._allowances_end_at and self._allowances_end_at[0] < trio.current_time():
            self._allowances_end_at.popleft()
        # Sandboxes that have ended already need nothing.
        return min(self._starting + len(self._allowances_end_at), self._taken) * _ALLOWANCE_BYTES

    def _can_admit(self) -> bool:
        return (
            self._taken < self.capacity
            and self._starting < 2 * self._most_launches  # so that a burst is queued fairly too
            and self._memory.free_for_creates() >= self._promised_bytes() + _ALLOWANCE_BYTES
        )

    def _can_admit_a_grader(self) -> bool:
        """Return whether a grader fits.

        Agents wait for graders, so graders have slots of their own, and may use the memory's
        headroom.
        """
        reading = self._memory.read()
        return (
            self._taken < self.capacity + self._grader_slots
            and self._starting < 3 * self._most_launches
            and reading.free - reading.floor / 2 >= self._promised_bytes()
        )

    def _admit_those_that_fit(self) -> None:
        while self._queues:
            job = GRADERS if GRADERS in self._queues else next(iter(self._queues))
            if not (self._can_admit_a_grader() if job is GRADERS else self._can_admit()):
                break
            self._queues.move_to_end(job)
            admitted = next(iter(self._queues[job]))
            self._leave_queue(job, admitted)
            self._taken += 1
            self._starting += 1
            admitted.set()

    def _leave_queue(self, job: object, waiter: trio.Event) -> None:
        self.waiting -= 1
        del self._queues[job][waiter]
        if not self._queues[job]:
            del self._queues[job]

    def _why_full(self) -> str:
        if self._taken >= self.capacity:
            return f"it holds its {self.capacity} sandboxes"
        if self._starting >= self._most_launches:
            return "other creates were ahead"
        return f"it is short of memory, with {self._memory.read().available >> 20} MiB available"

    async def take_slot(self, job: object, deadline: float) -> None:
        """Wait in a job's queue for a slot, and raise NoCapacity if the deadline passes.

        Call `note_started` when the create has finished, and `free_slot` when the sandbox has gone.
        """
        admitted = trio.Event()
        self._queues.setdefault(job, OrderedDict())[admitted] = None
        self.waiting += 1
        self._admit_those_that_fit()
        if admitted.is_set():
            return
        self._has_waiters.set()
        try:
            with trio.move_on_at(deadline):
                await admitted.wait()
                return
            raise NoCapacity(f"the node had no room before the timeout: {self._why_full()}")
        except BaseException:
            if admitted.is_set():
                self.note_started()
                self.free_slot()
            else:
                self._leave_queue(job, admitted)
            raise

    def note_started(self) -> None:
        """Record that a create has finished, whether it succeeded or failed."""
        self._starting -= 1
        self._allowances_end_at.append(trio.current_time() + _ALLOWANCE_S)
        self._admit_those_that_fit()

    def take_slot_now(self) -> None:
        """Count the slot of an adopted sandbox, even beyond the capacity."""
        self._taken += 1

    def free_slot(self) -> None:
        self._taken -= 1
        self._admit_those_that_fit()

    async def run(self) -> None:
        """Retry the waiting creates for ever, since no event says that memory has become free."""
        while True:
            await self._has_waiters.wait()
            while self._queues:
                await trio.sleep(_RETRY_S)
                self._admit_those_that_fit()
                if (
                    self._taken < self.capacity
                    and self._memory.free_for_creates() < _ALLOWANCE_BYTES
                ):
                    self._memory.wanted_for_creates = _ALLOWANCE_BYTES
                    self._memory.nudge()
            self._memory.wanted_for_creates = 0
            self._has_waiters = trio.Event()

    async def begin_launch(self, deadline: float) -> None:
        """Wait until few enough launches are in progress. Follow this with `end_launch`."""
        if self._launches.value:
            self._launches.acquire_nowait()
            return
        with trio.move_on_at(deadline):
            await self._launches.acquire()
            return
        raise NoCapacity("the node had no room before the timeout: other creates were ahead")

    def end_launch(self) -> None:
        self._launches.release()

    @property
    def launching(self) -> int:
        return self._most_launches - self._launches.value
