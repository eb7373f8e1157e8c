"""Snapshots and forks of what a sandbox has on its disk."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import trio

from dsec.dsecd.api import lifecycle
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.api.vm_changes import overlay_of
from dsec.dsecd.common.tasks import for_each
from dsec.dsecd.core.call import Call
from dsec.dsecd.host import gpus
from dsec.dsecd.node import MAX_FORKS, Node, fork_requests
from dsec.dsecd.sandboxes.sandbox import Sandbox, Setup
from dsec.dsecd.vms.settings import VmSettings
from dsec.dsecd.vms.vms import VmRequest
from dsec.isolation.network.rules import Rules
from dsec.isolation.vm.machine import Machine
from dsec.isolation.vm.seed import Seed
from dsec.lazyfs.names import canonical_name, is_digest
from dsec.lazyfs.snapshots.taking import HeldStill, Subject
from dsec.lazyfs.store.catalog import Image
from dsec.memory.node_memory import NodeMemory
from libdsec import checks
from libdsec.errors import InvalidArgument, Unavailable, Unsupported
from libdsec.results import SandboxInfo, from_wire

_MAX_PATTERNS, _MAX_PATTERN_BYTES = 256, 1024


def images_of(sandbox: Sandbox) -> list[Image]:
    """Of one that is to be copied."""
    sandbox.aether.check()
    if not sandbox.setup.images:
        raise Unsupported("an earlier release made this sandbox, and kept too little to copy it")
    if sandbox.info.graded:
        raise InvalidArgument("a grader cannot be copied")
    return [from_wire(Image, fields) for fields in sandbox.setup.images]


@contextlib.asynccontextmanager
async def subject_of(node: Node, sandbox: Sandbox, call: Call) -> AsyncIterator[Subject]:
    images, local = images_of(sandbox), sandbox.setup.local_layers
    if sandbox.info.backend == "vm":
        raise Unsupported("a full VM has no layers, and so neither pack_diff nor verify")
    with contextlib.ExitStack() as stack:
        stack.enter_context(sandbox)
        stack.enter_context(node.layers.local.held(local))
        mounted = await node.layers.stacks.acquire(images, call.report)
        stack.callback(node.layers.stacks.release, mounted, has_run=False)
        held_still: HeldStill = functools.partial(node.resources.pauser.held_still, sandbox)
        if sandbox.machine:
            held_still = functools.partial(overlay_of, node, sandbox, mounted)
        try:
            yield Subject(
                sandbox.info.id,
                sandbox.info.project,
                images,
                mounted,
                local,
                held_still,
                node.disk.kept_free,
                sandbox.setup.environment,
            )
        except OSError as error:
            raise Unavailable(f"cannot take the changes: {error}") from None


def patterns(name: str, value: object) -> list[str]:
    given = [] if value is None else checks.items(name, value, _MAX_PATTERNS)
    for pattern in given:
        parts = checks.text(f"a pattern in {name}", pattern, _MAX_PATTERN_BYTES).split("/")
        if not pattern or ".." in parts or parts.count("**") > 2:
            raise InvalidArgument(f"{name} has {pattern!r}: it is empty, has .., or has ** thrice")
        if parts[0] == "~":
            raise InvalidArgument(f"{name} has {pattern!r}; write the home folder out")
    return given


@operation("pack_diff", "id", "name", "exclude", "keep", judged=True)
async def pack_diff(node: Node, call: Call, arguments: Arguments) -> object:
    name = canonical_name(checks.text("name", arguments.get("name")))
    if is_digest(name):
        raise InvalidArgument(f"{name} is a digest, which cannot be given as a name")
    exclude, keep = (patterns(each, arguments.get(each)) for each in ("exclude", "keep"))
    sandbox = node.running(arguments.get("id"))
    async with subject_of(node, sandbox, call) as subject:
        snapshot, sandbox.last_snapshot = await node.snapshots.publish(
            subject, name, exclude, keep, sandbox.last_snapshot, call.report
        )
    return vars(snapshot)


class Inheritance:
    local_at: int | None = None
    group: str | None = None
    moved_id: str | None = None

    def __init__(
        self,
        info: SandboxInfo,
        setup: Setup,
        local: list[str],
        call: Call,
        seed: Seed | None = None,
    ) -> None:
        self._info, self._setup = info, setup
        self._rollout, self.rules = call.rollout, Rules(info.network_rules)
        limits = (info.memory_limit_mb, info.cpu_cores_limit, info.disk_limit_mb)
        self.vm = (
            VmRequest(from_wire(VmSettings, setup.machine), *limits, seed)
            if setup.machine
            else None
        )
        self.gpus = gpus.Request(info.gpus, info.gpu_mode)
        self.image, self.layers = info.container_image, info.layers
        self.found_images: Sequence[Image] = [from_wire(Image, each) for each in setup.images]
        self.local_layers: Sequence[str] = local
        self.job, self.cores, self.ksm = info.job, info.cpu_cores_limit, info.ksm
        self.caller = call.caller._replace(project=info.project)
        self.memory_mb, self.node_labels = info.memory_limit_mb, dict[str, str]()
        self.origin: dict[str, Any] = {"parent": info.id, "parent_step": call.request_id.hex()}

    def fit_memory_limit(self, memory: NodeMemory) -> None:
        """It has the limit that this node has granted to its parent."""

    def settle(
        self, sandbox_id: str, images: Sequence[Image], numa_node: int | None
    ) -> tuple[SandboxInfo, Setup]:
        parent, variables = self._info, self._setup.environment
        hostname = sandbox_id[:12] if parent.hostname == parent.id[:12] else parent.hostname
        if variables.get("HOSTNAME") == parent.hostname:
            variables = variables | {"HOSTNAME": hostname}
        info = dataclasses.replace(
            parent,
            id=sandbox_id,
            state="running",
            created_at=time.time(),
            hostname=hostname,
            numa_node=numa_node,
            key=parent.key and f"fork-{sandbox_id}",
            parent=parent.id,
            rollout=self._rollout,
            group=None,
            aliases=[],
            address=None,
            platform_faults=[],
        )
        return info, dataclasses.replace(self._setup, environment=variables, faults={})


# Both are named by the request, so that after a restart the rest start from the same state.


@contextlib.asynccontextmanager
async def _copy_of_container(
    node: Node, parent: Sandbox, call: Call, deadline: float | None
) -> AsyncIterator[Inheritance]:
    async with subject_of(node, parent, call) as subject:
        local = node.snapshots.layers_for_forks(subject, call.request_id.hex())
        inheritance = Inheritance(parent.info, parent.setup, local, call)
        with node.layers.local.held(local):
            with trio.move_on_at(deadline or math.inf):
                await node.snapshots.make_for_forks(subject, local)
            if not node.layers.local.has(local[-1]):
                raise Unavailable("the timeout passed while the changes were being copied")
            yield inheritance


@contextlib.asynccontextmanager
async def _copy_of_vm(
    node: Node, parent: Sandbox, machine: Machine, call: Call, with_memory: bool
) -> AsyncIterator[Inheritance]:
    images_of(parent)
    name = call.request_id.hex()
    with parent:
        async with node.vms.seeds.copy_of(machine, name, with_memory=with_memory) as seed:
            yield Inheritance(parent.info, parent.setup, [], call, seed)


@operation("fork", "id", "count", "processes", "timeout", judged=True)
async def fork(node: Node, call: Call, arguments: Arguments) -> object:
    count = checks.integer("count", arguments.get("count"), 1, MAX_FORKS)
    deadline = lifecycle.deadline_of(arguments)
    with_processes = checks.flag("processes", arguments.get("processes", False))
    requests = fork_requests(call.request_id, count)
    ids = [*map(node.id_for, requests)]
    undo = node.undo_creates(*ids)

    async def make(request_id: bytes) -> None:
        await lifecycle.make(node, request_id, inheritance, deadline, call.report)

    with contextlib.ExitStack() as on_failure:
        on_failure.callback(undo.run)  # an earlier daemon may have made some
        parent = node.running(arguments.get("id"))
        node.admission.check_open()
        if with_processes and not parent.machine:
            raise Unsupported("a container's processes cannot be copied; fork it without them")
        async with (
            _copy_of_vm(node, parent, parent.machine, call, with_processes)
            if parent.machine
            else _copy_of_container(node, parent, call, deadline)
        ) as inheritance:
            await for_each(requests, make, count)
        on_failure.pop_all()
    call.undo = undo
    return ids
