"""Running several trio tasks as one piece of work."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import trio

T = TypeVar("T")
R = TypeVar("R")


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[R]], at_once: int) -> list[R]:
    """The results come in any order. The first error is raised, unwrapped."""
    left = [*items][::-1]
    results: list[R] = []

    async def worker() -> None:
        while left:
            results.append(await work(left.pop()))

    try:
        async with trio.open_nursery() as nursery:
            for _ in range(min(at_once, len(left))):
                nursery.start_soon(worker)
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return results
