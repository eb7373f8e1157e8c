"""Runs the steps of a replay session as the node's own work.

Such a step goes on when its client goes, and its output and its outcome go into the log. A client
only follows it. After a restart, the next daemon resumes it.
"""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import trio

from dsec.dsecd.core.call import Call
from dsec.dsecd.core.usage import Caller
from dsec.dsecd.handling import secrets
from dsec.dsecd.handling.context import Arguments, Context
from dsec.dsecd.handling.registry import HANDLERS
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.trajectories import records
from dsec.dsecd.trajectories.replay_index import Entry
from dsec.dsecd.trajectories.trajectory import StepWriter, Trajectory
from libdsec import wire
from libdsec.errors import DSecError, Unavailable
from libdsec.results import Progress

log = logging.getLogger("dsec.trajectories")

_FOLLOWER_TIMEOUT_S = 5


class Piece(NamedTuple):
    """A part of a step's output, with its offset in its stream."""

    stream: int
    offset: int
    data: wire.Buffer


class DetachedCall(Call):
    """A call that needs no client. Making one starts its handler in a task of the node's.

    If it has `more_input`, all of that is already in the node's `Inputs`.
    """

    is_replay_step: ClassVar[bool] = True

    def __init__(
        self,
        node: Node,
        sandbox: Sandbox,
        step: StepWriter,
        request_id: bytes,
        operation: str,
        arguments: Arguments,
        caller: Caller | None = None,
    ) -> None:
        super().__init__(request_id, [0, *step.sizes[1:]])
        assert sandbox.trajectory
        self.step = step
        self.caller = caller or Caller(sandbox.info.project)
        self.outcome: tuple[Any, dict[str, Any] | None] | None = None
        self._followers: dict[Call, trio.MemorySendChannel[Piece]] = {}
        self._input = node.trajectories.inputs.hold(request_id)
        self._input_offset = 0
        sandbox.trajectory.running[request_id] = self
        node.nursery.start_soon(self._run, node, sandbox, sandbox.trajectory, operation, arguments)

    async def _run(
        self, node: Node, sandbox: Sandbox, trajectory: Trajectory, name: str, arguments: Arguments
    ) -> None:
        try:
            with sandbox.unattended():
                self.outcome = await HANDLERS[name](Context(node, self), arguments), None
        except Exception as error:
            self.outcome = None, secrets.failure(error, name, sandbox, arguments).body
        is_on_record = self.step.end(*self.outcome)
        self.finalize(delivered=is_on_record)
        del trajectory.running[self.request_id]
        if arguments.get("more_input"):
            node.trajectories.inputs.drop(self.request_id)
        node.trajectories.inputs.in_use.discard(self.request_id.hex())
        for follower in self._followers.values():
            follower.close()

    @contextlib.contextmanager
    def followed_by(self, call: Call) -> Iterator[trio.MemoryReceiveChannel[Piece]]:
        """Provide the further output. The call waits until the follower has taken each piece."""
        self._followers[call], pieces = trio.open_memory_channel[Piece](0)
        self.resumes_sandbox = True
        try:
            with pieces:
                yield pieces
        finally:
            del self._followers[call]

    async def read(self) -> list[wire.Buffer]:
        try:
            with open(self._input, "rb", buffering=0) as file:
                data = os.pread(file.fileno(), wire.CHUNK_BYTES, self._input_offset)
        except OSError as error:
            raise Unavailable(f"the node has lost the input: {error.strerror}") from None
        self.step.add(wire.INPUT, self._input_offset, data)
        self._input_offset += len(data)
        return [data] if data else []

    async def write(self, stream: int, data: wire.Buffer) -> None:
        piece = Piece(stream, self.sent[stream], data)
        self.step.add(stream, piece.offset, data)
        if self.tap:
            self.tap(stream, piece.offset, data)
        self.sent[stream] += len(data)
        for follower in [*self._followers.values()]:
            with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                await self._send(follower, piece)

    async def _send(self, follower: trio.MemorySendChannel[Piece], piece: Piece) -> None:
        """Give a piece to a follower, or drop the follower if it is stuck and has been replaced.

        A trainer that hangs with its socket open must not hold up the one that replaces it.
        """
        while True:
            with trio.move_on_after(_FOLLOWER_TIMEOUT_S):
                await follower.send(piece)
                return
            newest = next(reversed(self._followers.values()), None)
            if follower is not newest:
                follower.close()
                return

    def report(self, progress: Progress) -> None:
        for follower in self._followers:
            follower.report(progress)


def resume_step(
    node: Node, sandbox: Sandbox, entry: Entry, operation: str, arguments: Arguments
) -> DetachedCall:
    """Go on with a step that an earlier daemon began.

    It has the same request id, so aether goes on with what it has begun, and never begins it again.
    """
    assert sandbox.trajectory
    step = StepWriter(sandbox.trajectory, entry.request_id, sandbox.secrets, is_whole=True)
    step.resume(entry)
    return DetachedCall(node, sandbox, step, entry.request_id, operation, arguments)


async def resume_steps_of(node: Node, sandbox: Sandbox) -> None:
    """Resume each step in a sandbox's log that has not ended."""
    trajectory = sandbox.trajectory
    if not sandbox.info.key or trajectory is None:
        return
    for entry in (await trajectory.replay_index()).steps:
        if entry.end_at is None and entry.request_id not in trajectory.running:
            begin = records.Begin(*trajectory.file.read(entry.begin_at, sandbox.secrets.restore))
            if begin.arguments is not None:
                arguments = begin.arguments | {"id": sandbox.info.id}
                resume_step(
                    node, sandbox, entry, begin.operation, arguments
                ).resumes_sandbox = False
    trajectory.drop_replay_index()


async def resume_all_steps(node: Node) -> None:
    """Resume the unfinished steps of all sandboxes. aether waits only so long for that."""
    for sandbox in [*node.sandboxes.by_id.values()]:
        try:
            await resume_steps_of(node, sandbox)
        except (DSecError, OSError) as error:
            log.error("cannot read a log", extra={"sandbox": sandbox.info.id, "cause": str(error)})
