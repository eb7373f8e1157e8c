"""Takes a sandbox from its specification to a running instance, with a reservation and a record."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Any

import trio

from dsec.dsecd.backends.base import Backend, Launch, Request, Settings
from dsec.dsecd.common.single_flight import Report
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.host import volumes
from dsec.dsecd.host.admission import GRADERS
from dsec.dsecd.host.host import Host
from dsec.dsecd.host.reservation import Reservation
from dsec.dsecd.lifecycle import guards, mounts
from dsec.dsecd.lifecycle.image_settings import Resolved
from dsec.dsecd.lifecycle.spec import MemoryLimit, SandboxSpec
from dsec.dsecd.sandboxes.records import Records
from dsec.dsecd.sandboxes.sandbox import Sandbox, Setup, ended_error
from dsec.isolation.backend import Accelerator, Guards, Limits, Mount, Spec
from dsec.isolation.gpus import with_driver
from dsec.isolation.network import firewall
from dsec.lazyfs.stacks import Stack
from dsec.lazyfs.store.catalog import Image
from libdsec import memory_limits
from libdsec.errors import AlreadyExists, InvalidArgument, SandboxEnded, Unsupported
from libdsec.results import SandboxInfo


def _memory_limit_mb(host: Host, backend: Backend, spec: SandboxSpec) -> int:
    """Refuse a limit that is too large for this node, or choose a default that fits it."""
    budget = host.memory.budget
    asked_mb = spec.info.memory_limit_mb
    match spec.memory_limit:
        case MemoryLimit.INHERITED:
            return asked_mb
        case MemoryLimit.GIVEN:
            budget.check_limit(asked_mb)
            return asked_mb
        case MemoryLimit.SAVED:
            try:
                budget.check_limit(asked_mb)
            except InvalidArgument as error:
                # A coordinator cannot know a saved VM's size. This makes it try another node.
                raise Unsupported(f"the saved VM's {error}") from None
            return asked_mb
        case MemoryLimit.DEFAULT:
            chosen_mb = budget.default_limit_mb(memory_limits.SANDBOX_DEFAULT_MB)
            if spec.memory_up_to_mb is None:
                return chosen_mb
            # A quota counts limits, and a few large ones would use it up.
            if not spec.caller.has_memory_quota:
                host_mb = host.memory.deliverable_limit_mb()
                chosen_mb = max(chosen_mb, backend.memory_limit_within(spec.setup.machine, host_mb))
            return min(chosen_mb, spec.memory_up_to_mb)


def _instance_spec(
    info: SandboxInfo,
    layers: list[str],
    guarded: Guards,
    mounted: tuple[Mount, ...],
    accelerator: Accelerator | None,
    *,
    link_chain: str | None,
    is_repeatable: bool,
) -> Spec:
    return Spec(
        id=info.id,
        layers=tuple(layers),
        limits=Limits(
            memory_bytes=info.memory_limit_mb << 20,
            cpu_cores=info.cpu_cores_limit,
            pids=info.pids_limit,
            shm_bytes=info.shm_size_mb << 20,
            disk_bytes=info.disk_limit_mb and info.disk_limit_mb << 20,
        ),
        qos=info.qos,
        hostname=info.hostname,
        user=info.init_user,
        workdir=info.workdir,
        ksm=info.ksm,
        fixed_layout=info.ksm_fixed_layout,
        guards=guarded,
        mounts=mounted,
        accelerator=accelerator,
        link_chain=link_chain,
        is_repeatable=is_repeatable,
    )


class Launching:
    """One sandbox on its way from a specification to a running instance. `run` has the steps.

    All that it takes of the host goes into the reservation, which the manager rolls back if `run`
    raises. Its record and its instance are removed here.
    """

    _stack: Stack
    _images: Sequence[Image]
    _request: Request
    _settings: Settings

    def __init__(
        self,
        *,
        host: Host,
        records: Records,
        judge: Judge,
        backend: Backend,
        spec: SandboxSpec,
        reservation: Reservation,
        deadline: float,
        report: Report,
        needs_link: bool,
    ) -> None:
        self._link_chain = firewall.chain_of(spec.rules) if needs_link else None
        self._host = host
        self._records = records
        self._judge = judge
        self._backend = backend
        self._spec = spec
        self._reservation = reservation
        self._deadline = deadline
        self._report = report

    async def run(self) -> Sandbox:
        host = self._host
        await self._check_node()
        spec = self._spec.with_memory_limit(_memory_limit_mb(host, self._backend, self._spec))
        self._spec = spec
        limit = spec.info.memory_limit_mb << 20
        if not spec.is_grader:  # A grader may use the headroom, and counts towards no quota.
            may_refuse = spec.caller.may_refuse
            await host.admission.wait_for_headroom(limit, self._deadline, may_refuse=may_refuse)
        with host.memory.expecting(limit), contextlib.ExitStack() as until_started:
            if not spec.is_grader:
                cores = spec.info.cpu_cores_limit
                self._reservation.take_quota(spec.caller, cores, spec.info.memory_limit_mb)
            await self._check_features()

            # The root is mounted before any wait for room, so its image may be replaced meanwhile.
            await self._mount_root()
            launch = await self._prepare_backend(until_started)
            await self._reservation.take_gpus(spec.gpus, self._deadline)
            queue = GRADERS if spec.is_grader else (spec.caller.project, spec.info.job)
            await self._reservation.take_slot(queue, self._deadline)
            until_started.callback(host.admission.note_started)
            self._reservation.take_cpus(spec.info.cpu_cores_limit)

            await host.admission.begin_launch(self._deadline)
            until_started.callback(host.admission.end_launch)
            return await self._start(launch)

    async def _check_node(self) -> None:
        host = self._host
        if host.admission.closing:
            await trio.sleep_forever()  # The client will ask the next daemon.
        host.admission.check_open(for_a_grader=self._spec.is_grader)
        if not self._spec.node_labels.items() <= host.labels.items():
            raise Unsupported(f"the node's labels are {host.labels}, and not those of node_labels")

    async def _check_features(self) -> None:
        if self._spec.info.ksm and not self._host.ksm_scanner:
            raise Unsupported(
                "this node does not merge memory; set ksm = true in its configuration"
            )
        await self._host.gpus.check(self._spec.gpus)

    async def _mount_root(self) -> None:
        spec = self._spec
        images = self._host.images
        self._request = spec.for_backend()
        self._settings, extra = await self._backend.extra_layers(
            self._request, self._deadline, self._report
        )
        if spec.images:
            self._images = spec.images
            self._stack = await images.layers.stacks.acquire([*spec.images, *extra], self._report)
        else:
            self._images, self._stack = await images.mount_by_name(
                spec.info.container_image,
                spec.info.layers,
                spec.caller.project,
                self._deadline,
                self._report,
                extra=extra,
                may_pull=self._backend.pulls_images,
            )
        self._reservation.hold_layers(self._stack, spec.setup.local_layers)

    async def _prepare_backend(self, held: contextlib.ExitStack) -> Launch:
        return await self._backend.prepare(
            self._request, self._images, self._stack, held, self._deadline, self._report
        )

    async def _start(self, launch: Launch) -> Sandbox:
        host, spec, stack = self._host, self._spec, self._stack
        began = time.monotonic()
        host.admission.check_open(for_a_grader=spec.is_grader)
        resolved = None
        if spec.overrides:
            resolved = spec.overrides.resolve(
                self._images[0], spec.info.hostname, has_fixed_layout=spec.info.ksm_fixed_layout
            )
        local = [await host.images.layers.local.mount(name) for name in spec.setup.local_layers]
        local_at = len(stack.directories) if spec.local_at is None else spec.local_at
        directories = [*stack.directories[:local_at], *local, *stack.directories[local_at:]]
        # Local layers are an agent's work, which could not touch what is guarded.
        guarded = await guards.find(
            stack.directories, spec.info.protected_paths, spec.info.hidden_paths
        )
        promised_mb = 0 if spec.is_grader else (spec.info.disk_limit_mb or 0) + launch.extra_disk_mb
        free_at_start = await host.disk.admit(promised_mb << 20)
        self._reservation.hold_volumes(spec.info)
        mounted = await mounts.prepare(host, stack.directories, spec.info, guarded)
        accelerator = self._reservation.gpus.accelerator

        info, setup = self._complete_drafts(launch, resolved, accelerator, free_at_start)
        self._record(info, setup)
        try:
            instance = await launch.start(
                _instance_spec(
                    info,
                    directories,
                    guarded,
                    mounted,
                    accelerator,
                    link_chain=self._link_chain,
                    is_repeatable=not (local or any(each.volume for each in mounted)),
                ),
                functools.partial(self._reservation.apply, info),
                self._deadline,
            )
        except BaseException as error:
            self._records.forget(info.id)
            if isinstance(error, InvalidArgument | SandboxEnded):  # A read may have failed.
                await self._judge.check_failed_launch(stack, began)
            raise
        return Sandbox(info, setup, instance, stack)

    def _complete_drafts(
        self,
        launch: Launch,
        resolved: Resolved | None,
        accelerator: Accelerator | None,
        free_at_start: Sequence[float],
    ) -> tuple[SandboxInfo, Setup]:
        """Add what the image says, and what the node has chosen, to the drafts in the spec."""
        spec, stack, cpus = self._spec, self._stack, self._reservation.cpus
        assert cpus is not None
        now = time.time()
        info: dict[str, Any] = {
            "created_at": spec.info.created_at if spec.has_moved else now,
            "shm_size_mb": spec.info.shm_size_mb or spec.info.memory_limit_mb // 2,
            "node": self._host.node_id,
            "numa_node": cpus.numa_node,
            "gpu_names": [*self._reservation.gpus.names],
            "is_emulated": launch.is_emulated,
        }
        setup: dict[str, Any] = {
            "environment": spec.setup.environment,
            "free_at_start": free_at_start,
            "cpus": cpus.cpus,
            "layers": stack.digests,
            "served_layers": stack.served,
            "layer_server": stack.server.id if stack.server else None,
            "images": [vars(each) for each in self._images],
            "volumes": [*map(self._host.volumes.path_of, volumes.directory_names(spec.info))],
            "slot": None,
            "faults": spec.setup.faults
            | {"checked_until": now, "checked_until_monotonic": None, "readings": {}},
            "machine": self._settings,
        }
        if resolved:
            image, *layers = self._images
            info["image_digest"] = image.digest
            info["layer_digests"] = [layer.digest for layer in layers]
            info["init_user"] = resolved.user
            info["workdir"] = resolved.workdir
            setup["environment"] = resolved.environment
            setup["main"] = resolved.main
            setup["healthcheck"] = resolved.healthcheck
        if accelerator:
            setup["environment"] = with_driver(setup["environment"], accelerator)
        return dataclasses.replace(spec.info, **info), dataclasses.replace(spec.setup, **setup)

    def _record(self, info: SandboxInfo, setup: Setup) -> None:
        """Write the record before the sandbox exists, so that a later daemon can find it."""
        try:
            self._records.add(info, setup)
        except AlreadyExists:
            # The request has come again. What was lost before its client knew of it is made anew.
            earlier = self._records.ended(info.id, info.id + " ", 1)
            if earlier and earlier[0].fault != "platform":
                raise ended_error(earlier[0]) from None
            self._records.forget(info.id)
            self._records.add(info, setup)
