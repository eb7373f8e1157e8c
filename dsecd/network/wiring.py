"""Keeps the router in step with the sandboxes: their slots, their rule classes and their peers.

Sandboxes with equal rules form a rule class, and share one chain in the firewall. Everything here
blocks, so `Network` calls it in a thread.
"""

import itertools
import os
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from dsec.isolation.backend import Instance
from dsec.isolation.network import addresses, firewall
from dsec.isolation.network.router import Router

_MAX_UNUSED_CLASSES = 64


class Wire(NamedTuple):
    """One sandbox's link to the router. `chain` is its rules in nftables' syntax, or empty."""

    instance: Instance
    slot: int
    rule_class: int
    chain: str


class Wiring:
    """Owns the router, and hands out its slots and the numbers of its rule classes."""

    def __init__(
        self, earlier_router: int | None, wires: list[Wire], peers: Iterable[tuple[int, int]]
    ) -> None:
        """Open the router, and restore the links and peers that are on record.

        `earlier_router` is a descriptor for the router of an earlier daemon, if that still exists.
        """
        self.router = Router(earlier_router)
        self._wires = {each.slot: each for each in wires}
        self._classes = {each.chain: each.rule_class for each in wires if each.chain}
        self._users = Counter(each.chain for each in wires)
        self._numbers = itertools.count(max(self._classes.values(), default=0) + 1)
        self._slots = itertools.cycle(addresses.SLOTS)
        self.broken: list[int] = []
        """The slots of the recorded links that could not be restored."""
        chains = {number: chain for chain, number in self._classes.items()}
        try:
            self.router.firewall.run(firewall.whole(chains, peers))
        except OSError:
            self.router.close()
            raise
        for each in wires:
            try:
                if self.router.has_link(each.slot):
                    self.router.set_class(each.slot, each.rule_class)
                else:
                    self._link(each)
            except OSError:
                self.broken.append(each.slot)

    def _link(self, wire: Wire) -> None:
        fd = wire.instance.open_network()
        try:
            self.router.link(wire.slot, wire.rule_class, fd, has_tap=wire.instance.has_tap)
        finally:
            os.close(fd)

    def plan(self, instance: Instance, slot: int | None, chain: str) -> Wire:
        """Choose a slot unless one is given, and add any new rule class. Link nothing yet."""
        if chain and chain not in self._classes:
            number = next(self._numbers)
            self.router.firewall.run(firewall.add_class(number, chain))
            self._classes[chain] = number
        free = (
            each
            for each in self._slots
            if each not in self._wires and not self.router.has_link(each)
        )
        return Wire(instance, slot or next(free), self._classes.get(chain, 0), chain)

    def connect(self, wire: Wire, peers: Iterable[int]) -> None:
        """Make or change the link that `plan` has chosen, and let it reach its peers' slots."""
        self._users[wire.chain] += 1
        if earlier := self._wires.get(wire.slot):
            self._users[earlier.chain] -= 1
        self._wires[wire.slot] = wire
        self._link(wire)
        self.router.firewall.run(
            firewall.change_peers("add", ((wire.slot, each) for each in peers))
        )
        self._drop_unused_classes()

    def disconnect(self, slot: int, peers: Iterable[int]) -> None:
        """Part a slot from its peers, and free it. The link itself goes with its namespace.

        If this raises, the slot is never used again.
        """
        pairs = [(slot, each) for each in peers]
        # Deleting a pair that is missing would fail, so each is added first.
        self.router.firewall.run(
            firewall.change_peers("add", pairs) + firewall.change_peers("delete", pairs)
        )
        if wire := self._wires.pop(slot, None):
            self._users[wire.chain] -= 1

    def _drop_unused_classes(self) -> None:
        unused = [each for each in self._classes if not self._users[each]]
        if len(unused) > _MAX_UNUSED_CLASSES:
            self.router.firewall.run(
                "".join(firewall.remove_class(self._classes[each]) for each in unused)
            )
            for each in unused:
                del self._classes[each], self._users[each]
