"""Builds the documents that the page shows, from calls that do not keep a sandbox awake."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import libdsec
from dsec.tools.dsecctl.ui.load_history import LoadHistory
from libdsec import DSecError, InvalidArgument, ModelCall, NotFound, SandboxInfo, Step
from libdsec.protocol import operations
from libdsec.sync import DSecClient, Sandbox
from libdsec.trajectory import describe

_PAGE_ROWS = 100
_MAX_ROWS = 5000
_MAX_STEPS = 2000
_MAX_CHANGES = 2000
_MAX_CHARACTERS = 32 << 10

Query = Mapping[str, Sequence[str]]


def _both_ends(text: str) -> str:
    if len(text) <= _MAX_CHARACTERS:
        return text
    half = _MAX_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters are not shown]\n{text[-half:]}"


def _text(value: bytes | None) -> str:
    return _both_ends((value or b"").decode(errors="replace"))


def _step(step: Step) -> dict[str, Any]:
    script = step.arguments.get("script")
    subject = describe(step.operation, step.arguments).partition(" ")[2][1:-1]
    result = step.result
    return {
        "number": step.number,
        "operation": step.operation,
        "subject": _text(script.strip()) if isinstance(script, bytes) else subject,
        "started_at": step.started_at,
        "ended_at": step.ended_at,
        "exit_code": result and result.exit_code,
        "outcome": result and result.outcome,
        "stdout": _both_ends(step.shown_output("stdout")),
        "stderr": _both_ends(step.shown_output("stderr")),
        "error": step.error and f"{step.error['type']}: {step.error['message']}",
        "details": step.reply if step.operation == "end" else step.arguments.get("details"),
    }


def _model_call(call: ModelCall) -> dict[str, Any]:
    shown = {name: getattr(call, name) for name in ("number", "path", "asked_at", "answered_at")}
    return shown | {"request": _text(call.body), "response": _text(call.response)}


def _one(query: Query, name: str) -> str:
    if name not in query:
        raise InvalidArgument(f"the request lacks {name}")
    return query[name][0]


class Documents:
    """Answers the page's requests."""

    def __init__(self, client: DSecClient, load: LoadHistory) -> None:
        self._client = client
        self._load = load

    def get(self, name: str, query: Query) -> object:
        """Return something that JSON can hold, or the bytes of a PNG."""
        builders: dict[str, Callable[[Query], object]] = {
            "overview": self._overview,
            "job": self._job,
            "sandbox": self._sandbox,
            "diff": self._diff,
            "screen": lambda query: self._handle(_one(query, "id")).screenshot(),
        }
        if name not in builders:
            raise NotFound("there is no such page")
        return builders[name](query)

    def _handle(self, sandbox_id: str) -> Sandbox:
        """Return a handle without `attach`, which would count as activity."""
        return Sandbox(libdsec.Sandbox(self._client._async._requester, sandbox_id))

    def _overview(self, query: Query) -> object:
        return {"load": self._load.by_node(), "jobs": self._client.list_jobs()}

    def _job(self, query: Query) -> object:
        job = _one(query, "name")
        rows = query.get("rows", [""])[0]
        limit = min(int(rows[:9]) if rows.isdecimal() else _PAGE_ROWS, _MAX_ROWS)
        return {
            "report": self._client.job_report(job, max_ids=0),
            "sandboxes": self._client.summaries(
                job=job, categories=query.get("category", []), limit=limit + 1
            ),
            "limit": limit,
            "may_grow": limit < _MAX_ROWS,
        }

    def _events(self, info: SandboxInfo, steps: Sequence[Step]) -> list[dict[str, Any]]:
        """Return its events and its graders'. Asking one that runs would add a step to its log."""
        gradings = (x.reply for x in steps if x.operation == operations.VERIFY.name and x.reply)
        found = []
        for each in [info.id, *(reply["id"] for reply in gradings if "id" in reply)]:
            with contextlib.suppress(DSecError):  # The node may have forgotten a grader.
                if self._client.inspect(each).state == "ended":
                    events = self._handle(each).events()
                    found += [vars(event) | {"in_grader": each != info.id} for event in events]
        return found

    def _sandbox(self, query: Query) -> object:
        info = self._client.inspect(_one(query, "id"))
        steps: list[Step] = []
        calls: list[ModelCall] = []
        with contextlib.suppress(NotFound):  # Its log has been removed.
            steps = self._client.trajectory(info.id)
        if info.rollout:
            with contextlib.suppress(NotFound):  # The rollout has been collected.
                calls = self._client.attach_rollout(info.rollout).model_calls()
        half = _MAX_STEPS // 2
        shown = steps if len(steps) <= _MAX_STEPS else steps[:half] + steps[-half:]
        return {
            "summary": self._client.summary(info.id),
            "state": info.state,
            "steps": [*map(_step, shown)],
            "steps_left_out": len(steps) - len(shown),
            "events": self._events(info, shown),
            "faults": info.platform_faults,
            "model_calls": [*map(_model_call, calls[-_MAX_STEPS:])],
        }

    def _diff(self, query: Query) -> object:
        changes = self._handle(_one(query, "id")).diff(query.get("path", []), patch=True)
        files = [each for each in changes if not each.is_dir]
        return {
            "changes": [
                vars(each) | {"patch": _both_ends(each.patch or "")}
                for each in files[:_MAX_CHANGES]
            ],
            "left_out": max(0, len(files) - _MAX_CHANGES),
        }
