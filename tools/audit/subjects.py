"""What an audit needs of a task, whichever format the task has."""

import abc
import contextlib
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from libdsec import Result, Sandbox
from libdsec.args import NetworkRules

COMMAND_TIMEOUT_S = 900
"""The limit for each of the audit's own commands, and for a solution that has none of its own."""
_MAX_MENTIONED_PATHS = 64
_PATH = re.compile(
    r"""(?<![\w.:/$}-]) (?:
        [\w./-]*\w\.[A-Za-z]\w*                      # a name with an ending
      | \./[\w./-]+                                  # a path in the workdir
      | (?:(?<=>)|(?<=>[ ])) (?!/dev/) [A-Za-z/][\w./-]*  # where an output goes
    ) (?![\w./*-])""",
    re.VERBOSE,
)


class CannotCheck(Exception):
    """A check cannot be made on this task. The message says why."""


@dataclass(frozen=True)
class Settings:
    """What all the sandboxes of one audit have in common."""

    address: str
    job: str
    rules: NetworkRules
    """If there are any, they replace a task's own, and what Harbor's `public` stands for."""


@dataclass(frozen=True)
class Grade:
    """What one grading gave."""

    reward: float
    output: bytes = b""
    reports: Mapping[str, bytes] = field(default_factory=dict)
    """The files in which the grading has written its result, by path."""


@dataclass(frozen=True)
class Trial:
    """One run of the reference solution, and its grade."""

    solving: Result
    grade: Grade


class Attempt(abc.ABC):
    """A new sandbox of a task, in which the audit acts as the agent, and which is graded once."""

    sandbox: Sandbox

    @abc.abstractmethod
    async def run(self, script: str, stdin: bytes = b"") -> Result:
        """Run shell text as the agent would."""

    @abc.abstractmethod
    async def solve(self) -> Result:
        """Run the reference solution."""

    @abc.abstractmethod
    async def grade(self, possible_reports: Sequence[str] = ()) -> Grade:
        """Grade the work. Those of `possible_reports` that the grading writes count as reports."""

    async def lines(self, script: str, stdin: bytes = b"") -> list[str]:
        """Return the lines that shell text prints."""
        result = await self.run(script, stdin)
        if result.outcome != "exited" or result.truncated:
            raise CannotCheck("The image has too much to look through.")
        return [x for x in result.stdout_bytes.decode(errors="surrogateescape").split("\n") if x]

    async def existing(self, paths: Sequence[str]) -> list[str]:
        """Return those of the paths that are files."""
        return await self.lines(
            f'for path in {shlex.join(paths)}; do [ -f "$path" ] && printf "%s\\n" "$path"; done'
        )


class Subject(abc.ABC):
    """A task under audit."""

    name: str
    solution: str
    """The text of the reference solution."""
    grading: str
    """The shell text that grades."""
    paths: Sequence[str] = ()
    """Where the agent's work is taken from, if the task says so."""
    remedies: Mapping[str, str]
    """How to close each kind of hole, in the terms of the task's format."""

    @abc.abstractmethod
    async def prepare(self) -> None:
        """Read the task and build its images, or raise the cause for which it cannot be audited."""

    @abc.abstractmethod
    def attempt(self) -> contextlib.AbstractAsyncContextManager[Attempt]:
        """Return a context that starts the task's sandboxes, and stops them."""

    def mentioned_paths(self) -> list[str]:
        """Return the words of the grading that look like files' names."""
        return [*dict.fromkeys(_PATH.findall(self.grading))][:_MAX_MENTIONED_PATHS]
