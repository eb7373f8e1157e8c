"""Gives out the node's GPUs, shared or exclusive, in the order of asking."""

import hashlib
import itertools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import trio

from dsec.dsecd._native import remove_tree
from dsec.dsecd.common.blocking import run_blocking
from dsec.isolation import gpus
from dsec.isolation.backend import Accelerator
from libdsec import checks
from libdsec.errors import NoCapacity, Unavailable, Unsupported

MODES = ("exclusive", "shared")


class Request(NamedTuple):
    """The GPUs that a sandbox or a function call asks for."""

    number: int = 0
    mode: str = "exclusive"
    names: Sequence[str] = ()
    """Particular GPUs, to be shared with whoever holds them, as a grader does with its agent."""

    @classmethod
    def of(cls, args: Mapping[str, Any]) -> "Request":
        """Check and read the run arguments `gpus` and `gpu_mode`."""
        number = checks.integer("gpus", args["gpus"], 0, 64)
        return cls(number, checks.choice("gpu_mode", args["gpu_mode"], MODES))


@dataclass(eq=False)
class _Waiter:
    request: Request
    granted: trio.Event = field(default_factory=trio.Event)
    names: Sequence[str] = ()


class Gpus:
    """Tracks the use of the node's GPUs, which are discovered when they are first asked for.

    Each GPU has `shares` shares. A shared user takes one of them, and an exclusive user takes all.
    """

    def __init__(self, cdi_directories: Sequence[Path], shares: int, directory: Path) -> None:
        self._cdi_directories = cdi_directories
        self._shares = shares
        self._directory = directory
        self._inventory = gpus.Inventory({})
        self._driver = directory
        self._taken = Counter[str]()
        """How many shares of each GPU are taken, by its name."""
        self._waiters: dict[_Waiter, None] = {}
        self._discovery_lock = trio.Lock()

    def _discover(self) -> None:
        """Find the GPUs, and gather the driver's files in a directory. This blocks.

        Each version of the driver gets its own directory, so sandboxes from before an upgrade keep
        theirs.
        """
        found = gpus.from_cdi(self._cdi_directories) or gpus.from_driver()
        if found.gpus:
            real = [*map(os.path.realpath, found.files)]
            self._driver = self._directory / hashlib.sha256(repr(real).encode()).hexdigest()[:16]
            if not self._driver.exists():
                draft = self._directory / "draft"
                remove_tree(draft)
                gpus.gather(found, draft)
                draft.rename(self._driver)
        self._inventory = found

    async def count(self) -> int:
        if not self._inventory.gpus:
            async with self._discovery_lock:
                try:
                    if not self._inventory.gpus:
                        await run_blocking(self._discover)
                except OSError as error:
                    raise Unavailable(f"cannot gather the GPU driver's files: {error}") from None
        return len(self._inventory.gpus)

    def _weight(self, mode: str) -> int:
        return self._shares if mode == "exclusive" else 1

    def hold(self, names: Sequence[str], mode: str) -> None:
        """Count these GPUs as taken, whether or not they are free."""
        self._taken.update(dict.fromkeys(names, self._weight(mode)))

    def give_back(self, names: Sequence[str], mode: str) -> None:
        """Free these GPUs. Call this only once the processes that used them have gone."""
        if names:
            self._taken.subtract(dict.fromkeys(names, self._weight(mode)))
            self._grant()

    def _grant(self) -> None:
        """Give the least used GPUs to the waiters that fit, in order.

        A waiter that does not fit keeps its GPUs from those behind it, so that it cannot starve.
        """
        unclaimed = list(self._inventory.gpus)
        granted = []
        for waiter in self._waiters:
            if not unclaimed:
                break
            number, mode, _ = waiter.request
            best = sorted(unclaimed, key=self._taken.__getitem__)[:number]
            most_taken = self._shares - self._weight(mode)
            if len(best) == number and self._taken[best[-1]] <= most_taken:
                self.hold(best, mode)
                waiter.names = sorted(best)
                granted.append(waiter)
            else:
                unclaimed = [each for each in unclaimed if each not in best]
        for waiter in granted:
            del self._waiters[waiter]
            waiter.granted.set()

    async def take(self, request: Request, deadline: float) -> Sequence[str]:
        """Wait for GPUs, and return their names. Raise NoCapacity if the deadline passes."""
        await self.count()
        if request.names:
            self.hold(request.names, request.mode)
            return request.names
        waiter = _Waiter(request)
        self._waiters[waiter] = None
        self._grant()
        try:
            with trio.move_on_at(deadline):
                if not waiter.names:
                    await waiter.granted.wait()
                return waiter.names
            raise NoCapacity("no GPU became free before the timeout")
        except BaseException:
            self._waiters.pop(waiter, None)
            self.give_back(waiter.names, request.mode)
            self._grant()
            raise

    def accelerator(self, names: Sequence[str]) -> Accelerator | None:
        """Return what a container needs to use these GPUs, or None if there are none."""
        return gpus.accelerator(self._inventory, names, self._driver) if names else None


class GpuAccount:
    """Records which GPUs one process of a shard has, so that they are freed if it dies.

    The shard numbers its requests with *tickets*, by which it gives the GPUs back.
    """

    def __init__(self, gpus: Gpus) -> None:
        self._gpus = gpus
        self._held: dict[int, tuple[Sequence[str], str]] = {}

    async def count(self) -> int:
        return await self._gpus.count()

    async def take(
        self, ticket: int, request: Request, timeout_s: float
    ) -> tuple[Sequence[str], Accelerator | None]:
        names = await self._gpus.take(request, trio.current_time() + timeout_s)
        self._held[ticket] = (names, request.mode)
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
        except trio.Cancelled:  # The shard has given the ticket back already.
            self.give_back(ticket)
            raise
        return names, self._gpus.accelerator(names)

    def hold(self, ticket: int, names: Sequence[str], mode: str) -> None:
        """Count the GPUs of an adopted sandbox as taken, whether or not they are free."""
        self._gpus.hold(names, mode)
        self._held[ticket] = (names, mode)

    def give_back(self, ticket: int) -> None:
        if held := self._held.pop(ticket, None):
            self._gpus.give_back(*held)

    def close(self) -> None:
        for ticket in [*self._held]:
            self.give_back(ticket)


class Grant(NamedTuple):
    """The GPUs that a sandbox or a function call has. The default is none."""

    ticket: int | None = None
    names: Sequence[str] = ()
    accelerator: Accelerator | None = None
    """What a new container needs to use them."""


NO_GRANT = Grant()


class ShardGpus:
    """A shard's access to the node's GPUs. It asks the supervisor only if some are wanted."""

    def __init__(self, account: GpuAccount) -> None:
        self._account = account
        self._tickets = itertools.count()
        self._count = 0

    async def count(self) -> int:
        self._count = self._count or await self._account.count()
        return self._count

    async def check(self, request: Request) -> None:
        """Raise Unsupported if the node has fewer GPUs than the request asks for."""
        if request.number and request.number > (count := await self.count()):
            raise Unsupported(f"gpus is {request.number}, and this node has {count or 'no'} GPU")

    async def take(self, request: Request, deadline: float) -> Grant:
        """Wait for GPUs that have been checked for. Raise NoCapacity if the deadline passes."""
        if not request.number:
            return NO_GRANT
        ticket = next(self._tickets)
        try:
            taken = await self._account.take(ticket, request, deadline - trio.current_time())
        except BaseException:
            self._account.give_back(ticket)  # The answer may have been on its way.
            raise
        return Grant(ticket, *taken)

    def adopt(self, names: Sequence[str], mode: str) -> Grant:
        if not names:
            return NO_GRANT
        ticket = next(self._tickets)
        self._account.hold(ticket, names, mode)
        return Grant(ticket, names)

    def give_back(self, grant: Grant) -> None:
        """Free the GPUs. Call this only once the processes that used them have gone."""
        if grant.ticket is not None:
            self._account.give_back(grant.ticket)
