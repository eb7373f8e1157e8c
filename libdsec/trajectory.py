"""Reads a sandbox's log, and turns its rows into steps."""

import dataclasses
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from libdsec import wire
from libdsec._requester import Requester
from libdsec.protocol import operations
from libdsec.protocol.operations import OPERATIONS
from libdsec.protocol.replies import TrajectoryPage
from libdsec.results import Result, from_wire, ungradable

_SHOWN_CHARACTERS = 200


@dataclass(frozen=True)
class Step:
    """One operation. `docs/protocol.md` lists them, with their arguments and replies."""

    number: int
    id: str
    operation: str
    """The first is "create". Once the sandbox has ended, the last is "end"."""
    arguments: dict[str, Any]
    input: bytes
    started_at: float
    ended_at: float | None = None
    result: Result | None = None
    """The Result, if the step is a command. That of a `verify` has the end of its output."""
    output: bytes = b""
    """The output of any other step, such as the content of a file."""
    reply: Any = None
    error: dict[str, Any] | None = None
    """The `type` and the `message` of its error, if it failed."""
    is_whole: bool = True
    """Whether the log has all of its arguments, input and output."""
    has_all_input: bool = True
    gaps: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For "stdout" and "stderr", where the log lacks the middle, and how many bytes that had."""

    def shown_output(self, name: Literal["stdout", "stderr"]) -> str:
        """Return one of a command's outputs as text, with a line that marks any gap."""
        data: bytes = getattr(self.result, f"{name}_bytes", b"")
        if name in self.gaps:
            at, size = self.gaps[name]
            data = data[:at] + b"\n[%d bytes are not in the log]\n" % size + data[at:]
        return data.decode(errors="replace")


def _text(value: object) -> str:
    if isinstance(value, list):
        return shlex.join(map(_text, value))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def describe(operation: str, arguments: dict[str, Any] | None) -> str:
    """Describe a step in a few words, which may hold control characters."""
    given = arguments or {}
    names = OPERATIONS[operation].described_by if operation in OPERATIONS else ()
    subject = " ".join(_text(given[name]) for name in names if name in given)
    if len(subject) > _SHOWN_CHARACTERS:
        subject = subject[:_SHOWN_CHARACTERS] + "..."
    return f"{operation} `{subject}`" if subject else operation


@dataclass
class _Draft:
    """A step whose end has not been read yet, with what its streams have had so far."""

    step: Step
    streams: list[bytearray] = field(default_factory=lambda: [bytearray() for _ in range(3)])

    def add_tail(self, stream: int, skipped: int, content: bytes) -> None:
        if skipped:
            name = "stdout" if stream == wire.STDOUT else "stderr"
            self.step.gaps[name] = (len(self.streams[stream]), skipped)
        self.streams[stream] += content

    def so_far(self) -> Step:
        return dataclasses.replace(
            self.step,
            input=self.step.input + self.streams[wire.INPUT],
            output=bytes(self.streams[wire.STDOUT]),
        )

    def finish(self, ended_at: float, outcome: Any, lost: str | None, has_all_input: bool) -> Step:
        reply, error = outcome or (None, None)
        step = self.so_far()
        changes: dict[str, Any] = {
            "reply": reply,
            "error": error,
            "is_whole": step.is_whole and not lost,
            "has_all_input": step.has_all_input and has_all_input,
        }
        operation = OPERATIONS.get(step.operation)
        fields = reply or (error or {}).get("result")
        if operation and operation.gives_result and fields:
            for name, early in zip(("stdout_bytes", "stderr_bytes"), self.streams[1:], strict=True):
                fields[name] = bytes(early) + fields[name]
            changes |= {"result": from_wire(Result, fields), "reply": None, "output": b""}
            changes["error"] = error and {k: v for k, v in error.items() if k != "result"}
        return dataclasses.replace(step, ended_at=ended_at, **changes)


class _Reader:
    def __init__(self, on_step: Callable[[Step], object]) -> None:
        self.steps: list[Step] = []
        self._on_step = on_step
        self._drafts: dict[bytes, _Draft] = {}
        self._grading: dict[bytes, Step] = {}
        """The `verify` steps that have made a grader, and whose verdicts have not been read."""
        self._ending: list[Any] | None = None

    def take(self, kind: str, id: bytes, *fields: Any) -> None:
        if kind == "begin":
            started_at, operation, arguments = fields[:3]
            given = arguments or {}
            is_logged = arguments is not None
            first = given.get("input") if isinstance(given.get("input"), bytes) else b""
            if first:
                given["input"] = b""
            step = Step(len(self.steps), id.hex(), operation, given, first or b"", started_at)
            self._drafts[id] = _Draft(
                dataclasses.replace(step, is_whole=is_logged, has_all_input=is_logged)
            )
            self.steps.append(step)
        elif kind == "data" and id in self._drafts:
            self._drafts[id].streams[fields[0]] += fields[1]
        elif kind == "tail" and id in self._drafts:
            self._drafts[id].add_tail(*fields[:3])
        elif kind == "end" and id in self._drafts:
            step = self._drafts.pop(id).finish(*fields[:4])
            self.steps[step.number] = step
            if step.operation == operations.VERIFY.name and step.reply:
                self._begin_grading(id, step)
            else:
                self._on_step(step)
        elif kind == "verdict" and id in self._grading:
            self._add_verdict(self._grading.pop(id), fields[0], from_wire(Result, fields[1]))
        elif kind == "ended":
            self._ending = [*fields]

    def _begin_grading(self, id: bytes, step: Step) -> None:
        if "refusal" in step.reply:
            self._add_verdict(step, step.ended_at, ungradable(step.reply["refusal"]))
        else:
            self._grading[id] = step

    def _add_verdict(self, step: Step, ended_at: float | None, verdict: Result) -> None:
        self.steps[step.number] = dataclasses.replace(step, ended_at=ended_at, result=verdict)
        self._on_step(self.steps[step.number])

    def close(self) -> None:
        for step in self._grading.values():
            self._on_step(step)
        for draft in self._drafts.values():
            self.steps[draft.step.number] = step = draft.so_far()
            self._on_step(step)
        if self._ending:
            at, *rest = self._ending
            reply = dict(zip(("reason", "fault", "detail"), rest, strict=False))
            self.steps.append(Step(len(self.steps), "", "end", {}, b"", at, at, reply=reply))
            self._on_step(self.steps[-1])


async def read_trajectory(
    requester: Requester, id: str, follow: bool, on_step: Callable[[Step], object] | None
) -> list[Step]:
    reader = _Reader(on_step or (lambda step: None))
    page: TrajectoryPage = {"id": id, "offset": 0, "has_more": True}
    while page["has_more"]:
        arguments = {"id": page["id"], "offset": page["offset"], "follow": follow}
        page, rows = await requester.collect(operations.TRAJECTORY, arguments)
        for row in wire.decode_rows(rows):
            reader.take(*row)
    reader.close()
    return reader.steps
