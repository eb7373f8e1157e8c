"""Decides which sandbox is ended when the node's disk runs low, and whose fault that is.

It reads no clock and no file. All amounts in one call are of one kind: bytes, or else entries.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from libdsec.results import Fault

Who = TypeVar("Who")


class Footprint(NamedTuple):
    """What is known of one sandbox's part in a shortage."""

    held: float
    """How much the sandbox holds on the disk."""
    most_free: float
    """The most that the disk has had free during the sandbox's life."""
    has_limit: bool
    growth: float | None
    """How much it has grown since the disk began to run low, or None at its first measurement."""


def has_used_it_up(footprint: Footprint, free: float, reserve: float) -> bool:
    """Return whether a sandbox holds at least half of what the disk has lost during its life."""
    return footprint.held >= max(reserve, footprint.most_free - free) / 2


def _is_very_large(footprint: Footprint, reserve: float) -> bool:
    return footprint.held >= max(reserve, min(footprint.most_free / 4, 16 * reserve))


def choose(
    footprints: Mapping[Who, Footprint], free: float, reserve: float
) -> tuple[Who, Fault] | None:
    """Return the sandbox to end, or None if the space has gone to something else.

    The largest is judged first, so a newcomer is not blamed for the last of what others took.
    """
    held_by_all = sum(each.held for each in footprints.values())
    largest_first = sorted(footprints.items(), key=lambda item: item[1].held, reverse=True)
    for who, footprint in largest_first:
        if footprint.held < reserve / 2:
            break
        if has_used_it_up(footprint, free, reserve):
            return who, "platform" if footprint.has_limit else "agent"
        # Otherwise an agent could earn a retry by filling what others happen to have left.
        if _is_very_large(footprint, reserve) and not footprint.has_limit:
            if footprint.growth is None:
                return None  # the next measurement will tell whether it is the one that writes
            if footprint.growth >= reserve / 16:
                return who, "agent"
        if held_by_all >= (footprint.most_free - free) / 2:
            return who, "platform"  # the node has taken on more than its disk can hold
    return None
