"""Saving a VM to the store with its memory, and starting one from there."""

import contextlib
import dataclasses
import json
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.api import lifecycle, snapshots
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.api.vms import machine_of
from dsec.dsecd.core.call import Call
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.sandbox import Sandbox, Setup
from dsec.isolation.vm import qemu
from dsec.isolation.vm.qemu import Hardware
from dsec.isolation.vm.seed import Seed
from dsec.lazyfs.names import canonical_name, is_digest
from dsec.lazyfs.stacks import layers_of
from dsec.lazyfs.store.catalog import Image, image_digest
from dsec.memory.node_memory import NodeMemory
from libdsec import checks
from libdsec.errors import InvalidArgument, Unauthorized, Unavailable, Unsupported
from libdsec.results import SandboxInfo, Snapshot, from_wire

FORMAT = 1
_RECORD = "sandbox.json"  # in the layer, since it has secrets and a name's record is widely read
_LOG = "log"


async def save_as(
    node: Node, call: Call, sandbox: Sandbox, name: str, project: str, *, with_log: bool
) -> Snapshot:
    machine, images = machine_of(sandbox), snapshots.images_of(sandbox)
    kernel = (sandbox.setup.machine or {}).get("kernel")
    images += [from_wire(Image, kernel)] if kernel else []
    parts = {"info": sandbox.info, "setup": sandbox.setup, "shape": machine.hardware}
    flags = [*qemu.cpu_flags()] if machine.hardware.uses_kvm else []
    image = Image(
        name=name,
        digest="",
        layers=[*layers_of(images)],
        config={},
        size_bytes=sum(each.size_bytes for each in images),
        created_at=time.time(),
        source=f"vm:{sandbox.info.id}",
        saved_vm={"format": FORMAT, "cpu_flags": flags},
        project=project,
    )
    async with node.vms.seeds.copy_of(machine, call.request_id.hex(), with_memory=True) as seed:
        (seed.folder / _RECORD).write_text(json.dumps(parts, default=vars))
        if with_log and sandbox.trajectory:
            log = sandbox.trajectory.file.path
            await trio.to_thread.run_sync(shutil.copyfile, log, seed.folder / _LOG)
        kept_free = node.disk.kept_free
        return await node.snapshots.publish_folder(seed.folder, image, kept_free, call.report)


@operation("save", "id", "name", judged=True)
async def save(node: Node, call: Call, arguments: Arguments) -> object:
    if is_digest(name := canonical_name(checks.text("name", arguments.get("name")))):
        raise InvalidArgument(f"{name} is a digest, which cannot be given as a name")
    with node.running(arguments.get("id")) as sandbox:
        return vars(await save_as(node, call, sandbox, name, sandbox.info.project, with_log=False))


class _Restoring(snapshots.Inheritance):
    def __init__(
        self, record: dict[str, Any], layer: Image, folder: Path, call: Call, *, has_moved: bool
    ) -> None:
        seed = Seed(folder, Hardware(**record["shape"]), has_processes=True, is_paged=True)
        self.info = from_wire(SandboxInfo, record["info"])
        super().__init__(self.info, from_wire(Setup, record["setup"]), [], call, seed)
        self.vm = self.vm and self.vm._replace(saved=layer)
        self.origin = {"restored": layer.name}
        self.moved_id = self.info.id if has_moved else None

    def fit_memory_limit(self, memory: NodeMemory) -> None:
        """Unsupported makes a coordinator try another node, as it cannot know a saved VM's size."""
        try:
            memory.budget.check_limit(self.memory_mb)
        except InvalidArgument as error:
            raise Unsupported(f"the saved VM's {error}") from None

    def settle(
        self, sandbox_id: str, images: Sequence[Image], numa_node: int | None
    ) -> tuple[SandboxInfo, Setup]:
        info, setup = super().settle(sandbox_id, images, numa_node)
        if self.moved_id:
            info = dataclasses.replace(
                self.info, state="running", numa_node=numa_node, address=None
            )
            setup = dataclasses.replace(setup, faults=self._setup.faults)
        return info if self.moved_id else dataclasses.replace(info, key=None), setup


async def restore_from(
    node: Node, call: Call, saved: Image, deadline: float | None, *, has_moved: bool
) -> Sandbox:
    """One that `has_moved` keeps its id, its key and its log, and its commands stay still."""
    if not saved.saved_vm:
        raise InvalidArgument(f"{saved.name} is not a saved VM")
    if saved.saved_vm["format"] > FORMAT:
        raise Unsupported(f"{saved.name} was saved by a newer release; upgrade DSec")
    if missing := " ".join(qemu.lacking_flags(saved.saved_vm["cpu_flags"])):
        raise Unsupported(f"{saved.name} needs a processor that has {missing}")
    top = saved.layers[-1:]
    layer = dataclasses.replace(saved, layers=top, digest=image_digest(top, {}), saved_vm=None)
    with contextlib.ExitStack() as stack:
        mounted = await node.layers.stacks.acquire([layer], call.report)
        stack.callback(node.layers.stacks.release, mounted, has_run=False)
        folder = Path(mounted.folders[0])

        def read() -> _Restoring:
            record = json.loads((folder / _RECORD).read_bytes())
            recipe = _Restoring(record, layer, folder, call, has_moved=has_moved)
            if has_moved and (folder / _LOG).exists():
                node.trajectories.take_in(recipe.info, folder / _LOG)
            return recipe

        try:
            recipe = await trio.to_thread.run_sync(read)
        except OSError as error:
            raise Unavailable(f"cannot read {saved.name}: {error.strerror}") from None
        return await lifecycle.make(node, call.request_id, recipe, deadline, call.report)


@operation("restore", "name", "timeout")
async def restore(node: Node, call: Call, arguments: Arguments) -> object:
    deadline = lifecycle.deadline_of(arguments)
    name = canonical_name(checks.text("name", arguments.get("name")))
    [saved] = await node.layers.catalog.get_all([name], call.caller.project)
    if saved.saved_vm and saved.project != call.caller.project:
        raise Unauthorized(f"{name} is a VM of the project {saved.project}")
    sandbox = await restore_from(node, call, saved, deadline, has_moved=False)
    call.undo = node.undo_creates(sandbox.info.id)
    return sandbox.info.id
