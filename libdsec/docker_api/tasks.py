"""Task groups whose first error is raised bare, so that it can be answered by its type."""

import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

import anyio
from anyio.abc import TaskGroup


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


@contextlib.asynccontextmanager
async def in_background(function: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """Run a function beside a block, and cancel it when the block ends."""
    async with task_group() as tasks:
        tasks.start_soon(function)
        yield
        tasks.cancel_scope.cancel()
