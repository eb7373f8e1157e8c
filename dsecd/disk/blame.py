"""The rule for which sandbox is ended when the node's disk runs low, and whose fault that is.

It reads no clock and no file. All amounts in one call are of one kind: bytes, or else entries.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from libdsec.results import Fault

Key = TypeVar("Key")


class Holder(NamedTuple):
    """What is known of one sandbox's part in a shortage."""

    held: float
    most_free: float
    """The most that the disk has had free during the sandbox's life."""
    has_limit: bool
    growth: float | None
    """How much it has grown since the disk began to run low, or None at its first measurement."""


def has_used_it_up(holder: Holder, free: float, reserve: float) -> bool:
    """Say whether it holds at least half of all that the disk has lost during its life."""
    return holder.held >= max(reserve, holder.most_free - free) / 2


def _is_very_large(holder: Holder, reserve: float) -> bool:
    return holder.held >= max(reserve, min(holder.most_free / 4, 16 * reserve))


def choose(holders: Mapping[Key, Holder], free: float, reserve: float) -> tuple[Key, Fault] | None:
    """Return the sandbox to end, or None if the space has gone to something else.

    The largest is judged first, so a newcomer is not blamed for the last of what others took.
    """
    held_by_all = sum(each.held for each in holders.values())
    for key, holder in sorted(holders.items(), key=lambda item: item[1].held, reverse=True):
        if holder.held < reserve / 2:
            break
        if has_used_it_up(holder, free, reserve):
            return key, "platform" if holder.has_limit else "agent"
        # Otherwise an agent could earn a retry by filling what others happen to have left.
        if _is_very_large(holder, reserve) and not holder.has_limit:
            if holder.growth is None:
                return None  # the next measurement will tell whether it is the one that writes
            if holder.growth >= reserve / 16:
                return key, "agent"
        if held_by_all >= (holder.most_free - free) / 2:
            return key, "platform"  # the node has taken on more than its disk can hold
    return None
