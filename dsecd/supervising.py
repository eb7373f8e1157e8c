"""Starts the processes of a node's shards, and replaces each one that dies."""

import contextlib
import itertools
import logging
import os
import socket
import subprocess
from collections.abc import Sequence

import trio

from dsec.dsecd.assembly import Assembly
from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.helper_process import helper_command
from dsec.dsecd.common.inbox import Inbox
from dsec.dsecd.common.remote import Link, LinkWithStandIn, RenewedLink, proxy
from dsec.dsecd.common.tasks import for_each
from dsec.dsecd.disk.gauge import DiskGauge
from dsec.dsecd.disk.watch import DiskWatch
from dsec.dsecd.disk.writers import Writers
from dsec.dsecd.foundation import Foundation
from dsec.dsecd.host.gpus import GpuAccount
from dsec.dsecd.network.keeper import NetworkKeeper
from dsec.dsecd.shard import Shard
from dsec.dsecd.shard_process import Brief, ShardProcess
from dsec.isolation.launchers import wait_for_lock
from dsec.lazyfs.borrowed_stacks import StackAccount
from dsec.lazyfs.importer import Importer
from dsec.lazyfs.server_client import LayerServerClient
from dsec.memory import ksm
from libdsec.errors import DSecError

log = logging.getLogger("dsec.shards")

_LONGEST_RESTART_DELAY_S = 5
_ATTEMPTS_WAITED_FOR = 3


class _Child:
    """A process of the daemon, which ends with the supervisor. `gone` is set once it is reaped."""

    def __init__(
        self, module: str, arguments: Sequence[object], fds: Sequence[int], nursery: trio.Nursery
    ) -> None:
        self._process = subprocess.Popen(
            [*helper_command(module), *map(str, (os.getpid(), *arguments))],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=fds,
        )
        self.kill = self._process.kill
        self.gone = trio.Event()
        nursery.start_soon(self._reap, os.pidfd_open(self._process.pid))

    async def _reap(self, pidfd: int) -> None:
        try:
            await trio.lowlevel.wait_readable(pidfd)
        finally:
            os.close(pidfd)
            self._process.kill()
            self.status = self._process.wait()
            self.gone.set()


class _Seat:
    """One shard's place on the node, which one process after another fills."""

    child: _Child
    process: ShardProcess

    def __init__(self, number: int) -> None:
        self.number = number
        self.link = RenewedLink()
        self.inbox = Inbox()
        self.is_working = False
        self.accounts: list[GpuAccount | StackAccount] = []
        """What its processes hold. A dead one's stands until a successor has adopted."""


class ShardProcesses:
    """The supervisor's hold on the shards' processes, and on the relay's."""

    _assembly: Assembly

    def __init__(self, foundation: Foundation, nursery: trio.Nursery) -> None:
        self._foundation = foundation
        self._nursery = nursery
        self._seats = [_Seat(number) for number in range(foundation.shard_count)]
        self.shards = [proxy(Shard, seat.link) for seat in self._seats]
        self.inboxes = [seat.inbox for seat in self._seats]
        self._relay: _Child | None = None
        self._relay_inbox = Inbox()
        self._is_leaving = False

    def writers(self, gauge: DiskGauge) -> list[Writers]:
        """Return each shard's `Writers`. One that is being replaced seems to have no sandboxes.

        The others' may be frozen meanwhile, and its own are held by their aethers.
        """
        nobody = Writers({}, gauge, lambda: False)
        return [proxy(Writers, LinkWithStandIn(seat.link, nobody)) for seat in self._seats]

    def inbox_of(self, hello: dict[str, object]) -> Inbox | None:
        """Return where a local client's connection belongs, or None if it is the supervisor's.

        A client that names a shard which is gone is redirected, and so learns the new count.
        """
        if "shard" not in hello:
            return self._inbox_of_relay()
        number = hello["shard"]
        if isinstance(number, int) and 0 <= number < len(self.inboxes):
            return self.inboxes[number]
        return None

    def _inbox_of_relay(self) -> Inbox:
        if self._relay is None or self._relay.gone.is_set():
            fd = self._relay_inbox.receiving.fileno()
            arguments = (fd, self._foundation.config.socket, len(self._seats))
            self._relay = _Child("dsec.dsecd.relay", arguments, [fd], self._nursery)
        return self._relay_inbox

    async def adopt(self, assembly: Assembly) -> None:
        """Start the shards, and return once each has adopted its sandboxes."""
        self._assembly = assembly
        await for_each(self._seats, self._fill, len(self._seats))

    async def begin_work(self) -> None:
        await for_each(self._seats, lambda seat: seat.process.begin_work(), len(self._seats))
        for seat in self._seats:
            self._nursery.start_soon(self._keep_filled, seat)

    async def _fill(self, seat: _Seat) -> None:
        """Start a process for a shard, once its predecessor's launchers have gone."""
        foundation = self._foundation
        seat.is_working = False
        lock = foundation.state.launchers_lock(seat.number)
        lock.touch()
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as stack:
            brief = Brief(
                foundation=foundation,
                number=seat.number,
                lock_fd=await run_blocking(wait_for_lock, lock),
                inbox_fd=seat.inbox.receiving.fileno(),
            )
            stack.callback(os.close, brief.lock_fd)
            fds = [*foundation.fds, brief.lock_fd, brief.inbox_fd, theirs.fileno()]
            seat.child = _Child("dsec.dsecd.shard_process", [theirs.fileno()], fds, self._nursery)

        link = Link(ours, self._nursery)
        earlier_accounts = [*seat.accounts]
        self._offer(link, seat)
        self._nursery.start_soon(link.serve)
        seat.process = proxy(ShardProcess, link)
        await seat.process.adopt(brief)
        for account in earlier_accounts:
            account.close()
            seat.accounts.remove(account)
        seat.link.renew(link)
        seat.is_working = True

    def _offer(self, link: Link, seat: _Seat) -> None:
        assembly = self._assembly
        layers = assembly.node.host.images.layers
        gpus, stacks = GpuAccount(assembly.gpus), StackAccount(layers.stacks)
        seat.accounts += (gpus, stacks)
        link.offer(
            {
                DiskWatch: assembly.parts.disk_watch,
                GpuAccount: gpus,
                Importer: assembly.parts.importer,
                LayerServerClient: layers.server_client,
                NetworkKeeper: assembly.parts.network_keeper,
                StackAccount: stacks,
                ksm.Scanner: assembly.parts.ksm_scanner,
            }
        )

    async def _keep_filled(self, seat: _Seat) -> None:
        while True:
            await seat.child.gone.wait()
            if self._is_leaving:
                return
            log.error("a shard has died", extra={"shard": seat.number, "status": seat.child.status})
            await self._refill(seat)
            self._nursery.start_soon(remove_unused_local_layers, self._assembly)

    async def _refill(self, seat: _Seat) -> None:
        for attempt in itertools.count():
            self._assembly.node.host.board.forget_shard(seat.number)
            try:
                await self._fill(seat)
                await seat.process.begin_work()
                return
            except (DSecError, OSError) as error:
                log.error("cannot start a shard", extra={"shard": seat.number, "cause": str(error)})
                if attempt >= _ATTEMPTS_WAITED_FOR:
                    seat.link.give_up(f"the node cannot start its shard {seat.number}: {error}")
                    seat.inbox.close_waiting()
            seat.child.kill()
            await seat.child.gone.wait()
            await trio.sleep(min(attempt / 10, _LONGEST_RESTART_DELAY_S))

    async def exit_at_once(self) -> None:
        """Have the shards exit with their sandboxes running, and wait for that."""
        self._is_leaving = True
        for seat in self._seats:
            if seat.is_working:
                seat.process.exit_at_once()
            else:
                seat.child.kill()
        for child in [seat.child for seat in self._seats]:
            await child.gone.wait()

    async def leave(self) -> None:
        """Have the shards, which must have been stopped, exit, and wait for that."""
        self._is_leaving = True
        for seat in self._seats:
            seat.process.leave()
        for seat in self._seats:
            await seat.child.gone.wait()
            for account in seat.accounts:
                account.close()


async def remove_unused_local_layers(assembly: Assembly) -> None:
    """Delete the layers of forks that have gone while no process watched them."""
    node = assembly.node

    async def names_in_use() -> set[str]:
        return set().union(*await node.on_each_shard(lambda shard: shard.local_layers()))

    with contextlib.suppress(DSecError):  # A shard cannot start. Its start would bring us here.
        await node.host.images.layers.local.remove_unused(names_in_use)
