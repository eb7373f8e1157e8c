"""Which creates may go ahead: the node's places and memory, its launches at once, and draining."""

import logging
import os
from collections import OrderedDict, deque
from pathlib import Path

import trio

from dsec.memory.node_memory import NodeMemory
from libdsec.errors import NODE_IS_FULL, NoCapacity, Unavailable

log = logging.getLogger("dsec.node")

_ALLOWANCE_BYTES = 16 << 20
"""What a create is taken to need, until `_SETTLING_S` after it, when a reading shows that."""
_SETTLING_S = 1
_RETRY_S, _HEADROOM_RETRY_S = 0.05, 0.25
GRADERS = object()
"""Their queue, in place of a job's."""


class Admission:
    """Waiting creates are served in order within a job. Jobs take turns, after any graders."""

    def __init__(
        self, capacity: int, grader_places: int, memory: NodeMemory, drain_marker: Path
    ) -> None:
        self.draining = drain_marker.exists()
        self.closing = False
        self.waiting = 0
        self._drain_marker = drain_marker
        self.capacity, self._memory = capacity, memory
        self._grader_places = grader_places
        self._taken = self._starting = 0
        self._settle_at: deque[float] = deque()
        self._queues: OrderedDict[object, OrderedDict[trio.Event, None]] = OrderedDict()
        self._has_waiters = trio.Event()
        # A burst waits here, so that commands are not stuck behind it in the kernel.
        self._most_launches = 4 * len(os.sched_getaffinity(0))
        self._launches = trio.Semaphore(self._most_launches)

    def drain(self, enabled: bool) -> None:
        """It lasts across restarts."""
        try:
            self._drain_marker.touch() if enabled else self._drain_marker.unlink(missing_ok=True)
        except OSError as error:
            log.error("a restart will undo this", extra={"cause": str(error)})
        self.draining = enabled
        log.info("draining" if enabled else "no longer draining")

    def check_open(self, *, for_a_grader: bool = False) -> None:
        if self.closing:
            raise Unavailable("the node is shutting down")
        if self.draining and not for_a_grader:  # an agent can be graded only where it is
            raise NoCapacity("the node is draining; `dsecctl drain --undo` ends that")

    def check_capacity(self) -> None:
        """Waiting only for other creates to start is no reason to go elsewhere."""
        if self._taken + self.waiting >= self.capacity or self._memory.room() < _ALLOWANCE_BYTES:
            raise NoCapacity(NODE_IS_FULL)

    def _would_close_the_node(self, limit: int) -> bool:
        """Say whether keeping headroom for that limit would be what keeps other creates out."""
        wanted = self._memory.headroom_wanted_by(limit)
        return wanted > self._memory.reserve and self._memory.room() - wanted < _ALLOWANCE_BYTES

    async def wait_for_headroom(self, limit: int, deadline: float, *, may_refuse: bool) -> None:
        """Keep a create with a large memory limit aside until it fits, so that others can pass."""
        if not self._would_close_the_node(limit):
            return
        if may_refuse:
            raise NoCapacity(NODE_IS_FULL)
        with self._memory.making_room_for(limit), trio.move_on_at(deadline):
            while self._would_close_the_node(limit):
                self._memory.nudge()
                await trio.sleep(_HEADROOM_RETRY_S)
            return
        raise NoCapacity(
            "the node had no room before the timeout: it is short of memory for a limit of "
            f"{limit >> 20} MiB"
        )

    def _promised_bytes(self) -> int:
        while self._settle_at and self._settle_at[0] < trio.current_time():
            self._settle_at.popleft()
        # Those that have ended already need nothing.
        return min(self._starting + len(self._settle_at), self._taken) * _ALLOWANCE_BYTES

    def _can_admit(self) -> bool:
        return (
            self._taken < self.capacity
            and self._starting < 2 * self._most_launches  # so that a burst waits its turn too
            and self._memory.room() >= self._promised_bytes() + _ALLOWANCE_BYTES
        )

    def _can_admit_a_grader(self) -> bool:
        """Agents wait for graders, so these have places of their own, and may use the headroom."""
        reading = self._memory.read()
        return (
            self._taken < self.capacity + self._grader_places
            and self._starting < 3 * self._most_launches
            and reading.free - reading.floor / 2 >= self._promised_bytes()
        )

    def _admit_those_that_fit(self) -> None:
        while self._queues:
            job = GRADERS if GRADERS in self._queues else next(iter(self._queues))
            if not (self._can_admit_a_grader() if job is GRADERS else self._can_admit()):
                break
            self._queues.move_to_end(job)
            self._leave_queue(job, admitted := next(iter(self._queues[job])))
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
        """Follow it with `note_started`, and in the end with `free_slot`."""
        self._queues.setdefault(job, OrderedDict())[admitted := trio.Event()] = None
        self.waiting += 1
        self._admit_those_that_fit()
        if admitted.is_set():
            return None
        self._has_waiters.set()
        try:
            with trio.move_on_at(deadline):
                return await admitted.wait()
            raise NoCapacity(f"the node had no room before the timeout: {self._why_full()}")
        except BaseException:
            if admitted.is_set():
                self.note_started()
                self.free_slot()
            else:
                self._leave_queue(job, admitted)
            raise

    def note_started(self) -> None:
        """Or failed."""
        self._starting -= 1
        self._settle_at.append(trio.current_time() + _SETTLING_S)
        self._admit_those_that_fit()

    def take_slot_now(self) -> None:
        self._taken += 1

    def free_slot(self) -> None:
        self._taken -= 1
        self._admit_those_that_fit()

    async def run(self) -> None:
        """No event says that memory has become free, so it looks again while creates wait."""
        while True:
            await self._has_waiters.wait()
            while self._queues:
                await trio.sleep(_RETRY_S)
                self._admit_those_that_fit()
                if self._taken < self.capacity and self._memory.room() < _ALLOWANCE_BYTES:
                    self._memory.wanted_for_creates = _ALLOWANCE_BYTES
                    self._memory.nudge()
            self._memory.wanted_for_creates = 0
            self._has_waiters = trio.Event()

    async def begin_launch(self, deadline: float) -> None:
        if self._launches.value:
            return self._launches.acquire_nowait()
        with trio.move_on_at(deadline):
            return await self._launches.acquire()
        raise NoCapacity("the node had no room before the timeout: other creates were ahead")

    def end_launch(self) -> None:
        self._launches.release()

    @property
    def launching(self) -> int:
        return self._most_launches - self._launches.value
