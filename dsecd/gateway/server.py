"""Takes sandboxes' traffic, and the daemon's requests, each on a connection of its own."""

import contextlib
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
from dsec.dsecd.core.tally import Tally
from dsec.dsecd.gateway import connections, probes, shared, sockets, vitals
from dsec.dsecd.gateway.containment import contained
from dsec.dsecd.gateway.datagrams import Datagrams
from dsec.dsecd.gateway.heartbeat import Heartbeat
from dsec.dsecd.gateway.host import Host
from dsec.dsecd.gateway.kernel_log import KernelLog
from dsec.dsecd.gateway.lookups import Lookups
from dsec.dsecd.gateway.outage_log import OutageLog
from dsec.dsecd.gateway.services.serving import Services
from dsec.dsecd.gateway.tenants import Facilities, Tenant, Tenants
from dsec.isolation.network import namespaces
from libdsec import wire
from libdsec.errors import DSecError, error_to_wire

_DESCRIPTORS_FOR_A_FLOW = 4


async def _contained(work: Callable[..., Awaitable[object]], *arguments: object) -> None:
    with contained():
        await work(*arguments)


class Server:
    def __init__(self, folder: Path, *, is_tied: bool) -> None:
        """It needs root. If `is_tied` it ends with the daemon, and otherwise with the sandboxes."""
        self._is_tied, self._daemons = is_tied, 0
        self._host, self._outages = Host(), OutageLog(folder)
        lock = os.open(folder / shared.LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._vitals_fd = vitals.create()
        self._vitals = vitals.attach(self._vitals_fd)
        self._events = os.open(folder / "events", os.O_PATH | os.O_DIRECTORY)
        # A write can wait for as long as a sandbox keeps the disk busy, so the loop makes none.
        self._event_writer = ThreadPoolExecutor(1)
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._tenants = Tenants((most_files - 256) // _DESCRIPTORS_FOR_A_FLOW)
        self._services = Services()
        families = [socket.AF_INET, socket.AF_INET6][: 1 + os.path.exists("/proc/sys/net/ipv6")]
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
                outages=self._outages,
                vitals=self._vitals,
                start_task=lambda *work: nursery.start_soon(_contained, *work),
            )
            nursery.start_soon(Heartbeat(self._vitals, self._note_stall).run)
            nursery.start_soon(self._log.serve, self._tenants)
            for family in self._families:
                nursery.start_soon(Datagrams(family, self._tenants, nursery).serve)
                nursery.start_soon(self._accept, family.tcp, self._take_connection, nursery)
            listener = socket.socket(fileno=shared.LISTENER_FD)
            nursery.start_soon(self._accept, listener, self._take_request, nursery)
            await trio.sleep(60)
            self._exit_if_unused()

    def _note_stall(self, start: float) -> None:
        """The daemon adds the sandboxes that had nothing in progress, but sent something."""
        for slot, tenant in self._tenants.by_slot.items():
            if self._vitals.in_progress[slot]:
                tenant.note_outage("gateway", vitals.STALLED, start)

    async def _accept(
        self, listener: socket.socket, take: Callable[..., Awaitable[None]], nursery: trio.Nursery
    ) -> None:
        listening = trio.socket.from_stdlib_socket(listener)
        while True:
            try:
                nursery.start_soon(_contained, take, *await listening.accept())
            except OSError:
                await trio.sleep(0.01)

    async def _take_connection(self, inner: trio.socket.SocketType, peer: tuple[str, int]) -> None:
        await connections.serve(self._tenants, self._services, inner, ipaddress.ip_address(peer[0]))

    async def _take_request(self, connection: trio.socket.SocketType, peer: object) -> None:
        with connection, contextlib.suppress(trio.BrokenResourceError):
            channel = Channel(trio.SocketStream(connection))
            operation, arguments = (await channel.receive())[1]
            try:
                await channel.send(wire.REPLY, await getattr(self, f"_do_{operation}")(**arguments))
            except DSecError as error:
                await channel.send(wire.ERROR, error_to_wire(error))
            if operation == "attach":
                self._daemons += 1
                with contextlib.suppress(trio.BrokenResourceError):
                    await channel.receive()
                self._daemons -= 1
                self._exit_if_unused()

    def _exit_if_unused(self) -> None:
        if not self._daemons and (self._is_tied or not self._tenants.by_slot):
            os._exit(0)

    async def _do_attach(self) -> object:
        slots = [*self._tenants.by_slot]
        about = {"version": shared.VERSION, "pid": os.getpid(), "slots": slots}
        return about | {"vitals_fd": self._vitals_fd}

    async def _do_service(self, name: str, fields: list[Any]) -> None:
        self._services.define(name, shared.Service(*fields))

    async def _do_check_dates(self, name: str) -> None:
        await self._services.check_dates(name)

    async def _do_set(self, id: str, slot: int, **settings: Any) -> None:
        if (tenant := self._tenants.by_slot.get(slot)) is None or tenant.id != id:
            await self._do_remove(slot)
            append = functools.partial(shared.append_event, self._events, id)
            events = Tally(lambda row: self._event_writer.submit(append, row))
            tenant = self._tenants.by_slot[slot] = Tenant(id, slot, events, self._facilities)
        tenant.update(settings)
        self._services.survey(tenant)

    async def _do_judge(self, slot: int) -> None:
        """Return once the outage log has the verdict on each of the slot's doubtful requests."""
        if tenant := self._tenants.by_slot.get(slot):
            async with trio.open_nursery() as nursery:
                for wait in tenant.doubts:
                    nursery.start_soon(wait.judge)

    async def _do_flush(self, slot: int) -> None:
        self._log.catch_up(self._tenants)
        if tenant := self._tenants.by_slot.get(slot):
            await self._write_out(tenant.events)

    async def _do_remove(self, slot: int) -> None:
        self._log.catch_up(self._tenants)
        if tenant := self._tenants.by_slot.pop(slot, None):
            events, tenant.events = tenant.events, Tally(lambda row: None)
            tenant.is_removed = True
            for flow in [*tenant.flows]:
                flow.cut()
            await self._write_out(events)

    async def _write_out(self, events: Tally) -> None:
        events.flush()
        await run_blocking(self._event_writer.submit(lambda: None).result)
