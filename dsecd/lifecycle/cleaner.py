"""Removes the files and cgroups of ended sandboxes, a few at a time, off the event loop."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import trio

from dsec.dsecd.common.blocking import run_cleanup

log = logging.getLogger("dsec.node")

_LEAST_AT_ONCE = 8
"""Removals may wait for the disk, so even a small host does this many at once."""
_DELAY_S = 0.001
"""A removal starts this late, so that the reply to a stop does not compete with it."""


class Cleaner:
    """Runs removals in threads, and counts those that are not finished."""

    def __init__(self, cores: int) -> None:
        self.pending = 0
        self._limiter = trio.CapacityLimiter(max(_LEAST_AT_ONCE, cores))

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Count the block as one unfinished removal."""
        self.pending += 1
        try:
            yield
        finally:
            self.pending -= 1

    async def run(self, remove: Callable[[], None]) -> None:
        """Call `remove` in a thread. A failure is logged, and the next daemon tries again."""
        await trio.sleep(_DELAY_S)
        try:
            await run_cleanup(remove, limiter=self._limiter)
        except OSError as error:
            log.error("cannot remove a sandbox", extra={"cause": str(error)})
