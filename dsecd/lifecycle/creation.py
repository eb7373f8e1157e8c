"""Making one sandbox: its root, its place on the node, its record, and its launch."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import trio

from dsec.cpusched import classes
from dsec.cpusched.placement import Place
from dsec.dsecd.common.single_flight import Report
from dsec.dsecd.core.usage import Caller, Usage, spend
from dsec.dsecd.disk.watch import DiskWatch
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.host import gpus
from dsec.dsecd.host.admission import GRADERS, Admission
from dsec.dsecd.host.resources import Resources
from dsec.dsecd.host.roots import find_root
from dsec.dsecd.lifecycle import guards
from dsec.dsecd.sandboxes.records import Records
from dsec.dsecd.sandboxes.sandbox import Sandbox, Setup, ended_error
from dsec.dsecd.vms.vms import Start, VmRequest, Vms
from dsec.isolation.backend import Accelerator, Backend, Guards, Instance, Limits, Spec
from dsec.isolation.gpus import with_driver
from dsec.isolation.network.rules import Rules
from dsec.lazyfs.importer import Importer
from dsec.lazyfs.node_layers import NodeLayers
from dsec.lazyfs.stacks import Stack
from dsec.lazyfs.store.catalog import Image
from dsec.memory.node_memory import NodeMemory
from libdsec.errors import AlreadyExists, InvalidArgument, SandboxEnded, Unavailable, Unsupported
from libdsec.results import SandboxInfo


class Recipe(Protocol):
    """A create's arguments, or what a fork inherits."""

    image: str
    layers: list[str]
    found_images: Sequence[Image]
    """What those stand for, if that is settled."""
    local_layers: Sequence[str]
    local_at: int | None
    """How many of the layers lie below the local ones, if not all. Only a grader has that."""
    rules: Rules
    gpus: gpus.Request
    group: str | None
    job: str | None
    cores: float | None
    memory_mb: int
    node_labels: dict[str, str]
    caller: Caller
    moved_id: str | None
    """The id that it had on the node that it comes from."""
    ksm: bool
    vm: VmRequest | None
    origin: dict[str, Any]
    """The arguments of its trajectory's first step."""

    def fit_memory_limit(self, memory: NodeMemory) -> None:
        """Refuse a limit that is too large for this node, or choose a default that fits it."""

    def settle(
        self, sandbox_id: str, images: Sequence[Image], numa_node: int | None
    ) -> tuple[SandboxInfo, Setup]: ...


def _spec(
    info: SandboxInfo, layers: list[str], guarded: Guards, accelerator: Accelerator | None
) -> Spec:
    memory, shm = info.memory_limit_mb << 20, info.shm_size_mb << 20
    disk = info.disk_limit_mb and info.disk_limit_mb << 20
    limits = Limits(memory, info.cpu_cores_limit, info.pids_limit, shm, disk)
    return Spec(
        info.id,
        layers,
        limits,
        info.qos,
        info.hostname,
        info.init_user,
        info.workdir,
        info.ksm,
        info.ksm_fixed_layout,
        guarded,
        accelerator,
    )


@dataclasses.dataclass(frozen=True)
class Creator:
    backend: Backend
    vms: Vms
    records: Records
    layers: NodeLayers
    importer: Importer
    admission: Admission
    resources: Resources
    disk: DiskWatch
    judge: Judge
    usage: Usage
    node_id: str
    labels: dict[str, str]
    on_end: Callable[[SandboxInfo], None]

    async def create(
        self, sandbox_id: str, args: Recipe, deadline: float, report: Report
    ) -> Sandbox:
        if self.admission.closing:
            await trio.sleep_forever()  # the client will ask the next daemon
        self.admission.check_open(for_a_grader=args.local_at is not None)
        if not args.node_labels.items() <= self.labels.items():
            raise Unsupported(f"the node's labels are {self.labels}, and not those of node_labels")
        memory = self.resources.memory
        args.fit_memory_limit(memory)
        limit = args.memory_mb << 20
        if args.local_at is None:  # a grader may use the headroom
            may_refuse = args.caller.may_refuse
            await self.admission.wait_for_headroom(limit, deadline, may_refuse=may_refuse)
        with memory.expecting(limit):
            return await self._create_within_quota(sandbox_id, args, deadline, report)

    async def _create_within_quota(
        self, sandbox_id: str, args: Recipe, deadline: float, report: Report
    ) -> Sandbox:
        if args.local_at is None:
            spend(args.caller, args.cores, args.memory_mb)
            if args.caller.may_refuse:
                self.admission.check_room()
            self.usage.add(sandbox_id, args.caller.project, args.cores, args.memory_mb)
        try:
            return await self._create(sandbox_id, args, deadline, report)
        except BaseException:
            self.usage.remove(sandbox_id)
            raise

    async def _create(
        self, sandbox_id: str, args: Recipe, deadline: float, report: Report
    ) -> Sandbox:
        if args.ksm and not self.resources.scanner:
            raise Unsupported(
                "this node does not merge memory; set ksm = true in its configuration"
            )
        await self.resources.gpus.check(args.gpus)
        # Mounted before the wait, so that the image may be replaced meanwhile.
        images, stack = await self._prepare_root(args, deadline, report)
        self.layers.local.hold(args.local_layers)
        taken: Sequence[str] = ()
        held = contextlib.ExitStack() if args.vm else None
        try:
            start = None
            if held:
                start = await self._prepare_vm(args, images, stack, held, deadline, report)
            taken = await self.resources.gpus.take(args.gpus, deadline)
            await self.admission.take_place(
                (args.caller.project, args.job) if args.local_at is None else GRADERS, deadline
            )
            place = self.resources.placer.choose(args.cores)
            try:
                return await self._launch(
                    sandbox_id, args, images, stack, place, taken, start, deadline
                )
            except BaseException:
                self.resources.placer.count(place, -1)
                self.admission.free_place()
                raise
            finally:
                self.admission.note_started()
        except BaseException:
            self.resources.gpus.give_back(taken, args.gpus.mode)
            self.layers.stacks.release(stack, has_run=False)
            self.layers.local.release(args.local_layers)
            raise
        finally:
            if held:
                held.close()

    async def _prepare_vm(
        self,
        args: Recipe,
        images: list[Image],
        stack: Stack,
        held: contextlib.ExitStack,
        deadline: float,
        report: Report,
    ) -> Start:
        assert args.vm
        local = [*map(self.layers.local.file, args.local_layers)]
        with trio.move_on_at(deadline):
            return await self.vms.prepare(
                args.vm, images, stack, local, args.local_at, held, report
            )
        raise Unavailable("the timeout passed while a template was booting; that goes on")

    async def _prepare_root(
        self, args: Recipe, deadline: float, report: Report
    ) -> tuple[list[Image], Stack]:
        more: list[Image] = []
        if args.vm:
            args.vm, more = await self.vms.with_kernel(args.vm)
        if found := [*args.found_images]:
            return found, await self.layers.stacks.acquire([*found, *more], report)
        names, is_disk = (
            (args.image, args.layers, args.caller.project),
            args.vm and args.vm.settings.backend == "vm",
        )
        return await find_root(
            self.layers, self.importer, *names, deadline, report, more, may_pull=not is_disk
        )

    def _record(self, info: SandboxInfo, setup: Setup) -> None:
        try:
            self.records.add(info, setup)
        except AlreadyExists:
            # The request has come again. What was lost before its client knew of it is made anew.
            for earlier in self.records.ended(info.id, info.id + " ", 1):
                if earlier.fault != "platform":
                    raise ended_error(earlier) from None
            self.records.forget(info.id)
            self.records.add(info, setup)

    async def _launch(
        self,
        sandbox_id: str,
        args: Recipe,
        images: list[Image],
        stack: Stack,
        place: Place,
        gpu_names: Sequence[str],
        start: Start | None,
        deadline: float,
    ) -> Sandbox:
        await self.admission.begin_launch(deadline)
        began = time.monotonic()
        try:
            self.admission.check_open(for_a_grader=args.local_at is not None)
            local = [await self.layers.local.mount(name) for name in args.local_layers]
            info, setup = args.settle(sandbox_id, images, place.numa_node)
            if accelerator := self.resources.gpus.accelerator(gpu_names):
                info = dataclasses.replace(info, gpu_names=[*gpu_names])
                setup = dataclasses.replace(
                    setup, environment=with_driver(setup.environment, accelerator)
                )
            at = len(stack.folders) if args.local_at is None else args.local_at
            folders = [*stack.folders[:at], *local, *stack.folders[at:]]
            # Local layers are an agent's work, which could not touch what is guarded.
            guarded = await guards.find(stack.folders, info.protected_paths, info.hidden_paths)
            data_mb = args.vm.settings.data_disk_mb if args.vm else None
            promised = 0 if info.graded else (info.disk_limit_mb or 0) + (data_mb or 0) << 20
            setup = dataclasses.replace(
                setup,
                free_at_start=await self.disk.admit(promised),
                cpus=place.cpus,
                layers=stack.digests,
                served_layers=stack.served,
                layer_server=stack.server.id if stack.server else None,
                images=[*map(vars, images)],
                local_layers=args.local_layers,
                slot=None,
                faults=setup.faults | {"checked_until": time.time(), "readings": {}},
                machine=vars(args.vm.settings) if args.vm else None,
            )
            is_emulated = bool(start and not start.parts.hardware.uses_kvm)
            info = dataclasses.replace(info, node=self.node_id, is_emulated=is_emulated)
            self._record(info, setup)
            spec = _spec(info, folders, guarded, accelerator)

            def settle(new: Instance) -> None:
                self.resources.settle(new, place, info.qos, info.ksm)
                if info.graded:
                    classes.give_graders_share(new.cgroup("cpu"))

            try:
                instance = await (
                    self.vms.create(spec, start, settle, deadline)
                    if start
                    else self.backend.create(spec, settle)
                )
            except BaseException as error:
                self.records.forget(sandbox_id)
                if isinstance(error, InvalidArgument | SandboxEnded):  # a read may have failed
                    await self.judge.check_failed_launch(stack, began)
                raise
        finally:
            self.admission.end_launch()
        return Sandbox(info, setup, instance, stack, self.on_end)
