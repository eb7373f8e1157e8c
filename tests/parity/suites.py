"""Describes a suite: a set of modules, each of which gives a verdict for each of its tests."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"


class Verdict(NamedTuple):
    """How one test ended, and what it said if it did not pass."""

    status: str
    detail: str = ""


class Output(NamedTuple):
    """What a script left behind. `exit_code` is None if it was cut short."""

    exit_code: int | None
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Suite:
    """Another project's tests. Both sides run a module by the same script."""

    name: str
    list_script: str
    """It prints the names of the modules."""
    script: Callable[[str], str]
    """Gives the shell text that runs one module."""
    parse: Callable[[str, Output], dict[str, Verdict] | None]
    """Gives a module's verdicts by the tests' names, or None if it did not reach its end."""
    timeout: float
    """For one module, in seconds."""
    short: tuple[str, ...]
    """The modules that CI runs."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The modules that are never run, each with the reason."""
