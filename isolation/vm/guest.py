"""Controls one VM's guest: runs plans in it, stops and resumes it, and suspends it to the disk.

A guest can be at rest in three ways, each of which includes those before it:

- Paused: its aether has frozen the commands, while its kernel runs on.
- Stopped: QEMU does not run its CPUs, so that its memory and disks can be copied.
- Suspended: its memory is in a file and its QEMU has ended. Its jail stays.
"""

import contextlib
import errno
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

import trio

from dsec.dsecd._native import lib, remove_tree
from dsec.dsecd.common.blocking import run_cleanup
from dsec.dsecd.common.tasks import in_background
from dsec.isolation import aether_frames as frames
from dsec.isolation import pressure
from dsec.isolation.cgroup_host import UNIFIED
from dsec.isolation.container_instance import Container
from dsec.isolation.plan import Action
from dsec.isolation.vm.bare_ports import BarePorts
from dsec.isolation.vm.channel import ActionFailed, BadPacket, PortClosed, Sink
from dsec.isolation.vm.guest_aether import GuestAether
from dsec.isolation.vm.guest_clock import HostCounters
from dsec.isolation.vm.guest_plan import GuestPlanner
from dsec.isolation.vm.monitor import QemuError
from dsec.isolation.vm.process import QemuProcess
from dsec.isolation.vm.qemu import Hardware
from dsec.isolation.vm.record import RECORD_FILE
from dsec.isolation.vm.runner import JailFiles, Runner
from dsec.isolation.vm.snapshot_source import MEMORY_FILE, STATE_FILE
from libdsec.errors import DSecError, Unavailable
from libdsec.wire import Buffer

# These are names in the jail's directory.
_PAUSED_MARKER = "paused"
_SUSPENDED_DIRECTORY = "asleep"
_DRAFT_DIRECTORY = "draft"

_MAX_OUTPUT_BYTES = 8192
_MAX_DIGITS = 18
_USE_RESOLUTION_S = 0.1


class Counts(NamedTuple):
    """What a guest reports of its own use. The host cannot check these numbers."""

    processes: int = 0
    disk_bytes: int = 0
    threads: int = 0


class Guest:
    """One VM's guest, through all the QEMU processes that run it in the course of its life.

    Work that needs its QEMU belongs in a `running` block, of which only one runs at a time. This
    class is also the `AetherHost` of the guest's aether.
    """

    def __init__(
        self,
        jail: Container,
        hardware: Hardware,
        jail_files: JailFiles,
        *,
        kept_free: float,
        nursery: trio.Nursery,
        is_adopted: bool = False,
    ) -> None:
        self.jail = jail
        self.hardware = hardware
        self.planner = GuestPlanner(hardware)
        self.counts = Counts()
        """The guest's latest report."""
        self.lock = trio.Lock()
        self._life = trio.CancelScope()
        self.runner = Runner(
            jail, hardware, jail_files, kept_free, nursery, on_end=self._life.cancel
        )
        channel = self.runner.channel
        if hardware.has_aether:
            self.aether = GuestAether(channel, self, is_adopted=is_adopted)
        else:
            self.aether = BarePorts(channel, self, jail.aether, self._forward_port)
        self._directory = jail.directory
        self._nursery = nursery
        self._needs_sync = is_adopted
        self._used_at = 0.0
        self._forwarded_ports: set[int] = set()
        nursery.start_soon(self._watch)
        if is_adopted:
            self.aether.is_paused = (self._directory / _PAUSED_MARKER).exists()
            nursery.start_soon(self._take_over)

    async def _watch(self) -> None:
        with self._life:
            async with in_background(self.aether.give_credit):
                await self.aether.watch()

    async def _take_over(self) -> None:
        """Connect to the guest, and finish or undo what an earlier daemon left half done."""
        with contextlib.suppress(DSecError):
            async with self._exclusive():
                found = await QemuProcess.find(self.jail.aether, self._directory)
                if not (self._directory / _SUSPENDED_DIRECTORY).exists():
                    if not found:
                        raise OSError(errno.ESRCH, "its QEMU has gone")
                    self.runner.take(found.pop())
                    nonce = os.urandom(lib.PACKET_NONCE_SIZE)
                    self.runner.attach(nonce)
                    await self.runner.call("migrate_cancel")
                    if self.hardware.has_balloon:
                        await self.runner.call("balloon", {"value": self.hardware.ram_bytes})
                    await self.resume(nonce)
                for stray in found:
                    await stray.end()
                if not self.aether.is_paused:
                    await self._restore_if_suspended()
        await self.suspend(lambda: True)

    @contextlib.asynccontextmanager
    async def _exclusive(self) -> AsyncIterator[None]:
        """Hold the lock and shield the block, since work on a guest cannot be left half done.

        If QEMU, the guest or the host fails in the block, end the VM and raise the reason for that.
        """
        try:
            async with self.lock:
                if self.runner.ending:
                    raise PortClosed
                with trio.CancelScope(shield=True):
                    yield
            return
        except ActionFailed as error:
            self.end_as_broken(str(error))
        except (QemuError, PortClosed, OSError) as error:
            await self.runner.end_after(error)
        except DSecError:
            if not self.runner.ending:
                raise
        await self.aether.closed.wait()
        self.aether.check()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Runner]:
        """Keep the guest's QEMU running for the block, and other such blocks out.

        A guest that is paused stays so, and is suspended again afterwards.
        """
        try:
            async with self._exclusive():
                await self._restore_if_suspended()
                yield self.runner
        finally:
            if self.aether.is_paused:
                self._nursery.start_soon(self.suspend, lambda: True)

    # Plans.

    async def await_answer(self, answer: Callable[[], Awaitable[object]]) -> None:
        """Wait for an answer from the guest. The watchdog ends a guest that never gives it."""
        self.aether.unanswered_requests += 1
        self.aether.wake_watchdog()
        try:
            await answer()
        finally:
            self.aether.unanswered_requests -= 1

    async def run(self, actions: list[Action], sink: Sink | None = None) -> None:
        """Have the guest run a plan, and pass the plan's output to `sink`."""
        await self.await_answer(self.runner.channel.start(actions, sink).wait)

    async def read_numbers(self, actions: list[Action]) -> list[int]:
        """Have the guest run a plan, and return the numbers in the plan's output."""
        output = bytearray()

        async def sink(data: Buffer) -> None:
            output.extend(data)
            if len(output) > _MAX_OUTPUT_BYTES:
                raise BadPacket("it said too much")

        await self.run(actions, sink)
        return [int(word) for word in output.split() if word.isdigit() and len(word) <= _MAX_DIGITS]

    async def update_counts(self) -> None:
        numbers = await self.read_numbers(self.planner.count())
        self.counts = Counts(*numbers[: len(Counts._fields)])

    # Stopping and resuming.

    async def freeze_commands(self) -> None:
        """Freeze the commands until `restore_pause_state`. A copy of the guest has them frozen."""
        if self.hardware.has_aether:
            self.aether.send(frames.pause(True))
            # aether takes frames in order, so any answer shows that it has taken that one.
            await self.await_answer(lambda: self.aether.listing(os.urandom(16)))

    def restore_pause_state(self) -> None:
        """Thaw the commands, unless the sandbox is paused."""
        self.aether.set_paused(self.aether.is_paused)

    async def stop(self, *last_actions: Action) -> None:
        """Freeze the commands, run `last_actions`, and stop the CPUs with nothing on the port."""
        if self.hardware.has_aether:
            await self.freeze_commands()
            pending = self.runner.channel.start([*last_actions, *self.planner.quiesce()])
            self.runner.channel.cork()
            await self.await_answer(pending.wait)
        self.aether.is_stopped = True
        await self.runner.call("stop")

    async def resume(self, nonce: bytes | None, *first_actions: Action) -> None:
        """Let a stopped guest run, set its clock, reseed it, and then run `first_actions`.

        With a nonce, the guest also drops its connection to aether and makes a new one.
        """
        await self.runner.call("cont")
        self.aether.is_stopped = False
        self._needs_sync = False
        if not self.hardware.has_aether:
            return
        actions = [*self.planner.refresh(), *first_actions]
        if nonce:
            self.runner.channel.sync(nonce)
            actions += self.planner.reconnect()
        pending = self.runner.channel.start(actions)
        self.runner.channel.uncork()
        await self.await_answer(pending.wait)
        # A new copy has no record yet. Its commands stay frozen until its creator thaws them.
        if nonce and (self._directory / RECORD_FILE).exists():
            self.restore_pause_state()

    # Suspending.

    async def suspend(self, is_wanted: Callable[[], bool]) -> None:
        """Write a paused guest's memory to the node's disk, and end its QEMU.

        If the disk has no space for that, the guest just stays paused, as a container would.
        """
        draft = self._directory / _DRAFT_DIRECTORY
        with contextlib.suppress(DSecError):
            async with self._exclusive():
                if not (self.runner.process and self.aether.is_paused and is_wanted()):
                    return
                if self.hardware.has_aether:
                    await self.update_counts()
                await self.stop()
                try:
                    await run_cleanup(remove_tree, draft)
                    draft.mkdir()
                    await self.runner.save(draft, is_whole=False)
                    draft.rename(self._directory / _SUSPENDED_DIRECTORY)
                except (OSError, QemuError, Unavailable):
                    await run_cleanup(remove_tree, draft)
                    await self.resume(None)
                else:
                    await self.runner.end_process()

    async def wake(self) -> None:
        """Undo `suspend`."""
        async with self._exclusive():
            await self._restore_if_suspended()
        self.aether.wake_watchdog()

    async def _restore_if_suspended(self) -> None:
        if self.runner.process:
            return
        suspended = self._directory / _SUSPENDED_DIRECTORY
        draft = self._directory / _DRAFT_DIRECTORY
        nonce = os.urandom(lib.PACKET_NONCE_SIZE) if self._needs_sync else None
        try:
            await self.runner.load(suspended / STATE_FILE, suspended / MEMORY_FILE, nonce)
        except DSecError as error:  # as when QEMU has been uninstalled
            raise OSError(str(error)) from None
        await run_cleanup(remove_tree, draft)
        suspended.rename(draft)  # Once the guest has run, this memory no longer fits its disks.
        self._forwarded_ports.clear()
        await self.resume(nonce)
        await run_cleanup(remove_tree, draft)

    # What the guest's aether needs from the host. `AetherHost` describes the public methods.

    def end_as_broken(self, cause: str) -> None:
        self.runner.end_as_broken(cause)

    def counters(self) -> HostCounters:
        with contextlib.suppress(OSError):  # The jail may be gone by now.
            return HostCounters(
                wall_ns=time.monotonic_ns(),
                cpu_ns=self.jail.cpu_ns(),
                stalled_ns=self.jail.stalled_ns(),
                memory_stalled_ns=self.jail.memory_stalled_ns(),
                io_ns=1000 * pressure.some_us(self.jail.cgroup(UNIFIED), "io"),
            )
        return HostCounters.unknown()

    def note_use(self) -> None:
        now = time.monotonic()
        if now > self._used_at + _USE_RESOLUTION_S:
            self._used_at = now
            with contextlib.suppress(OSError):  # The VM has not started yet, or has ended.
                os.utime(self._directory / RECORD_FILE)

    def note_paused(self, paused: bool) -> None:
        marker = self._directory / _PAUSED_MARKER
        with contextlib.suppress(OSError):  # Without the marker, the next daemon resumes the VM.
            if paused:
                marker.touch()
            else:
                marker.unlink()

    async def _forward_port(self, port: int) -> None:
        """Have QEMU forward a port of the jail's loopback to the same port of the guest."""
        if port not in self._forwarded_ports:
            async with self.running() as runner:
                line = f"hostfwd_add net tcp:127.0.0.1:{port}-:{port}"
                await runner.call("human-monitor-command", {"command-line": line})
                self._forwarded_ports.add(port)
