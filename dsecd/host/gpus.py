"""Gives out the node's GPUs, shared or exclusive, in the order of asking."""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import trio

from dsec.dsecd._native import remove_tree
from dsec.isolation import gpus
from dsec.isolation.backend import Accelerator
from libdsec import checks
from libdsec.errors import NoCapacity, Unavailable, Unsupported

MODES = ("exclusive", "shared")


class Request(NamedTuple):
    number: int = 0
    mode: str = "exclusive"
    names: Sequence[str] = ()
    """Those that it is to share with their holder, as a grader does with its agent."""

    @classmethod
    def of(cls, args: Mapping[str, Any]) -> "Request":
        number = checks.integer("gpus", args["gpus"], 0, 64)
        return cls(number, checks.choice("gpu_mode", args["gpu_mode"], MODES))


@dataclass(eq=False)
class _Waiter:
    request: Request
    granted: trio.Event = field(default_factory=trio.Event)
    names: Sequence[str] = ()


class Gpus:
    def __init__(self, cdi_folders: Sequence[Path], shares: int, folder: Path) -> None:
        self._cdi_folders, self._shares, self._folder = cdi_folders, shares, folder
        self._inventory = gpus.Inventory({})
        self._driver = folder
        self._taken = Counter[str]()
        """In shares."""
        self._waiters: dict[_Waiter, None] = {}
        self._looking = trio.Lock()

    def _look(self) -> None:
        """It blocks. Sandboxes from before a driver's upgrade keep the old folder."""
        found = gpus.from_cdi(self._cdi_folders) or gpus.from_driver()
        if found.gpus:
            real = [*map(os.path.realpath, found.files)]
            self._driver = self._folder / hashlib.sha256(repr(real).encode()).hexdigest()[:16]
            if not self._driver.exists():
                remove_tree(draft := self._folder / "draft")
                gpus.gather(found, draft)
                draft.rename(self._driver)
        self._inventory = found

    async def count(self) -> int:
        if not self._inventory.gpus:
            async with self._looking:
                try:
                    if not self._inventory.gpus:
                        await trio.to_thread.run_sync(self._look)
                except OSError as error:
                    raise Unavailable(f"cannot gather the GPU driver's files: {error}") from None
        return len(self._inventory.gpus)

    async def check(self, request: Request) -> None:
        if request.number and request.number > (there := await self.count()):
            raise Unsupported(f"gpus is {request.number}, and this node has {there or 'no'} GPU")

    def _weight(self, mode: str) -> int:
        return self._shares if mode == "exclusive" else 1

    def hold(self, names: Sequence[str], mode: str) -> None:
        self._taken.update(dict.fromkeys(names, self._weight(mode)))

    def give_back(self, names: Sequence[str], mode: str) -> None:
        """Only once the processes that used them have gone."""
        if names:
            self._taken.subtract(dict.fromkeys(names, self._weight(mode)))
            self._grant()

    def _grant(self) -> None:
        """One that has to wait keeps the least used from those behind it, so it cannot starve."""
        unclaimed, granted = [*self._inventory.gpus], []
        for waiter in self._waiters:
            if not unclaimed:
                break
            number, mode, _ = waiter.request
            best = sorted(unclaimed, key=self._taken.__getitem__)[:number]
            room = self._shares - self._weight(mode)
            if len(best) == number and self._taken[best[-1]] <= room:
                self.hold(best, mode)
                waiter.names = sorted(best)
                granted.append(waiter)
            else:
                unclaimed = [each for each in unclaimed if each not in best]
        for waiter in granted:
            del self._waiters[waiter]
            waiter.granted.set()

    async def take(self, request: Request, deadline: float) -> Sequence[str]:
        if not request.number:
            return ()
        await self.check(request)
        if request.names:
            self.hold(request.names, request.mode)
            return request.names
        self._waiters[waiter := _Waiter(request)] = None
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
        return gpus.accelerator(self._inventory, names, self._driver) if names else None
