"""Lends the supervisor's stacks to shards, which see its mounts in the namespace that they share.

A shard borrows each stack once, and counts its users itself. So only the first create from an image
asks the supervisor.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import trio

from dsec.dsecd.common.single_flight import Report
from dsec.lazyfs.cache import CacheDirectory
from dsec.lazyfs.server_client import LayerServerClient
from dsec.lazyfs.stacks import Stack, Stacks
from dsec.lazyfs.store.catalog import Image
from libdsec.errors import Unavailable


class _Lent(NamedTuple):
    """The fields of a `Stack` that a shard needs, with the id of its layer server."""

    digests: list[str]
    directories: list[str]
    files: list[str]
    served: list[str]
    server_id: str | None


class StackAccount:
    """Holds the stacks that one process of a shard has borrowed, by that process's own numbers."""

    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self._held: dict[int, Stack] = {}

    async def borrow(self, number: int, images: Sequence[Image], report: Report) -> _Lent:
        stack = self._held[number] = await self._stacks.acquire(images, report)
        server_id = stack.server.id if stack.server else None
        return _Lent(stack.digests, stack.directories, stack.files, stack.served, server_id)

    def adopt(self, number: int, digests: list[str], served: list[str]) -> None:
        self._held[number] = self._stacks.adopt(digests, served)

    def note_run(self, number: int) -> None:
        self._held[number].has_run.set()

    def give_back(self, number: int) -> None:
        self._stacks.release(self._held.pop(number), has_run=False)

    def close(self) -> None:
        for number in [*self._held]:
            self.give_back(number)


class BorrowedStacks(Stacks):
    """A shard's stacks, each of which stands for one of the supervisor's."""

    def __init__(
        self,
        account: StackAccount,
        cache: CacheDirectory,
        server_client: LayerServerClient,
        nursery: trio.Nursery,
        unmount_after_s: float,
    ) -> None:
        super().__init__(cache, server_client, nursery, unmount_after_s)
        self._account = account
        self._next_numbers = itertools.count()
        self._numbers: dict[Stack, int] = {}

    async def _build(self, images: Sequence[Image], report: Report) -> Stack:
        number = next(self._next_numbers)
        lent = await self._account.borrow(number, images, report)
        stack = Stack(
            lent.digests, directories=lent.directories, files=lent.files, served=lent.served
        )
        try:
            if lent.server_id:
                stack.server = await self._server_client.start()
                if stack.server.id != lent.server_id:
                    raise Unavailable("the layer server has died")
        except BaseException:
            self._account.give_back(number)
            raise
        self._numbers[stack] = number
        return stack

    def adopt(self, digests: list[str], served: list[str]) -> Stack:
        stack = super().adopt(digests, served)
        self._numbers[stack] = next(self._next_numbers)
        self._account.adopt(self._numbers[stack], digests, served)
        return stack

    def release(self, stack: Stack, *, has_run: bool) -> None:
        if has_run and not stack.has_run.is_set():
            self._account.note_run(self._numbers[stack])
        super().release(stack, has_run=has_run)

    async def _take_apart(self, stack: Stack) -> None:
        self._account.give_back(self._numbers.pop(stack))
