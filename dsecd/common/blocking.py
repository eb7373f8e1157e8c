"""Runs blocking work in a thread, so that the event loop goes on meanwhile."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import trio

from libdsec.errors import Unavailable

T = TypeVar("T")
Args = TypeVarTuple("Args")

_NO_THREAD = "can't start new thread"
"""CPython raises a plain RuntimeError for this, so only the message tells it from a bug."""


async def run_blocking(
    function: Callable[[*Args], T],
    *args: *Args,
    limiter: trio.CapacityLimiter | None = None,
    abandon_on_cancel: bool = False,
) -> T:
    """Call `function(*args)` in a thread, and return its result.

    Raise Unavailable if no thread can be started, as when the host has run out of process ids or
    of memory. Whatever the function raises passes unchanged. `limiter` and `abandon_on_cancel`
    mean what they do for `trio.to_thread.run_sync`.
    """
    try:
        return await trio.to_thread.run_sync(
            function, *args, limiter=limiter, abandon_on_cancel=abandon_on_cancel
        )
    except RuntimeError as error:
        if str(error) != _NO_THREAD:
            raise
        raise Unavailable("the node cannot start a thread") from None


async def run_cleanup(
    function: Callable[[*Args], T], *args: *Args, limiter: trio.CapacityLimiter | None = None
) -> T:
    """Like `run_blocking`, but block the event loop if no thread can be started.

    This is for work that frees resources, and so must not be left out when the host is short.
    """
    try:
        return await trio.to_thread.run_sync(function, *args, limiter=limiter)
    except RuntimeError as error:
        if str(error) != _NO_THREAD:
            raise
    return function(*args)
