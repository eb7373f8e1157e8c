"""How to end what calls have made, since a cancellation can cross its call's reply."""

from collections.abc import Callable
from typing import NamedTuple

_FEWEST, _MOST = 64, 1 << 16


class Undo(NamedTuple):
    run: Callable[[], None]
    has_work: Callable[[], bool]
    """False once what the call made has gone. A process or a session lasts as its sandbox does."""


class Undos:
    """One connection's, by call number. Of those that have work, at least the last `_MOST` stay."""

    def __init__(self) -> None:
        self._kept: dict[int, Undo] = {}
        self._room = _FEWEST

    def keep(self, number: int, undo: Undo | None) -> None:
        if undo is None:
            return
        if len(self._kept) >= self._room:
            needed = [each for each in self._kept.items() if each[1].has_work()]
            self._kept = dict(needed[-_MOST:])
            self._room = max(_FEWEST, 2 * len(self._kept))
        self._kept[number] = undo

    def run(self, number: int) -> None:
        if undo := self._kept.pop(number, None):
            undo.run()
