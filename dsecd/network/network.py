"""Connects a shard's sandboxes to the router and the gateway.

The gateway hears of a sandbox's link or rules only once they are in its record. Whenever the router
or the gateway is new, it is brought in line with the records.
"""

import contextlib
import dataclasses
import logging
import os
import time
import urllib.parse
import weakref
from collections.abc import AsyncIterator, Iterable

import trio

from dsec.dsecd.common.board import Board, Figure
from dsec.dsecd.common.service import restart
from dsec.dsecd.config.services import WITH_PACKAGE_RULES, ServiceSettings
from dsec.dsecd.core.tally import Row
from dsec.dsecd.gateway import shared
from dsec.dsecd.gateway.outage_log import Entry, OutageLog
from dsec.dsecd.network.absences import GatewayMonitor, note_death_for_all
from dsec.dsecd.network.gateway_link import Gateway, GatewayStarter
from dsec.dsecd.network.keeper import NetworkKeeper
from dsec.dsecd.network.wiring import End, Link, Wiring
from dsec.dsecd.sandboxes.records import Records
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.network import addresses, firewall
from dsec.isolation.network.reuse import Namespace
from dsec.isolation.network.rules import Rules, parse_rules
from libdsec.errors import AlreadyExists, DSecError, InvalidArgument, Unavailable, Unsupported
from libdsec.results import SandboxInfo

log = logging.getLogger("dsec.network")

MAX_MEMBERS = 64
"""The limit on the sandboxes in one group."""


def _group_of(info: SandboxInfo) -> tuple[str, str | None, str | None]:
    return info.project, info.job, info.group


def _lock_name(info: SandboxInfo) -> object:
    return _group_of(info) if info.group else info.id


def _slot(sandbox: Sandbox) -> int:
    return sandbox.setup.slot or 0


def _end_of(sandbox: Sandbox) -> End:
    return End(sandbox.instance.open_network, sandbox.instance.has_tap)


class Network:
    """Knows which of a shard's sandboxes are linked, and keeps the gateway told of their rules.

    Changes to one sandbox, or to one group, are made in turn. All others are made at once.
    """

    def __init__(
        self,
        *,
        keeper: NetworkKeeper,
        starter: GatewayStarter,
        services: ServiceSettings,
        records: Records,
        board: Board,
        nursery: trio.Nursery,
    ) -> None:
        self.services = services
        self.linked: dict[int, Sandbox] = {}
        """The sandboxes that have a link, by slot."""
        self._links: dict[int, Link] = {}
        self._keeper = keeper
        self._starter = starter
        self._records = records
        self._board = board
        self._nursery = nursery
        self._groups: dict[tuple[str, str | None, str | None], list[Sandbox]] = {}
        self._wiring = Wiring(keeper, board)
        self._gateway: Gateway | None = None
        self._last_started_at = 0.0
        """When the gateway was started that this shard last tried to attach to."""
        self._monitor: GatewayMonitor | None = None
        self._outages: OutageLog | None = None
        self._attaching = trio.Lock()
        self._locks = weakref.WeakValueDictionary[object, trio.Lock]()
        self._is_closing = False
        firewall.keep_low_descriptors()

    async def adopt(self, sandboxes: Iterable[Sandbox]) -> None:
        """Take over the links of the adopted sandboxes, and undo those of the lost ones."""
        for each in sandboxes:
            if each.setup.slot:
                chain = firewall.chain_of(parse_rules(each.info.network_rules))
                link = self._wiring.adopt(each.setup.slot, chain, each.setup.rule_class)
                self._register(each, link)
        chains = {link.chain for link in self._links.values()}
        self._keeper.drop_other_classes(self._board.row, chains)
        lost = [slot for slot in self._wiring.own_slots() if slot not in self.linked]
        if not (self.linked or lost):
            self._board[Figure.STALLS_ACCOUNTED_UNTIL].own = 0
            return
        try:
            try:
                gateway = await self._running_gateway()
            except Unavailable:  # It had stalled, or has just died. A new one can serve them too.
                await self._keeper.end_gateway(self._last_started_at)
                gateway = await self._running_gateway()
            for slot in lost:
                await self._keeper.part(slot)
                await gateway.remove_sandbox(slot)
                self._wiring.free_slot(slot)
        except (DSecError, OSError) as error:
            for each in self.linked.values():
                each.end("network_lost", "platform", str(error))

    def _register(self, sandbox: Sandbox, link: Link) -> None:
        info = sandbox.info
        if info.group and link.slot not in self.linked:
            sandbox.join(self._groups.setdefault(_group_of(info), []))
        self.linked[link.slot] = sandbox
        self._links[link.slot] = link
        rules = parse_rules(info.network_rules)
        sandbox.service_variables = self.services.variables(rules, sandbox.setup.service_hosts)

    async def _running_gateway(self) -> Gateway:
        """Return the gateway, after having one started and attaching to it if none is running."""
        if self._gateway and self._gateway.is_alive() and not self._attaching.locked():
            return self._gateway
        async with self._attaching:
            with trio.CancelScope(shield=True):
                if not (self._gateway and self._gateway.is_alive()):
                    await self._attach()
        assert self._gateway
        return self._gateway

    async def _attach(self) -> None:
        """Attach to the gateway, and send it the rules of all the linked sandboxes."""
        if self._is_closing:
            raise Unavailable("the node is shutting down")
        running = await self._keeper.ensure_running()
        self._last_started_at = running.gateway_started_at
        if self._outages is None:
            await self._open_router(running.router_path)
        assert self._outages
        gateway = await self._starter.attach()
        accounted_until = self._board[Figure.STALLS_ACCOUNTED_UNTIL]
        accounted_until.own = accounted_until.own or time.monotonic()
        monitor = GatewayMonitor(
            gateway, self._outages, self.linked, self._keeper.senders, accounted_until
        )
        self._nursery.start_soon(monitor.run)
        self._nursery.start_soon(self._restart_after_death, gateway)
        try:
            await gateway.open_pipeline(self._nursery)
            for each in [*self.linked.values()]:
                await self._send_rules(gateway, each)
        except DSecError:
            gateway.kill()
            raise
        last_used = self._board[Figure.GATEWAY_STARTED_AT]
        if self._monitor:
            await self._monitor.account()  # the rest of the previous gateway's absence
        elif last_used.own != running.gateway_started_at:  # it died while nobody was watching
            note_death_for_all(self._outages, self.linked, 0)
        last_used.own = running.gateway_started_at
        self._gateway = gateway
        self._monitor = monitor

    async def _open_router(self, path: str) -> None:
        """Open the router for the first time, and restore the adopted sandboxes' links."""
        try:
            await self._wiring.open(path)
            links = [(self._links[slot], _end_of(each)) for slot, each in self.linked.items()]
            for link in await self._wiring.restore(links):
                if sandbox := self.linked.get(link.slot):
                    sandbox.end("network_lost", "platform")
            self._outages = OutageLog(self._starter.directory, "daemon")
        except OSError as error:
            raise Unavailable(f"cannot set up the node's network: {error}") from None

    async def _restart_after_death(self, gateway: Gateway) -> None:
        await gateway.wait()
        await restart(self._running_gateway, lambda: bool(self.linked) and not self._is_closing)

    async def _define_service(self, gateway: Gateway, name: str) -> shared.Service:
        """Return a service's settings, after sending them to the gateway if it lacks them."""
        self.services.kind_of(name)  # this raises for an unknown name
        service = await self.services.resolve(name)
        if name not in gateway.services:
            gateway.check_serves(service)
            await gateway.call("service", name=name, fields=service)
            gateway.services.add(name)
        return service

    async def check(self, rules: Rules) -> None:
        """Raise unless the node can enforce these rules. This starts the gateway if need be."""
        for name, rule in rules.services.items():
            if self.services.kind_of(name) not in WITH_PACKAGE_RULES and rule and any(rule):
                raise Unsupported(f"{name} cannot withhold packages; give True or False")
            if rule:
                self.services.check_withheld_names(name, rule)
            if rule and any(rule) and rules.opens_everywhere:
                raise InvalidArgument(
                    f"{name} cannot withhold packages beside '*', which opens every mirror"
                )
        gateway = await self._running_gateway()
        for name, rule in rules.services.items():
            if rule:
                await self._define_service(gateway, name)
            elif rules.opens_everywhere:  # this is slow the first time, so do it early
                with contextlib.suppress(Unsupported):
                    await self._define_service(gateway, name)
            if rule and rule.released_before is not None:
                await gateway.call("check_dates", name=name)

    async def _send_rules(self, gateway: Gateway, sandbox: Sandbox) -> None:
        """Send the gateway a sandbox's rules, and the names by which it knows its group."""
        rules = parse_rules(sandbox.info.network_rules)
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
        if self.linked.get(_slot(sandbox)) is not sandbox:  # It has left meanwhile.
            return
        settings = {
            "id": sandbox.info.id,
            "rules": rules.given,
            "peers": peers,
            "service_hosts": sandbox.setup.service_hosts,
            "closed_hosts": closed,
            "hostname": sandbox.info.hostname.lower(),
        }
        # The gateway probes a service as soon as it is first turned on, so it has to hear of that.
        turned_on = {name for name, rule in rules.services.items() if rule}
        may_offer = turned_on <= gateway.used_services
        gateway.used_services |= turned_on
        await gateway.set_sandbox(_slot(sandbox), settings, may_offer=may_offer)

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

    @contextlib.asynccontextmanager
    async def _turn_of(self, info: SandboxInfo) -> AsyncIterator[None]:
        """Keep other changes to a sandbox and its group out. The block cannot be cancelled."""
        lock = self._locks.setdefault(_lock_name(info), trio.Lock())
        try:
            lock.acquire_nowait()
        except trio.WouldBlock:
            await lock.acquire()
        try:
            with trio.CancelScope(shield=True):
                yield
        finally:
            lock.release()

    def is_being_changed(self, sandbox: Sandbox) -> bool:
        """Say whether a sandbox may be about to get its link."""
        return _lock_name(sandbox.info) in self._locks

    async def link_ahead(self, namespace: Namespace, chain: str) -> None:
        """Link a namespace that no sandbox has yet. Until one has, the gateway denies it all."""
        await self._running_gateway()
        end = End(lambda: os.dup(namespace.fd), has_tap=False)
        namespace.link = await self._new_link(end, chain, namespace)

    async def _new_link(self, end: End, chain: str, namespace: Namespace | None) -> Link:
        try:
            return await self._wiring.new_link(end, chain)
        except BaseException:
            if namespace:  # It may have half a link.
                namespace.spoil()
            raise

    async def apply(self, sandbox: Sandbox, rules: Rules, service_hosts: dict[str, str]) -> None:
        """Give a sandbox these rules, and a link if it has none. They hold when this returns."""
        async with self._turn_of(sandbox.info):
            await self._running_gateway()
            self._check_group(sandbox)
            await self._connect(sandbox, rules, service_hosts)
            sandbox.aether.check()
            gateway = await self._running_gateway()
            try:
                for each in list(sandbox.members):
                    await self._send_rules(gateway, each)
            except DSecError:
                gateway.kill()  # so that it cannot go on by the old rules
                raise

    async def _connect(self, sandbox: Sandbox, rules: Rules, service_hosts: dict[str, str]) -> None:
        """Record a sandbox's rules and slot, and change the router. If that fails, end it."""
        sandbox.aether.check()
        chain = firewall.chain_of(rules)
        with contextlib.ExitStack() as stack:
            try:
                rule_class = await self._wiring.hold_class(chain)
                stack.callback(self._wiring.release_class, chain)
                link = self._links.get(_slot(sandbox)) or await self._first_link(sandbox, chain)
            except (OSError, Unavailable) as error:
                sandbox.end("network_lost", "platform", str(error))
                return
            self._record(sandbox, link, rule_class, rules, service_hosts)
            try:
                if link.chain != chain:
                    await self._wiring.change_class(link, chain)
                if peers := [_slot(each) for each in sandbox.members if each is not sandbox]:
                    await self._keeper.join(link.slot, peers)
            except (OSError, Unavailable) as error:
                sandbox.end("network_lost", "platform", str(error))

    async def _first_link(self, sandbox: Sandbox, chain: str) -> Link:
        """Return a link for a sandbox that has had none. Its namespace may have come with one."""
        assert self._outages
        namespace = sandbox.instance.network_namespace
        link = namespace.link if namespace else None
        if not isinstance(link, Link):
            link = await self._new_link(_end_of(sandbox), chain, namespace)
        if namespace:
            namespace.link = link
            if sandbox.info.group:  # Its peers can leave traces there.
                namespace.spoil()
        self._outages.clear(link.slot)
        return link

    def _record(
        self,
        sandbox: Sandbox,
        link: Link,
        rule_class: int,
        rules: Rules,
        service_hosts: dict[str, str],
    ) -> None:
        address = str(addresses.of_slot(link.slot)[0])
        info = dataclasses.replace(sandbox.info, network_rules=rules.given, address=address)
        setup = dataclasses.replace(
            sandbox.setup, slot=link.slot, rule_class=rule_class, service_hosts=service_hosts
        )
        try:
            sandbox.aether.check()
            self._records.update(info, setup)
        except DSecError:
            if link.slot not in self.linked:
                _close_unless_kept(link, sandbox)
            raise
        sandbox.info = info
        sandbox.setup = setup
        self._register(sandbox, link)

    async def leave(self, sandbox: Sandbox) -> list[Row]:
        """Disconnect a sandbox that has ended, and return its network events."""
        info = sandbox.info
        async with self._turn_of(info):
            slot = _slot(sandbox)
            if not slot:
                return []
            others = sandbox.leave()
            if not others:
                self._groups.pop(_group_of(info), None)
            del self.linked[slot]
            link = self._links.pop(slot)
            namespace = sandbox.instance.network_namespace
            may_have_sent = not (namespace and namespace.is_unused)
            is_parted = True
            if info.group:
                try:
                    await self._keeper.part(slot)
                except (OSError, DSecError):
                    is_parted = False
            with contextlib.suppress(DSecError):
                if self._attaching.locked():  # A new gateway may just have been told of it.
                    await self._running_gateway()
                if gateway := self._gateway:
                    await gateway.remove_sandbox(slot, may_have_sent=may_have_sent)
                    for each in others:
                        await self._send_rules(gateway, each)
            if is_parted:
                _close_unless_kept(link, sandbox)
            elif namespace:
                namespace.link = None  # Its slot is never used again.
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

    def close(self) -> None:
        """Have no gateway started any more."""
        self._is_closing = True


def _close_unless_kept(link: Link, sandbox: Sandbox) -> None:
    """Free a link, unless it belongs to a namespace that may serve another sandbox."""
    if sandbox.instance.network_namespace is None:
        link.close()
