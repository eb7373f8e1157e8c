"""Finds ids by their start, in a time that hardly grows with their number."""

import bisect

AFTER_ALL_DIGITS = "g"
"""This sorts after every hexadecimal digit."""


class IdIndex:
    """A sorted set of hexadecimal ids."""

    def __init__(self) -> None:
        self._ids: list[str] = []

    def add(self, name: str) -> None:
        bisect.insort(self._ids, name)

    def remove(self, name: str) -> None:
        """Remove an id, which must be there."""
        del self._ids[bisect.bisect_left(self._ids, name)]

    def starting_with(self, prefix: str) -> list[str]:
        first = bisect.bisect_left(self._ids, prefix)
        end = bisect.bisect_left(self._ids, prefix + AFTER_ALL_DIGITS, first)
        return self._ids[first:end]
