"""Serves one call of a replay session: from the log, by following its step, or as a new step."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.core.call import Call, Failed
from dsec.dsecd.core.record_file import encode
from dsec.dsecd.handling.context import Arguments
from dsec.dsecd.handling.secrets import note_request
from dsec.dsecd.node import Node
from dsec.dsecd.replay import detached
from dsec.dsecd.replay.detached import DetachedCall, Piece
from dsec.dsecd.sandboxes.sandbox import Sandbox, ending_error
from dsec.dsecd.trajectories import fingerprints, records, secrets
from dsec.dsecd.trajectories.replay_index import Entry, ReplayIndex
from dsec.dsecd.trajectories.secrets import Secrets
from dsec.dsecd.trajectories.trajectory import StepWriter, Trajectory
from libdsec import checks, credentials, wire
from libdsec.errors import (
    DSecError,
    InvalidArgument,
    TrajectoryDiverged,
    TrajectoryIncomplete,
    Unavailable,
)
from libdsec.trajectory import describe

_OUTPUTS = (wire.STDOUT, wire.STDERR)


def trajectory_of(node: Node, sandbox_id: str) -> Trajectory:
    """Return a sandbox's log, without which it cannot be replayed."""
    if trajectory := node.trajectories.find(sandbox_id):
        return trajectory
    raise log_is_gone(sandbox_id)


def log_is_gone(sandbox_id: str) -> TrajectoryIncomplete:
    return TrajectoryIncomplete(f"the node no longer has the log of sandbox {sandbox_id[:12]}")


class _Pace:
    """When a replay session last moved data, in any of its sandboxes.

    A call that waits for its predecessor goes on waiting for as long as the session moves.
    """

    def __init__(self) -> None:
        self._transfers = 0
        self._moved_at = 0.0

    def moved_at(self) -> float:
        return trio.current_time() if self._transfers else self._moved_at

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        self._transfers += 1
        try:
            yield
        finally:
            self._transfers -= 1
            self._moved_at = trio.current_time()


_PACES = weakref.WeakValueDictionary[bytes, _Pace]()


class _SessionCall:
    """A request that names a replay session in its argument `run`."""

    def __init__(
        self, node: Node, call: Call, operation: str, arguments: Arguments, session: object
    ) -> None:
        match session:
            case [bytes(session_id), listed, *more] if len(session_id) == 16 and len(more) < 2:
                self._session_id = session_id
                self._listed = secrets.checked(listed)
                self._found = secrets.checked_found(more[0]) if more else []
            case _:
                raise InvalidArgument("run must be 16 bytes and a list of secrets")
        self._node = node
        self._call = call
        self._operation = operation
        self.id = checks.text("id", arguments.get("id"))
        self._arguments = arguments
        self._trajectory = trajectory_of(node, self.id)
        self._pace = _PACES.setdefault(self._session_id, _Pace())

    def _restore(self, kind: int, data: bytes) -> bytes | str:
        """Put secrets back into a logged value.

        A live sandbox also knows the credentials that this session has not given yet.
        """
        sandbox = self._node.sandboxes.by_id.get(self.id)
        known = [each.value for each in sandbox.secrets.found] if sandbox else []
        return secrets.restore(self._listed, [*self._found, *known], kind, data)

    def _live(self) -> Sandbox:
        sandbox = self._node.sandboxes.running(self.id)
        sandbox.aether.check()
        if not sandbox.info.key:
            raise InvalidArgument("run is only for a sandbox that has a key")
        return sandbox

    async def serve(self) -> object:
        call, trajectory = self._call, self._trajectory
        inputs = self._node.trajectories.inputs
        first = None
        if self._arguments.get("more_input") and "input" in self._arguments:
            first = checks.data("input", self._arguments["input"])
            self._arguments["input"] = b""
        if call.is_repeated:
            index = await trajectory.replay_index()
            if entry := index.by_request.get(call.request_id):
                return await self._deliver(entry)
        try:
            of_input = None
            if first is not None:
                with self._pace.moving():
                    path = await inputs.take(call, first)
                    of_input = await run_blocking(fingerprints.of_input, self._operation, path)
            fingerprint = fingerprints.of_request(self._operation, self._arguments, of_input)
            entry = (
                None if trajectory.leader == self._session_id else await self._claim(fingerprint)
            )
            running = None if entry else self._begin(fingerprint)
        finally:
            if first is not None and call.request_id not in trajectory.running:
                inputs.drop(call.request_id)
        if entry:
            return await self._deliver(entry)
        assert running
        return await self._follow(running, None)

    async def _claim(self, fingerprint: bytes) -> Entry | None:
        """Return the logged step that this call repeats, or None if the call is a new step.

        The session must first have asked for all that came before it. Another of its tasks may be
        about to do so, and so this waits for a while before it reports that the replay has
        diverged.
        """
        trajectory = self._trajectory
        index = await trajectory.replay_index()
        began = trio.current_time()
        while True:
            index.catch_up()
            entry, first = index.match(self._session_id, fingerprint)
            if first is None:
                break
            deadline = max(began, self._pace.moved_at()) + self._node.trajectories.replay_timeout_s
            if trio.current_time() >= deadline:
                raise self._diverged(first)
            with trio.move_on_at(deadline):
                await trajectory.changed.park()
        if entry is None:
            self._check_not_ended(index)
        elif not trajectory.append(
            encode(records.CLAIM, self._call.request_id, (self._session_id, entry.request_id))
        ):
            raise Unavailable("the node cannot write the sandbox's log")
        return entry

    def _check_not_ended(self, index: ReplayIndex) -> None:
        """Raise the sandbox's ending error, from the log, which may outlast the node's record."""
        if index.ended_at:
            ended = records.Ended(*self._trajectory.file.read(index.ended_at, secrets.show))
            raise ending_error(self.id, ended.reason, ended.fault, ended.detail)

    def _diverged(self, expected: Entry) -> TrajectoryDiverged:
        begin = records.Begin(*self._trajectory.file.read(expected.begin_at, secrets.show))
        sandbox = self._node.sandboxes.by_id.get(self.id)
        hidden = Secrets(self._listed, sandbox.secrets.found if sandbox else ())
        hidden.learn(credentials.find(self._arguments))
        asked = hidden.shown(self._arguments)
        was = describe(begin.operation, begin.arguments)
        now = describe(self._operation, asked)
        if now == was:
            now = "the same with other options or input"
        message = f"step {expected.number} of sandbox {self.id[:12]} was {was}, and not {now}"
        return TrajectoryDiverged(message, expected.number)

    def _begin(self, fingerprint: bytes) -> DetachedCall:
        """Log the call as a new step, and start it."""
        sandbox, trajectory, request_id = self._live(), self._trajectory, self._call.request_id
        note_request(self._node, self._call, sandbox, self._arguments)
        step = StepWriter(trajectory, request_id, sandbox.secrets, is_whole=True)
        logged = {name: value for name, value in self._arguments.items() if name != "id"}
        step.begin(self._operation, logged, self._session_id, fingerprint)
        trajectory.leader = self._session_id
        trajectory.drop_replay_index()
        running = DetachedCall(
            self._node,
            sandbox,
            step,
            request_id,
            self._operation,
            self._arguments,
            caller=self._call.caller,
        )
        running.may_have_begun = False
        return running

    def _missing(self, entry: Entry | None, why: str | None) -> DSecError:
        """Return the error for a step that has run, and whose result the log lacks."""
        step = f"step {entry.number}" if entry else "a step"
        lacks = f"{step} of sandbox {self.id[:12]} has run, and the log lacks its result"
        if why == records.QUOTA:
            return TrajectoryIncomplete(f"{lacks}, which did not fit in log_quota_mb")
        return Unavailable(f"{lacks}: the node was out of room for logs, or restarted")

    def _delivered(self, stream: int) -> int:
        """Return how much of an output the client has."""
        return max(self._call.sent[stream], self._call.resumed[stream])

    async def _pass_on(self, piece: Piece) -> None:
        """Send what the client lacks of a piece of output.

        A piece that lies past a gap is left out. The step's size shows that in the end.
        """
        has = self._delivered(piece.stream)
        if piece.offset <= has < piece.offset + len(piece.data):
            self._call.sent[piece.stream] = has
            await self._call.write(piece.stream, memoryview(piece.data)[has - piece.offset :])

    async def _pass_on_logged(self, offsets: list[int]) -> None:
        with self._pace.moving():
            for at in offsets:
                data = records.Data(*self._trajectory.file.read(at, self._restore))
                await self._pass_on(Piece(data.stream, data.offset, data.content))
                await trio.lowlevel.checkpoint()

    def _finish(self, entry: Entry | None, end: records.End) -> Any:
        is_short = any(self._delivered(each) < end.sizes[each] for each in _OUTPUTS)
        if end.outcome is None or is_short:
            raise self._missing(entry, end.lost)
        if error := end.outcome[1]:
            raise Failed(error)
        return end.outcome[0]

    async def _deliver(self, entry: Entry) -> object:
        """Answer with a step that the log has begun. `entry` must be up to date."""
        if entry.end_at:
            end = records.End(*self._trajectory.file.read(entry.end_at, self._restore))
            await self._pass_on_logged(entry.outputs_at)
            return self._finish(entry, end)
        running = self._trajectory.running.get(entry.request_id) or detached.resume_step(
            self._node, self._live(), entry, self._operation, self._arguments
        )
        return await self._follow(running, entry)

    async def _follow(self, running: DetachedCall, entry: Entry | None) -> object:
        """Pass on a running step's output, from its start, and then its outcome."""
        step = running.step
        logged = [*entry.outputs_at] if entry else []
        held = [Piece(n, step.sizes[n] - len(step.held[n]), step.held[n]) for n in _OUTPUTS]
        sizes = [*step.sizes]
        with running.followed_by(self._call) as pieces:
            if running.needs_sandbox_awake:
                with contextlib.suppress(DSecError):  # If it has ended, the step's error says so.
                    await self._node.manager.wake(self._node.sandboxes.running(self.id))
            await self._pass_on_logged(logged)
            for piece in held:
                await self._pass_on(piece)
            if any(self._delivered(n) < sizes[n] for n in _OUTPUTS):
                raise self._missing(entry, step.lost)
            async for piece in pieces:
                await self._pass_on(piece)
        return self._finish(entry, records.End(0, running.outcome, step.sizes, step.lost))


async def serve(
    node: Node, call: Call, operation: str, arguments: Arguments, session: object
) -> object:
    """Return the reply to a call of a replay session, which `session` describes."""
    request = _SessionCall(node, call, operation, arguments, session)
    with node.sandboxes.by_id.get(request.id) or contextlib.nullcontext():
        return await request.serve()
