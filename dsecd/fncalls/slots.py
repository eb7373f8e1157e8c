"""The node's slots for function calls, of which each running call or compilation takes one."""

import trio
from trio.lowlevel import ParkingLot

from dsec.dsecd.common.board import Board, Figure
from dsec.dsecd.common.shared_slots import SharedSlots
from dsec.dsecd.core.budget import WeightedSemaphore


class Slots:
    """Queues one shard's calls for the slots, which any shard may use all of.

    A call first waits among its shard's own, and then for the other shards to leave it a slot.
    """

    def __init__(self, board: Board, count: int) -> None:
        self.count = count
        self._own = WeightedSemaphore(count)
        self._shared = SharedSlots(
            board, Figure.FUNCTION_CALLS, Figure.FUNCTION_CALLS_WANTED_SINCE, count
        )
        self._behind_other_shards = ParkingLot()
        board.listen(self._wake_one)

    @property
    def waiting(self) -> int:
        return self._own.waiting + len(self._behind_other_shards)

    def _wake_one(self) -> None:
        if not self._behind_other_shards.unpark():
            self._shared.stop_waiting()

    async def take(self, deadline: float, *, is_next: bool) -> bool:
        """Wait for a slot, and return False if the deadline passes. `is_next` skips the queue."""
        if not await self._own.take(1, deadline, is_next=is_next):
            return False
        is_taken = (is_next or not self._behind_other_shards) and self._shared.try_take()
        if is_taken and not self._behind_other_shards:
            return True
        try:
            with trio.move_on_at(deadline):
                while not is_taken:
                    await self._behind_other_shards.park()
                    is_taken = self._shared.try_take()
        finally:
            if not is_taken:
                self._own.give_back(1)
            self._wake_one()  # It takes a slot too, or puts this shard in the queue again.
        return is_taken

    def give_back(self) -> None:
        self._shared.give_back()
        self._own.give_back(1)
        self._wake_one()
