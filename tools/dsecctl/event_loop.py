"""Runs a subcommand's asyncio code, so that a signal ends it cleanly."""

import asyncio
import sys
from collections.abc import Awaitable
from typing import TypeVar

import anyio

from dsec.tools.dsecctl import signals

T = TypeVar("T")


def run(work: Awaitable[T]) -> T:
    """Return the result of `work`. A signal cancels it, and exits once it has cleaned up."""
    exit_codes: list[int] = []

    async def main() -> list[T]:
        loop = asyncio.get_running_loop()

        def cancel(exit_code: int) -> None:
            exit_codes.append(exit_code)
            loop.call_soon_threadsafe(scope.cancel)

        with anyio.CancelScope() as scope, signals.exiting_by(cancel):
            return [await work]
        return []

    results = asyncio.run(main())
    if exit_codes:
        sys.exit(exit_codes[0])
    return results[0]
