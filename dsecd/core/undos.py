"""Remembers how to end what calls have made, since a cancellation can cross its call's reply."""

from collections.abc import Callable
from typing import NamedTuple

_MIN_SIZE_TO_PRUNE = 64
_MAX_AFTER_PRUNING = 1 << 16


class Undo(NamedTuple):
    """How to end what one call has made, such as a sandbox, a process or a session."""

    run: Callable[[], None]
    has_work: Callable[[], bool]
    """Returns False once that has gone. A process or a session lasts as its sandbox does."""


class Undos:
    """The undos of one connection, by call number.

    Whenever their number has doubled, those with nothing left to do are pruned. Of the rest, at
    least the latest `_MAX_AFTER_PRUNING` stay.
    """

    def __init__(self) -> None:
        self._by_number: dict[int, Undo] = {}
        self._prune_at = _MIN_SIZE_TO_PRUNE

    def keep(self, number: int, undo: Undo | None) -> None:
        """Remember a call's undo, if it has one."""
        if undo is None:
            return
        if len(self._by_number) >= self._prune_at:
            self._prune()
        self._by_number[number] = undo

    def run(self, number: int) -> None:
        """Undo the call with that number, if its undo is still here."""
        if undo := self._by_number.pop(number, None):
            undo.run()

    def _prune(self) -> None:
        needed = [(number, undo) for number, undo in self._by_number.items() if undo.has_work()]
        self._by_number = dict(needed[-_MAX_AFTER_PRUNING:])
        self._prune_at = max(_MIN_SIZE_TO_PRUNE, 2 * len(self._by_number))
