"""A handle on an agent loop that runs on the node."""

import contextlib
import inspect
import json
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

import anyio
import anyio.to_thread

from libdsec import wire
from libdsec._commands import to_argv
from libdsec._inputs import to_bytes, to_content, to_files
from libdsec._link import Link, attach_input
from libdsec.args import DSecRolloutArgs, to_wire
from libdsec.errors import AlreadyExists, DSecError, InvalidArgument
from libdsec.model_calls import ModelCall, Reply, call_from_wire, encode_answer
from libdsec.results import RolloutInfo, from_wire

Policy = Callable[[ModelCall], Reply | Awaitable[Reply]]


@dataclass(frozen=True)
class RolloutResult:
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
        """The same as JSON, or None if it wrote nothing."""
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
    """It runs whether or not any handle is there, and stays on the node until it is collected."""

    def __init__(self, link: Link, info: RolloutInfo) -> None:
        self._link = link
        self.id, self.sandbox_id = info.id, info.sandbox_id
        self._next = 0

    def __repr__(self) -> str:
        return f"<Rollout {self.id}>"

    async def info(self) -> RolloutInfo:
        return from_wire(RolloutInfo, await self._link.call("rollout_info", {"rollout": self.id}))

    async def next_call(self, timeout: float | None = None) -> ModelCall | None:
        """An unanswered call that this handle has not given yet. None once the worker has ended."""
        while True:
            arguments = {"rollout": self.id, "first": self._next, "timeout": timeout}
            reply, row = await self._link.collect("next_model_call", arguments)
            if reply["has_ended"]:
                return None
            if not row:
                raise TimeoutError(f"the worker made no model call in {timeout} s")
            call = call_from_wire(self.id, wire.decode_rows(row)[0])
            if call.number >= self._next:  # or another task has got it first
                self._next = call.number + 1
                return call

    async def answer(self, call: ModelCall, reply: Reply) -> None:
        """Once this returns, the node has the answer. A second one raises AlreadyExists."""
        if call.rollout != self.id:
            raise InvalidArgument(f"the call belongs to the rollout {call.rollout[:12]}")
        arguments, data = encode_answer(call, reply)
        arguments["rollout"] = self.id
        source = attach_input(arguments, data)
        await self._link.call("answer_model_call", arguments, source=source)

    async def serve(self, policy: Policy) -> RolloutResult:
        """Answers its calls side by side until it ends. A plain function is run in a thread."""
        threads = anyio.CapacityLimiter(math.inf)

        async def answer(call: ModelCall) -> None:
            reply: Any = (
                policy(call)
                if inspect.iscoroutinefunction(policy)
                else await anyio.to_thread.run_sync(
                    policy, call, abandon_on_cancel=True, limiter=threads
                )
            )
            reply = await reply if inspect.isawaitable(reply) else reply
            with contextlib.suppress(
                AlreadyExists
            ):  # the trainer before this one did, just in time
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
        rows = await self._link.rows("model_calls", {"rollout": self.id})
        return [call_from_wire(self.id, row) for row in rows]

    async def wait(self, timeout: float | None = None) -> RolloutResult:
        """Raises RolloutLost after a fault of the platform's. A TimeoutError leaves it running."""
        rows = await self._link.rows("wait_rollout", {"rollout": self.id, "timeout": timeout})
        if not rows:
            raise TimeoutError(f"the rollout was still running after {timeout} s")
        result = from_wire(RolloutResult, rows[0] | {"calls": await self.model_calls()})
        if result.fault == "platform":
            raise RolloutLost(f"the rollout {self.id[:12]} is lost: {result.detail}", result)
        return result

    async def stop(self) -> None:
        """Ends the worker. Its sandboxes and its model calls stay."""
        await self._link.call("stop_rollout", {"rollout": self.id})

    async def remove(self) -> None:
        """Stops all its sandboxes, and has the node forget it."""
        await self._link.call("remove_rollout", {"rollout": self.id})

    async def collect(self, timeout: float | None = None) -> RolloutResult:
        """`wait`, and then `remove`, also if it was lost."""
        try:
            result = await self.wait(timeout)
        except RolloutLost:
            await self.remove()
            raise
        await self.remove()
        return result
