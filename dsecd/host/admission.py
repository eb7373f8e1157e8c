"""Decides which creates may go ahead, by the node's capacity, its memory, and whether it drains."""

import logging
import math
import time
from collections import OrderedDict, deque
from pathlib import Path

import trio

from dsec.dsecd.common.board import Figure
from dsec.dsecd.common.shared_slots import SharedSlots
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
    graders. A separate limit bounds how many admitted creates launch at once. Each shard has its
    own queues and launches, and all share the slots and the memory.
    """

    def __init__(
        self, capacity: int, grader_slots: int, memory: NodeMemory, drain_marker: Path
    ) -> None:
        self._board = board = memory.board
        if board.role.is_supervisor:
            board[Figure.IS_DRAINING].of_node = drain_marker.exists()
        self._slots = SharedSlots(board, Figure.SANDBOXES, Figure.SANDBOXES_WANTED_SINCE, capacity)
        board.listen(self._admit_those_that_fit)
        self.closing = False
        self.waiting = 0
        self._drain_marker = drain_marker
        self.capacity = capacity
        self._memory = memory
        self._grader_slots = grader_slots
        """How many graders may run beyond `capacity`."""
        self._taken = 0
        """How many slots this shard has."""
        self._starting = 0
        """How many of the taken slots belong to creates that have not finished."""
        self._allowances_end_at: deque[float] = deque()
        self._queues: OrderedDict[object, OrderedDict[trio.Event, None]] = OrderedDict()
        self._has_waiters = trio.Event()
        # A burst waits here, so that commands are not stuck behind it in the kernel.
        self._most_launches = 4 * board.role.cores
        self._launches = trio.Semaphore(self._most_launches)

    @property
    def draining(self) -> bool:
        return bool(self._board[Figure.IS_DRAINING].of_node)

    def drain(self, enabled: bool) -> None:
        """Turn draining on or off. The setting survives a restart."""
        try:
            if enabled:
                self._drain_marker.touch()
            else:
                self._drain_marker.unlink(missing_ok=True)
        except OSError as error:
            log.error("a restart will undo this", extra={"cause": str(error)})
        self._board[Figure.IS_DRAINING].of_node = enabled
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
            self._slots.taken + self.waiting >= self.capacity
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
                self._memory.reclaim_for_creates()
                await trio.sleep(_HEADROOM_RETRY_S)
            return
        raise NoCapacity(
            "the node had no room before the timeout: it is short of memory for a limit of "
            f"{limit >> 20} MiB"
        )

    def _note_allowances(self) -> None:
        """Put the sum of this shard's allowances on the board."""
        now = time.monotonic()
        ends = self._allowances_end_at
        while ends and ends[0] < now:
            ends.popleft()
        # Sandboxes that have ended already need nothing.
        count = min(self._starting + len(ends), self._taken)
        self._board[Figure.PROMISED_BYTES].own = count * _ALLOWANCE_BYTES
        self._board[Figure.PROMISED_UNTIL].own = math.inf if self._starting else now + _ALLOWANCE_S

    def _promised_bytes(self) -> float:
        """Return the sum of the allowances of new sandboxes, which readings may not show yet."""
        self._note_allowances()
        now = time.monotonic()
        amounts, ends = self._board[Figure.PROMISED_BYTES], self._board[Figure.PROMISED_UNTIL]
        return sum(x for x, end in zip(amounts.values, ends.values, strict=True) if end > now)

    def _can_start(self) -> bool:
        """Return whether a create could go ahead if it had a slot."""
        return (
            self._starting < 2 * self._most_launches  # so that a burst is queued fairly too
            and self._memory.free_for_creates() >= self._promised_bytes() + _ALLOWANCE_BYTES
        )

    def _can_start_a_grader(self) -> bool:
        """Return the same for a grader.

        Agents wait for graders, so graders may use the memory's headroom, and have slots of their
        own.
        """
        reading = self._memory.read()
        return (
            self._starting < 3 * self._most_launches
            and reading.free - reading.floor / 2 >= self._promised_bytes()
        )

    def _admit_those_that_fit(self) -> None:
        while self._queues:
            job = GRADERS if GRADERS in self._queues else next(iter(self._queues))
            if not (self._can_start_a_grader() if job is GRADERS else self._can_start()):
                break
            if not self._slots.try_take(self._grader_slots if job is GRADERS else 0):
                return
            self._queues.move_to_end(job)
            admitted = next(iter(self._queues[job]))
            self._leave_queue(job, admitted)
            self._taken += 1
            self._starting += 1
            admitted.set()
        self._slots.stop_waiting()
        self._note_allowances()

    def _leave_queue(self, job: object, waiter: trio.Event) -> None:
        self.waiting -= 1
        del self._queues[job][waiter]
        if not self._queues[job]:
            del self._queues[job]

    def _why_full(self) -> str:
        if self._slots.taken >= self.capacity:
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
                self._admit_those_that_fit()
            raise

    def note_started(self) -> None:
        """Record that a create has finished, whether it succeeded or failed."""
        self._starting -= 1
        self._allowances_end_at.append(time.monotonic() + _ALLOWANCE_S)
        self._admit_those_that_fit()

    def adopt(self, count: int) -> None:
        """Count the slots of all the sandboxes that were adopted, even beyond the capacity."""
        self._taken = count
        self._slots.set_taken(count)

    def free_slot(self) -> None:
        self._taken -= 1
        self._slots.give_back()
        self._admit_those_that_fit()

    async def run(self) -> None:
        """Retry the waiting creates for ever, since no event says that memory has become free."""
        while True:
            await self._has_waiters.wait()
            while self._queues:
                await trio.sleep(_RETRY_S)
                self._admit_those_that_fit()
                if (
                    self._slots.taken < self.capacity
                    and self._memory.free_for_creates() < _ALLOWANCE_BYTES
                ):
                    self._memory.reclaim_for_creates(_ALLOWANCE_BYTES)
            self._memory.reclaim_for_creates(0)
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
