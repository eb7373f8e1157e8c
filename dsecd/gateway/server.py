"""The gateway's main loop, which takes the sandboxes' traffic and the daemon's requests."""

import fcntl
import functools
import ipaddress
import os
import resource
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.messages import Channel
from dsec.dsecd.common.service_main import Dispatcher, accept_forever
from dsec.dsecd.core.tally import Tally
from dsec.dsecd.gateway import connections, liveness, offers, probes, shared, sockets
from dsec.dsecd.gateway.containment import contained
from dsec.dsecd.gateway.datagrams import Datagrams
from dsec.dsecd.gateway.heartbeat import Heartbeat
from dsec.dsecd.gateway.host import Host
from dsec.dsecd.gateway.kernel_log import KernelLog
from dsec.dsecd.gateway.lookups import Lookups
from dsec.dsecd.gateway.outage_log import OutageLog
from dsec.dsecd.gateway.sandboxes import Facilities, SandboxState, SandboxTable
from dsec.dsecd.gateway.services.serving import Services
from dsec.dsecd.gateway.upstream_proxy import Proxies
from dsec.isolation.network import namespaces
from libdsec import wire

_DESCRIPTORS_FOR_A_FLOW = 4
_IGNORED_EVENTS = Tally(lambda row: None)


async def _contained(work: Callable[..., Awaitable[object]], *arguments: object) -> None:
    with contained():
        await work(*arguments)


class Server:
    """The whole of the gateway. Creating it needs root, and running it does not.

    If `is_tied`, it exits with the daemon. Otherwise it runs on for as long as it has sandboxes.
    """

    def __init__(
        self, directory: Path, *, is_tied: bool, cache_bytes: int, proxies: Proxies
    ) -> None:
        self._proxies = proxies
        self._is_tied = is_tied
        self._daemons = 0
        self._host = Host()
        self._outages = OutageLog(directory, "gateway")
        lock = os.open(directory / shared.LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._liveness_fd = liveness.create()
        self._liveness = liveness.attach(self._liveness_fd)
        self._offers_fd = offers.create()
        self._offers = offers.Offers(self._offers_fd)
        self._events = os.open(directory / "events", os.O_PATH | os.O_DIRECTORY)
        # A write can wait for as long as a sandbox keeps the disk busy, so the loop makes none.
        self._event_writer = ThreadPoolExecutor(1)
        max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._sandboxes = SandboxTable(
            (max_files - 256) // _DESCRIPTORS_FOR_A_FLOW, self._take_offer
        )
        self._services = Services(cache_bytes)
        families = [socket.AF_INET]
        if os.path.exists("/proc/sys/net/ipv6"):
            families.append(socket.AF_INET6)
        with namespaces.inside(shared.ROUTER_FD):
            self._families = [*map(sockets.open_family, families)]
            self._log = KernelLog()

    async def run(self) -> None:
        trio.to_thread.current_default_thread_limiter().total_tokens = 512  # for slow lookups
        trio.lowlevel.add_instrument(probes.LOOP_CLOCK)
        async with trio.open_nursery() as nursery:
            self._facilities = Facilities(
                host=self._host,
                lookups=Lookups(),
                proxies=self._proxies,
                outages=self._outages,
                liveness=self._liveness,
                start_task=lambda *work: nursery.start_soon(_contained, *work),
            )
            nursery.start_soon(Heartbeat(self._liveness, self._note_stall).run)
            nursery.start_soon(self._log.serve, self._sandboxes)
            for family in self._families:
                nursery.start_soon(Datagrams(family, self._sandboxes, nursery).serve)
                nursery.start_soon(accept_forever, family.tcp, self._take_connection)
            nursery.start_soon(self._dispatcher().serve)
            await trio.sleep(60)
            self._exit_if_unused()

    def _dispatcher(self) -> Dispatcher:
        return Dispatcher(
            calls={
                "service": self._define_service,
                "check_dates": self._services.check_dates,
                "judge": self._judge,
                "flush": self._flush,
            },
            quick_calls={"set": self._set_sandbox, "remove": self._remove_sandbox},
            streams={"attach": self._attach},
        )

    def _note_stall(self, start: float) -> None:
        """Record a stall of the gateway for each sandbox that had something in progress.

        The daemon adds the sandboxes that had nothing in progress, but sent something.
        """
        for slot, sandbox in self._sandboxes.by_slot.items():
            if self._liveness.in_progress[slot]:
                sandbox.note_outage("gateway", liveness.STALLED, start)

    async def _take_connection(self, inner: trio.socket.SocketType, peer: tuple[str, int]) -> None:
        await connections.serve(
            self._sandboxes, self._services, inner, ipaddress.ip_address(peer[0])
        )

    def _slots(self) -> list[int]:
        """Return the slots that have a sandbox, whether or not it has sent anything."""
        return [*self._sandboxes.by_slot, *self._offers.slots()]

    def _exit_if_unused(self) -> None:
        if not self._daemons and (self._is_tied or not self._slots()):
            os._exit(0)

    async def _attach(self, channel: Channel) -> None:
        """Describe this gateway, and count the daemon as running until it closes the channel."""
        about = {
            "version": shared.VERSION,
            "pid": os.getpid(),
            "slots": self._slots(),
            "offers_fd": self._offers_fd,
            "vitals_fd": self._liveness_fd,
        }
        self._daemons += 1
        try:
            await channel.send(wire.REPLY, about)
            await trio.sleep_forever()
        finally:
            self._daemons -= 1
            self._exit_if_unused()

    async def _define_service(self, name: str, fields: list[Any]) -> None:
        self._services.define(name, shared.Service(*fields))

    def _take_offer(self, slot: int) -> None:
        if settings := self._offers.take(slot):
            self._set_sandbox(**settings)

    def _set_sandbox(self, id: str, slot: int, **settings: Any) -> None:
        """Add a sandbox in place of its slot's earlier one, or update its settings."""
        if (sandbox := self._sandboxes.by_slot.get(slot)) is None or sandbox.id != id:
            if sandbox:
                self._remove_sandbox(slot)
            append = functools.partial(shared.append_event, self._events, id)
            events = Tally(lambda row: self._event_writer.submit(append, row))
            sandbox = self._sandboxes.by_slot[slot] = SandboxState(
                id, slot, events, self._facilities
            )
        self._offers.mark(slot)
        self._offers.withdraw(slot)
        sandbox.update(settings)
        self._services.probe_new_indexes(sandbox)

    async def _judge(self, slot: int) -> None:
        """Return once the outage log has the verdict on each of the slot's doubtful requests."""
        if sandbox := self._sandboxes.by_slot.get(slot):
            async with trio.open_nursery() as nursery:
                for wait in sandbox.doubts:
                    nursery.start_soon(wait.judge)

    async def _flush(self, slot: int) -> None:
        """Return once all of the slot's events so far are in its file."""
        self._log.catch_up(self._sandboxes)
        if sandbox := self._sandboxes.by_slot.get(slot):
            sandbox.events.flush()
        await run_blocking(self._event_writer.submit(lambda: None).result)

    def _remove_sandbox(self, slot: int) -> bool:
        """Forget a slot's sandbox, and cut its flows. Return whether it has had any event.

        If so, the last ones are in its file only after a `flush`.
        """
        self._log.catch_up(self._sandboxes)
        self._offers.withdraw(slot)
        self._offers.mark(slot, is_known=False)
        sandbox = self._sandboxes.by_slot.pop(slot, None)
        if sandbox is None:
            return False
        events = sandbox.events
        sandbox.events = _IGNORED_EVENTS
        sandbox.is_removed = True
        for flow in [*sandbox.flows]:
            flow.cut()
        events.flush()
        return not events.is_empty
