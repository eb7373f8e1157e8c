"""Snapshots and forks of what a sandbox has on its disk."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import trio

from dsec.dsecd import checks, gpus
from dsec.dsecd.api import lifecycle
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.call import Call
from dsec.dsecd.node import MAX_FORKS, Node, fork_requests
from dsec.dsecd.sandbox import Sandbox, Setup
from dsec.isolation.network.rules import Rules
from dsec.lazyfs.names import canonical_name, is_digest
from dsec.lazyfs.snapshots.taking import Subject
from dsec.lazyfs.store.access import for_each
from dsec.lazyfs.store.catalog import Image
from libdsec.errors import InvalidArgument, Unavailable, Unsupported
from libdsec.results import SandboxInfo, from_wire

_MAX_PATTERNS, _MAX_PATTERN_BYTES = 256, 1024


@contextlib.asynccontextmanager
async def subject_of(node: Node, sandbox: Sandbox, call: Call) -> AsyncIterator[Subject]:
    sandbox.aether.check()
    if not (images := [from_wire(Image, fields) for fields in sandbox.setup.images]):
        raise Unsupported("an earlier release made this sandbox, and kept too little to copy it")
    if sandbox.info.graded:
        raise InvalidArgument("a grader cannot be copied")
    local = sandbox.setup.local_layers
    with contextlib.ExitStack() as stack:
        stack.enter_context(sandbox)
        stack.enter_context(node.layers.local.held(local))
        mounted = await node.layers.stacks.acquire(images, call.report)
        stack.callback(node.layers.stacks.release, mounted, has_run=False)
        held_still = functools.partial(node.resources.pauser.held_still, sandbox)
        try:
            yield Subject(sandbox.info.id, images, mounted, local, held_still, node.disk.kept_free)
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


@operation("pack_diff", "id", "name", "exclude", "keep")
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

    def __init__(self, parent: Sandbox, subject: Subject, local: list[str], call: Call) -> None:
        self._info, self._setup = parent.info, parent.setup
        self._rollout, self.rules = call.rollout, Rules(parent.info.network_rules)
        info = parent.info
        self.gpus = gpus.Request(info.gpus, info.gpu_mode)
        self.image, self.layers = info.container_image, info.layers
        self.found_images: Sequence[Image] = subject.images
        self.local_layers: Sequence[str] = local
        self.job, self.cores, self.ksm = info.job, info.cpu_cores_limit, info.ksm
        self.origin: dict[str, Any] = {"parent": info.id, "parent_step": call.request_id.hex()}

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
        )
        return info, dataclasses.replace(self._setup, environment=variables)


@operation("fork", "id", "count", "processes", "timeout")
async def fork(node: Node, call: Call, arguments: Arguments) -> object:
    count = checks.integer("count", arguments.get("count"), 1, MAX_FORKS)
    deadline = lifecycle.deadline_of(arguments)
    if checks.flag("processes", arguments.get("processes", False)):
        raise Unsupported("a container's processes cannot be copied; fork it without them")
    requests = fork_requests(call.request_id, count)
    ids = [*map(node.id_for, requests)]

    def stop_all() -> None:
        for each in ids:
            node.stop(each)

    async def make(request_id: bytes) -> None:
        await lifecycle.make(node, request_id, inheritance, deadline, call.report)

    with contextlib.ExitStack() as on_failure:
        on_failure.callback(stop_all)  # an earlier daemon may have made some
        parent = node.running(arguments.get("id"))
        node.admission.check_open()
        async with subject_of(node, parent, call) as subject:
            # Named by the request, so that after a restart the rest start from the same state.
            local = node.snapshots.layers_for_forks(subject, call.request_id.hex())
            inheritance = Inheritance(parent, subject, local, call)
            with node.layers.local.held(local):
                with trio.move_on_at(deadline or math.inf):
                    await node.snapshots.make_for_forks(subject, local)
                if not node.layers.local.has(local[-1]):
                    raise Unavailable("the timeout passed while the changes were being copied")
                await for_each(requests, make, count)
        on_failure.pop_all()
    call.undo = stop_all
    return ids
