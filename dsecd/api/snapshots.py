"""The handlers that copy what a sandbox has on its disk, into an image or into forks."""

import contextlib
import dataclasses
import math
import os
import posixpath
from collections.abc import AsyncIterator, Sequence
from typing import Any

from dsec.dsecd.api import lifecycle
from dsec.dsecd.backends.base import Copy
from dsec.dsecd.backends.changes import snapshot_subject
from dsec.dsecd.common.tasks import for_each
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.lifecycle import copies
from dsec.dsecd.lifecycle.image_settings import checked_command, words_of
from dsec.dsecd.sandboxes.registry import fork_requests
from dsec.dsecd.sandboxes.sandbox import Sandbox, Setup
from dsec.lazyfs.build import checked_settings
from dsec.lazyfs.names import canonical_name, is_digest
from dsec.lazyfs.snapshots.jobs import Part
from dsec.lazyfs.snapshots.taking import SnapshotOptions
from libdsec import checks
from libdsec.errors import InvalidArgument, Unsupported
from libdsec.image_variables import set_variables
from libdsec.protocol import operations, requests
from libdsec.results import SandboxInfo, Snapshot
from libdsec.rooted_paths import resolve


def new_name(given: str) -> str:
    """Return the canonical form of a name that something is to be stored under."""
    name = canonical_name(given)
    if is_digest(name):
        raise InvalidArgument(f"{name} is a digest, which cannot be given as a name")
    return name


def _real_paths(given: Sequence[bytes]) -> frozenset[str]:
    return frozenset(resolve(os.fsdecode(path), lambda link: None) for path in given)


def _settings(original: dict[str, Any], request: requests.PackDiff) -> dict[str, Any]:
    """Return an image's settings with the changes that a snapshot asks for."""
    config = dict(original)
    if request.env:
        set_variables(config, request.env)
    if request.workdir is not None:
        config["WorkingDir"] = posixpath.join("/", config.get("WorkingDir") or "", request.workdir)
    if request.user is not None:
        config["User"] = str(request.user)
    if request.entrypoint is not None:
        given = checked_command("entrypoint", request.entrypoint)
        config["Entrypoint"] = [given] if isinstance(given, str) else given
        config.pop("Cmd", None)  # It gave the old entry point its arguments.
    if request.command is not None:
        config["Cmd"] = words_of(checked_command("command", request.command))
    return config if config == original else checked_settings(config)


@handles(operations.PACK_DIFF)
async def pack_diff(context: Context, request: requests.PackDiff) -> Snapshot:
    node, report = context.node, context.call.report
    name = new_name(request.name)
    sandbox = context.running(request.id)
    backend = node.manager.backend_of(sandbox)
    async with snapshot_subject(node.host, backend, sandbox, report) as subject:
        wanted = SnapshotOptions(
            name=name,
            config=_settings(subject.images[0].config, request),
            exclude=list(request.exclude),
            keep=list(request.keep),
            part=Part(_real_paths(request.without), _real_paths(request.only)),
        )
        return await node.host.images.snapshots.publish(subject, wanted, report)


@contextlib.asynccontextmanager
async def _copy_of(
    context: Context, parent: Sandbox, ids: list[str], deadline: float | None, with_processes: bool
) -> AsyncIterator[Copy]:
    """Copy a sandbox for the forks `ids`, unless an earlier daemon has made one of those."""
    node, call = context.node, context.call
    made = next(filter(None, map(node.sandboxes.by_id.get, ids)), None)
    if made and made.setup.local_layers:
        with node.host.images.layers.local.held(made.setup.local_layers):
            yield Copy(local_layers=made.setup.local_layers)
        return
    async with node.manager.backend_of(parent).copy_for_forks(
        parent,
        call.request_id.hex(),
        deadline or math.inf,
        call.report,
        with_processes=with_processes,
    ) as copy:
        yield copy


@contextlib.asynccontextmanager
async def _origin_of_forks(
    context: Context, request: requests.Fork, ids: list[str], deadline: float | None
) -> AsyncIterator[tuple[SandboxInfo, Setup, Copy]]:
    """Yield what forks start from, which is a running sandbox or the disk that one has left."""
    node = context.node
    info = context.info(request.id)  # It may change while the copy is being made.
    may_use_disk = info.keep_disk != "never" and not (request.processes or context.call.rollout)
    if info.state == "ended" and may_use_disk:
        await node.manager.wait_until_finished(info.id)
        with node.manager.kept_disks.opened(info) as setup:
            yield copies.as_parent(info), setup, Copy(local_layers=setup.local_layers)
        return
    parent = context.running(request.id)
    setup = parent.setup
    if setup.volumes:
        raise Unsupported("a sandbox with a volume cannot be forked, as the fork would lack it")
    node.host.admission.check_open()
    async with _copy_of(context, parent, ids, deadline, request.processes) as copy:
        yield info, setup, copy


@handles(operations.FORK)
async def fork(context: Context, request: requests.Fork) -> list[str]:
    """Make all the forks or none, and return their ids."""
    node, call = context.node, context.call
    deadline = lifecycle.deadline_after(request.timeout)
    request_ids = fork_requests(call.request_id, request.count)
    parent_id = context.info(request.id).id
    ids = [node.sandboxes.id_beside(each, parent_id) for each in request_ids]
    undo = node.manager.undo_creates(*ids)

    with contextlib.ExitStack() as on_failure:
        on_failure.callback(undo.run)  # An earlier daemon may have made some.
        labels = checks.labels("labels", {**context.info(request.id).labels, **request.labels})
        on_failure.callback(node.host.images.snapshots.forget, parent_id)
        async with _origin_of_forks(context, request, ids, deadline) as (parent, setup, copy):
            info = dataclasses.replace(parent, labels=labels)

            async def create_one(request_id: bytes) -> None:
                sandbox_id = node.sandboxes.id_beside(request_id, parent_id)
                spec = copies.for_fork(info, setup, copy, call, request_id, sandbox_id)
                await node.manager.create(spec, deadline, call.report)

            await for_each(request_ids, create_one, request.count)
        on_failure.pop_all()
    call.undo = undo
    return ids
