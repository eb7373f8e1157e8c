"""Runs a subcommand's asyncio code, so that a signal ends it cleanly."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

import anyio

from dsec.tools.dsecctl import signals

T = TypeVar("T")


def run(work: Awaitable[T]) -> T:
    """Return the result of `work`. A signal cancels it, and exits once it has cleaned up."""

    async def main() -> T:
        loop = asyncio.get_running_loop()
        scope = anyio.CancelScope()
        with signals.cancelling(lambda: loop.call_soon_threadsafe(scope.cancel)), scope:
            return await work
        raise AssertionError("only a signal cancels the work, and that exits")

    return asyncio.run(main())
