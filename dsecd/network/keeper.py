"""The supervisor's part of the network: the router, its firewall, and the gateway's process.

Shards make their sandboxes' links and talk to the gateway themselves. They come here only for what
exists once: to have the two running, for rules that no sandbox has had yet, and for groups.
"""

import contextlib
import itertools
import logging
import os
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import trio

from dsec.dsecd.common.blocking import run_blocking, run_cleanup
from dsec.dsecd.common.board import Board, Figure
from dsec.dsecd.network.gateway_link import Gateway, GatewayStarter
from dsec.dsecd.sandboxes.sandbox import Setup
from dsec.isolation.network import firewall
from dsec.isolation.network.rules import parse_rules
from libdsec.errors import DSecError, Unavailable, Unsupported
from libdsec.results import SandboxInfo

if TYPE_CHECKING:  # `_open_router` imports it when it is needed, since pyroute2 is slow to import
    from dsec.isolation.network.router import Router

log = logging.getLogger("dsec.network")

_JUST_AFTER_BOOT = 1e-9


class Running(NamedTuple):
    """Tells a shard where the router is, and which gateway is running."""

    router_path: str
    gateway_started_at: float
    """This is on the monotonic clock, and 0 for the gateway of an earlier daemon."""


class NetworkKeeper:
    """Starts the router and the gateway when they are first needed, and changes the firewall.

    Sandboxes with equal rules form a rule class, and share one chain in the firewall.
    """

    def __init__(self, starter: GatewayStarter, board: Board, nursery: trio.Nursery) -> None:
        self._starter = starter
        self._board = board
        self._nursery = nursery
        self._router: Router | None = None
        self._gateway: Gateway | None = None
        self._gateway_started_at = 0.0
        self._classes: dict[str, int] = {}
        """The number of each class, by its chain."""
        self._holders = defaultdict[str, set[int]](set)
        """The shards that use each chain."""
        self._last_class = 0
        self._peers = defaultdict[int, set[int]](set)
        """The slots that each slot of a group may reach."""
        self._starting = trio.Lock()
        self._changing = trio.Lock()
        self._is_closing = False

    async def adopt(self, recorded: Sequence[tuple[SandboxInfo, Setup]]) -> None:
        """Take over the router and the gateway that the recorded sandboxes use, if any does."""
        groups = defaultdict[object, list[int]](list)
        shards = set()
        for info, setup in recorded:
            if setup.slot:
                shards.add(shard := self._board.role.shard_of(info.id))
                self._board.slot_table[setup.slot] = shard + 1
                if chain := firewall.chain_of(parse_rules(info.network_rules)):
                    self._classes[chain] = setup.rule_class
                    self._holders[chain].add(shard)
                if info.group:
                    groups[info.project, info.job, info.group].append(setup.slot)
        for slots in groups.values():
            for slot in slots:
                self._peers[slot] = {*slots} - {slot}
        self._last_class = max(self._classes.values(), default=0)
        gateway = await self._starter.take_over()
        if gateway and not shards:
            gateway.kill()
            await gateway.wait()
        elif gateway:
            for shard in shards if gateway.liveness else ():  # So that none misses a stall.
                assert gateway.liveness
                accounted_until = max(gateway.liveness.accounted_until, _JUST_AFTER_BOOT)
                self._board[Figure.STALLS_ACCOUNTED_UNTIL].values[shard] = accounted_until
            with contextlib.suppress(DSecError):  # The shards try again, and get the error.
                await self._take_over(gateway)

    async def _take_over(self, gateway: Gateway) -> None:
        try:
            await self._open_router(gateway)
            await gateway.open_pipeline(self._nursery)
            for slot in gateway.earlier_slots:
                if not self._board.slot_table[slot]:
                    await gateway.remove_sandbox(slot)
        except DSecError:
            gateway.kill()
            await gateway.wait()
            raise
        self._gateway = gateway
        self._nursery.start_soon(self._wait_for_death, gateway)

    async def _open_router(self, earlier: Gateway | None) -> "Router":
        """Return the router. The first call opens that of a running gateway, or a new one."""

        def open_it() -> "Router":
            from dsec.isolation.network.router import Router

            (self._starter.directory / "events").mkdir(mode=0o700, parents=True, exist_ok=True)
            router = Router(earlier.open_router() if earlier else None)
            try:
                router.firewall.run(firewall.whole(chains, pairs))
            except OSError:
                router.close()
                raise
            return router

        if self._router is None:
            firewall.load_library()
            chains = {number: chain for chain, number in self._classes.items()}
            pairs = [(a, b) for a, others in self._peers.items() for b in others if a < b]
            try:
                self._router = await run_blocking(open_it)
            except firewall.NftablesError as error:
                raise Unsupported(f"the kernel lacks what network rules need: {error}") from None
            except OSError as error:
                raise Unavailable(f"cannot set up the node's network: {error}") from None
        return self._router

    async def ensure_running(self) -> Running:
        """Start the router and the gateway, unless they are running."""
        async with self._starting:
            with trio.CancelScope(shield=True):
                if self._is_closing:
                    raise Unavailable("the node is shutting down")
                router = await self._open_router(None)
                if not (self._gateway and self._gateway.is_alive()):
                    await self._start_gateway(router)
        return Running(f"/proc/{os.getpid()}/fd/{router.fd}", self._gateway_started_at)

    async def end_gateway(self, started_at: float) -> None:
        """End the gateway that was started at that time, unless it has been replaced already."""
        if (gateway := self._gateway) and self._gateway_started_at == started_at:
            gateway.kill()
            await gateway.gone.wait()

    async def _start_gateway(self, router: "Router") -> None:
        if self._gateway:
            await self._gateway.gone.wait()
        try:
            self._gateway = await self._starter.start(router.fd)
        except OSError as error:
            raise Unavailable(f"cannot set up the node's network: {error}") from None
        self._gateway_started_at = time.monotonic()
        self._nursery.start_soon(self._wait_for_death, self._gateway)

    async def _wait_for_death(self, gateway: Gateway) -> None:
        await gateway.wait()
        if not self._is_closing:
            log.error("the gateway has died", extra={"pid": gateway.pid})

    async def hold_class(self, shard: int, chain: str) -> int:
        """Return the number of a chain's class, which stays until the shard drops it.

        When a class is added, those that no shard holds are removed.
        """
        assert self._router
        self._holders[chain].add(shard)
        async with self._changing:
            if chain not in self._classes:
                unused = [each for each in self._classes if not self._holders[each]]
                commands = [firewall.remove_class(self._classes[each]) for each in unused]
                self._last_class += 1
                commands.append(firewall.add_class(self._last_class, chain))
                await run_blocking(self._router.firewall.run, "".join(commands))
                for each in unused:
                    del self._classes[each]
                    if not self._holders[each]:
                        del self._holders[each]
                self._classes[chain] = self._last_class
            return self._classes[chain]

    def drop_class(self, shard: int, chain: str) -> None:
        self._holders[chain].discard(shard)

    def drop_other_classes(self, shard: int, kept: Collection[str]) -> None:
        """Drop the classes that a shard held for sandboxes which it has not adopted."""
        for chain, holders in self._holders.items():
            if chain not in kept:
                holders.discard(shard)

    async def join(self, slot: int, peers: Collection[int]) -> None:
        """Let a slot and those of its group's other members reach each other."""
        assert self._router
        async with self._changing:
            self._peers[slot].update(peers)
            for each in peers:
                self._peers[each].add(slot)
            pairs = zip(itertools.repeat(slot), peers)
            await run_blocking(self._router.firewall.run, firewall.change_peers("add", pairs))

    async def part(self, slot: int) -> None:
        """Part a slot from its group, if it has one."""
        async with self._changing:
            pairs = [(slot, each) for each in self._peers.get(slot, ())]
            if pairs and self._router:
                # Deleting a pair that is missing would fail, so each is added first.
                commands = [firewall.change_peers(verb, pairs) for verb in ("add", "delete")]
                await run_cleanup(self._router.firewall.run, "".join(commands))
            for each in self._peers.pop(slot, ()):
                self._peers[each].discard(slot)

    async def senders(self) -> dict[int, firewall.Sender]:
        assert self._router
        return await run_blocking(self._router.firewall.senders)

    async def close(self) -> None:
        """Stop the gateway. Call this only when no sandbox is left."""
        self._is_closing = True
        async with self._starting:
            if self._gateway:
                self._gateway.kill()
                await self._gateway.gone.wait()
