"""Bounds on what the daemon does or holds at once."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Iterator

import trio


class WeightedSemaphore:
    """Lends out parts of a fixed amount, such as bytes or slots, in the order of asking."""

    def __init__(self, total: int) -> None:
        self._free = total
        self._waiters: OrderedDict[trio.Event, int] = OrderedDict()

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    async def take(self, amount: int, deadline: float = math.inf, *, is_next: bool = False) -> bool:
        """Wait for that amount and take it. Return False if the deadline has passed first.

        A caller that `is_next` goes to the head of the queue.
        """
        if amount <= self._free and not self._waiters:
            self._free -= amount
            return True
        granted = trio.Event()
        self._waiters[granted] = amount
        self._waiters.move_to_end(granted, last=not is_next)
        is_taken = False
        try:
            with trio.move_on_at(deadline):
                await granted.wait()
                is_taken = True
        finally:
            if not is_taken:
                # The amount may have been granted at the last moment. If it has not, the waiters
                # behind this one may fit now.
                not_granted = self._waiters.pop(granted, 0)
                self.give_back(amount - not_granted)
        return is_taken

    def give_back(self, amount: int) -> None:
        self._free += amount
        while self._waiters and next(iter(self._waiters.values())) <= self._free:
            granted, wanted = self._waiters.popitem(last=False)
            self._free -= wanted
            granted.set()


class UnreadResults:
    """Counts the bytes of results that wait for one client, so that new work can be held back."""

    _MAX_BYTES = 256 << 20

    def __init__(self) -> None:
        self._bytes = 0
        self._not_full = trio.lowlevel.ParkingLot()

    @property
    def is_full(self) -> bool:
        return self._bytes > self._MAX_BYTES

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Count a result of that size for as long as the block runs."""
        self._bytes += size
        try:
            yield
        finally:
            self._bytes -= size
            if not self.is_full:
                self._not_full.unpark_all()

    async def wait_until_not_full(self) -> None:
        while self.is_full:
            await self._not_full.park()
