"""Connects sandboxes to the router and the gateway, which start when the first one needs them.

Each change is written to the sandbox's record first. Whenever the router or the gateway is new, it
is brought in line with the records.
"""

import contextlib
import dataclasses
import itertools
import logging
import os
import urllib.parse
from collections.abc import Iterable
from typing import TYPE_CHECKING

import trio

from dsec.dsecd.common.blocking import run_blocking, run_cleanup
from dsec.dsecd.common.service import restart
from dsec.dsecd.config.services import ServiceSettings
from dsec.dsecd.core.tally import Row
from dsec.dsecd.gateway import shared
from dsec.dsecd.gateway.outage_log import Entry, OutageLog
from dsec.dsecd.network.absences import GatewayMonitor, note_death_for_all
from dsec.dsecd.network.gateway_link import Gateway, GatewayStarter
from dsec.dsecd.sandboxes.records import Records
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.network import addresses, firewall
from dsec.isolation.network.rules import Rules
from libdsec.errors import AlreadyExists, DSecError, InvalidArgument, Unavailable, Unsupported
from libdsec.results import SandboxInfo

if TYPE_CHECKING:  # `_new_wiring` imports it when it is needed, since pyroute2 is slow to import
    from dsec.dsecd.network.wiring import Wiring

log = logging.getLogger("dsec.network")

MAX_MEMBERS = 64
"""The limit on the sandboxes in one group."""


def _group_of(info: SandboxInfo) -> tuple[str, str | None, str | None]:
    return info.project, info.job, info.group


def _slot(sandbox: Sandbox) -> int:
    return sandbox.setup.slot or 0


def _peers(sandbox: Sandbox) -> list[int]:
    """Return the slots of the other sandboxes in its group."""
    return [_slot(each) for each in sandbox.members if each is not sandbox]


class Network:
    """Owns the node's router and gateway, and knows which sandboxes are linked to them.

    One lock covers every change to the router and to the gateway's rules.
    """

    def __init__(
        self,
        starter: GatewayStarter,
        services: ServiceSettings,
        records: Records,
        nursery: trio.Nursery,
    ) -> None:
        self.services = services
        self.linked: dict[int, Sandbox] = {}
        """The sandboxes that have a link, by slot."""
        self._starter = starter
        self._records = records
        self._nursery = nursery
        self._groups: dict[tuple[str, str | None, str | None], list[Sandbox]] = {}
        self._wiring: Wiring | None = None
        self._gateway: Gateway | None = None
        self._monitor: GatewayMonitor | None = None
        self._outages: OutageLog | None = None
        self._lock = trio.Lock()
        self._is_closing = False
        firewall.keep_low_descriptors()

    async def adopt(self, sandboxes: Iterable[Sandbox]) -> None:
        """Take over the links of an earlier daemon's sandboxes, and its gateway if that runs."""
        for each in sandboxes:
            if each.setup.slot:
                self._register(each)
        async with self._lock:  # some may end meanwhile
            await self._take_over(await self._starter.take_over())

    async def _take_over(self, gateway: Gateway | None) -> None:
        if gateway and not self.linked:
            gateway.kill()
            await gateway.wait()
        elif self.linked:
            try:
                await self._start(gateway)
            except DSecError as error:
                for each in self.linked.values():
                    each.end("network_lost", "platform", str(error))

    def _register(self, sandbox: Sandbox) -> None:
        info = sandbox.info
        if info.group and _slot(sandbox) not in self.linked:
            sandbox.join(self._groups.setdefault(_group_of(info), []))
        self.linked[_slot(sandbox)] = sandbox
        sandbox.service_variables = self.services.variables(Rules(info.network_rules))

    def _new_wiring(self, gateway: Gateway | None) -> "Wiring":
        """Open the router of a running gateway, or a new one, and restore links. This blocks."""
        from dsec.dsecd.network.wiring import Wire, Wiring

        wires = [
            Wire(
                instance=each.instance,
                slot=slot,
                rule_class=each.setup.rule_class,
                chain=firewall.chain_of(Rules(each.info.network_rules)),
            )
            for slot, each in self.linked.items()
        ]
        peers: list[tuple[int, int]] = []
        for members in self._groups.values():
            peers += itertools.combinations(map(_slot, members), 2)
        return Wiring(gateway.open_router() if gateway else None, wires, peers)

    async def _start(self, earlier: Gateway | None = None) -> Gateway:
        """Return the gateway, after starting it or taking `earlier` over if none is running.

        The caller must hold the lock, and be shielded from cancellation.
        """
        if self._gateway and self._gateway.is_alive():
            return self._gateway
        if self._is_closing:
            raise Unavailable("the node is shutting down")
        if self._gateway:
            await self._gateway.gone.wait()
        firewall.load_library()
        try:
            (self._starter.directory / "events").mkdir(mode=0o700, parents=True, exist_ok=True)
            self._outages = self._outages or OutageLog(self._starter.directory)
            if self._wiring is None:
                self._wiring = await run_blocking(self._new_wiring, earlier)
                for slot in self._wiring.broken:
                    self.linked[slot].end("network_lost", "platform")
            gateway = earlier or await self._starter.start(self._wiring.router.fd)
        except (OSError, Unavailable) as error:
            if earlier:
                earlier.kill()
                await earlier.wait()
            if isinstance(error, Unavailable):
                raise
            if isinstance(error, firewall.NftablesError):
                raise Unsupported(f"the kernel lacks what network rules need: {error}") from None
            raise Unavailable(f"cannot set up the node's network: {error}") from None
        senders = self._wiring.router.firewall.senders
        monitor = GatewayMonitor(gateway, self._outages, self.linked, senders)
        self._nursery.start_soon(monitor.run)
        self._nursery.start_soon(self._restart_after_death, gateway)
        try:
            for slot in {*gateway.earlier_slots}.difference(self.linked):
                await gateway.call("remove", slot=slot)
            for each in self.linked.values():
                await self._send_rules(gateway, each)
        except DSecError:
            gateway.kill()
            raise
        if self._monitor:
            await self._monitor.account()  # the rest of the previous gateway's absence
        elif not earlier:  # it died while no daemon ran, and the router with it
            note_death_for_all(self._outages, self.linked, 0)
        self._gateway = gateway
        self._monitor = monitor
        return gateway

    async def _restart_after_death(self, gateway: Gateway) -> None:
        await gateway.wait()
        if not self._is_closing:
            log.error("the gateway has died", extra={"pid": gateway.pid})
        await restart(self._running_gateway, lambda: bool(self.linked) and not self._is_closing)

    async def _running_gateway(self) -> Gateway:
        async with self._lock:
            with trio.CancelScope(shield=True):
                return await self._start()
        raise AssertionError("a shielded scope was cancelled")

    async def _define_service(self, gateway: Gateway, name: str) -> shared.Service:
        """Return a service's settings, after sending them to the gateway if it lacks them."""
        self.services.kind_of(name)  # this raises for an unknown name
        service = await self.services.resolve(name)
        if name not in gateway.services:
            await gateway.call("service", name=name, fields=service)
            gateway.services.add(name)
        return service

    async def check(self, rules: Rules) -> None:
        """Raise unless the node can enforce these rules. This starts the gateway if need be."""
        for name, rule in rules.services.items():
            if self.services.kind_of(name) not in ("pypi", "npm") and rule and any(rule):
                raise Unsupported(f"{name} cannot withhold packages; give True or False")
            if rule and any(rule) and rules.opens_everywhere:
                raise InvalidArgument(
                    f"{name} cannot withhold packages beside '*', which opens every mirror"
                )
        gateway = await self._running_gateway()
        for name, rule in rules.services.items():
            if rule:
                await self._define_service(gateway, name)
            elif rules.opens_everywhere:  # this is slow the first time, so do it without the lock
                with contextlib.suppress(Unsupported):
                    await self._define_service(gateway, name)
            if rule and rule.released_before is not None:
                await gateway.call("check_dates", name=name)

    async def _send_rules(self, gateway: Gateway, sandbox: Sandbox) -> None:
        """Send the gateway a sandbox's rules, and the names by which it knows its group."""
        rules = Rules(sandbox.info.network_rules)
        closed: list[str | None] = []  # the upstream hosts of the services that are turned off
        for name, rule in rules.services.items():
            if rule or rules.opens_everywhere:
                with contextlib.suppress(InvalidArgument, Unsupported):  # it may have no upstream
                    urls = (await self._define_service(gateway, name)).upstreams
                    if not rule:
                        closed += (urllib.parse.urlsplit(each).hostname for each in urls)
        members = [
            each for each in sandbox.members if each.info.group and each.info.state != "ended"
        ]
        peers = {each.info.hostname.lower(): _slot(each) for each in members}
        peers |= {name: _slot(each) for each in members for name in each.info.aliases}
        await gateway.call(
            "set",
            id=sandbox.info.id,
            slot=_slot(sandbox),
            rules=rules.given,
            peers=peers,
            service_hosts=sandbox.setup.service_hosts,
            closed_hosts=closed,
            hostname=sandbox.info.hostname.lower(),
        )

    def _check_group(self, sandbox: Sandbox) -> None:
        """Raise if the sandbox's group is full, or if another member has one of its aliases."""
        info = sandbox.info
        members = self._groups.get(_group_of(info), ())
        others = [
            each.info for each in members if each is not sandbox and each.info.state != "ended"
        ]
        if len(others) >= MAX_MEMBERS:
            raise InvalidArgument(
                f"the group {info.group!r} has {MAX_MEMBERS} members, which is the limit"
            )
        for other in others:
            if taken := set(other.aliases).intersection(info.aliases):
                raise AlreadyExists(
                    f"the sandbox {other.id[:12]} of the group has the alias {min(taken)!r}"
                )

    async def apply(self, sandbox: Sandbox, rules: Rules, service_hosts: dict[str, str]) -> None:
        """Give a sandbox these rules, and a link if it has none. They hold when this returns."""
        async with self._lock:
            with trio.CancelScope(shield=True):
                gateway = await self._start()
                self._check_group(sandbox)
                await self._connect(sandbox, rules, service_hosts)
                sandbox.aether.check()
                try:
                    for each in list(sandbox.members):
                        await self._send_rules(gateway, each)
                except DSecError:
                    gateway.kill()  # so that it cannot go on by the old rules
                    raise

    async def _connect(self, sandbox: Sandbox, rules: Rules, service_hosts: dict[str, str]) -> None:
        """Record a sandbox's rules and slot, and change the router. If that fails, end it."""
        assert self._wiring and self._outages
        is_new = not sandbox.setup.slot
        try:
            wire = await run_blocking(
                self._wiring.plan, sandbox.instance, sandbox.setup.slot, firewall.chain_of(rules)
            )
        except (OSError, Unavailable) as error:
            sandbox.end("network_lost", "platform", str(error))
            return

        sandbox.aether.check()
        address = str(addresses.of_slot(wire.slot)[0])
        info = dataclasses.replace(sandbox.info, network_rules=rules.given, address=address)
        setup = dataclasses.replace(
            sandbox.setup, slot=wire.slot, rule_class=wire.rule_class, service_hosts=service_hosts
        )
        self._records.update(info, setup)
        sandbox.info = info
        sandbox.setup = setup
        self._register(sandbox)

        try:
            if is_new:
                self._outages.clear(wire.slot)
            await run_blocking(self._wiring.connect, wire, _peers(sandbox))
        except (OSError, Unavailable) as error:
            sandbox.end("network_lost", "platform", str(error))

    async def leave(self, sandbox: Sandbox) -> list[Row]:
        """Disconnect a sandbox that has ended, and return its network events."""
        async with self._lock:
            peers = _peers(sandbox)
            info = sandbox.info
            others = sandbox.leave()
            if not others:
                self._groups.pop(_group_of(info), None)
            self.linked.pop(_slot(sandbox), None)
            with contextlib.suppress(OSError):
                if self._wiring:
                    await run_cleanup(self._wiring.disconnect, _slot(sandbox), peers)
            with contextlib.suppress(DSecError):
                if gateway := self._gateway:
                    await gateway.call("remove", slot=_slot(sandbox))
                    for each in others:
                        await self._send_rules(gateway, each)
        return self.take_events(info.id)

    def take_events(self, sandbox_id: str) -> list[Row]:
        """Return the events that the gateway has written for a sandbox, and remove their file."""
        file = self._starter.directory / "events" / sandbox_id
        rows = shared.read_events(file)
        with contextlib.suppress(OSError):
            os.unlink(file)
        return rows

    async def events(self, sandbox: Sandbox) -> list[Row]:
        """Return a live sandbox's network events so far."""
        with contextlib.suppress(DSecError):
            if self._gateway:
                await self._gateway.call("flush", slot=_slot(sandbox))
        return shared.read_events(self._starter.directory / "events" / sandbox.info.id)

    async def outages(self, sandbox: Sandbox, since: float) -> list[Entry]:
        """Return the outages that have touched a linked sandbox, and ended no earlier than that."""
        if not (self._monitor and self._outages):
            return []
        await self._monitor.update(_slot(sandbox))
        return self._outages.since(_slot(sandbox), since)

    async def close(self) -> None:
        """Stop the gateway. Call this only when no sandbox is left."""
        self._is_closing = True
        async with self._lock:
            if self._gateway and self._gateway.is_alive():
                self._gateway.kill()
            if self._gateway:
                await self._gateway.gone.wait()
