"""Makes and changes one shard's links to the router. Any number of them can be made at once."""

import importlib
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.board import Board, Figure
from dsec.dsecd.network.keeper import NetworkKeeper
from dsec.isolation.network.addresses import SLOTS
from libdsec.errors import Unavailable

if TYPE_CHECKING:  # It is imported when it is needed, since pyroute2 is slow to import.
    from dsec.isolation.network.router import RouterPort

_MAX_UNUSED_CLASSES = 64


class End(NamedTuple):
    """A sandbox's end of a link."""

    open_namespace: Callable[[], int]
    has_tap: bool


@dataclass(eq=False, slots=True)
class Link:
    """A slot in the router, and the rule class that it is in."""

    wiring: "Wiring"
    slot: int
    chain: str
    """Its rules on addresses, in nftables' syntax. This is empty if they allow none."""
    rule_class: int

    def close(self) -> None:
        """Free the slot and the class. The link itself goes with its namespace."""
        self.wiring.free_slot(self.slot)
        self.wiring.release_class(self.chain)


class Wiring:
    """Hands out the router's slots, through the board, and counts this shard's use of classes.

    Its methods raise OSError or Unavailable if the router cannot be changed.
    """

    def __init__(self, keeper: NetworkKeeper, board: Board) -> None:
        self._keeper = keeper
        self._board = board
        self._router_fd = -1
        self._classes: dict[str, int] = {"": 0}
        self._users = Counter[str]()
        self._unused: dict[str, None] = {}

    async def open(self, router_path: str) -> None:
        """Call this before anything else that awaits. The router lasts as long as the node."""
        if self._router_fd < 0:
            await run_blocking(importlib.import_module, "dsec.isolation.network.router")
            self._router_fd = os.open(router_path, os.O_RDONLY)

    def _port(self) -> "RouterPort":
        from dsec.isolation.network.router import RouterPort

        return RouterPort(self._router_fd)

    # Slots.

    def own_slots(self) -> list[int]:
        """Return the slots that are this shard's, by the board."""
        mark = self._board.row + 1
        return [slot for slot, owner in enumerate(self._board.slot_table[:]) if owner == mark]

    def _take_slot(self) -> int:
        """Take the next free slot. They go round, so that the last one's link has time to go."""
        table = self._board.slot_table
        cursor = self._board[Figure.NEXT_NETWORK_SLOT]
        with self._board:
            slot = table.find(b"\0", max(int(cursor.of_node), SLOTS.start), SLOTS.stop)
            if slot < 0:
                slot = table.find(b"\0", SLOTS.start, SLOTS.stop)
            if slot < 0:
                raise Unavailable("the router has no free slot")
            table[slot] = self._board.row + 1
            cursor.of_node = slot + 1
        return slot

    def free_slot(self, slot: int) -> None:
        self._board.slot_table[slot] = 0

    # Classes.

    async def hold_class(self, chain: str) -> int:
        """Return the number of a chain's class. Unless this raises, call `release_class` later."""
        self._users[chain] += 1
        self._unused.pop(chain, None)
        try:
            if chain not in self._classes:
                self._classes[chain] = await self._keeper.hold_class(self._board.row, chain)
        except BaseException:
            self.release_class(chain)
            raise
        return self._classes[chain]

    def release_class(self, chain: str) -> None:
        self._users[chain] -= 1
        if chain and not self._users[chain]:
            self._unused[chain] = None
        if len(self._unused) > _MAX_UNUSED_CLASSES:
            oldest = next(iter(self._unused))
            del self._unused[oldest], self._users[oldest]
            self._classes.pop(oldest, None)
            self._keeper.drop_class(self._board.row, oldest)

    # Links.

    def adopt(self, slot: int, chain: str, rule_class: int) -> Link:
        """Return the link that a sandbox's record describes. `restore` makes the router agree."""
        self._classes[chain] = rule_class
        self._users[chain] += 1
        return Link(self, slot, chain, rule_class)

    async def restore(self, links: Sequence[tuple[Link, End]]) -> list[Link]:
        """Make those links that the router lacks, and return the ones that could not be made."""

        def restore_all() -> list[Link]:
            broken = []
            with self._port() as port:
                for link, end in links:
                    try:
                        if port.has_link(link.slot):
                            port.set_class(link.slot, link.rule_class)
                        else:
                            _link(port, link.slot, link.rule_class, end)
                    except OSError:
                        broken.append(link)
            return broken

        return await run_blocking(restore_all)

    async def new_link(self, end: End, chain: str) -> Link:
        """Link a namespace to a free slot. The gateway serves it only once it has rules for it."""

        def try_to_link(slot: int) -> bool:
            with self._port() as port:
                if port.has_link(slot):  # that of a sandbox which is still on its way out
                    return False
                _link(port, slot, rule_class, end)
            return True

        rule_class = await self.hold_class(chain)
        try:
            while True:
                slot = self._take_slot()
                is_linked = False
                try:
                    is_linked = await run_blocking(try_to_link, slot)
                finally:
                    if not is_linked:
                        self.free_slot(slot)
                if is_linked:
                    return Link(self, slot, chain, rule_class)
        except BaseException:
            self.release_class(chain)
            raise

    async def change_class(self, link: Link, chain: str) -> None:
        """Move a link to another class, which the caller holds meanwhile."""

        def change() -> None:
            with self._port() as port:
                port.set_class(link.slot, rule_class)

        rule_class = self._classes[chain]
        await run_blocking(change)
        self._users[chain] += 1
        self.release_class(link.chain)
        link.chain, link.rule_class = chain, rule_class


def _link(port: "RouterPort", slot: int, rule_class: int, end: End) -> None:
    fd = end.open_namespace()
    try:
        port.link(slot, rule_class, fd, has_tap=end.has_tap)
    finally:
        os.close(fd)
