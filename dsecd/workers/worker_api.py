"""The node's API as a worker has it: through its aether, and for its own sandboxes alone."""

import contextlib
import os
from collections.abc import Iterator

import trio

from dsec.dsecd.api import OPERATIONS, ops, steps
from dsec.dsecd.api.registry import Arguments
from dsec.dsecd.common.tasks import in_background
from dsec.dsecd.core.call import ClientCall, Failed
from dsec.dsecd.core.usage import Caller
from dsec.dsecd.lifecycle import run_args
from dsec.dsecd.node import Node
from dsec.dsecd.rollouts.journal import Journal
from dsec.dsecd.sandboxes import common_checks
from dsec.dsecd.sandboxes.registry import fork_requests
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.server.connection import Connection
from dsec.dsecd.server.direct import DirectPolicy
from dsec.dsecd.server.limits import Allowance
from dsec.isolation import aether_frames as frames
from dsec.isolation.network.rules import Rules
from dsec.isolation.relayed_stream import RelayedStream
from libdsec import checks, wire
from libdsec.errors import DSecError, InvalidArgument, Unauthorized

_MAX_CONNECTIONS = 256
_PUBLISHING = ("pack_diff", "save")
_ON_THE_NODE = ("node_info", "list", "create", "give_up")


class WorkerApi:
    def __init__(self, node: Node, journal: Journal, worker: Sandbox) -> None:
        self._node, self._journal, self._worker = node, journal, worker
        self._plan = journal.plan
        self._places = trio.Semaphore(_MAX_CONNECTIONS)
        self._allowance = Allowance(calls=4096, request_bytes=128 << 20, backlog_bytes=8 << 20)
        self._promised: list[str] = []

    async def serve(self, task_status: trio.TaskStatus[None]) -> None:
        """It has started once aether has been told to listen."""
        listening: trio.TaskStatus[None] | None = task_status
        async with trio.open_nursery() as nursery:
            while True:
                await self._places.acquire()
                await nursery.start(self._serve_one, listening)
                listening = None

    async def _serve_one(
        self, listening: trio.TaskStatus[None] | None, task_status: trio.TaskStatus[None]
    ) -> None:
        frame = frames.accept(op_id := os.urandom(16), 0, ends_with_daemon=True)
        async with await self._worker.aether.start(op_id, frame) as op:
            if listening:
                listening.started()
            await ops.connected(op, wire.WORKER_ADDRESS.encode())
            task_status.started()
            async with in_background((stream := RelayedStream(op)).keep_writing):
                policy = DirectPolicy(self._node, self._answer, self._allowance)
                await Connection(stream, policy).serve()
        self._places.release()

    def _check_own(self, prefix: object) -> None:
        with contextlib.suppress(DSecError):
            found = self._node.sandboxes.find(prefix)
            info = found.info if isinstance(found, Sandbox) else found
            if info.rollout == self._plan.id and info.id != self._plan.worker_id:
                return
        raise Unauthorized("a worker can use only the sandboxes of its own rollout")

    def _check_create(self, arguments: Arguments) -> None:
        args = run_args.to_spec(arguments.get("args"))
        if args.gpus.number:
            raise Unauthorized("only the trainer can ask for GPUs")
        if args.info.key or args.info.job not in (None, self._plan.job):
            raise Unauthorized("a worker's sandboxes have no key, and are in the rollout's job")
        self._check_reach([args.info.container_image, *args.info.layers], args.rules)
        arguments["args"]["job"] = self._plan.job
        if args.info.group not in (None, self._plan.group):  # so that it joins no other's
            arguments["args"]["group"] = f"{self._plan.id}/{args.info.group}"

    def _check_reach(self, images: list[str], rules: Rules) -> None:
        for name in {*images}.difference(self._plan.images):
            raise Unauthorized(f"the rollout's arguments do not name the image or layer {name}")
        most, asked = self._plan.network_rules, rules.given
        adds = any(rule is not False and rule != most.get(key) for key, rule in asked.items())
        drops = any(rule is not True and key not in asked for key, rule in most.items())
        if adds or (rules.allows_anything and drops):
            raise Unauthorized("a worker can only take away from the network_rules of its sandbox")

    @contextlib.contextmanager
    def _room_for(self, request_ids: list[bytes]) -> Iterator[None]:
        plan, ids = self._plan, [*map(self._node.sandboxes.id_for, request_ids)]
        infos = (each.info for each in self._node.sandboxes.by_id.values())
        live = (info.id for info in infos if info.rollout == plan.id and info.state != "ended")
        if len({*live, *self._promised, *ids} - {plan.worker_id}) > plan.max_sandboxes:
            raise InvalidArgument(f"the rollout may have {plan.max_sandboxes} (max_sandboxes)")
        self._promised += ids
        try:
            yield
        finally:
            for each in ids:
                self._promised.remove(each)

    async def _answer(
        self, node: Node, call: ClientCall, operation: str, arguments: Arguments
    ) -> object:
        call.rollout, project = self._plan.id, self._plan.project
        call.caller = Caller(project, node.host.usage.headroom.get(project))
        is_on_a_sandbox = operation in OPERATIONS and "id" in OPERATIONS[operation].fields
        if not (is_on_a_sandbox or operation in _ON_THE_NODE) or operation in _PUBLISHING:
            raise Unauthorized(f"a worker may not call {operation[:64]!r}")
        if "run" in arguments:
            raise Unauthorized("a worker's calls are no part of a script")
        if operation not in _ON_THE_NODE or arguments.get("id") is not None:
            self._check_own(arguments.get("id"))
        new = []
        if operation == "create":
            self._check_create(arguments)
            new = [call.request_id]
        elif operation == "set_network_rules":
            self._check_reach([], Rules(arguments.get("rules")))
        elif operation == "verify":
            layers = common_checks.layer_names(arguments.get("layers"))
            self._check_reach(layers, Rules(arguments.get("network_rules") or {}))
            new = fork_requests(call.request_id, 1)
        elif operation == "fork":
            count = checks.integer("count", arguments.get("count"), 1, self._plan.max_sandboxes)
            new = fork_requests(call.request_id, count)
        try:
            with self._room_for(new) if new else contextlib.nullcontext():
                reply = await steps.serve(node, call, operation, arguments)
            # A `verify` that finds nothing to grade makes no grader.
            self._journal.note_made(
                [x for x in map(node.sandboxes.id_for, new) if x in node.sandboxes.by_id]
            )
            return reply
        except Exception as error:
            if (failed := Failed.of(error, operation)).body.get("retryable"):
                self._journal.note_trouble(failed.body["message"])
            raise failed from None
