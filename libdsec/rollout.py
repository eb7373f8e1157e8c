"""A handle on an agent loop that runs on the node."""

import contextlib
import inspect
import json
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

import anyio

from libdsec import wire
from libdsec._commands import to_argv
from libdsec._inputs import to_bytes, to_content, to_files
from libdsec._requester import Requester, attach_input
from libdsec.args import DSecRolloutArgs, to_wire
from libdsec.errors import AlreadyExists, DSecError, InvalidArgument
from libdsec.model_calls import ModelCall, Reply, call_from_wire, encode_answer
from libdsec.protocol import operations
from libdsec.results import RolloutInfo, from_wire

Policy = Callable[[ModelCall], Reply | Awaitable[Reply]]


@dataclass(frozen=True)
class RolloutResult:
    """How a rollout ended, with its model calls and what its worker left."""

    outcome: Literal["completed", "crashed", "timed_out", "stopped", "lost"]
    fault: Literal["environment", "agent", "caller", "platform"] | None
    calls: list[ModelCall]
    ended_at: float
    detail: str | None = None
    exit_code: int | None = None
    value_bytes: bytes | None = None
    """What the worker wrote to $DSEC_RESULT_FILE."""
    log_bytes: bytes = b""
    """The worker's two outputs, merged."""

    @property
    def value(self) -> Any:
        """Return `value_bytes` parsed as JSON, or None if the worker wrote nothing."""
        return json.loads(self.value_bytes) if self.value_bytes else None

    @property
    def log(self) -> str:
        return self.log_bytes.decode(errors="replace")


class RolloutLost(DSecError):
    """The platform failed during the rollout, so it is not to be scored. `result` has the rest."""

    retryable = True

    def __init__(self, message: str, result: RolloutResult | None = None) -> None:
        super().__init__(message)
        self.result = result


def rollout_to_wire(args: DSecRolloutArgs) -> dict[str, Any]:
    if not isinstance(args, DSecRolloutArgs):
        raise InvalidArgument(f"expected DSecRolloutArgs, not {type(args).__name__}")
    command, files = args.command, to_files(args.files)
    fields = vars(args) | {
        "worker": to_wire(args.worker, "container"),
        "sandbox": args.sandbox and to_wire(args.sandbox),
        "command": to_bytes("command", command) if isinstance(command, str) else to_argv(command),
        "files": {
            to_bytes("files", path): to_content("files", data) for path, data in files.items()
        },
    }
    return {name: value for name, value in fields.items() if value is not None}


class Rollout:
    """A handle on an agent loop that runs on the node.

    The loop runs whether or not any handle is there, and stays on the node until it is collected.
    """

    def __init__(self, requester: Requester, info: RolloutInfo) -> None:
        self._requester = requester
        self.id = info.id
        self.sandbox_id = info.sandbox_id
        self._next = 0

    def __repr__(self) -> str:
        return f"<Rollout {self.id}>"

    async def info(self) -> RolloutInfo:
        return await self._requester.call(operations.ROLLOUT_INFO, {"rollout": self.id})

    async def next_call(self, timeout: float | None = None) -> ModelCall | None:
        """Return an unanswered call that is new to this handle, or None if the worker has ended."""
        while True:
            arguments = {"rollout": self.id, "first": self._next, "timeout": timeout}
            reply, row = await self._requester.collect(operations.NEXT_MODEL_CALL, arguments)
            if reply["has_ended"]:
                return None
            if not row:
                raise TimeoutError(f"the worker made no model call in {timeout} s")
            call = call_from_wire(self.id, wire.decode_rows(row)[0])
            if call.number >= self._next:  # Otherwise another task has got it first.
                self._next = call.number + 1
                return call

    async def answer(self, call: ModelCall, reply: Reply) -> None:
        """Answer a model call. The node has it on return; a second answer raises AlreadyExists."""
        if call.rollout != self.id:
            raise InvalidArgument(f"the call belongs to the rollout {call.rollout[:12]}")
        arguments, data = encode_answer(call, reply)
        arguments["rollout"] = self.id
        source = attach_input(arguments, data)
        await self._requester.call(operations.ANSWER_MODEL_CALL, arguments, source=source)

    async def serve(self, policy: Policy) -> RolloutResult:
        """Answer the calls side by side until the end. A plain function is run in a thread."""
        from anyio import to_thread  # The blocking client never needs this slow import.

        threads = anyio.CapacityLimiter(math.inf)

        async def answer(call: ModelCall) -> None:
            reply: Any = (
                policy(call)
                if inspect.iscoroutinefunction(policy)
                else await to_thread.run_sync(policy, call, abandon_on_cancel=True, limiter=threads)
            )
            if inspect.isawaitable(reply):
                reply = await reply
            # The trainer before this one may have answered it, just in time.
            with contextlib.suppress(AlreadyExists):
                await self.answer(call, reply)

        self._next = 0
        try:
            async with anyio.create_task_group() as tasks:
                while call := await self.next_call():
                    tasks.start_soon(answer, call)
                tasks.cancel_scope.cancel()
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        return await self.wait()

    async def model_calls(self) -> list[ModelCall]:
        rows = await self._requester.rows(operations.MODEL_CALLS, {"rollout": self.id})
        return [call_from_wire(self.id, row) for row in rows]

    async def wait(self, timeout: float | None = None) -> RolloutResult:
        """Return the result once the rollout has ended. A TimeoutError leaves it running.

        After a fault of the platform's, this raises RolloutLost.
        """
        rows = await self._requester.rows(
            operations.WAIT_ROLLOUT, {"rollout": self.id, "timeout": timeout}
        )
        if not rows:
            raise TimeoutError(f"the rollout was still running after {timeout} s")
        result = from_wire(RolloutResult, rows[0] | {"calls": await self.model_calls()})
        if result.fault == "platform":
            raise RolloutLost(f"the rollout {self.id[:12]} is lost: {result.detail}", result)
        return result

    async def stop(self) -> None:
        """End the worker. The rollout's sandboxes and its model calls stay."""
        await self._requester.call(operations.STOP_ROLLOUT, {"rollout": self.id})

    async def remove(self) -> None:
        """Stop all the rollout's sandboxes, and have the node forget it."""
        await self._requester.call(operations.REMOVE_ROLLOUT, {"rollout": self.id})

    async def collect(self, timeout: float | None = None) -> RolloutResult:
        """Wait for the result and then remove the rollout, also if it was lost."""
        try:
            result = await self.wait(timeout)
        except RolloutLost:
            await self.remove()
            raise
        await self.remove()
        return result


async def serve_one_at_a_time(
    rollout: Rollout, policy: Callable[[ModelCall], Reply]
) -> RolloutResult:
    """Do as `Rollout.serve` does, with no tasks and no threads, for the blocking client."""
    rollout._next = 0
    while call := await rollout.next_call():
        reply = policy(call)
        with contextlib.suppress(AlreadyExists):
            await rollout.answer(call, reply)
    return await rollout.wait()
