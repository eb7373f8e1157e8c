"""Receives a microVM's changed files from its guest. The host never mounts the guest's disk."""

import contextlib
import os
import time
from collections.abc import AsyncIterator
from typing import BinaryIO

from dsec.dsecd.backends.base import Facilities
from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.faults import evidence
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.backend import Overlay
from dsec.isolation.vm import copies
from dsec.isolation.vm.channel import BadPacket
from dsec.isolation.vm.machine import Machine
from dsec.lazyfs.snapshots.inodes import DiskQuota, Refused
from dsec.lazyfs.stacks import Stack
from libdsec.errors import NoCapacity, Unavailable
from libdsec.wire import Buffer

_BATCH_BYTES = 1 << 20
_SPARE_BYTES = 256 << 20


class _Receiver:
    """Writes what a guest sends to a file, up to a size that its disk and layers make plausible.

    After an error it drops the rest, since the guest cannot be interrupted.
    """

    def __init__(self, file: BinaryIO, quota: DiskQuota, machine: Machine) -> None:
        self.error: Exception | None = None
        self._file = file
        self._quota = quota
        self._machine = machine
        self._batch = bytearray()
        self._size = 0
        self._stored_bytes = 0

    async def take(self, data: Buffer) -> None:
        if not self._stored_bytes:
            # By now the guest has written its disk out. Renamed directories bring layers' files
            # too.
            layer_bytes = sum(self._machine.hardware.layer_sizes)
            self._stored_bytes = self._machine.disk_usage()[0] + layer_bytes
        self._size += len(data)
        if self._size > 8 * self._stored_bytes + _SPARE_BYTES:
            raise BadPacket("it sends changes without end")
        if self._size > 2 * self._stored_bytes + _SPARE_BYTES:
            self.error = Refused("its files have too many names")
        if not self.error:
            self._batch += data
            if len(self._batch) >= _BATCH_BYTES:
                await self.flush()

    async def flush(self) -> None:
        batch, self._batch = self._batch, bytearray()
        try:
            await run_blocking(lambda: self._quota.use(self._file.write(batch)))
        except (OSError, Unavailable) as error:
            self.error = NoCapacity(f"cannot take the changes: {error}")


@contextlib.asynccontextmanager
async def overlay_of(
    node: Facilities, sandbox: Sandbox, machine: Machine, below: Stack
) -> AsyncIterator[Overlay]:
    """Have the guest send its changes, and show them as those of a container would be."""
    began = time.monotonic()
    images = node.host.images
    kept_free = node.host.disk.kept_free
    async with images.importer.scratch_directory() as scratch:
        with (scratch / "told").open("xb") as file:
            receiver = _Receiver(file, DiskQuota(str(scratch), kept_free), machine)
            number = await copies.send_changes(machine.guest, receiver.take)
            if number:
                failed = evidence.of_work_since(began, has_failed=True)
                if cause := await node.judge.cause_of_fault(sandbox, failed):
                    raise Unavailable(f"cannot take the changes: {cause}")
                raise Refused(f"the guest cannot read them: {os.strerror(number)}")
            await receiver.flush()
        if receiver.error:
            raise receiver.error
        async with images.snapshots.as_overlay(scratch, below, kept_free) as overlay:
            yield Overlay(*overlay)
