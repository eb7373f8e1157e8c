"""Audits a `Task` just as the trainers' adapters run it, with `Sandbox.verify` as its grading."""

import contextlib
from collections.abc import AsyncIterator, Sequence

from dsec.tools.audit.findings import REMEDIES
from dsec.tools.audit.subjects import COMMAND_TIMEOUT_S, Attempt, Grade, Settings, Subject
from libdsec import InvalidArgument, Result, Sandbox, Task
from libdsec.adapters._episode import Episode


class VerifyAttempt(Attempt):
    """An attempt at a `Task`."""

    def __init__(self, task: Task, episode: Episode, sandbox: Sandbox) -> None:
        self._task = task
        self._episode = episode
        self.sandbox = sandbox

    async def run(self, script: str, stdin: bytes = b"") -> Result:
        return await self.sandbox.run_shell(script, stdin=stdin, timeout=COMMAND_TIMEOUT_S)

    async def solve(self) -> Result:
        return await self.run(self._task.solution or "")

    async def grade(self, possible_reports: Sequence[str] = ()) -> Grade:
        options = self._task.verify
        junit = options.get("junit_report") or []
        wanted = [junit] if isinstance(junit, str) else [*junit]
        wanted += [each for each in possible_reports if each not in options.get("files", ())]
        reward = await self._episode.grade(fetch_files=[*options.get("fetch_files", ()), *wanted])
        verdict = self._episode.verdict
        if verdict is None:
            return Grade(reward)
        output = verdict.stdout_bytes if reward else verdict.stdout_bytes + verdict.stderr_bytes
        return Grade(reward, output, verdict.files)


class VerifyTask(Subject):
    """A `Task` under audit."""

    remedies = REMEDIES

    def __init__(self, task: Task, settings: Settings) -> None:
        self._task = task
        self._settings = settings
        self.name = task.name or task.image
        self.solution = task.solution or ""
        self.paths = task.paths
        self.grading = task.command

    async def prepare(self) -> None:
        if not self.solution.strip():
            raise InvalidArgument("the task has no solution")
        for path, content in self._task.verify.get("files", {}).items():
            if path.endswith(".sh"):
                self.grading += f"\n{content}"

    @contextlib.asynccontextmanager
    async def attempt(self) -> AsyncIterator[Attempt]:
        own: dict[str, object] = {"job": self._settings.job, "labels": {"task": self.name[:200]}}
        if self._settings.rules:
            own["network_rules"] = self._settings.rules
        async with Episode(self._task, self._settings.address, own) as episode:
            yield VerifyAttempt(self._task, episode, await episode.start())
