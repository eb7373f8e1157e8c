"""What the gateway knows of each sandbox: its rules, its names and its open flows."""

import contextlib
import time
import zlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import trio

from dsec.dsecd.core.tally import Tally
from dsec.dsecd.gateway.host import Host
from dsec.dsecd.gateway.liveness import Liveness
from dsec.dsecd.gateway.lookups import LookupLimiter, Lookups
from dsec.dsecd.gateway.outage_log import NetworkPart, OutageLog
from dsec.dsecd.gateway.shared import SERVICE_DOMAIN
from dsec.dsecd.gateway.upstream_proxy import Proxies
from dsec.dsecd.gateway.waits import WatchedWait
from dsec.isolation.network import addresses
from dsec.isolation.network.addresses import NAMES, Address
from dsec.isolation.network.rules import Rule, parse_rules

MAX_FLOWS = 512
_FAIR_FLOWS = 32
_MAX_NAMES = 4096
# These bound one sandbox's concurrent requests to upstreams, so that it cannot overload one.
_MAX_DOCUMENTS = 8
_MAX_DOWNLOADS = 32


class Denied(Exception):
    """The sandbox's rules forbid a flow. The argument is the subject of the event to record."""


@dataclass(eq=False)
class Flow:
    """An open TCP connection or UDP flow, which a change of rules may cut."""

    cut: Callable[[], None]
    check: Callable[[], object] = lambda: None
    """A function that raises Denied once the rules no longer allow the flow."""


class Facilities(NamedTuple):
    """The parts of the gateway that all its sandboxes share."""

    host: Host
    lookups: Lookups
    proxies: Proxies
    outages: OutageLog
    liveness: Liveness
    start_task: Callable[..., None]


class SandboxState:
    """One sandbox, as the gateway knows it."""

    def __init__(self, id: str, slot: int, events: Tally, facilities: Facilities) -> None:
        self.id = id
        self.slot = slot
        self.events = events
        self.host = facilities.host
        self.proxies = facilities.proxies
        self.hostname = ""
        self.rules = parse_rules({})
        self.peers: dict[str, int] = {}
        """The slots of its group's members, by alias."""
        self.service_hosts: dict[str, str] = {}
        """Names that lead to a service in place of their own host."""
        self.closed_hosts: list[str] = []
        """The upstreams' hosts of the services that are off."""
        self.names: dict[Address, str] = {}
        """The name behind each stand-in address that `address_for` has given out."""
        self.flows: set[Flow] = set()
        self.datagram_flows: dict[trio.CancelScope, None] = {}
        """Its UDP flows, as an ordered set. The one that has been idle longest comes first."""
        self.lookup_limiter = LookupLimiter()
        self.documents = trio.Semaphore(_MAX_DOCUMENTS)
        self.downloads = trio.Semaphore(_MAX_DOWNLOADS)
        self.parsing = trio.CapacityLimiter(1)
        """A thread that parses holds the interpreter's lock, so several would stall the gateway."""
        self.queries = 0
        self.empty_answers: dict[tuple[str, int], float] = {}
        """When it last got an empty answer, for each allowed name and type of record."""
        self.doubts: set[WatchedWait] = set()
        """Its requests that have failed or are slow, and so await a probe's verdict."""
        self.is_removed = False
        self._facilities = facilities

    def update(self, settings: dict[str, Any]) -> None:
        """Take new settings from the daemon, and cut the flows that they no longer allow."""
        self.rules = parse_rules(settings["rules"])
        self.peers = settings["peers"]
        self.service_hosts = settings["service_hosts"]
        self.closed_hosts = settings["closed_hosts"]
        self.hostname = settings["hostname"]
        for flow in [*self.flows]:
            try:
                flow.check()
            except Denied:
                flow.cut()

    def start_task(self, work: Callable[..., Awaitable[object]], *arguments: object) -> None:
        """Start work that is not cancelled along with a connection."""
        self._facilities.start_task(work, *arguments)

    async def resolve(self, name: str) -> list[Address]:
        """Return a name's addresses, as `Lookups.resolve` does."""
        return await self._facilities.lookups.resolve(self, name)

    async def resolve_if_possible(self, name: str) -> list[Address]:
        return await self._facilities.lookups.resolve_if_possible(self, name)

    def note_outage(
        self, part: NetworkPart, cause: str, start: float | None = None, *, is_delay: bool = False
    ) -> None:
        """Record that a part of the network has failed this sandbox, from `start` until now."""
        if not self.is_removed:  # its slot may be another's by now
            start = start or time.monotonic()
            self._facilities.outages.note(self.slot, part, cause, start, is_delay=is_delay)

    @contextlib.contextmanager
    def in_progress(self) -> Iterator[None]:
        """Show the daemon that a stall or the death of the gateway would touch this sandbox."""
        self._facilities.liveness.in_progress[self.slot] += 1
        try:
            yield
        finally:
            self._facilities.liveness.in_progress[self.slot] -= 1

    def add_doubt(self, wait: WatchedWait) -> None:
        if wait not in self.doubts:
            self.doubts.add(wait)
            self._facilities.liveness.in_doubt[self.slot] += 1

    def remove_doubt(self, wait: WatchedWait) -> None:
        if wait in self.doubts:
            self.doubts.remove(wait)
            self._facilities.liveness.in_doubt[self.slot] -= 1

    def address_for(self, name: str) -> Address:
        """Return a stand-in address for a name, by which a later connection reveals the name."""
        if len(self.names) >= _MAX_NAMES:
            del self.names[next(iter(self.names))]
        number = zlib.crc32(name.encode())
        while True:
            address = NAMES[2 + number % 65000]
            if self.names.setdefault(address, name) == name:
                return address
            number += 1

    def service_of(self, name: str) -> str | None:
        """Return the service that a host name leads to, if any. That service may be off."""
        if name.endswith(SERVICE_DOMAIN):
            service = name.removesuffix(SERVICE_DOMAIN)
            return service if service in self.rules.services else None
        return None if self.rules.for_name(name) else self.service_hosts.get(name)

    def rules_on(self, name: str) -> list[Rule]:
        """Return the rules that match a name, with the one that takes precedence first.

        The upstream of a service that is off is closed unless a rule names it.
        """
        rules = self.rules.for_name(name)
        if name in self.closed_hosts or name.endswith(SERVICE_DOMAIN):
            return [*rules, Rule(name, False)]
        return rules

    def rule_on(self, name: str, port: int) -> Rule | None:
        """Return the rule that decides on a TCP connection to this name and port, if any."""
        return next((each for each in self.rules_on(name) if each.covers(port, "tcp")), None)

    @property
    def denies_names(self) -> bool:
        return bool(self.closed_hosts) or not all(each.allows for each in self.rules.on_names)

    def has_way_to(self, address: Address) -> bool:
        """Say whether the host has a route to an address, or a proxy that may have one."""
        return self.host.has_route(address) or bool(self.proxies.for_address(address, 443, None))

    def may_reach(self, address: Address, port: int, protocol: str, by: Rule | None = None) -> bool:
        """Say whether the rules allow an address. `by` is the rule on the name that led to it."""
        first = next(iter(self.rules.for_address(address, port, protocol)), None)
        if self.host.is_own(address):
            return bool(first and first.allows and first.is_exact)
        if by:
            return by.allows and self.rules.lets_name_lead_to(by, address, port)
        return bool(first and first.allows)


class SandboxTable:
    """The gateway's sandboxes by slot, and the count of the flows that they have open.

    `take_offer` is called with the slot of a sender that is not in the table, and may add it.
    """

    def __init__(self, max_flows: int, take_offer: Callable[[int], None]) -> None:
        self._take_offer = take_offer
        self.by_slot: dict[int, SandboxState] = {}
        self._max_flows = max_flows
        self._flows = 0

    def of(self, source: Address) -> SandboxState | None:
        """Return the sandbox that has this address, if any."""
        slot = addresses.slot_of(source)
        if slot is None:
            return None
        if slot not in self.by_slot:
            self._take_offer(slot)
        return self.by_slot.get(slot)

    def admits_flow(self, sandbox: SandboxState) -> bool:
        """Say whether the sandbox may open another flow, and record the reason if it may not.

        Half of the node's flows are kept for sandboxes that have few.
        """
        has_few = len(sandbox.flows) < _FAIR_FLOWS
        node_limit = self._max_flows if has_few else self._max_flows // 2
        if len(sandbox.flows) < MAX_FLOWS and self._flows < node_limit:
            return True
        if has_few:
            sandbox.note_outage("gateway", "the gateway has no room for more connections")
        else:
            sandbox.events.note("limit", "connections")
        return False

    @contextlib.contextmanager
    def holding(self, sandbox: SandboxState, flow: Flow) -> Iterator[None]:
        """Count a flow as open for as long as the block runs."""
        sandbox.flows.add(flow)
        self._flows += 1
        try:
            with sandbox.in_progress():
                yield
        finally:
            sandbox.flows.remove(flow)
            self._flows -= 1
