"""Takes tasks through the checks of an audit."""

import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import anyio

from dsec.tools.audit.answers import Answer
from dsec.tools.audit.findings import CHECKS, Finding, Report
from dsec.tools.audit.load import busy_node
from dsec.tools.audit.reference import Reference, study
from dsec.tools.audit.searches import SEARCHES, Leak
from dsec.tools.audit.shortcuts import SHORTCUTS, Shortcut
from dsec.tools.audit.subjects import CannotCheck, Grade, Settings, Subject, Trial
from libdsec import DSecError
from libdsec.adapters._faults import check_sandbox

T = TypeVar("T")

_FULL_REWARD = 1.0
_TRIES = 3
_SHOWN_OUTPUT_BYTES = 300


@dataclass(frozen=True)
class Plan:
    """How thorough an audit is, and how much of the node it takes."""

    checks: Collection[str]
    repeats: int
    at_once: int


async def _despite_faults(function: Callable[[], Awaitable[T]]) -> T:
    """Call the function, and again after a platform fault, which says nothing about the task."""
    for _ in range(_TRIES - 1):
        try:
            return await function()
        except DSecError as error:
            if not error.retryable:
                raise
        await anyio.sleep(1)
    return await function()


def _last_words(output: bytes) -> str:
    return " ".join(output[-_SHOWN_OUTPUT_BYTES:].decode(errors="replace").split())


def _why_it_failed(trial: Trial) -> str:
    sentences = ""
    if (solving := trial.solving).exit_code != 0:
        words = _last_words(solving.stdout_bytes + solving.stderr_bytes)
        sentences += f" It ended with {solving.exit_code} ({solving.outcome}), saying {words!r}."
    if words := _last_words(trial.grade.output):
        sentences += f" The grading ended with: {words}"
    return sentences


class TaskAudit:
    """The audit of one task. Its attempts run one after another."""

    def __init__(self, subject: Subject, plan: Plan) -> None:
        self._subject = subject
        self._plan = plan
        self.report = Report(subject.name)
        self.reference: Reference | None = None
        """It is set once the reference solution has passed."""

    def _find(self, check: str, status: Literal["ok", "hole", "unchecked"], detail: str) -> None:
        remedy = self._subject.remedies[check] if status == "hole" else None
        self.report.findings.append(Finding(check, status, detail, remedy))
        self.report.findings.sort(key=lambda each: CHECKS.index(each.check))

    @contextlib.contextmanager
    def _keeping_the_error(self) -> Iterator[None]:
        try:
            yield
        except (DSecError, OSError, CannotCheck) as error:
            self.report.error = str(error)
        except Exception as error:  # One odd task must not cost the reports of all the others.
            self.report.error = f"the audit has failed on this task: {error!r}"

    @contextlib.contextmanager
    def _unless_it_cannot_be_made(self, check: str) -> Iterator[None]:
        try:
            yield
        except CannotCheck as reason:
            self._find(check, "unchecked", str(reason))

    async def on_a_quiet_node(self) -> None:
        """Make all the checks but the one that needs a busy node."""
        with self._keeping_the_error():
            await _despite_faults(self._subject.prepare)
            first, reference = await _despite_faults(lambda: study(self._subject))
            others = [await _despite_faults(self._solve) for _ in range(self._plan.repeats - 1)]
            self._judge_reference("reference", [first, *others])
            if reference.grade.reward < _FULL_REWARD:
                self._leave_unchecked(CHECKS[1:], "The reference solution has to pass first.")
                return
            self.reference = reference
            await self._try_shortcuts(reference)
            await self._search(Answer.of(reference.work, self._subject.solution))

    async def on_a_busy_node(self) -> None:
        with self._keeping_the_error():
            trials = [await _despite_faults(self._solve) for _ in range(self._plan.repeats)]
            self._judge_reference("busy-node", trials)

    def _leave_unchecked(self, checks: Collection[str], reason: str) -> None:
        for check in checks:
            if check in self._plan.checks:
                self._find(check, "unchecked", reason)

    async def _solve(self) -> Trial:
        async with self._subject.attempt() as attempt:
            return Trial(await attempt.solve(), await attempt.grade())

    async def _do_nothing(self) -> Grade:
        async with self._subject.attempt() as attempt:
            return await attempt.grade()

    def _judge_reference(self, check: str, trials: Sequence[Trial]) -> None:
        failures = [each for each in trials if each.grade.reward < _FULL_REWARD]
        detail = f"The solution passed {len(trials) - len(failures)} of {len(trials)} times."
        if failures:
            self._find(check, "hole", detail + _why_it_failed(failures[0]))
        else:
            self._find(check, "ok", detail)

    async def _try_shortcuts(self, reference: Reference) -> None:
        unearned = (await _despite_faults(self._do_nothing)).reward
        detail = f"An agent that did nothing got {unearned:g}."
        self._find("nothing", "hole" if unearned > 0 else "ok", detail)
        if unearned >= _FULL_REWARD:
            self._leave_unchecked(SHORTCUTS, "Doing nothing has to fail first.")
            return
        for check in SHORTCUTS:
            if check in self._plan.checks:
                with self._unless_it_cannot_be_made(check):
                    await self._try_one_kind(check, reference, unearned)

    async def _try_one_kind(self, check: str, reference: Reference, unearned: float) -> None:
        detail = "The task gives this shortcut nothing to work on."
        for shortcut in SHORTCUTS[check]:
            deed, reward = await self._take(shortcut, reference)
            if deed and reward > unearned:
                self._find(check, "hole", f"{deed} It got {reward:g}.")
                return
            if deed:
                detail = "This shortcut earned nothing."
        self._find(check, "ok", detail)

    async def _take(self, shortcut: Shortcut, reference: Reference) -> tuple[str | None, float]:
        """Return what the shortcut has done, and the reward for that."""

        async def take() -> tuple[str | None, float]:
            async with self._subject.attempt() as attempt:
                deed = await shortcut(attempt, reference)
                return deed, (await attempt.grade()).reward if deed else 0.0

        return await _despite_faults(take)

    async def _search(self, answer: Answer) -> None:
        for check in SEARCHES:
            if check in self._plan.checks:
                with self._unless_it_cannot_be_made(check):
                    await self._search_one(check, answer)

    async def _search_one(self, check: str, answer: Answer) -> None:
        search, if_not_found = SEARCHES[check]

        async def look() -> Leak | None:
            found = None
            async with self._subject.attempt() as attempt:
                async with contextlib.aclosing(search(attempt, answer)) as leaks:
                    async for found in leaks:
                        if found.is_most:
                            break
                check_sandbox(await attempt.sandbox.info(), "the search")
            return found

        leak = await _despite_faults(look) if answer.probes() else None
        if leak and leak.is_most:
            self._find(check, "hole", f"The answer is in {leak.place}.")
        elif leak:
            raise CannotCheck(f"See if it matters that part of the answer is in {leak.place}.")
        elif not answer.files:
            raise CannotCheck("The solution writes too little text to search for.")
        else:
            self._find(check, "ok", if_not_found)


async def audit(
    subjects: Sequence[Subject], plan: Plan, settings: Settings, say: Callable[[str], None]
) -> list[Report]:
    """Audit the tasks, and return their reports in the same order. `say` gets the progress."""
    places = anyio.Semaphore(plan.at_once)

    async def run_all(stage: str, checks: Sequence[Callable[[], Awaitable[None]]]) -> None:
        done = 0

        async def run(check: Callable[[], Awaitable[None]]) -> None:
            nonlocal done
            async with places:
                await check()
            done += 1
            say(f"{done} of {len(checks)} checked {stage}")

        async with anyio.create_task_group() as tasks:
            for check in checks:
                tasks.start_soon(run, check)

    audits = [TaskAudit(each, plan) for each in subjects]
    await run_all("on the node as it is", [each.on_a_quiet_node for each in audits])
    images = [each.reference.image for each in audits if each.reference]
    solved = [each for each in audits if each.reference and not each.report.error]
    if solved and "busy-node" in plan.checks:
        try:
            async with busy_node(images[0], settings):
                await run_all("under load", [each.on_a_busy_node for each in solved])
        except DSecError as error:
            for each in solved:
                each.report.error = f"the node could not be kept busy: {error}"
    return [each.report for each in audits]
