"""Making, finding and stopping sandboxes."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import os

import trio

from dsec.dsecd.api import fast_forward
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.core.call import Call
from dsec.dsecd.lifecycle import run_args
from dsec.dsecd.lifecycle.spec import SandboxSpec
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes import common_checks
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.trajectories.keys import Holder, Key
from libdsec import checks
from libdsec.args import BACKENDS
from libdsec.errors import (
    DSecError,
    InvalidArgument,
    Unsupported,
)
from libdsec.results import NodeInfo, Stats


@functools.cache
def _version() -> str:
    return importlib.metadata.version("dsec")


@operation("node_info")
async def node_info(node: Node, call: Call, arguments: Arguments) -> object:
    admission = node.host.admission
    counts = (
        len(node.sandboxes.by_id) + admission.launching,
        node.manager.cleaner.pending,
        admission.draining,
    )
    return vars(
        NodeInfo(node.host.node_id, _version(), os.getpid(), node.host.cgroups.version, *counts)
    )


@operation("drain", "enabled", "stop")
async def drain(node: Node, call: Call, arguments: Arguments) -> None:
    stop = checks.flag("stop", arguments.get("stop", False))
    node.host.admission.drain(checks.flag("enabled", arguments.get("enabled")))
    if stop:
        await node.manager.end_all()


def deadline_of(arguments: Arguments) -> float | None:
    timeout = arguments.get("timeout")
    return None if timeout is None else trio.current_time() + checks.seconds("timeout", timeout)


@operation("create", "backend", "args", "timeout", "progress")
async def create(node: Node, call: Call, arguments: Arguments) -> object:
    if checks.text("backend", arguments.get("backend")) not in BACKENDS:
        raise Unsupported(f"this release has only the backends {', '.join(BACKENDS)}")

    def spec_for(request_id: bytes) -> SandboxSpec:
        return run_args.to_spec(
            arguments.get("args"),
            request_id=request_id,
            sandbox_id=node.sandboxes.id_for(request_id),
            caller=call.caller,
            rollout=call.rollout,
        )

    spec = spec_for(call.request_id)
    if spec.info.backend != arguments["backend"]:
        raise InvalidArgument("args must name the same backend, unless it is a container")
    deadline = deadline_of(arguments)
    report = call.report if arguments.get("progress") else lambda progress: None
    if spec.info.key is None:
        await node.manager.create(spec, deadline, report)
        call.undo = node.manager.undo_creates(spec.id)
        return spec.id

    if not node.trajectories.is_on:
        raise Unsupported("a key needs the log; set log_trajectories = true on the node")
    keys = node.trajectories.keys
    key = Key("sandbox", spec.info.job, spec.info.key, call.caller.project)
    asker = Holder.of(spec.id, call.request_id, spec.origin)
    async with keys.turn(key) as holder:
        if holder:
            key.check(holder, asker, bool(arguments["args"].get("replay")))
        if holder and holder.is_made:
            fast_forward.trajectory_of(node, holder.id)
            if found := node.sandboxes.by_id.get(holder.id):
                found.touch()
            return holder.id
        if holder:  # An earlier daemon began this create, and it is finished under that request.
            spec = spec_for(bytes.fromhex(holder.request))
        holder = holder or asker
        try:
            keys.put(key, holder._replace(is_made=False))
            await node.manager.create(spec, deadline, report)
            keys.put(key, holder._replace(is_made=True))
        except BaseException:
            node.manager.stop(holder.id)
            keys.drop(key)
            raise
    return holder.id


@operation("give_up", "id", "request", logged=False)
async def give_up(node: Node, call: Call, arguments: Arguments) -> None:
    if len(request_id := checks.data("request", arguments.get("request"))) != 16:
        raise InvalidArgument("request must be 16 bytes")
    given = arguments.get("id")
    node.manager.abandon(request_id, None if given is None else checks.text("id", given))


@operation("attach", "id", logged=False)
async def attach(node: Node, call: Call, arguments: Arguments) -> object:
    found = node.sandboxes.find(arguments.get("id"))
    if not isinstance(found, Sandbox):
        return found.id
    with found:
        found.aether.touch()
    return found.info.id


@operation("info", "id", logged=False)
async def info(node: Node, call: Call, arguments: Arguments) -> object:
    found = node.sandboxes.find(arguments.get("id"))
    if isinstance(found, Sandbox):
        await node.judge.update(found)
        return vars(found.info)
    return vars(found)


@operation("stats", "id", "disk", logged=False)
async def stats(node: Node, call: Call, arguments: Arguments) -> object:
    with_disk = checks.flag("disk", arguments.get("disk", True))
    sandbox = node.sandboxes.running(arguments.get("id"))
    sandbox.aether.check()
    usage = await sandbox.instance.usage()
    swapped = node.host.memory.of(sandbox.instance).swapped()
    disk = await sandbox.instance.disk_bytes_inside() if with_disk else None
    sandbox.aether.check()
    return vars(Stats(**dataclasses.asdict(usage), disk_bytes=disk, swapped_bytes=swapped))


@operation("list", "job", "labels", "include_ended")
async def list_sandboxes(node: Node, call: Call, arguments: Arguments) -> object:
    job = arguments.get("job")
    if job is not None:
        checks.text("job", job)
    labels = common_checks.labels(arguments.get("labels") or {}).items()
    infos = node.sandboxes.infos(
        include_ended=checks.flag("include_ended", arguments.get("include_ended", False))
    )
    await call.write_rows(
        infos,
        lambda each: (
            job in (None, each.job)
            and call.rollout in (None, each.rollout)
            and (call.sees_all or (each.project == call.caller.project and each.reason != "moved"))
            and labels <= each.labels.items()
        ),
    )
    return None


@operation("stop", "id", logged=False)
async def stop(node: Node, call: Call, arguments: Arguments) -> object:
    found = node.sandboxes.find(arguments.get("id"))
    if isinstance(found, Sandbox):
        if found.info.disk_limit_mb:  # its disk may go with it
            with contextlib.suppress(DSecError, OSError):
                await node.manager.events.look(found)
        await node.judge.update(found)
        found.end("stopped", "caller")
        await found.gone.wait()
    return None
