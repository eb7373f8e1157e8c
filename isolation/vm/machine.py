"""A VM as the daemon sees it: an `Instance` that is made of a guest and its QEMU's jail."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from dsec.dsecd._native import measure_tree
from dsec.dsecd.common.blocking import run_blocking
from dsec.isolation.backend import Ending, Usage
from dsec.isolation.vm import balloon
from dsec.isolation.vm.guest import Guest
from dsec.isolation.vm.guest_aether import TIMEOUT_S
from dsec.isolation.vm.record import VmRecord
from dsec.isolation.vm.snapshot_source import disk_name
from libdsec.errors import DSecError, Unavailable

_INPUT_LOG = "inputs"
_RECENT_INPUTS_BYTES = 1 << 16


class Machine:
    """A running VM: a guest, its QEMU, and the container that is that QEMU's jail.

    It implements `Instance`, which describes most of its methods.
    """

    is_aether_trusted = False
    hold_stops_timeouts = False
    host_processes = None
    network_namespace = None

    def __init__(self, guest: Guest, network_slot: int | None = None) -> None:
        self.guest = guest
        self.aether = guest.aether
        self.hardware = guest.hardware
        self.has_tap = self.hardware.is_micro
        self.runs_commands = self.hardware.has_aether
        self.has_balloon = self.hardware.has_balloon and self.hardware.has_aether
        self._jail = guest.jail
        self._directory = guest.jail.directory
        self._network_slot = network_slot

    def write_record(self) -> None:
        """Write the record from which a later daemon can adopt this VM."""
        record = VmRecord(self.hardware, self.guest.runner.jail_files, self._network_slot)
        record.write(self._directory)

    @contextlib.contextmanager
    def at_most_once(self, request_id: bytes) -> Iterator[bool]:
        """Yield whether a request's input to the console, keyboard or pointer is still to be sent.

        QEMU cannot recognise a repeated request, so the start and the end of each go into a file.
        """
        began = request_id + b"<"
        ended = request_id + b">"
        with (self._directory / _INPUT_LOG).open("a+b", buffering=0) as log:
            log.seek(max(0, log.tell() - _RECENT_INPUTS_BYTES))
            recent = log.read()
            if began in recent and ended not in recent:
                raise Unavailable("the call was cut short, and some of its input may have arrived")
            log.write(began)
            yield request_id not in recent
            log.write(ended)

    @property
    def pid(self) -> int:
        return self._jail.pid

    # Measuring.

    def cgroup(self, controller: str) -> Path:
        return self._jail.cgroup(controller)

    def processes(self) -> list[int]:
        return self._jail.processes()

    def host_memory_bytes(self, limit_bytes: int) -> int:
        return self.hardware.max_host_bytes

    def has_met_pids_limit(self) -> bool:
        return False

    def is_disk_full(self) -> bool:
        return False

    async def usage(self) -> Usage:
        """Return the host's figures for CPU time and memory, and the guest's for the rest.

        A guest that is paused, or busy with other work of the node's, is not asked anew.
        """
        guest = self.guest
        if self.hardware.has_aether and not (self.aether.is_paused or guest.lock.locked()):
            async with guest.running():
                await guest.update_counts()
        return dataclasses.replace(
            self._jail.read_usage(), processes=guest.counts.processes, threads=guest.counts.threads
        )

    def disk_usage(self, enough: Sequence[float] = (math.inf, math.inf)) -> tuple[int, int]:
        """Measure its disks. A suspended VM's memory is the node's doing, and does not count."""
        disks = [self._directory / disk_name(number) for number in range(self.hardware.disks)]
        with contextlib.suppress(OSError):  # They may be gone by now.
            return sum(disk.stat().st_blocks * 512 for disk in disks), 1
        return measure_tree(str(self._directory), enough)

    async def disk_bytes_inside(self) -> int:
        # The guest's own count includes what it has not yet written out.
        return self.guest.counts.disk_bytes or (await run_blocking(self.disk_usage))[0]

    # Holding and pausing.

    def set_held(self, held: bool) -> None:
        """Freeze its QEMU until this is undone, or the daemon ends. The guest's clock goes on."""
        self.aether.freezes += 1 if held else -1
        self._jail.aether.set_held(held)

    def freeze(self, frozen: bool) -> None:
        self.aether.freezes += 1 if frozen else -1
        self._jail.freeze(frozen)

    def is_frozen(self) -> bool:
        return self._jail.is_frozen()

    def is_quiescent(self) -> bool:
        return self.is_suspended()

    async def suspend(self, is_wanted: Callable[[], bool]) -> None:
        await self.guest.suspend(is_wanted)

    def is_suspended(self) -> bool:
        return self.guest.runner.process is None

    async def wake(self) -> None:
        await self.guest.wake()

    async def squeeze(self, should_continue: Callable[[], bool]) -> None:
        """Inflate the guest's balloon, and deflate it again.

        What the host has dropped stays dropped until the guest next uses it, so the guest loses
        nothing but its cached files.
        """
        if not self.has_balloon or self.aether.is_paused:
            return
        with contextlib.suppress(DSecError):  # The VM has ended.
            async with self.guest.running() as runner:
                meminfo = await self.guest.read_numbers(self.guest.planner.drop_caches())
                free_kib = meminfo[1] if len(meminfo) > 1 else 0
                await balloon.inflate_briefly(runner, free_kib << 10, should_continue)

    # Its network.

    def open_network(self) -> int:
        return self._jail.open_network()

    async def attach_network(self, slot: int) -> None:
        """Give a microVM's guest the addresses of its jail's link."""
        from dsec.isolation.network import links  # late: pyroute2 is slow to import

        if not self.has_tap or slot == self._network_slot:
            return
        async with self.guest.running():
            indexes = await self.guest.read_numbers([("tell", "/sys/class/net/eth0/ifindex")])
            if indexes:
                requests = links.guest_end(slot, indexes[0] & 0xFFFFFF)
                await self.guest.run([("netlink", b"".join(requests).hex())])
            self._network_slot = slot
            self.write_record()

    # Its operations, and its end.

    def expect_repeat(self, op_id: bytes) -> None:
        self.aether.expect_refusal(op_id)

    def own_ending(self) -> Ending | None:
        ending = self.guest.runner.ending
        if ending is None:
            return None
        return ending._replace(has_hung=self.aether.has_hung, noticed_within_s=TIMEOUT_S)

    def kill(self) -> None:
        self.guest.runner.end("stopped", "caller", "")
        self._jail.kill()

    async def wait(self) -> str:
        how = await self._jail.wait()
        self._jail.aether.close(lambda: Unavailable("the VM has ended"))
        async with self.guest.lock:  # Work on the guest may still be using the jail's directory.
            return how

    def remove(self) -> None:
        self._jail.remove()
