"""A microVM's changes, as its guest tells them. The host never mounts the disk that has them."""

import contextlib
import os
import time
from collections.abc import AsyncIterator
from typing import BinaryIO

import trio

from dsec.dsecd.backends.base import Facilities
from dsec.dsecd.faults import evidence
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.backend import Overlay
from dsec.isolation.vm.channel import BadPacket
from dsec.isolation.vm.machine import Machine
from dsec.lazyfs.snapshots.inodes import DiskQuota, Refused
from dsec.lazyfs.stacks import Stack
from libdsec.errors import NoCapacity, Unavailable
from libdsec.wire import Buffer

_BATCH_BYTES, _SPARE_BYTES = 1 << 20, 256 << 20


class _Receiver:
    """After an error it drops the rest, since the guest cannot be interrupted."""

    def __init__(self, file: BinaryIO, room: DiskQuota, machine: Machine) -> None:
        self.error: Exception | None = None
        self._file, self._room, self._machine = file, room, machine
        self._batch = bytearray()
        self._size = self._most = 0

    async def take(self, data: Buffer) -> None:
        # Renamed folders bring the layers' files too. By now the guest has written its disk out.
        held = self._most or self._machine.disk_usage()[0] + sum(self._machine.hardware.layer_sizes)
        self._most, self._size = held, self._size + len(data)
        if self._size > 8 * held + _SPARE_BYTES:
            raise BadPacket("it sends changes without end")
        if self._size > 2 * held + _SPARE_BYTES:
            self.error = Refused("its files have too many names")
        if not self.error:
            self._batch += data
            if len(self._batch) >= _BATCH_BYTES:
                await self.flush()

    async def flush(self) -> None:
        batch, self._batch = self._batch, bytearray()
        try:
            await trio.to_thread.run_sync(lambda: self._room.use(self._file.write(batch)))
        except (OSError, RuntimeError) as error:
            self.error = NoCapacity(f"cannot take the changes: {error}")


@contextlib.asynccontextmanager
async def overlay_of(
    node: Facilities, sandbox: Sandbox, machine: Machine, below: Stack
) -> AsyncIterator[Overlay]:
    """Have the guest send its changes, and show them as those of a container would be."""
    began = time.monotonic()
    images, kept_free = node.host.images, node.host.disk.kept_free
    async with images.importer.scratch_folder() as scratch:
        with (scratch / "told").open("xb") as file:
            receiver = _Receiver(file, DiskQuota(str(scratch), kept_free), machine)
            if number := await machine.send_changes(receiver.take):
                failed = evidence.of_work_since(began, has_failed=True)
                if cause := await node.judge.cause_of_fault(sandbox, failed):
                    raise Unavailable(f"cannot take the changes: {cause}")
                raise Refused(f"the guest cannot read them: {os.strerror(number)}")
            await receiver.flush()
        if receiver.error:
            raise receiver.error
        async with images.snapshots.as_overlay(scratch, below, kept_free) as overlay:
            yield Overlay(*overlay)  # type: ignore[arg-type]
