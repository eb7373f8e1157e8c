"""Keeps the router in step with the sandboxes: their slots, rules' classes and peers. It blocks."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from dsec.isolation.backend import Instance
from dsec.isolation.network import addresses, firewall
from dsec.isolation.network.router import Router

_MOST_UNUSED_CLASSES = 64


class Wire(NamedTuple):
    instance: Instance
    slot: int
    rule_class: int
    chain: str


class Wiring:
    def __init__(
        self, earlier_router: int | None, wires: list[Wire], peers: Iterable[tuple[int, int]]
    ) -> None:
        """Those are of the sandboxes that an earlier daemon had linked."""
        self.router = Router(earlier_router)
        self._wires = {each.slot: each for each in wires}
        self._classes = {each.chain: each.rule_class for each in wires if each.chain}
        self._users = Counter(each.chain for each in wires)
        self._numbers = itertools.count(max(self._classes.values(), default=0) + 1)
        self._slots = itertools.cycle(addresses.SLOTS)
        self.broken: list[int] = []
        """The slots of those of them that could not be linked again."""
        try:
            self.router.firewall.run(
                firewall.whole({n: c for c, n in self._classes.items()}, peers)
            )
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
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, fd := wire.instance.open_network())
            self.router.link(wire.slot, wire.rule_class, fd, has_tap=wire.instance.has_tap)

    def plan(self, instance: Instance, slot: int | None, chain: str) -> Wire:
        if chain and chain not in self._classes:
            self.router.firewall.run(firewall.add_class(number := next(self._numbers), chain))
            self._classes[chain] = number
        free = (
            each
            for each in self._slots
            if each not in self._wires and not self.router.has_link(each)
        )
        return Wire(instance, slot or next(free), self._classes.get(chain, 0), chain)

    def connect(self, wire: Wire, peers: Iterable[int]) -> None:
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
        """Its link goes with its namespace. If this raises, the slot is never used again."""
        pairs = [(slot, each) for each in peers]
        self.router.firewall.run(
            firewall.change_peers("add", pairs) + firewall.change_peers("delete", pairs)
        )
        if wire := self._wires.pop(slot, None):
            self._users[wire.chain] -= 1

    def _drop_unused_classes(self) -> None:
        unused = [each for each in self._classes if not self._users[each]]
        if len(unused) > _MOST_UNUSED_CLASSES:
            self.router.firewall.run(
                "".join(firewall.remove_class(self._classes[each]) for each in unused)
            )
            for each in unused:
                del self._classes[each], self._users[each]
