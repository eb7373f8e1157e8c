"""Bounds on what the daemon does or holds at once."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Iterator

import trio


class Budget:
    """An amount that is lent out in parts, in the order of asking."""

    def __init__(self, total: int) -> None:
        self._free = total
        self._waiters: OrderedDict[trio.Event, int] = OrderedDict()

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    async def take(self, amount: int, deadline: float = math.inf, *, is_next: bool = False) -> bool:
        """False if the deadline has passed first."""
        if amount <= self._free and not self._waiters:
            self._free -= amount
            return True
        self._waiters[granted := trio.Event()] = amount
        self._waiters.move_to_end(granted, last=not is_next)
        is_taken = False
        try:
            with trio.move_on_at(deadline):
                await granted.wait()
                is_taken = True
        finally:
            if not is_taken:
                self.give_back(amount - self._waiters.pop(granted, 0))
        return is_taken

    def give_back(self, amount: int) -> None:
        self._free += amount
        while self._waiters and next(iter(self._waiters.values())) <= self._free:
            granted, wanted = self._waiters.popitem(last=False)
            self._free -= wanted
            granted.set()


class UnreadResults:
    """The results that wait for one client."""

    _MOST_BYTES = 256 << 20

    def __init__(self) -> None:
        self._bytes, self._less = 0, trio.lowlevel.ParkingLot()

    @property
    def is_full(self) -> bool:
        return self._bytes > self._MOST_BYTES

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self._bytes += size
        try:
            yield
        finally:
            self._bytes -= size
            if not self.is_full:
                self._less.unpark_all()

    async def wait_for_room(self) -> None:
        while self.is_full:
            await self._less.park()
