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
from dsec.tools.audit.searches import SEARCHES, CannotSearch
from dsec.tools.audit.shortcuts import SHORTCUTS, Shortcut
from dsec.tools.audit.subjects import Grade, Settings, Subject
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


def _last_words(grade: Grade) -> str:
    words = " ".join(grade.output[-_SHOWN_OUTPUT_BYTES:].decode(errors="replace").split())
    return f" The grading ended with: {words}" if words else ""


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
        except (DSecError, OSError) as error:
            self.report.error = str(error)

    async def on_a_quiet_node(self) -> None:
        """Make all the checks but the one that needs a busy node."""
        with self._keeping_the_error():
            await _despite_faults(self._subject.prepare)
            reference = await _despite_faults(lambda: study(self._subject))
            grades = [reference.grade]
            grades += [await _despite_faults(self._solve) for _ in range(self._plan.repeats - 1)]
            self._judge_reference("reference", grades)
            if reference.grade.reward < _FULL_REWARD:
                self._leave_unchecked(CHECKS[1:], "The reference solution has to pass first.")
                return
            self.reference = reference
            await self._try_shortcuts(reference)
            await self._search(Answer.of(reference.work, self._subject.solution))

    async def on_a_busy_node(self) -> None:
        with self._keeping_the_error():
            grades = [await _despite_faults(self._solve) for _ in range(self._plan.repeats)]
            self._judge_reference("busy-node", grades)

    def _leave_unchecked(self, checks: Collection[str], reason: str) -> None:
        for check in checks:
            if check in self._plan.checks:
                self._find(check, "unchecked", reason)

    async def _solve(self) -> Grade:
        async with self._subject.attempt() as attempt:
            await attempt.solve()
            return await attempt.grade()

    async def _do_nothing(self) -> Grade:
        async with self._subject.attempt() as attempt:
            return await attempt.grade()

    def _judge_reference(self, check: str, grades: Sequence[Grade]) -> None:
        failures = [each for each in grades if each.reward < _FULL_REWARD]
        detail = f"The solution passed {len(grades) - len(failures)} of {len(grades)} times."
        if failures:
            self._find(check, "hole", detail + _last_words(failures[0]))
        else:
            self._find(check, "ok", detail)

    async def _try_shortcuts(self, reference: Reference) -> None:
        unearned = (await _despite_faults(self._do_nothing)).reward
        detail = f"An agent that did nothing got {unearned:g}."
        self._find("nothing", "hole" if unearned > 0 else "ok", detail)
        if unearned >= _FULL_REWARD:
            self._leave_unchecked(SHORTCUTS, "Doing nothing has to fail first.")
            return
        for check, shortcuts in SHORTCUTS.items():
            if check not in self._plan.checks:
                continue
            detail = "The task gives this shortcut nothing to work on."
            for shortcut in shortcuts:
                deed, reward = await self._take(shortcut, reference)
                if deed and reward > unearned:
                    self._find(check, "hole", f"{deed} It got {reward:g}.")
                    break
                if deed:
                    detail = "This shortcut earned nothing."
            else:
                self._find(check, "ok", detail)

    async def _take(self, shortcut: Shortcut, reference: Reference) -> tuple[str | None, float]:
        """Return what the shortcut has done, and the reward for that."""

        async def take() -> tuple[str | None, float]:
            async with self._subject.attempt() as attempt:
                deed = await shortcut(attempt, reference)
                return deed, (await attempt.grade()).reward if deed else 0.0

        return await _despite_faults(take)

    async def _search(self, answer: Answer) -> None:
        if not answer.probes():
            self._leave_unchecked(SEARCHES, "The solution has too little text to search for.")
            return
        for check in SEARCHES:
            if check in self._plan.checks:
                await self._search_one(check, answer)

    async def _search_one(self, check: str, answer: Answer) -> None:
        search, if_not_found = SEARCHES[check]

        async def look() -> str | None:
            async with self._subject.attempt() as attempt:
                found = await search(attempt, answer)
                check_sandbox(await attempt.sandbox.info(), "the search")
                return found

        try:
            found = await _despite_faults(look)
        except CannotSearch as reason:
            self._find(check, "unchecked", str(reason))
        else:
            self._find(check, "hole" if found else "ok", found or if_not_found)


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
