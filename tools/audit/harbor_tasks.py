"""Audits a Harbor task. Each attempt takes the steps of one of Harbor's trials."""

import contextlib
import json
import math
import shutil
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

import anyio

from dsec.tools.audit.findings import HARBOR_REMEDIES
from dsec.tools.audit.harbor_definitions import LOG_DIRECTORIES, Definition, Environment, Phase
from dsec.tools.audit.subjects import COMMAND_TIMEOUT_S, Attempt, Grade, Settings, Subject
from libdsec import InvalidArgument, Result, Sandbox, SandboxEnded
from libdsec.adapters._defaults import OPEN_NETWORK
from libdsec.adapters._group import Group
from libdsec.adapters._harbor_services import MAIN

_REWARD_JSON = "/logs/verifier/reward.json"
_REWARD_TEXT = "/logs/verifier/reward.txt"
_MAX_REPORT_BYTES = 16 << 20


def _reward_in(reports: Mapping[str, bytes]) -> float | None:
    """Return the reward that the verifier has written, if it is a number."""
    try:
        if _REWARD_JSON in reports:
            rewards = json.loads(reports[_REWARD_JSON])
            reward = float(rewards.get("reward", next(iter(rewards.values()), 0)))
        else:
            reward = float(reports.get(_REWARD_TEXT, b""))
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
    return reward if math.isfinite(reward) else None


async def _await_health(sandbox: Sandbox, environment: Environment) -> None:
    check = environment.healthcheck
    if not check:
        return
    counts_from = anyio.current_time() + check.get("start_period_sec", 0)
    failures = 0
    while failures < check.get("retries", 3):
        timeout = check.get("timeout_sec", 30)
        result = await sandbox.run_shell(check["command"], cwd=environment.workdir, timeout=timeout)
        if result.exit_code == 0:
            return
        if anyio.current_time() >= counts_from:
            failures += 1
        await anyio.sleep(check.get("interval_sec", 5))
    raise InvalidArgument("the task's health check has failed")


@contextlib.asynccontextmanager
async def _started(phase: Phase, settings: Settings, name: str) -> AsyncIterator[Group]:
    """Start a phase's services. At the end, raise any platform fault that has touched them."""
    environment = phase.environment
    group = Group(environment.services, address=settings.address)
    await group.start(environment.rules, {"job": settings.job, "labels": {"task": name}})
    try:
        main = group.sandboxes[MAIN]
        if environment.files:
            await main.upload(environment.files, environment.workdir or ".", user=0)
        await main.exec(["mkdir", "-p", "-m", "777", *LOG_DIRECTORIES.values()], user=0, check=True)
        await _await_health(main, environment)
        if phase.rules != environment.rules:
            await group.set_network_rules(phase.rules)
        yield group
    finally:
        await group.stop(check=True)


async def _run(
    sandbox: Sandbox, phase: Phase, script: str, timeout_s: float | None, stdin: bytes = b""
) -> Result:
    return await sandbox.exec(
        ["bash", "-c", script],
        cwd=phase.environment.workdir,
        user=phase.user,
        env=phase.env,
        stdin=stdin,
        timeout=timeout_s or COMMAND_TIMEOUT_S,
    )


class HarborAttempt(Attempt):
    """An attempt at a Harbor task."""

    def __init__(self, task: Definition, group: Group, settings: Settings) -> None:
        self._task = task
        self._group = group
        self._settings = settings
        self.sandbox = group.sandboxes[MAIN]

    async def run(self, script: str, stdin: bytes = b"") -> Result:
        return await _run(self.sandbox, self._task.agent, script, None, stdin)

    async def solve(self) -> Result:
        await self.sandbox.upload(self._task.directory / "solution", "/solution", user=0)
        await self.sandbox.exec(["chmod", "+x", "/solution/solve.sh"], user=0)
        script = "DEBIAN_FRONTEND=noninteractive /solution/solve.sh"
        return await _run(self.sandbox, self._task.agent, script, self._task.agent.timeout_s)

    async def grade(self, possible_reports: Sequence[str] = ()) -> Grade:
        try:
            if self._task.has_separate_verifier:
                grade = await self._verify_apart(possible_reports)
            else:
                if self._task.verifier.rules != self._task.agent.rules:
                    await self._group.set_network_rules(self._task.verifier.rules)
                grade = await self._verify(self.sandbox, possible_reports)
        except SandboxEnded as error:
            if error.fault != "agent":
                raise
            grade = Grade(0.0, str(error).encode())
        await self.sandbox.record_reward(grade.reward)
        return grade

    async def _verify(self, sandbox: Sandbox, possible_reports: Sequence[str]) -> Grade:
        verifier = self._task.verifier
        await sandbox.exec(["rm", "-f", _REWARD_JSON, _REWARD_TEXT], user=0)
        if not self._task.has_tests_in_image:
            await sandbox.upload(self._task.directory / "tests", "/tests", user=0)
        await sandbox.exec(["chmod", "+x", "/tests/test.sh"], user=0)
        result = await _run(sandbox, verifier, "/tests/test.sh 2>&1", verifier.timeout_s)
        if result.outcome == "timed_out":
            return Grade(0.0, b"The verifier has timed out.")
        reports = {}
        for path in (_REWARD_JSON, _REWARD_TEXT, *possible_reports):
            if not path.startswith("/tests/"):
                with contextlib.suppress(OSError):
                    reports[path] = await sandbox.read_file(
                        path, user=0, max_bytes=_MAX_REPORT_BYTES
                    )
        if (reward := _reward_in(reports)) is None:
            return Grade(0.0, result.stdout_bytes + b" The verifier wrote no number as its reward.")
        return Grade(reward, result.stdout_bytes, reports)

    async def _verify_apart(self, possible_reports: Sequence[str]) -> Grade:
        for hook in self._task.collect:
            await self._service(hook.get("service", MAIN)).run_shell(
                hook["command"], user=hook.get("user"), timeout=hook.get("timeout_sec", 60)
            )
        name = self._task.directory.name
        async with _started(self._task.verifier, self._settings, name) as group:
            for artifact in self._task.artifacts:
                with tempfile.TemporaryDirectory() as directory:
                    copy = Path(directory, "artifact")
                    try:
                        await self._service(artifact.service).download(
                            artifact.source, copy, user=0
                        )
                    except OSError:  # The agent has not made it.
                        continue
                    if copy.is_dir() and artifact.exclude:
                        ignore = shutil.ignore_patterns(*artifact.exclude)
                        copy = shutil.copytree(copy, Path(directory, "kept"), True, ignore)
                    await group.sandboxes[MAIN].upload(copy, artifact.source, user=0)
            return await self._verify(group.sandboxes[MAIN], possible_reports)

    def _service(self, name: str) -> Sandbox:
        if name not in self._group.sandboxes:
            raise InvalidArgument(f"the task has no service {name!r}")
        return self._group.sandboxes[name]


class HarborTask(Subject):
    """A Harbor task under audit."""

    remedies = HARBOR_REMEDIES

    def __init__(self, directory: Path, settings: Settings) -> None:
        self._directory = directory.resolve()
        self._settings = settings
        self.name = self._directory.name

    async def prepare(self) -> None:
        public_rules = self._settings.rules or OPEN_NETWORK
        self._task = Definition(self._directory, public_rules)
        self.solution = self._text_of("solution/solve.sh")
        has_script = (self._directory / "tests/test.sh").is_file()
        is_only_in_image = self._task.has_tests_in_image and not has_script
        self.grading = "" if is_only_in_image else self._text_of("tests/test.sh")
        for phase in (self._task.agent, self._task.verifier):
            group = Group(phase.environment.services, address=self._settings.address)
            await group.build(public_rules)

    def _text_of(self, name: str) -> str:
        if not (self._directory / name).is_file():
            raise InvalidArgument(f"the task has no {name}")
        return (self._directory / name).read_text("utf-8-sig", errors="replace")

    @contextlib.asynccontextmanager
    async def attempt(self) -> AsyncIterator[Attempt]:
        async with _started(self._task.agent, self._settings, self.name) as group:
            yield HarborAttempt(self._task, group, self._settings)
