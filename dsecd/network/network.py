"""The sandboxes that have a link. The router and the gateway start with the first.

A change goes on record first, and whenever either is new it is brought in line with the records.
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

if TYPE_CHECKING:
    from dsec.dsecd.network.wiring import Wiring
from libdsec.results import SandboxInfo

log = logging.getLogger("dsec.network")

MAX_MEMBERS = 64
_RESTART_PAUSE_S = 1


def _group_of(info: SandboxInfo) -> tuple[str, str | None, str | None]:
    return info.project, info.job, info.group


def _slot(sandbox: Sandbox) -> int:
    return sandbox.setup.slot or 0


def _peers(sandbox: Sandbox) -> list[int]:
    return [_slot(each) for each in sandbox.members if each is not sandbox]


class Network:
    def __init__(
        self,
        starter: GatewayStarter,
        services: ServiceSettings,
        records: Records,
        nursery: trio.Nursery,
    ) -> None:
        self.services = services
        self.linked: dict[int, Sandbox] = {}
        self._starter, self._records, self._nursery = starter, records, nursery
        self._groups: dict[tuple[str, str | None, str | None], list[Sandbox]] = {}
        self._wiring: Wiring | None = None
        self._gateway: Gateway | None = None
        self._monitor: GatewayMonitor | None = None
        self._outages: OutageLog | None = None
        self._turn = trio.Lock()
        self._is_closing = False
        firewall.keep_low_descriptors()

    async def adopt(self, sandboxes: Iterable[Sandbox]) -> None:
        for each in sandboxes:
            if each.setup.slot:
                self._enter(each)
        async with self._turn:  # some may end meanwhile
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

    def _enter(self, sandbox: Sandbox) -> None:
        info = sandbox.info
        if info.group and _slot(sandbox) not in self.linked:
            sandbox.join(self._groups.setdefault(_group_of(info), []))
        self.linked[_slot(sandbox)] = sandbox
        sandbox.service_variables = self.services.variables(Rules(info.network_rules))

    def _new_wiring(self, gateway: Gateway | None) -> "Wiring":
        """It blocks."""
        from dsec.dsecd.network.wiring import Wire, Wiring  # late: pyroute2 is slow to import

        wires = [
            Wire(
                each.instance,
                slot,
                each.setup.rule_class,
                firewall.chain_of(Rules(each.info.network_rules)),
            )
            for slot, each in self.linked.items()
        ]
        pairs = (itertools.combinations(map(_slot, each), 2) for each in self._groups.values())
        return Wiring(gateway.open_router() if gateway else None, wires, itertools.chain(*pairs))

    async def _start(self, earlier: Gateway | None = None) -> Gateway:
        """Call it in turn, and shielded."""
        if self._gateway and self._gateway.is_alive():
            return self._gateway
        if self._is_closing:
            raise Unavailable("the node is shutting down")
        if self._gateway:
            await self._gateway.gone.wait()
        firewall.load_library()
        try:
            (self._starter.folder / "events").mkdir(mode=0o700, parents=True, exist_ok=True)
            self._outages = self._outages or OutageLog(self._starter.folder)
            if self._wiring is None:
                self._wiring = await trio.to_thread.run_sync(self._new_wiring, earlier)
                for slot in self._wiring.broken:
                    self.linked[slot].end("network_lost", "platform")
            gateway = earlier or await self._starter.start(self._wiring.router.fd)
        except OSError as error:
            if earlier:
                earlier.kill()
                await earlier.wait()
            if str(error).startswith("nftables"):
                raise Unsupported(f"the kernel lacks what network rules need: {error}") from None
            raise Unavailable(f"cannot set up the node's network: {error}") from None
        senders = self._wiring.router.firewall.senders
        monitor = GatewayMonitor(gateway, self._outages, self.linked, senders)
        self._nursery.start_soon(monitor.run)
        self._nursery.start_soon(self._watch, gateway)
        try:
            for slot in {*gateway.earlier_slots}.difference(self.linked):
                await gateway.call("remove", slot=slot)
            for each in self.linked.values():
                await self._tell(gateway, each)
        except DSecError:
            gateway.kill()
            raise
        if self._monitor:
            await self._monitor.account()  # the rest of the previous gateway's absence
        elif not earlier:  # it died while no daemon ran, and the router with it
            note_death_for_all(self._outages, self.linked, 0)
        self._gateway, self._monitor = gateway, monitor
        return gateway

    async def _watch(self, gateway: Gateway) -> None:
        await gateway.wait()
        if not self._is_closing:
            log.error("the gateway has died", extra={"pid": gateway.pid})
        while self.linked and not self._is_closing:
            await trio.sleep(_RESTART_PAUSE_S)
            with contextlib.suppress(DSecError):
                await self._running()
                return

    async def _running(self) -> Gateway:
        async with self._turn:
            with trio.CancelScope(shield=True):
                return await self._start()
        raise AssertionError("a shielded scope was cancelled")

    async def _define(self, gateway: Gateway, name: str) -> shared.Service:
        self.services.kind_of(name)
        service = await self.services.settled(name)
        if name not in gateway.services:
            await gateway.call("service", name=name, fields=service)
            gateway.services.add(name)
        return service

    async def check(self, rules: Rules) -> None:
        """Raises unless the node can enforce them."""
        for name, rule in rules.services.items():
            if self.services.kind_of(name) not in ("pypi", "npm") and rule and any(rule):
                raise Unsupported(f"{name} cannot withhold packages; give True or False")
            if rule and any(rule) and rules.opens_everywhere:
                raise InvalidArgument(
                    f"{name} cannot withhold packages beside '*', which opens every mirror"
                )
        gateway = await self._running()
        for name, rule in rules.services.items():
            if rule:
                await self._define(gateway, name)
            elif rules.opens_everywhere:  # it is slow the first time, so it is done out of turn
                with contextlib.suppress(Unsupported):
                    await self._define(gateway, name)
            if rule and rule.released_before is not None:
                await gateway.call("check_dates", name=name)

    async def _tell(self, gateway: Gateway, sandbox: Sandbox) -> None:
        rules, closed = Rules(sandbox.info.network_rules), list[str | None]()
        for name, rule in rules.services.items():
            if rule or rules.opens_everywhere:
                with contextlib.suppress(InvalidArgument, Unsupported):  # it may have no upstream
                    urls = (await self._define(gateway, name)).upstreams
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
            for alias in {*other.aliases}.intersection(info.aliases):
                raise AlreadyExists(
                    f"the sandbox {other.id[:12]} of the group has the alias {alias!r}"
                )

    async def apply(self, sandbox: Sandbox, rules: Rules, service_hosts: dict[str, str]) -> None:
        """They are in force when it returns."""
        async with self._turn:
            with trio.CancelScope(shield=True):
                gateway, is_new = await self._start(), not sandbox.setup.slot
                assert self._wiring and self._outages
                self._check_group(sandbox)
                try:
                    place = (sandbox.instance, sandbox.setup.slot, firewall.chain_of(rules))
                    wire = await trio.to_thread.run_sync(self._wiring.plan, *place)
                    sandbox.aether.check()
                    address = str(addresses.of_slot(wire.slot)[0])
                    info = dataclasses.replace(
                        sandbox.info, network_rules=rules.given, address=address
                    )
                    setup = dataclasses.replace(
                        sandbox.setup,
                        slot=wire.slot,
                        rule_class=wire.rule_class,
                        service_hosts=service_hosts,
                    )
                    self._records.update(info, setup)
                    sandbox.info, sandbox.setup = info, setup
                    self._enter(sandbox)
                    if is_new:
                        self._outages.clear(wire.slot)
                    await trio.to_thread.run_sync(self._wiring.connect, wire, _peers(sandbox))
                except (OSError, RuntimeError) as error:
                    sandbox.end("network_lost", "platform", str(error))
                sandbox.aether.check()
                try:
                    for each in [*sandbox.members]:
                        await self._tell(gateway, each)
                except DSecError:
                    gateway.kill()  # so that it cannot go on by the old rules
                    raise

    async def leave(self, sandbox: Sandbox) -> list[Row]:
        """For one that has ended. Gives its events."""
        async with self._turn:
            peers, info, others = _peers(sandbox), sandbox.info, sandbox.leave()
            if not others:
                self._groups.pop(_group_of(info), None)
            self.linked.pop(_slot(sandbox), None)
            with contextlib.suppress(OSError, RuntimeError):
                if self._wiring:
                    await trio.to_thread.run_sync(self._wiring.disconnect, _slot(sandbox), peers)
            with contextlib.suppress(DSecError):
                if gateway := self._gateway:
                    await gateway.call("remove", slot=_slot(sandbox))
                    for each in others:
                        await self._tell(gateway, each)
        return self.take_events(info.id)

    def take_events(self, sandbox_id: str) -> list[Row]:
        rows = shared.read_events(file := self._starter.folder / "events" / sandbox_id)
        with contextlib.suppress(OSError):
            os.unlink(file)
        return rows

    async def events(self, sandbox: Sandbox) -> list[Row]:
        with contextlib.suppress(DSecError):
            if self._gateway:
                await self._gateway.call("flush", slot=_slot(sandbox))
        return shared.read_events(self._starter.folder / "events" / sandbox.info.id)

    async def outages(self, sandbox: Sandbox, since: float) -> list[Entry]:
        """Return the outages that have touched a linked sandbox, and ended no earlier than that."""
        if not (self._monitor and self._outages):
            return []
        await self._monitor.update(_slot(sandbox))
        return self._outages.since(_slot(sandbox), since)

    async def close(self) -> None:
        """For when no sandbox is left."""
        self._is_closing = True
        async with self._turn:
            if self._gateway and self._gateway.is_alive():
                self._gateway.kill()
            if self._gateway:
                await self._gateway.gone.wait()
