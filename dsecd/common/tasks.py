"""Runs several trio tasks as one piece of work, which fails with one plain error."""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import TypeVar, TypeVarTuple

import trio

log = logging.getLogger("dsec.tasks")

T = TypeVar("T")
R = TypeVar("R")
Args = TypeVarTuple("Args")


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from _leaves(each)
    else:
        yield error


def _first_error(group: BaseExceptionGroup[BaseException]) -> BaseException:
    """Return the group's first error, and log those that differ from it.

    A cancellation counts only if there is nothing else, since trio delivers it again anyway.
    """
    errors = [each for each in _leaves(group) if not isinstance(each, trio.Cancelled)]
    if not errors:
        return next(_leaves(group))
    first = errors[0]
    # Only the types are logged, since an error's message may hold a sandbox's secrets.
    for other in {type(each).__name__ for each in errors if repr(each) != repr(first)}:
        log.warning("another task failed too", extra={"cause": other})
    return first


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[trio.Nursery]:
    """Open a nursery that raises its first error as it is, and not in an ExceptionGroup.

    Callers can then catch it with a plain `except`. If other tasks fail before their cancellation
    reaches them, their errors are logged.
    """
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        error = _first_error(group)
        raise error from error.__cause__


@contextlib.asynccontextmanager
async def in_background(
    work: Callable[[*Args], Awaitable[object]], *args: *Args
) -> AsyncIterator[None]:
    """Run `work(*args)` for as long as the block runs. An error in either ends both."""
    async with task_group() as nursery:
        nursery.start_soon(work, *args)
        yield
        nursery.cancel_scope.cancel()


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[R]], at_once: int) -> list[R]:
    """Call `work` on each item, `at_once` at a time, and return the results in any order."""
    left = [*items][::-1]
    results: list[R] = []

    async def worker() -> None:
        while left:
            results.append(await work(left.pop()))

    async with task_group() as nursery:
        for _ in range(min(at_once, len(left))):
            nursery.start_soon(worker)
    return results
