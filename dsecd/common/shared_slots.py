"""A limit on how many of something a whole node has, which its shards share fairly."""

import time

from dsec.dsecd.common.board import Board, Figure


class SharedSlots:
    """Counts the slots that each shard has taken, on the board.

    A shard that is refused a slot is *waiting* until it takes one or calls `stop_waiting`. A free
    slot goes to the waiting shard that has the fewest, and of equals to the one that has waited
    longest. That shard is woken through the board.
    """

    def __init__(self, board: Board, taken: Figure, wanted_since: Figure, capacity: int) -> None:
        self.capacity = capacity
        self._board = board
        self._taken = board[taken]
        self._wanted_since = board[wanted_since]

    @property
    def taken(self) -> int:
        """How many slots all shards have taken."""
        return int(self._taken.total())

    def _queue(self) -> list[int]:
        """Return the waiting shards, in the order in which they are to be served."""
        since, taken = self._wanted_since.values, self._taken.values
        waiting = (shard for shard, moment in enumerate(since) if moment)
        return sorted(waiting, key=lambda shard: (taken[shard], since[shard]))

    def try_take(self, beyond_capacity: int = 0) -> bool:
        """Take a slot if one is free for this shard, and return whether that was so."""
        with self._board:
            free = self.capacity + beyond_capacity - self._taken.total()
            if free < self._board.role.shard_count:  # There may not be one for every shard.
                self._wanted_since.own = self._wanted_since.own or time.monotonic()
                if self._queue().index(self._board.row) >= free:
                    return False
            self._taken.own += 1
            self._wanted_since.own = 0
        self._wake_the_next()
        return True

    def stop_waiting(self) -> None:
        if self._wanted_since.own:
            self._wanted_since.own = 0
            self._wake_the_next()

    def give_back(self) -> None:
        with self._board:
            self._taken.own -= 1
        self._wake_the_next()

    def set_taken(self, count: int) -> None:
        """Say how many slots this shard has, even beyond the capacity, as after an adoption."""
        self._taken.own = count
        self._wake_the_next()

    def _wake_the_next(self) -> None:
        if self._wanted_since.largest() and self._taken.total() < self.capacity:
            for shard in self._queue()[:1]:
                if shard != self._board.row:
                    self._board.wake(shard)
