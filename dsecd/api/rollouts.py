"""The trainer's side of rollouts: starting, answering model calls, and collecting."""

import contextlib
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.api import files, lifecycle, programs
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.core.call import Call, OwnCall
from dsec.dsecd.core.undos import Undo
from dsec.dsecd.lifecycle import run_args
from dsec.dsecd.node import Node
from dsec.dsecd.rollouts.journal import MAX_BODY_BYTES, Journal, Plan
from dsec.dsecd.sandboxes import common_checks
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.trajectories.keys import Holder, Key
from libdsec import checks, credentials, wire
from libdsec.errors import AlreadyExists, InvalidArgument, NotFound, Unavailable

_FIELDS = frozenset(
    ("worker", "command", "sandbox", "files", "timeout", "images", "max_sandboxes")
) | {"job", "key", "replay"}
_MAX_FILES, _MAX_SANDBOXES = 1024, 1024


class _RolloutArgs:
    def __init__(self, given: object) -> None:
        if not isinstance(given, dict):
            raise InvalidArgument("args must be a map")
        checks.only(given, _FIELDS)
        job, timeout, command = given.get("job"), given.get("timeout"), given.get("command")
        self.job = None if job is None else checks.text("job", job, 256)
        self.key = common_checks.key(given.get("key"))
        self.replay = checks.flag("replay", given.get("replay", False))
        if self.replay and self.key is None:
            raise InvalidArgument("replay needs a key")
        self.timeout = None if timeout is None else checks.seconds("timeout", timeout)
        most = given.get("max_sandboxes", 8)
        self.max_sandboxes = checks.integer("max_sandboxes", most, 1, _MAX_SANDBOXES)
        self.command: dict[str, Any] = {"script" if isinstance(command, bytes) else "argv": command}
        self.files = given.get("files") or {}
        if not isinstance(self.files, dict) or len(self.files) > _MAX_FILES:
            raise InvalidArgument(f"files must map at most {_MAX_FILES} paths to their content")
        self.worker = self._part("worker", given.get("worker")) | {"on_idle": "pause"}
        self.sandbox = given.get("sandbox") and self._part("sandbox", given["sandbox"])
        named = run_args.to_spec(self.sandbox) if self.sandbox else None
        self.network = (named.rules.given, named.info.group) if named else ({}, None)
        self.images = common_checks.layer_names(given.get("images"))
        self.images += [named.info.container_image, *named.info.layers] if named else []
        parts = {name: run_args.set_fields(given.get(name)) for name in ("worker", "sandbox")}
        self.origin = {name: given[name] for name in given if name != "replay"} | parts

    def _part(self, name: str, given: Any) -> dict[str, Any]:
        args = run_args.to_spec(given)
        if args.info.key or args.info.job not in (None, self.job):
            raise InvalidArgument(f"give key and job to the rollout, and not to its {name}")
        return {**given, "job": self.job}


def _sandboxes(node: Node, rollout_id: str) -> list[Sandbox]:
    return [each for each in node.sandboxes.by_id.values() if each.info.rollout == rollout_id]


def _stop_sandboxes(node: Node, rollout_id: str) -> None:
    for each in _sandboxes(node, rollout_id):
        each.end("stopped", "caller")


async def _start(
    node: Node, call: Call, args: _RolloutArgs, holder: Holder, deadline: float | None
) -> Journal:
    async def make(purpose: bytes, given: dict[str, Any]) -> Sandbox:
        request_id = call.derived_id(purpose)
        spec = run_args.to_spec(
            given,
            request_id=request_id,
            sandbox_id=node.sandboxes.id_for(request_id),
            caller=call.caller,
            rollout=holder.id,
        )
        return await node.manager.create(spec, deadline, call.report)

    try:
        sdk = await node.rollouts.sdk_layer.name(
            node.host.images.layers.catalog, node.host.images.importer
        )
        layers = [*(args.worker.get("layers") or ()), sdk]
        with await make(b"worker", args.worker | {"layers": layers}) as worker:
            programs.words(worker, args.command)  # so that a bad command is refused now
            node.sandboxes.add_secrets(worker, credentials.find(args.origin), at_create=True)
            for number, (path, content) in enumerate(args.files.items()):
                where = {"id": worker.info.id, "path": path, "input": b"", "more_input": True}
                request_id = call.derived_id(b"file %d" % number)
                with OwnCall(request_id, checks.data("a file's content", content)) as own:
                    await files.write_file(node, own, where)
            sandbox_id = (await make(b"sandbox", args.sandbox)).info.id if args.sandbox else None
        node.host.usage.headroom[call.caller.project] = call.caller.headroom
        names = (holder.id, args.job, args.key, [*holder], worker.info.id, sandbox_id)
        command = worker.secrets.hide(args.command)
        limits = (args.timeout, args.images, args.max_sandboxes)
        return node.rollouts.start(
            Plan(*names, command, *limits, time.time(), *args.network, call.caller.project)
        )
    except BaseException:
        _stop_sandboxes(node, holder.id)
        raise


async def _wake(node: Node, journal: Journal) -> object:
    """A worker that waits for a command can go on only if that command's sandbox runs too."""
    if not journal.has_ended and not journal.waiting():
        await node.manager.pauser.resume(_sandboxes(node, journal.plan.id))
    return vars(journal.info())


def _undo_start(node: Node, rollout_id: str) -> Undo:
    """It holds the id alone, so a collected rollout's journal is freed."""

    def remove() -> None:
        if journal := node.rollouts.by_id.get(rollout_id):
            node.nursery.start_soon(_remove, node, journal)

    return Undo(remove, lambda: rollout_id in node.rollouts.by_id)


@operation("start_rollout", "args", "timeout")
async def start_rollout(node: Node, call: Call, arguments: Arguments) -> object:
    args, deadline = _RolloutArgs(arguments.get("args")), lifecycle.deadline_of(arguments)
    asker = Holder.of(node.sandboxes.id_for(call.request_id), call.request_id, args.origin)
    if args.key is None:
        journal = node.rollouts.by_id.get(asker.id) or await _start(
            node, call, args, asker, deadline
        )
        call.undo = _undo_start(node, asker.id)
        return vars(journal.info())
    key = Key("rollout", args.job, args.key, call.caller.project)
    async with node.trajectories.keys.turn(key) as collected:
        if collected:
            key.check(collected, asker, args.replay)
            raise NotFound(f"the rollout with the key {args.key!r} has been collected")
        if found := node.rollouts.by_key.get((key.project, args.job, args.key)):
            key.check(Holder(*found.plan.holder), asker, args.replay)
            return await _wake(node, found)
        return vars((await _start(node, call, args, asker, deadline)).info())


def _journal(node: Node, arguments: Arguments) -> Journal:
    return node.rollouts.find(checks.text("rollout", arguments.get("rollout")))


@operation("attach_rollout", "rollout")
async def attach_rollout(node: Node, call: Call, arguments: Arguments) -> object:
    return await _wake(node, _journal(node, arguments))


@operation("rollout_info", "rollout")
async def rollout_info(node: Node, call: Call, arguments: Arguments) -> object:
    return vars(_journal(node, arguments).info())


@operation("list_rollouts", "job")
async def list_rollouts(node: Node, call: Call, arguments: Arguments) -> None:
    job = arguments.get("job")
    journals = [*node.rollouts.by_id.values()]
    infos = (x.info() for x in journals if call.sees_all or x.plan.project == call.caller.project)
    await call.write_rows(infos, lambda info: job in (None, info.job))


async def _wait_for(
    journal: Journal, arguments: Arguments, condition: Callable[[], object]
) -> bool:
    timeout = arguments.get("timeout")
    patience = math.inf if timeout is None else checks.number("timeout", timeout, 0, math.inf)
    with trio.move_on_after(patience):
        while not condition():
            await journal.changed.park()
    return bool(condition())


@operation("next_model_call", "rollout", "first", "timeout")
async def next_model_call(node: Node, call: Call, arguments: Arguments) -> object:
    journal = _journal(node, arguments)
    first = checks.integer("first", arguments.get("first", 0), 0, 1 << 62)

    def unanswered() -> list[int]:
        return [n for n in range(first, len(journal.calls)) if not journal.calls[n].answer_at]

    await _wait_for(journal, arguments, lambda: journal.has_ended or unanswered())
    has_ended = journal.has_ended
    for number in () if has_ended else unanswered()[:1]:
        await call.write(wire.STDOUT, wire.encode_row(journal.call(number)))
    return {"has_ended": has_ended}


async def _whole_input(node: Node, call: Call, arguments: Arguments, most: int) -> bytes:
    first = checks.data("input", arguments.get("input"))
    if not arguments.get("more_input"):
        return first
    inputs = node.trajectories.inputs
    try:
        return Path(await inputs.take(call, first, most)).read_bytes()
    finally:
        inputs.drop(call.request_id)


@operation(
    "answer_model_call",
    "rollout",
    "number",
    "status",
    "content_type",
    "size",
    "input",
    "more_input",
)
async def answer_model_call(node: Node, call: Call, arguments: Arguments) -> None:
    """The input is the response's body, of `size` bytes, and then the attachment."""
    journal = _journal(node, arguments)
    number = checks.integer("number", arguments.get("number"), 0, 1 << 62)
    if number >= len(journal.calls):
        raise NotFound(f"the rollout has made no model call {number}")
    status = checks.integer("status", arguments.get("status"), 200, 599)
    content_type = checks.text("content_type", arguments.get("content_type"), 256)
    if not re.fullmatch("[ -~]+", content_type):
        raise InvalidArgument(f"content_type must be printable ASCII, not {content_type!r}")
    size = checks.integer("the answer's size", arguments.get("size"), 0, MAX_BODY_BYTES)
    if journal.calls[number].answered_by != call.request_id:
        data = await _whole_input(node, call, arguments, 2 * MAX_BODY_BYTES)
        if journal.calls[number].answer_at:
            raise AlreadyExists(f"model call {number} has been answered")
        answer = {"status": status, "content_type": content_type, "response": data[:size]}
        _journal(node, arguments).answered(
            number, call.request_id, answer | {"attachment": data[size:]}
        )
    if worker := node.sandboxes.by_id.get(journal.plan.worker_id):
        worker.touch()
        if worker.info.state == "paused":
            await node.manager.pauser.resume(_sandboxes(node, journal.plan.id))


@operation("model_calls", "rollout")
async def model_calls(node: Node, call: Call, arguments: Arguments) -> None:
    journal = _journal(node, arguments)
    for number in range(len(journal.calls)):
        await call.write(wire.STDOUT, wire.encode_row(journal.call(number)))
        await trio.lowlevel.checkpoint()


@operation("wait_rollout", "rollout", "timeout")
async def wait_rollout(node: Node, call: Call, arguments: Arguments) -> None:
    journal = _journal(node, arguments)
    if await _wait_for(journal, arguments, lambda: journal.has_ended):
        await call.write(wire.STDOUT, wire.encode_row(journal.ending()))


async def _stop(node: Node, journal: Journal) -> None:
    node.manager.stop(journal.plan.worker_id)
    await _wait_for(journal, {}, lambda: journal.has_ended)


@operation("stop_rollout", "rollout")
async def stop_rollout(node: Node, call: Call, arguments: Arguments) -> None:
    await _stop(node, _journal(node, arguments))


async def _remove(node: Node, journal: Journal) -> None:
    await _stop(node, journal)
    plan = journal.plan
    _stop_sandboxes(node, plan.id)
    if plan.key:
        held = (Key("rollout", plan.job, plan.key, plan.project), Holder(*plan.holder))
        try:
            node.trajectories.keys.put(*held)
        except Unavailable:  # the disk is full, and this makes room
            node.rollouts.remove(journal)
            node.trajectories.keys.put(*held)
    node.rollouts.remove(journal)


@operation("remove_rollout", "rollout")
async def remove_rollout(node: Node, call: Call, arguments: Arguments) -> None:
    with contextlib.suppress(*[NotFound] * call.is_repeated):  # the first try may have done it
        await _remove(node, journal := _journal(node, arguments))
        for each in _sandboxes(node, journal.plan.id):
            await each.gone.wait()
