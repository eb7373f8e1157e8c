"""One sandbox's share of the host: taking it, adopting it after a restart, and giving it back."""

from collections.abc import Sequence
from typing import Self

from dsec.cpusched import classes
from dsec.cpusched.placement import CpuPlacement
from dsec.dsecd.common.board import Figure
from dsec.dsecd.core.usage import Caller, spend
from dsec.dsecd.host import gpus, volumes
from dsec.dsecd.host.host import Host
from dsec.dsecd.sandboxes.sandbox import Sandbox, Setup
from dsec.isolation.backend import Instance
from dsec.lazyfs.stacks import Stack
from libdsec.errors import Unavailable
from libdsec.results import SandboxInfo


class Reservation:
    """Records what one sandbox holds of the host, so that exactly that is given back.

    A create fills it step by step, and `adopt` fills it at once. It is emptied in three stages,
    since each resource is free at a different moment of a sandbox's end:

    1. `release_quota`, as soon as the sandbox has ended;
    2. `release_resources`, once its processes have gone;
    3. `release_slot`, once its cgroups and files have been removed.

    A create that fails calls `roll_back`, which is all three.
    """

    __slots__ = (
        "_has_ksm",
        "_has_slot",
        "_host",
        "_local_layers",
        "_sandbox_id",
        "_tenant",
        "_volumes",
        "cpus",
        "gpus",
        "stack",
    )

    def __init__(self, host: Host, sandbox_id: str) -> None:
        self._host = host
        self._sandbox_id = sandbox_id
        self.stack: Stack | None = None
        self._local_layers: Sequence[str] = ()
        self._volumes: Sequence[str] = ()
        self.gpus = gpus.NO_GRANT
        self._has_ksm = False
        self._has_slot = False
        self.cpus: CpuPlacement | None = None
        self._tenant: Instance | None = None

    @classmethod
    def adopt(cls, host: Host, info: SandboxInfo, setup: Setup, instance: Instance) -> Self:
        """Count what a sandbox of an earlier daemon already uses. Nothing is waited for."""
        held = cls(host, info.id)
        if not info.graded:
            host.usage.add(info.id, info.project, info.cpu_cores_limit, info.memory_limit_mb)
        stack = host.images.layers.stacks.adopt([*setup.layers], [*setup.served_layers])
        held.hold_layers(stack, setup.local_layers)
        held.hold_volumes(info)
        held.gpus = host.gpus.adopt(info.gpu_names, info.gpu_mode)
        held._has_slot = True  # `Admission.adopt` counts it.
        held.cpus = CpuPlacement(info.numa_node, setup.cpus)
        host.placer.count(held.cpus, 1)
        host.memory.of(instance).bar_swap()
        return held

    def take_quota(self, caller: Caller, cores: float | None, memory_mb: int) -> None:
        """Charge the sandbox to its project. Raises if the project, or the node, is full."""
        spend(caller, cores, memory_mb)
        if caller.may_refuse:
            self._host.admission.check_capacity()
        self._host.usage.add(self._sandbox_id, caller.project, cores, memory_mb)

    def hold_layers(self, stack: Stack, local_layers: Sequence[str]) -> None:
        """Become the owner of a stack that has been acquired, and keep the local layers too."""
        self.stack = stack
        self._host.images.layers.local.hold(local_layers)
        self._local_layers = local_layers

    def hold_volumes(self, info: SandboxInfo) -> None:
        self._volumes = volumes.directory_names(info)
        self._host.volumes.hold(self._volumes)

    async def take_gpus(self, request: gpus.Request, deadline: float) -> None:
        self.gpus = await self._host.gpus.take(request, deadline)

    async def take_slot(self, queue: object, deadline: float) -> None:
        """Wait until the node has room for one more sandbox. `Admission.take_slot` says how."""
        await self._host.admission.take_slot(queue, deadline)
        self._has_slot = True

    def take_cpus(self, cores: float | None) -> CpuPlacement:
        self.cpus = self._host.placer.choose(cores)
        return self.cpus

    def apply(self, info: SandboxInfo, instance: Instance) -> None:
        """Give a new sandbox its CPUs and its scheduling. Call this before its first command."""
        assert self.cpus is not None
        try:
            self._host.placer.apply(self.cpus, instance)
        except OSError as error:
            raise Unavailable(f"cannot give the sandbox its CPUs: {error}") from None
        if info.qos == "latency_sensitive":
            classes.keep_cores_apart(instance.pid)
        if info.graded:
            classes.give_graders_share(instance.cgroup("cpu"))

    def take_memory(self, sandbox: Sandbox) -> None:
        """Count a running sandbox's limit among those that the node has to be able to deliver."""
        instance = sandbox.instance
        self._host.memory.add_tenant(
            instance,
            instance.host_memory_bytes(sandbox.info.memory_limit_mb << 20),
            set_held=instance.set_held,
            is_busy=sandbox.is_busy,
            is_paused=lambda: sandbox.info.state == "paused",
        )
        self._tenant = instance
        if sandbox.info.ksm and self._host.ksm_scanner:
            self._has_ksm = True
            self._host.board[Figure.KSM_SANDBOXES].own += 1
            self._host.ksm_scanner.note_new_sandbox()

    def release_quota(self) -> None:
        self._host.usage.remove(self._sandbox_id)

    def release_resources(self, *, has_run: bool) -> None:
        """Give back its memory, layers, volumes, CPUs and GPUs.

        `has_run` says that it has read its layers in the ordinary way, so that those reads may be
        used to make their prefetch list.
        """
        host = self._host
        if self._tenant:
            host.memory.remove_tenant(self._tenant)
            self._tenant = None
        host.images.layers.local.release(self._local_layers)
        self._local_layers = ()
        host.volumes.release(self._volumes)
        self._volumes = ()
        if self.stack:
            host.images.layers.stacks.release(self.stack, has_run=has_run)
            self.stack = None
        if self.cpus is not None:
            host.placer.count(self.cpus, -1)
            self.cpus = None
        host.gpus.give_back(self.gpus)
        self.gpus = gpus.NO_GRANT
        if self._has_ksm:
            self._has_ksm = False
            host.board[Figure.KSM_SANDBOXES].own -= 1

    def release_slot(self) -> None:
        if self._has_slot:
            self._has_slot = False
            self._host.admission.free_slot()

    def roll_back(self) -> None:
        self.release_quota()
        self.release_resources(has_run=False)
        self.release_slot()
