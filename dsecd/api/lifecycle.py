"""The handlers that make, find and stop sandboxes, and those about the node as a whole."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import itertools
import os

import trio

from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.lifecycle import run_args
from dsec.dsecd.lifecycle.spec import SandboxSpec
from dsec.dsecd.replay import serving
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.trajectories.keys import JobKey, KeyHolder
from libdsec.args import BACKENDS
from libdsec.errors import DSecError, InvalidArgument, Unsupported
from libdsec.protocol import operations, requests, shards
from libdsec.results import NodeInfo, SandboxInfo, Stats


@functools.cache
def _version() -> str:
    return importlib.metadata.version("dsec")


@handles(operations.NODE_INFO)
async def node_info(context: Context, request: requests.NoArguments) -> NodeInfo:
    node = context.node
    report = await node.report()
    return NodeInfo(
        node_id=node.host.node_id,
        version=_version(),
        pid=os.getpid(),
        cgroup_version=node.host.cgroups.version,
        sandboxes=report.sandboxes + report.launching,
        cleaning=report.cleaning,
        draining=node.host.admission.draining,
        preparing=report.preparing,
        shard_pids=report.pids,
    )


@handles(operations.DRAIN)
async def drain(context: Context, request: requests.Drain) -> None:
    context.node.host.admission.drain(request.enabled)
    if request.stop:
        await context.node.on_each_shard(lambda shard: shard.end_all())
    elif request.enabled:
        await context.node.on_each_shard(lambda shard: shard.clear_ready_made())


def deadline_after(timeout: float | None) -> float | None:
    """Return the time on trio's clock at which a timeout that starts now will pass."""
    return None if timeout is None else trio.current_time() + timeout


@handles(operations.CREATE)
async def create(context: Context, request: requests.Create) -> str:
    """Make a sandbox and return its id. A key that is in use gives the sandbox that has it."""
    node, call = context.node, context.call
    if request.backend not in BACKENDS:
        raise Unsupported(f"this release has only the backends {', '.join(BACKENDS)}")

    if call.rollout:
        bucket = shards.bucket_of(call.rollout)
    else:
        bucket = shards.dictated_bucket(operations.CREATE.name, request.args)

    def spec_for(request_id: bytes) -> SandboxSpec:
        return run_args.to_spec(
            request.args,
            request_id=request_id,
            sandbox_id=node.sandboxes.id_for(request_id, bucket),
            caller=call.caller,
            rollout=call.rollout,
        )

    spec = spec_for(call.request_id)
    if spec.info.backend != request.backend:
        raise InvalidArgument("args must name the same backend, unless it is a container")
    deadline = deadline_after(request.timeout)
    report = call.report if request.progress else lambda progress: None
    if spec.info.key is None:
        await node.manager.create(spec, deadline, report)
        call.undo = node.manager.undo_creates(spec.id)
        return spec.id

    if not node.trajectories.is_on:
        raise Unsupported("a key needs the log; set log_trajectories = true on the node")
    keys = node.trajectories.keys
    key = JobKey("sandbox", spec.info.job, spec.info.key, call.caller.project)
    asker = KeyHolder.of(spec.id, call.request_id, spec.origin)
    async with keys.lock(key) as holder:
        if holder:
            key.check(holder, asker, bool(request.args.get("replay")))
        if holder and holder.is_made:
            if not node.trajectories.has(holder.id):
                raise serving.log_is_gone(holder.id)
            if found := node.sandboxes.by_id.get(holder.id):
                found.touch()
            return holder.id
        if holder:  # An earlier daemon began this create, and it is finished under that request.
            spec = spec_for(bytes.fromhex(holder.request))
        holder = (holder or asker)._replace(id=spec.id)
        try:
            keys.put(key, holder._replace(is_made=False))
            await node.manager.create(spec, deadline, report)
            keys.put(key, holder._replace(is_made=True))
        except BaseException:
            node.manager.stop(holder.id)
            keys.drop(key)
            raise
    return holder.id


@handles(operations.GIVE_UP)
async def abandon(context: Context, request: requests.Abandon) -> None:
    if request.id is None:
        await context.node.on_each_shard(lambda shard: shard.abandon_create(request.request))
    else:
        context.node.manager.abandon(request.request, request.id)


@handles(operations.ATTACH)
async def attach(context: Context, request: requests.OnSandbox) -> str:
    """Return a sandbox's whole id. This counts as activity."""
    found = context.find(request.id)
    if not isinstance(found, Sandbox):
        return found.id
    with found:
        found.aether.touch()
    return found.info.id


@handles(operations.INFO)
async def info(context: Context, request: requests.OnSandbox) -> SandboxInfo:
    found = context.find(request.id)
    if not isinstance(found, Sandbox):
        return found
    await context.node.judge.update(found)
    return found.info


@handles(operations.STATS)
async def stats(context: Context, request: requests.Stats) -> Stats:
    sandbox = context.running(request.id)
    sandbox.aether.check()
    usage = await sandbox.instance.usage()
    swapped = context.node.host.memory.of(sandbox.instance).swapped()
    disk = await sandbox.instance.disk_bytes_inside() if request.disk else None
    sandbox.aether.check()
    return Stats(**dataclasses.asdict(usage), disk_bytes=disk, swapped_bytes=swapped)


@handles(operations.LIST)
async def list_sandboxes(context: Context, request: requests.ListSandboxes) -> None:
    node, call = context.node, context.call

    def is_wanted(info: SandboxInfo) -> bool:
        return (
            request.job in (None, info.job)
            and call.rollout in (None, info.rollout)
            and (
                call.sees_all_projects
                or (info.project == call.caller.project and info.reason != "moved")
            )
            and request.labels.items() <= info.labels.items()
        )

    if call.rollout:
        live = [each.info for each in node.sandboxes.of_rollout(call.rollout)]
    else:
        project = context.listed_project
        found = await node.on_each_shard(lambda shard: shard.live_infos(project, request.job))
        live = sorted(itertools.chain(*found), key=lambda info: info.created_at)
    if not request.include_ended:
        live = [info for info in live if info.state != "ended"]
    await call.write_rows(live, is_wanted)

    listed = {info.id for info in live}
    for shard in node.shards if request.include_ended else ():
        last_id = ""
        while page := await shard.ended_after(last_id):
            await call.write_rows((info for info in page if info.id not in listed), is_wanted)
            last_id = page[-1].id


@handles(operations.STOP)
async def stop(context: Context, request: requests.OnSandbox) -> None:
    found = context.find(request.id)
    if not isinstance(found, Sandbox):
        return
    if found.info.disk_limit_mb:  # Its disk may go with it, so this is the last chance to look.
        with contextlib.suppress(DSecError, OSError):
            await context.node.manager.events.look(found)
    await context.node.judge.update(found)
    found.end("stopped", "caller")
    await found.gone.wait()
