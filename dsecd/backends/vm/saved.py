"""The stored form of a saved VM: one layer with its memory, its disks, its record and its log."""

import contextlib
import dataclasses
import json
import shutil
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from dsec.dsecd.backends.base import Backend
from dsec.dsecd.backends.changes import check_can_be_copied
from dsec.dsecd.backends.vm.backend import VmBackend, VmState, machine_of
from dsec.dsecd.backends.vm.settings import VmSettings
from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.core.call import Call
from dsec.dsecd.host.host import Host
from dsec.dsecd.sandboxes.sandbox import Sandbox, Setup
from dsec.isolation.vm import qemu
from dsec.isolation.vm.qemu import Hardware
from dsec.isolation.vm.snapshot_source import SnapshotSource
from dsec.lazyfs.stacks import layers_of
from dsec.lazyfs.store.catalog import Image, image_digest
from libdsec.errors import InvalidArgument, Unavailable, Unsupported
from libdsec.results import SandboxInfo, Snapshot, from_wire
from libdsec.versions import check_version

FORMAT = 1
_RECORD = "sandbox.json"  # It is in the layer, since it has secrets and names are widely read.
_LOG = "log"


@dataclass(frozen=True, kw_only=True)
class SavedVm:
    """A saved VM whose layer is mounted."""

    name: str
    info: SandboxInfo
    setup: Setup
    state: VmState
    log: Path | None
    """Its trajectory, if it was saved in order to move to another node."""


async def save(
    host: Host,
    backend: Backend,
    sandbox: Sandbox,
    call: Call,
    *,
    name: str,
    project: str,
    with_log: bool,
) -> Snapshot:
    """Store a VM with its memory under that name. It goes on running."""
    machine = machine_of(sandbox)
    assert isinstance(backend, VmBackend)
    check_can_be_copied(sandbox)
    images = sandbox.setup.found_images()
    if kernel := VmSettings.from_stored(sandbox.setup.machine).kernel:
        images.append(from_wire(Image, kernel))
    record = {"info": sandbox.info, "setup": sandbox.setup, "shape": machine.hardware}
    cpu_flags = [*qemu.cpu_flags()] if machine.hardware.uses_kvm else []
    image = Image(
        name=name,
        digest="",
        layers=[*layers_of(images)],
        config={},
        size_bytes=sum(each.size_bytes for each in images),
        created_at=time.time(),
        source=f"vm:{sandbox.info.id}",
        saved_vm={"format": FORMAT, "cpu_flags": cpu_flags},
        project=project,
    )
    async with backend.sources.copy_of(machine, call.request_id.hex(), with_memory=True) as source:
        (source.directory / _RECORD).write_text(json.dumps(record, default=vars))
        if with_log and sandbox.trajectory:
            await run_blocking(
                shutil.copyfile, sandbox.trajectory.file.path, source.directory / _LOG
            )
        snapshots = host.images.snapshots
        return await snapshots.publish_directory(
            source.directory, image, host.disk.kept_free, call.report
        )


def _read(layer: Image, directory: Path) -> SavedVm:
    record = json.loads((directory / _RECORD).read_bytes())
    source = SnapshotSource(
        directory, Hardware(**record["shape"]), has_processes=True, is_paged=True
    )
    return SavedVm(
        name=layer.name,
        info=from_wire(SandboxInfo, record["info"]),
        setup=from_wire(Setup, record["setup"]),
        state=VmState(source, layer),
        log=directory / _LOG if (directory / _LOG).exists() else None,
    )


@contextlib.asynccontextmanager
async def opened(host: Host, image: Image, call: Call) -> AsyncIterator[SavedVm]:
    """Mount a saved VM's layer for as long as the block lasts, if this host can run that VM."""
    if not image.saved_vm:
        raise InvalidArgument(f"{image.name} is not a saved VM")
    check_version(image.name, found=image.saved_vm["format"], supported=FORMAT)
    if missing := " ".join(qemu.lacking_flags(image.saved_vm["cpu_flags"])):
        raise Unsupported(f"{image.name} needs a processor that has {missing}")
    top = image.layers[-1:]
    layer = dataclasses.replace(image, layers=top, digest=image_digest(top, {}), saved_vm=None)
    stacks = host.images.layers.stacks
    stack = await stacks.acquire([layer], call.report)
    try:
        try:
            saved = await run_blocking(_read, layer, Path(stack.directories[0]))
        except OSError as error:
            raise Unavailable(f"cannot read {image.name}: {error.strerror}") from None
        yield saved
    finally:
        stacks.release(stack, has_run=False)
