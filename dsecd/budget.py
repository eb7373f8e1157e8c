"""An amount that is lent out in parts, in the order of asking."""

import math
from collections import OrderedDict

import trio


class Budget:
    def __init__(self, total: int) -> None:
        self._free = total
        self._waiters: OrderedDict[trio.Event, int] = OrderedDict()

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    async def take(self, amount: int, deadline: float = math.inf) -> bool:
        """False if the deadline has passed first."""
        if amount <= self._free and not self._waiters:
            self._free -= amount
            return True
        self._waiters[granted := trio.Event()] = amount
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
