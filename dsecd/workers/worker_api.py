"""The node's API as a rollout's worker has it: through its aether, and for its own sandboxes."""

import contextlib
import os
from collections.abc import Iterator

import trio

from dsec.dsecd.api import ops
from dsec.dsecd.common.tasks import in_background
from dsec.dsecd.core.call import ClientCall, Failed
from dsec.dsecd.core.usage import Caller
from dsec.dsecd.handling.context import Arguments, Context
from dsec.dsecd.lifecycle import run_args
from dsec.dsecd.node import Node
from dsec.dsecd.rollouts.journal import Journal
from dsec.dsecd.sandboxes import common_checks
from dsec.dsecd.sandboxes.registry import fork_requests
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.server import dispatch
from dsec.dsecd.server.connection import Connection
from dsec.dsecd.server.direct import DirectPolicy
from dsec.dsecd.server.limits import Allowance
from dsec.isolation import aether_frames as frames
from dsec.isolation.network.rules import Rules, parse_rules
from dsec.isolation.relayed_stream import RelayedStream
from libdsec import checks, wire
from libdsec.errors import DSecError, InvalidArgument, Unauthorized
from libdsec.protocol import operations
from libdsec.protocol.entry import AnyOperation

_MAX_CONNECTIONS = 256


class WorkerApi:
    """Serves the connections that one worker makes. The worker is not trusted.

    It may ask only for operations that are `worker_allowed`, only on the sandboxes of its own
    rollout, and only for the images and the network that the trainer gave the rollout.
    """

    def __init__(self, node: Node, journal: Journal, worker: Sandbox) -> None:
        self._node = node
        self._journal = journal
        self._worker = worker
        self._plan = journal.plan
        self._connections = trio.Semaphore(_MAX_CONNECTIONS)
        self._allowance = Allowance(calls=4096, request_bytes=128 << 20, backlog_bytes=8 << 20)
        self._being_made: list[str] = []

    async def serve(self, task_status: trio.TaskStatus[None]) -> None:
        """Accept connections for ever. The task counts as started once aether is told to listen."""
        listening: trio.TaskStatus[None] | None = task_status
        async with trio.open_nursery() as nursery:
            while True:
                await self._connections.acquire()
                await nursery.start(self._serve_one, listening)
                listening = None

    async def _serve_one(
        self, listening: trio.TaskStatus[None] | None, task_status: trio.TaskStatus[None]
    ) -> None:
        op_id = os.urandom(16)
        frame = frames.accept(op_id, 0, ends_with_daemon=True)
        async with await self._worker.aether.start(op_id, frame) as op:
            if listening:
                listening.started()
            await ops.connected(op, wire.WORKER_ADDRESS.encode())
            task_status.started()
            stream = RelayedStream(op)
            async with in_background(stream.keep_writing):
                policy = DirectPolicy(self._node, self._answer, self._allowance)
                await Connection(stream, policy).serve()
        self._connections.release()

    async def _answer(
        self, node: Node, call: ClientCall, name: str, arguments: Arguments
    ) -> object:
        project = self._plan.project
        call.rollout = self._plan.id
        call.caller = Caller(project, node.host.usage.headroom.get(project))
        context = Context(node, call)
        operation = operations.OPERATIONS.get(name)
        if operation is None or not operation.worker_allowed:
            raise Unauthorized(f"a worker may not call {name[:64]!r}")
        if "run" in arguments:
            raise Unauthorized("a worker's calls are no part of a script")
        # Only `give_up` may leave its sandbox out, to name a create.
        needs_id = "id" in operation.arguments and operation is not operations.GIVE_UP
        if needs_id or arguments.get("id") is not None:
            self._check_own(context, arguments.get("id"))
        creates = self._check_arguments(operation, call.request_id, arguments)
        new_ids = [node.sandboxes.id_beside(each, self._plan.id) for each in creates]
        try:
            with self._capacity_for(new_ids) if new_ids else contextlib.nullcontext():
                reply = await dispatch.serve(node, call, name, arguments, context)
            # A `verify` that finds nothing to grade makes no grader.
            self._journal.note_made([each for each in new_ids if each in node.sandboxes.by_id])
            return reply
        except Exception as error:
            failed = Failed.of(error, name)
            if failed.body.get("retryable"):
                self._journal.note_platform_fault(failed.body["message"])
            raise failed from None

    def _check_own(self, context: Context, prefix: object) -> None:
        with contextlib.suppress(DSecError):
            info = context.info(prefix)
            if info.rollout == self._plan.id and info.id != self._plan.worker_id:
                return
        raise Unauthorized("a worker can use only the sandboxes of its own rollout")

    def _check_arguments(
        self, operation: AnyOperation, request_id: bytes, arguments: Arguments
    ) -> list[bytes]:
        """Hold a request to the rollout's limits. Return a request id for each new sandbox."""
        match operation:
            case operations.CREATE:
                self._check_create(arguments)
                return [request_id]
            case operations.FORK:
                count = checks.integer("count", arguments.get("count"), 1, self._plan.max_sandboxes)
                return fork_requests(request_id, count)
            case operations.VERIFY:
                layers = common_checks.layer_names(arguments.get("layers"))
                self._check_reach(layers, parse_rules(arguments.get("network_rules") or {}))
                return fork_requests(request_id, 1)
            case operations.SET_NETWORK_RULES:
                self._check_reach([], parse_rules(arguments.get("rules")))
                return []
        if operation.creates_sandboxes or operation.asks_for_access:  # It needs a case above.
            raise Unauthorized(f"a worker may not call {operation.name!r}")
        return []

    def _check_create(self, arguments: Arguments) -> None:
        """Check a create, and put its sandbox in the rollout's job and among its groups."""
        spec = run_args.to_spec(arguments.get("args"))
        if spec.gpus.number:
            raise Unauthorized("only the trainer can ask for GPUs")
        if spec.info.keep_disk != "never":
            raise Unauthorized("only the trainer can ask for keep_disk")
        if spec.info.key or spec.info.job not in (None, self._plan.job):
            raise Unauthorized("a worker's sandboxes have no key, and are in the rollout's job")
        self._check_reach([spec.info.container_image, *spec.info.layers], spec.rules)
        arguments["args"]["job"] = self._plan.job
        if spec.info.group not in (None, self._plan.group):  # It must not join another's group.
            arguments["args"]["group"] = f"{self._plan.id}/{spec.info.group}"

    def _check_reach(self, images: list[str], rules: Rules) -> None:
        """Refuse images and network rules that go beyond those of the rollout."""
        for name in images:
            if name not in self._plan.images:
                raise Unauthorized(f"the rollout's arguments do not name the image or layer {name}")
        allowed, asked = self._plan.network_rules, rules.given
        adds = any(rule is not False and rule != allowed.get(key) for key, rule in asked.items())
        drops = any(rule is not True and key not in asked for key, rule in allowed.items())
        if adds or (rules.allows_anything and drops):
            raise Unauthorized("a worker can only take away from the network_rules of its sandbox")

    @contextlib.contextmanager
    def _capacity_for(self, ids: list[str]) -> Iterator[None]:
        """Count sandboxes against the rollout's `max_sandboxes` while they are being made."""
        plan = self._plan
        sandboxes = self._node.sandboxes.of_rollout(plan.id)
        live = (each.info.id for each in sandboxes if each.info.state != "ended")
        if len({*live, *self._being_made, *ids} - {plan.worker_id}) > plan.max_sandboxes:
            raise InvalidArgument(f"the rollout may have {plan.max_sandboxes} (max_sandboxes)")
        self._being_made += ids
        try:
            yield
        finally:
            for each in ids:
                self._being_made.remove(each)
