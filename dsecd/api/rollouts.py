"""The handlers for a trainer's side of rollouts: starting, answering and collecting them."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.api import files, lifecycle, rollout_args
from dsec.dsecd.api.rollout_args import RolloutSpec
from dsec.dsecd.core.call import OwnCall
from dsec.dsecd.core.undos import Undo
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.lifecycle import run_args
from dsec.dsecd.node import Node
from dsec.dsecd.rollouts.journal import Journal, Plan
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.trajectories.keys import JobKey, KeyHolder
from libdsec import credentials, wire
from libdsec.errors import AlreadyExists, InvalidArgument, NotFound, Unavailable
from libdsec.protocol import operations, replies, requests, shards
from libdsec.protocol.fields import MAX_MODEL_BODY_BYTES
from libdsec.results import RolloutInfo


def _stop_sandboxes(node: Node, rollout_id: str) -> None:
    for each in node.sandboxes.of_rollout(rollout_id):
        each.end("stopped", "caller")


async def _write_files(context: Context, worker: Sandbox, spec: RolloutSpec) -> None:
    for number, (path, content) in enumerate((spec.args.files or {}).items()):
        request = requests.WriteFile(id=worker.info.id, path=path, input=b"", more_input=True)
        with OwnCall(context.call.derived_id(b"file %d" % number), content) as call:
            await files.write_file(Context(context.node, call), request)


async def _start(
    context: Context, spec: RolloutSpec, holder: KeyHolder, deadline: float | None
) -> Journal:
    """Make a rollout's worker and sandbox, and begin its journal. A driver takes it from there."""
    node, call = context.node, context.call

    async def create(purpose: bytes, given: dict[str, Any]) -> Sandbox:
        request_id = call.derived_id(purpose)
        sandbox_spec = run_args.to_spec(
            given,
            request_id=request_id,
            sandbox_id=node.sandboxes.id_beside(request_id, holder.id),
            caller=call.caller,
            rollout=holder.id,
        )
        return await node.manager.create(sandbox_spec, deadline, call.report)

    try:
        sdk = await node.rollouts.sdk_layer.name(
            node.host.images.layers.catalog, node.host.images.importer
        )
        layers = [*(spec.worker.get("layers") or ()), sdk]
        with await create(b"worker", spec.worker | {"layers": layers}) as worker:
            node.sandboxes.add_secrets(worker, credentials.find(spec.origin), at_create=True)
            await _write_files(context, worker, spec)
            sandbox = await create(b"sandbox", spec.sandbox) if spec.sandbox else None
        node.host.usage.headroom[call.caller.project] = call.caller.headroom
        plan = Plan(
            id=holder.id,
            job=spec.args.job,
            key=spec.args.key,
            holder=list(holder),
            worker_id=worker.info.id,
            sandbox_id=sandbox.info.id if sandbox else None,
            command=worker.secrets.hide(spec.args.command),
            timeout=spec.args.timeout,
            images=spec.images,
            max_sandboxes=spec.args.max_sandboxes,
            created_at=time.time(),
            network_rules=spec.network_rules,
            group=spec.group,
            project=call.caller.project,
        )
        return node.rollouts.start(plan)
    except BaseException:
        _stop_sandboxes(node, holder.id)
        raise


async def _wake(node: Node, journal: Journal) -> RolloutInfo:
    """Resume a rollout's sandboxes, unless it has ended or is waiting for the trainer.

    A worker that waits for a command can go on only if that command's sandbox runs too.
    """
    if not journal.has_ended and not journal.waiting():
        await node.manager.pauser.resume(node.sandboxes.of_rollout(journal.plan.id))
    return journal.info()


def _undo_start(node: Node, rollout_id: str) -> Undo:
    """Return an undo that holds only the id, so that a collected rollout's journal is freed."""

    def remove() -> None:
        if journal := node.rollouts.by_id.get(rollout_id):
            node.nursery.start_soon(_remove, node, journal)

    return Undo(remove, lambda: rollout_id in node.rollouts.by_id)


@handles(operations.START_ROLLOUT)
async def start_rollout(context: Context, request: requests.StartRollout) -> RolloutInfo:
    """Start a rollout. A key that is in use gives the rollout that has it."""
    node, call = context.node, context.call
    spec = rollout_args.to_spec(request.args)
    args = spec.args
    deadline = lifecycle.deadline_after(request.timeout)
    groups = {spec.worker.get("group"), spec.group} - {None}
    if len(groups) > 1 and not node.host.role.is_alone:
        raise InvalidArgument("a rollout's worker and its sandbox cannot be in different groups")
    bucket = shards.dictated_bucket(operations.START_ROLLOUT.name, request.args)
    rollout_id = node.sandboxes.id_for(call.request_id, bucket)
    asker = KeyHolder.of(rollout_id, call.request_id, spec.origin)
    if args.key is None:
        journal = node.rollouts.by_id.get(asker.id) or await _start(context, spec, asker, deadline)
        call.undo = _undo_start(node, asker.id)
        return journal.info()
    key = JobKey("rollout", args.job, args.key, call.caller.project)
    async with node.trajectories.keys.lock(key) as holder:
        if holder and holder.is_made:
            key.check(holder, asker, args.replay)
            raise NotFound(f"the rollout with the key {args.key!r} has been collected")
        if found := node.rollouts.by_key.get((key.project, args.job, args.key)):
            key.check(KeyHolder(*found.plan.holder), asker, args.replay)
            return await _wake(node, found)
        if holder and not node.host.role.owns(holder.id):  # It was started in another group.
            key.check(holder, asker, args.replay)
        journal = await _start(context, spec, asker, deadline)
        with contextlib.suppress(Unavailable):  # This is only for the other shards to see.
            node.trajectories.keys.put(key, asker._replace(is_made=False))
        return journal.info()


def _journal(context: Context, request: requests.OnRollout) -> Journal:
    return context.node.rollouts.find(request.rollout)


@handles(operations.ATTACH_ROLLOUT)
async def attach_rollout(context: Context, request: requests.OnRollout) -> RolloutInfo:
    return await _wake(context.node, _journal(context, request))


@handles(operations.ROLLOUT_INFO)
async def rollout_info(context: Context, request: requests.OnRollout) -> RolloutInfo:
    return _journal(context, request).info()


@handles(operations.LIST_ROLLOUTS)
async def list_rollouts(context: Context, request: requests.ListRollouts) -> None:
    call = context.call
    project = None if call.sees_all_projects else call.caller.project
    found = await context.node.on_each_shard(lambda shard: shard.rollout_infos(project))
    infos = sorted(itertools.chain(*found), key=lambda info: info.created_at)
    await call.write_rows(infos, lambda info: request.job in (None, info.job))


async def _wait_until(journal: Journal, condition: Callable[[], bool], timeout: float) -> None:
    with trio.move_on_after(timeout):
        while not condition():
            await journal.changed.park()


@handles(operations.NEXT_MODEL_CALL)
async def next_model_call(
    context: Context, request: requests.NextModelCall
) -> replies.RolloutState:
    """Send the first unanswered model call on stream 1, if there is one within the timeout."""
    journal = _journal(context, request)

    def first_unanswered() -> int | None:
        numbers = range(request.first, len(journal.calls))
        return next((number for number in numbers if not journal.calls[number].answer_at), None)

    await _wait_until(
        journal, lambda: journal.has_ended or first_unanswered() is not None, request.timeout
    )
    if journal.has_ended:
        return {"has_ended": True}
    number = first_unanswered()
    if number is not None:
        await context.call.write(wire.STDOUT, wire.encode_row(journal.call(number)))
    return {"has_ended": False}


async def _whole_input(context: Context, request: requests.AnswerModelCall) -> bytes:
    if not request.more_input:
        return request.input
    inputs = context.node.trajectories.inputs
    try:
        path = await inputs.take(context.call, request.input, 2 * MAX_MODEL_BODY_BYTES)
        return Path(path).read_bytes()
    finally:
        inputs.drop(context.call.request_id)


@handles(operations.ANSWER_MODEL_CALL)
async def answer_model_call(context: Context, request: requests.AnswerModelCall) -> None:
    node, request_id = context.node, context.call.request_id
    journal = _journal(context, request)
    number = request.number
    if number >= len(journal.calls):
        raise NotFound(f"the rollout has made no model call {number}")
    if journal.calls[number].answered_by != request_id:
        data = await _whole_input(context, request)
        if journal.calls[number].answer_at:
            raise AlreadyExists(f"model call {number} has been answered")
        answer = {
            "status": request.status,
            "content_type": request.content_type,
            "response": data[: request.size],
            "attachment": data[request.size :],
        }
        # The rollout is looked up again, since it may have been removed while the input came.
        _journal(context, request).answered(number, request_id, answer)
    if worker := node.sandboxes.by_id.get(journal.plan.worker_id):
        worker.touch()
        if worker.info.state == "paused":
            await node.manager.pauser.resume(node.sandboxes.of_rollout(journal.plan.id))


@handles(operations.MODEL_CALLS)
async def model_calls(context: Context, request: requests.OnRollout) -> None:
    journal = _journal(context, request)
    for number in range(len(journal.calls)):
        await context.call.write(wire.STDOUT, wire.encode_row(journal.call(number)))
        await trio.lowlevel.checkpoint()


@handles(operations.WAIT_ROLLOUT)
async def wait_rollout(context: Context, request: requests.WaitRollout) -> None:
    journal = _journal(context, request)
    await _wait_until(journal, lambda: journal.has_ended, request.timeout)
    if journal.has_ended:
        await context.call.write(wire.STDOUT, wire.encode_row(journal.ending()))


async def _stop(node: Node, journal: Journal) -> None:
    node.manager.stop(journal.plan.worker_id)
    await _wait_until(journal, lambda: journal.has_ended, math.inf)


@handles(operations.STOP_ROLLOUT)
async def stop_rollout(context: Context, request: requests.OnRollout) -> None:
    await _stop(context.node, _journal(context, request))


async def _remove(node: Node, journal: Journal) -> None:
    """Stop a rollout and delete its journal. Its key stays taken."""
    await _stop(node, journal)
    plan = journal.plan
    _stop_sandboxes(node, plan.id)
    if plan.key:
        key = JobKey("rollout", plan.job, plan.key, plan.project)
        holder = KeyHolder(*plan.holder)
        try:
            node.trajectories.keys.put(key, holder)
        except Unavailable:  # The disk is full, and removing the journal frees some of it.
            node.rollouts.remove(journal)
            node.trajectories.keys.put(key, holder)
    node.rollouts.remove(journal)


@handles(operations.REMOVE_ROLLOUT)
async def remove_rollout(context: Context, request: requests.OnRollout) -> None:
    try:
        journal = _journal(context, request)
    except NotFound:
        if context.call.is_repeated:  # The first try may have removed it.
            return
        raise
    await _remove(context.node, journal)
    for each in context.node.sandboxes.of_rollout(journal.plan.id):
        await each.gone.wait()
