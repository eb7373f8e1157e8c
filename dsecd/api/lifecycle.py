"""Making, finding and stopping sandboxes."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import math
import os

import trio

from dsec.dsecd.api import fast_forward, network, startup
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.common.single_flight import Report
from dsec.dsecd.core.call import Call
from dsec.dsecd.faults import evidence
from dsec.dsecd.lifecycle import run_args
from dsec.dsecd.lifecycle.creation import Recipe
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes import common_checks
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.trajectories.keys import Holder, Key
from dsec.dsecd.trajectories.trajectory import Step
from libdsec import checks
from libdsec.args import BACKENDS
from libdsec.errors import (
    CANCELLED,
    DSecError,
    InvalidArgument,
    Unavailable,
    Unsupported,
    error_to_wire,
)
from libdsec.results import NodeInfo, Stats


@functools.cache
def _version() -> str:
    return importlib.metadata.version("dsec")


@operation("node_info")
async def node_info(node: Node, call: Call, arguments: Arguments) -> object:
    admission = node.admission
    counts = (len(node.sandboxes) + admission.launching, node.cleaning, admission.draining)
    return vars(NodeInfo(node.id, _version(), os.getpid(), node.cgroup_version, *counts))


@operation("drain", "enabled", "stop")
async def drain(node: Node, call: Call, arguments: Arguments) -> None:
    stop = checks.flag("stop", arguments.get("stop", False))
    node.admission.drain(checks.flag("enabled", arguments.get("enabled")))
    if stop:
        await node.end_all()


def deadline_of(arguments: Arguments) -> float | None:
    timeout = arguments.get("timeout")
    return None if timeout is None else trio.current_time() + checks.seconds("timeout", timeout)


async def make(
    node: Node, request_id: bytes, recipe: Recipe, deadline: float | None, report: Report
) -> Sandbox:
    """Returns once it is ready. If it raises, the sandbox has been stopped."""
    needs_link = await network.needs_link(node, recipe.rules, recipe.group is not None)
    sandbox = await node.create(request_id, recipe, deadline or math.inf, report)
    began = sandbox.faults.checked_until  # its launch, unless the request has come again
    log = None if recipe.moved_id else sandbox.trajectory
    step = log and Step(log, request_id, sandbox.secrets, is_whole=False)
    if step:
        step.take_up(None)
    try:
        if sandbox.info.key and not sandbox.trajectory:
            raise Unavailable("the node cannot write the log that a key needs")
        if needs_link:
            with sandbox:
                await network.connect(node, sandbox, recipe.rules)
                await node.resources.pauser.resume([sandbox])  # the rest of its group
        if recipe.vm and recipe.vm.seed and recipe.vm.seed.has_processes:
            if not recipe.moved_id:
                sandbox.aether.set_paused(sandbox.aether.is_paused)  # now that it has its link
        elif sandbox.setup.main or sandbox.setup.healthcheck:
            await startup.start(sandbox, deadline)
        if cause := await node.judge.cause_of_fault(sandbox, evidence.of_work_since(began)):
            raise Unavailable(cause)
    except BaseException as error:
        if step:
            step.end(None, error_to_wire(error) if isinstance(error, DSecError) else CANCELLED)
        sandbox.end("stopped", "caller")
        if isinstance(error, DSecError) and not error.retryable:
            failed = evidence.of_work_since(began, has_failed=True)
            if cause := await node.judge.cause_of_fault(sandbox, failed):
                raise Unavailable(cause) from None
        raise
    if step:
        step.end(sandbox.info.id, None)
    return sandbox


@operation("create", "backend", "args", "timeout", "progress")
async def create(node: Node, call: Call, arguments: Arguments) -> object:
    if checks.text("backend", arguments.get("backend")) not in BACKENDS:
        raise Unsupported(f"this release has only the backends {', '.join(BACKENDS)}")
    args = run_args.RunArgs(arguments.get("args"), call.rollout, call.caller)
    if args.backend != arguments["backend"]:
        raise InvalidArgument("args must name the same backend, unless it is a container")
    deadline = deadline_of(arguments)
    report = call.report if arguments.get("progress") else lambda progress: None
    if args.key is None:
        sandbox = await make(node, call.request_id, args, deadline, report)
        call.undo = node.undo_creates(sandbox.info.id)
        return sandbox.info.id
    if not node.trajectories.is_on:
        raise Unsupported("a key needs the log; set log_trajectories = true on the node")
    key = Key("sandbox", args.job, args.key, call.caller.project)
    asker = Holder.of(node.id_for(call.request_id), call.request_id, args.origin)
    async with (keys := node.trajectories.keys).turn(key) as holder:
        if holder:
            key.check(holder, asker, args.replay)
        if holder and holder.is_made:
            fast_forward.trajectory_of(node, holder.id)
            if found := node.sandboxes.get(holder.id):
                found.touch()
            return holder.id
        holder = holder or asker  # one that an earlier daemon began is finished
        try:
            keys.put(key, holder._replace(is_made=False))
            await make(node, bytes.fromhex(holder.request), args, deadline, report)
            keys.put(key, holder._replace(is_made=True))
        except BaseException:
            node.stop(holder.id)
            keys.drop(key)
            raise
    return holder.id


@operation("give_up", "id", "request", logged=False)
async def give_up(node: Node, call: Call, arguments: Arguments) -> None:
    if len(request_id := checks.data("request", arguments.get("request"))) != 16:
        raise InvalidArgument("request must be 16 bytes")
    given = arguments.get("id")
    node.give_up(request_id, None if given is None else checks.text("id", given))


@operation("attach", "id", logged=False)
async def attach(node: Node, call: Call, arguments: Arguments) -> object:
    found = node.find(arguments.get("id"))
    if not isinstance(found, Sandbox):
        return found.id
    with found:
        found.aether.touch()
    return found.info.id


@operation("info", "id", logged=False)
async def info(node: Node, call: Call, arguments: Arguments) -> object:
    found = node.find(arguments.get("id"))
    if isinstance(found, Sandbox):
        await node.judge.update(found)
        return vars(found.info)
    return vars(found)


@operation("stats", "id", "disk", logged=False)
async def stats(node: Node, call: Call, arguments: Arguments) -> object:
    with_disk = checks.flag("disk", arguments.get("disk", True))
    sandbox = node.running(arguments.get("id"))
    sandbox.aether.check()
    counts = sandbox.machine and await sandbox.machine.counts()
    usage = sandbox.instance.usage()
    swapped = node.resources.memory.of(sandbox.instance).swapped()
    disk = (await trio.to_thread.run_sync(sandbox.instance.disk_usage))[0] if with_disk else None
    if counts and with_disk:
        disk = counts.disk_bytes or disk  # the guest may not have written it all out yet
    sandbox.aether.check()
    return vars(Stats(**dataclasses.asdict(usage), disk_bytes=disk, swapped_bytes=swapped))


@operation("list", "job", "labels", "include_ended")
async def list_sandboxes(node: Node, call: Call, arguments: Arguments) -> object:
    job = arguments.get("job")
    if job is not None:
        checks.text("job", job)
    labels = common_checks.labels(arguments.get("labels") or {}).items()
    infos = node.infos(checks.flag("include_ended", arguments.get("include_ended", False)))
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
    found = node.find(arguments.get("id"))
    if isinstance(found, Sandbox):
        if found.info.disk_limit_mb:  # its disk may go with it
            with contextlib.suppress(DSecError, OSError, RuntimeError):
                await node.events.look(found)
        await node.judge.update(found)
        found.end("stopped", "caller")
        await found.gone.wait()
    return None
