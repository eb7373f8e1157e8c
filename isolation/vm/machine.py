"""One VM, as the daemon sees it. A pause saves it and ends its QEMU; its jail stays."""

import contextlib
import dataclasses
import errno
import json
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import trio

from dsec.dsecd._native import lib, measure_tree, remove_tree
from dsec.dsecd.common.blocking import run_blocking
from dsec.isolation import aether_frames as frames
from dsec.isolation import pressure
from dsec.isolation.backend import Ending, Usage
from dsec.isolation.cgroup_host import UNIFIED
from dsec.isolation.container_instance import Container
from dsec.isolation.plan import Action
from dsec.isolation.vm import balloon, seed
from dsec.isolation.vm.bare_ports import BarePorts
from dsec.isolation.vm.channel import ActionFailed, BadPacket, PortClosed, Sink
from dsec.isolation.vm.guest_aether import TIMEOUT_S, GuestAether
from dsec.isolation.vm.guest_clock import HostCounters
from dsec.isolation.vm.guest_plan import GuestPlanner
from dsec.isolation.vm.monitor import QemuError
from dsec.isolation.vm.process import QemuProcess
from dsec.isolation.vm.qemu import Hardware
from dsec.isolation.vm.runner import Held, Runner
from libdsec.errors import DSecError, NoCapacity, Unavailable, Unsupported
from libdsec.wire import Buffer

FORMAT = 1
RECORD = "machine.json"
_PAUSED, _ASLEEP, _DRAFT = "paused", "asleep", "draft"
_INPUTS, _RECENT_INPUTS_BYTES = "inputs", 1 << 16
_MOST_TOLD = 8192


class Counts(NamedTuple):
    """By the guest's own word."""

    processes: int = 0
    disk_bytes: int = 0
    threads: int = 0


class Machine:
    """A running VM: a guest, its QEMU, and the container that is that QEMU's jail.

    It implements `Instance`, which describes most of its methods.
    """

    is_aether_trusted = False
    hold_stops_timeouts = False
    host_processes = None

    def __init__(
        self,
        jail: Container,
        hardware: Hardware,
        held: Held,
        kept_free: float,
        nursery: trio.Nursery,
        *,
        is_adopted: bool = False,
    ) -> None:
        self._life = trio.CancelScope()
        self.runner = Runner(
            jail, hardware, held, kept_free, nursery, lambda ending: self._life.cancel()
        )
        self.hardware, self.planner = hardware, GuestPlanner(hardware)
        self.break_off = self.runner.break_off
        self.has_tap = hardware.is_micro
        self.runs_commands = hardware.has_aether
        self.has_balloon = hardware.has_balloon and hardware.has_aether
        channel = self.runner.channel
        self.aether = (
            GuestAether(channel, self, is_adopted=is_adopted)
            if hardware.has_aether
            else BarePorts(channel, self, jail.aether, self._forward)
        )
        self._jail, self._folder, self._nursery = jail, jail.folder, nursery
        self._turn = trio.Lock()
        self._needs_sync = is_adopted
        self._slot: int | None = None
        self._used_at = 0.0
        self._counts = Counts()
        self._forwarded: set[int] = set()
        nursery.start_soon(self._watch)

    async def _watch(self) -> None:
        with self._life:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.aether.give_credit)
                await self.aether.watch()
                nursery.cancel_scope.cancel()

    def write_record(self) -> None:
        """Only a VM that has one is adopted."""
        record = {"shape": vars(self.hardware), "held": vars(self.runner.held)}
        draft = self._folder / f"{RECORD}.draft"
        draft.write_text(json.dumps(record | {"format": FORMAT, "slot": self._slot}))
        draft.rename(self._folder / RECORD)

    @classmethod
    def adopt(cls, jail: Container, kept_free: float, nursery: trio.Nursery) -> Self:
        record = json.loads((jail.folder / RECORD).read_text())
        if record["format"] > FORMAT:
            raise Unsupported("a newer release's VMs are running here; go back to it")
        hardware, held = Hardware(**record["shape"]), Held(**record["held"])
        machine = cls(jail, hardware, held, kept_free, nursery, is_adopted=True)
        machine._slot = record["slot"]
        machine.aether.is_paused = (jail.folder / _PAUSED).exists()
        nursery.start_soon(machine._take_over)
        return machine

    async def _take_over(self) -> None:
        with contextlib.suppress(DSecError):
            async with self._in_turn():
                found = await QemuProcess.find(self._jail.aether, self._folder)
                if not (self._folder / _ASLEEP).exists():
                    if not found:
                        raise OSError(errno.ESRCH, "its QEMU has gone")
                    self.runner.take(found.pop())
                    self.runner.attach(nonce := os.urandom(lib.PACKET_NONCE_SIZE))
                    await self.runner.call("migrate_cancel")
                    if self.hardware.has_balloon:
                        await self.runner.call("balloon", {"value": self.hardware.ram_bytes})
                    await self.go_on(nonce)
                for each in found:
                    await each.end()
                if not self.aether.is_paused:
                    await self._wake()
        await self.suspend(lambda: True)

    @contextlib.asynccontextmanager
    async def _in_turn(self) -> AsyncIterator[None]:
        """A failure in the block ends the VM. The block is not cancelled."""
        try:
            async with self._turn:
                if self.runner.ending:
                    raise PortClosed
                with trio.CancelScope(shield=True):
                    yield
            return
        except ActionFailed as error:
            self.break_off(str(error))
        except (QemuError, PortClosed, OSError, RuntimeError) as error:  # or no thread to be had
            await self.runner.explain(error)
        except DSecError:
            if not self.runner.ending:
                raise
        await self.aether.closed.wait()
        self.aether.check()

    @contextlib.asynccontextmanager
    async def awake(self) -> AsyncIterator[Runner]:
        """For work that needs its QEMU. One that is paused stays so, and goes back to sleep."""
        try:
            async with self._in_turn():
                await self._wake()
                yield self.runner
        finally:
            if self.aether.is_paused:
                self._nursery.start_soon(self.suspend, lambda: True)

    async def run(self, steps: list[Action], sink: Sink | None = None) -> None:
        await self._await(self.runner.channel.start(steps, sink).wait)

    async def _await(self, answer: Callable[[], Awaitable[object]]) -> None:
        self.aether.waits += 1
        self.aether.stir()
        try:
            await answer()
        finally:
            self.aether.waits -= 1

    async def ask(self, steps: list[Action]) -> list[int]:
        """The numbers in a plan's output."""
        told = bytearray()

        async def sink(data: Buffer) -> None:
            told.extend(data)
            if len(told) > _MOST_TOLD:
                raise BadPacket("it said too much")

        await self.run(steps, sink)
        return [int(word) for word in told.split() if word.isdigit() and len(word) < 19]

    async def go_on(self, nonce: bytes | None, *more: Action) -> None:
        """Lets a guest run that has been stopped. With a nonce, it gets a new connection."""
        await self.runner.call("cont")
        self.aether.is_stopped = self._needs_sync = False
        if not self.hardware.has_aether:
            return
        if nonce:
            self.runner.channel.sync(nonce)
        reconnect = self.planner.reconnect() if nonce else []
        pending = self.runner.channel.start([*self.planner.refresh(), *more, *reconnect])
        self.runner.channel.let_go()
        await self._await(pending.wait)
        if nonce and (self._folder / RECORD).exists():
            self.aether.set_paused(self.aether.is_paused)

    async def still_commands(self) -> None:
        """Until `aether.set_paused`. A copy of the guest keeps this, as it does a pause."""
        if self.hardware.has_aether:
            self.aether.send(frames.pause(True))
            await self._await(lambda: self.aether.listing(os.urandom(16)))

    async def _stop(self, *before: Action) -> None:
        """Nothing is left on the port."""
        if self.hardware.has_aether:
            await self.still_commands()
            pending = self.runner.channel.start([*before, *self.planner.hush()])
            self.runner.channel.hold()
            await self._await(pending.wait)
        self.aether.is_stopped = True
        await self.runner.call("stop")

    async def _wake(self) -> None:
        if self.runner.process:
            return
        asleep = self._folder / _ASLEEP
        nonce = os.urandom(lib.PACKET_NONCE_SIZE) if self._needs_sync else None
        try:
            await self.runner.load(asleep / seed.STATE, asleep / seed.MEMORY, nonce)
        except DSecError as error:  # as when QEMU has been uninstalled
            raise OSError(str(error)) from None
        await trio.to_thread.run_sync(remove_tree, self._folder / _DRAFT)
        asleep.rename(self._folder / _DRAFT)  # once it has run, that no longer fits its disks
        self._forwarded.clear()
        await self.go_on(nonce)
        await trio.to_thread.run_sync(remove_tree, self._folder / _DRAFT)

    async def wake(self) -> None:
        async with self._in_turn():
            await self._wake()
        self.aether.stir()

    async def suspend(self, is_wanted: Callable[[], bool]) -> None:
        """If the node's disk has no room for its memory, it stays as a paused container would."""
        draft = self._folder / _DRAFT
        with contextlib.suppress(DSecError):
            async with self._in_turn():
                if not (self.runner.process and self.aether.is_paused and is_wanted()):
                    return
                if self.hardware.has_aether:
                    await self._count()
                await self._stop()
                try:
                    await trio.to_thread.run_sync(remove_tree, draft)
                    draft.mkdir()
                    await self.runner.save(draft, is_whole=False)
                    draft.rename(self._folder / _ASLEEP)
                except (OSError, QemuError):
                    await trio.to_thread.run_sync(remove_tree, draft)
                    await self.go_on(None)
                else:
                    await self.runner.end_process()

    async def copy_to(self, folder: Path, *, with_memory: bool) -> None:
        """Its disks, as they are at one moment, and perhaps its memory at that moment."""
        async with self.awake() as runner:
            holds_disks = self.hardware.has_aether and not with_memory
            await self._stop(*(self.planner.hold_disks(True) if holds_disks else ()))
            try:
                if with_memory:
                    await runner.save(folder, is_whole=True)
                await runner.copy_disks(self._folder, folder)
            except (OSError, QemuError) as error:
                kind = NoCapacity if getattr(error, "errno", 0) == errno.ENOSPC else Unavailable
                raise kind(f"cannot copy the VM: {error}") from None
            finally:
                await self.go_on(None, *(self.planner.hold_disks(False) if holds_disks else ()))
                self.aether.set_paused(self.aether.is_paused)

    async def send_changes(self, sink: Sink) -> int:
        """As `guest/changes.h` describes. Gives the errno that kept the guest from ending."""
        channel = self.runner.channel
        async with self.awake():
            await self.still_commands()
            telling = channel.start([*self.planner.hold_disks(True), *self.planner.changes()], sink)
            channel.hold()  # its relay would wait for a frozen aether to take that
            try:
                await self._await(telling.wait)
            except ActionFailed as error:
                return error.errno
            finally:
                thawing = channel.start(self.planner.hold_disks(False))
                channel.let_go()
                await self._await(thawing.wait)
                self.aether.set_paused(self.aether.is_paused)
        return 0

    async def _count(self) -> None:
        self._counts = Counts(*(await self.ask(self.planner.count()))[:3])

    async def _latest_counts(self) -> Counts:
        """They are the last known ones if it is paused, or busy with other work of the node's."""
        if self.hardware.has_aether and not (self.aether.is_paused or self._turn.locked()):
            async with self.awake():
                await self._count()
        return self._counts

    async def attach_network(self, slot: int) -> None:
        """Gives a microVM the addresses of its jail's link."""
        from dsec.isolation.network import links  # late: pyroute2 is slow to import

        if self.has_tap and slot != self._slot:
            async with self.awake():
                for index in (await self.ask([("tell", "/sys/class/net/eth0/ifindex")]))[:1]:
                    requests = links.guest_end(slot, index & 0xFFFFFF)
                    await self.run([("netlink", b"".join(requests).hex())])
                self._slot = slot
                self.write_record()

    async def _forward(self, port: int) -> None:
        if port not in self._forwarded:
            async with self.awake() as runner:
                line = f"hostfwd_add net tcp:127.0.0.1:{port}-:{port}"
                await runner.call("human-monitor-command", {"command-line": line})
                self._forwarded.add(port)

    def note_use(self) -> None:
        """For the next daemon."""
        if (now := time.monotonic()) > self._used_at + 0.1:
            self._used_at = now
            with contextlib.suppress(OSError):  # it has not started yet, or has ended
                os.utime(self._folder / RECORD)

    @contextlib.contextmanager
    def at_most_once(self, request_id: bytes) -> Iterator[bool]:
        """For input that QEMU takes. Says whether it is still to be given."""
        with (self._folder / _INPUTS).open("a+b", buffering=0) as notes:
            notes.seek(max(0, notes.tell() - _RECENT_INPUTS_BYTES))
            recent = notes.read()
            if request_id + b"<" in recent and request_id + b">" not in recent:
                raise Unavailable("the call was cut short, and some of its input may have arrived")
            notes.write(request_id + b"<")
            yield request_id not in recent
            notes.write(request_id + b">")

    def set_held(self, held: bool) -> None:
        """Freeze its QEMU until this is undone, or the daemon ends. The guest's clock goes on."""
        self.aether.freezes += 1 if held else -1
        self._jail.aether.set_held(held)

    def note_paused(self, paused: bool) -> None:
        with contextlib.suppress(OSError):  # then the next daemon resumes it
            (self._folder / _PAUSED).touch() if paused else (self._folder / _PAUSED).unlink()

    # The rest is what every `Instance` has.

    @property
    def pid(self) -> int:
        return self._jail.pid

    def cgroup(self, controller: str) -> Path:
        return self._jail.cgroup(controller)

    def processes(self) -> list[int]:
        return self._jail.processes()

    def is_still(self) -> bool:
        return self.is_suspended()

    def has_met_pids_limit(self) -> bool:
        return False

    def is_disk_full(self) -> bool:
        return False

    def counters(self) -> HostCounters:
        jail = self._jail
        with contextlib.suppress(OSError):  # it may be gone by now
            return HostCounters(
                wall_ns=time.monotonic_ns(),
                cpu_ns=jail.cpu_ns(),
                stalled_ns=jail.stalled_ns(),
                memory_stalled_ns=jail.memory_stalled_ns(),
                io_ns=1000 * pressure.some_us(jail.cgroup(UNIFIED), "io"),
            )
        return HostCounters.unknown()

    def host_memory_bytes(self, limit_bytes: int) -> int:
        return self.hardware.most_host_bytes

    async def usage(self) -> Usage:
        counts = await self._latest_counts()
        of_jail = self._jail.read_usage()
        return dataclasses.replace(of_jail, processes=counts.processes, threads=counts.threads)

    async def disk_bytes_inside(self) -> int:
        # The guest's own count includes what it has not yet written out.
        return self._counts.disk_bytes or (await run_blocking(self.disk_usage))[0]

    def disk_usage(self, enough: Sequence[float] = (math.inf, math.inf)) -> tuple[int, int]:
        """Its sleeping memory is the node's doing, and does not count."""
        names = map(seed.disk_name, range(self.hardware.disks))
        with contextlib.suppress(OSError):  # it may be gone by now
            return sum((self._folder / name).stat().st_blocks * 512 for name in names), 1
        return measure_tree(str(self._folder), enough)

    def freeze(self, frozen: bool) -> None:
        self.aether.freezes += 1 if frozen else -1
        self._jail.freeze(frozen)

    def is_frozen(self) -> bool:
        return self._jail.is_frozen()

    def is_suspended(self) -> bool:
        return self.runner.process is None

    async def squeeze(self, goes_on: Callable[[], bool]) -> None:
        """Inflate the guest's balloon, and let it go again.

        What the host has dropped stays dropped until the guest next uses it, so the guest loses
        nothing but its cached files.
        """
        if not self.has_balloon or self.aether.is_paused:
            return
        with contextlib.suppress(DSecError):  # it has ended
            async with self.awake() as runner:
                free_kib = sum((await self.ask(self.planner.drop_caches()))[1:2])
                await balloon.inflate_briefly(runner, free_kib << 10, goes_on)

    def expect_repeat(self, op_id: bytes) -> None:
        if isinstance(self.aether, GuestAether):
            self.aether.expect_refusal(op_id)

    def own_ending(self) -> Ending | None:
        ending = self.runner.ending
        return ending and ending._replace(has_hung=self.aether.has_hung, noticed_within_s=TIMEOUT_S)

    def open_network(self) -> int:
        return self._jail.open_network()

    def kill(self) -> None:
        self.runner.end("stopped", "caller", "")
        self._jail.kill()

    async def wait(self) -> str:
        how = await self._jail.wait()
        self._jail.aether.close(lambda: Unavailable("the VM has ended"))
        async with self._turn:
            return how

    def remove(self) -> None:
        self._jail.remove()
