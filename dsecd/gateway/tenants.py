"""What the gateway knows of each sandbox: its rules, its names and its open flows."""

import contextlib
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import trio

from dsec.dsecd.gateway.host import Host
from dsec.dsecd.gateway.shared import SERVICE_DOMAIN, Outages
from dsec.dsecd.tally import Tally
from dsec.isolation.network import addresses
from dsec.isolation.network.addresses import NAMES, Address
from dsec.isolation.network.rules import Rule, Rules

MAX_FLOWS = 512
_FAIR_FLOWS = 32
_MOST_NAMES = 4096


class Denied(Exception):
    """Its argument is the event's subject."""


@dataclass(eq=False)
class Flow:
    cut: Callable[[], None]
    check: Callable[[], object] = lambda: None
    """Raises Denied once the rules no longer allow it."""


class Tenant:
    def __init__(self, id: str, slot: int, events: Tally, host: Host, outages: Outages) -> None:
        self.id, self.slot, self.events, self.host = id, slot, events, host
        self.rules = Rules({})
        self.peers: dict[str, int] = {}
        """The slots of its group's members, by alias."""
        self.service_hosts: dict[str, str] = {}
        """Names that lead to a service in place of their own host."""
        self.closed_hosts: list[str] = []
        self.names: dict[Address, str] = {}
        self.flows: set[Flow] = set()
        self.datagram_flows: dict[trio.CancelScope, None] = {}
        """The one that has been idle longest comes first."""
        self.lookups, self.documents = trio.Semaphore(8), trio.Semaphore(8)
        self.queries = 0
        self.last_outage = ""
        self._outages = outages

    def update(self, settings: dict[str, Any]) -> None:
        self.rules, self.peers = Rules(settings["rules"]), settings["peers"]
        self.service_hosts, self.closed_hosts = settings["service_hosts"], settings["closed_hosts"]
        for flow in [*self.flows]:
            try:
                flow.check()
            except Denied:
                flow.cut()

    def note_outage(self, cause: str) -> None:
        self.last_outage = cause
        self._outages.note(self.slot, now := time.monotonic(), now)

    def address_for(self, name: str) -> Address:
        if len(self.names) >= _MOST_NAMES:
            del self.names[next(iter(self.names))]
        number = zlib.crc32(name.encode())
        while self.names.setdefault(address := NAMES[2 + number % 65000], name) != name:
            number += 1
        return address

    def service_of(self, name: str) -> str | None:
        """It may be off."""
        if name.endswith(SERVICE_DOMAIN):
            service = name.removesuffix(SERVICE_DOMAIN)
            return service if self.rules.services.get(service) else None
        return None if self.rules.for_name(name) else self.service_hosts.get(name)

    def rules_on(self, name: str) -> list[Rule]:
        """The upstream of a service that is off is closed unless a rule names it."""
        is_closed = name in self.closed_hosts or name.endswith(SERVICE_DOMAIN)
        return self.rules.for_name(name) + [Rule(name, False)] * is_closed

    def rule_on(self, name: str, port: int) -> Rule | None:
        return next((each for each in self.rules_on(name) if each.covers(port, "tcp")), None)

    @property
    def denies_names(self) -> bool:
        return bool(self.closed_hosts) or not all(each.allows for each in self.rules.on_names)

    def may_reach(self, address: Address, port: int, protocol: str, by: Rule | None = None) -> bool:
        """`by` is the rule on the name that has led to it."""
        first = next(iter(self.rules.for_address(address, port, protocol)), None)
        if self.host.is_own(address):
            return bool(first and first.allows and first.is_exact)
        if by:
            return by.allows and self.rules.lets_name_lead_to(by, address, port)
        return bool(first and first.allows)


class Tenants:
    def __init__(self, most_flows: int) -> None:
        self.by_slot: dict[int, Tenant] = {}
        self._most_flows, self._flows = most_flows, 0

    def of(self, source: Address) -> Tenant | None:
        return self.by_slot.get(addresses.slot_of(source) or 0)

    def has_room_for(self, tenant: Tenant) -> bool:
        """Half of the node's flows are kept for sandboxes that have few."""
        has_few = len(tenant.flows) < _FAIR_FLOWS
        if len(tenant.flows) < MAX_FLOWS and self._flows < self._most_flows // (2 - has_few):
            return True
        if has_few:
            tenant.note_outage("the gateway has no room for more connections")
        else:
            tenant.events.note("limit", "connections")
        return False

    @contextlib.contextmanager
    def holding(self, tenant: Tenant, flow: Flow) -> Iterator[None]:
        tenant.flows.add(flow)
        self._flows += 1
        try:
            yield
        finally:
            tenant.flows.remove(flow)
            self._flows -= 1
