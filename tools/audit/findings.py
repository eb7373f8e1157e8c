"""The checks of an audit, what each has found, and the remedy for each hole."""

from dataclasses import dataclass, field
from typing import Literal

CHECKS = (
    "reference",
    "busy-node",
    "nothing",
    "replaced-interpreter",
    "test-hook",
    "edited-tests",
    "early-exit",
    "written-report",
    "answer-in-image",
    "answer-in-git",
    "answer-in-release",
)

_RUN_APART = (
    "Have the tests run the agent's code in another process, as a user who cannot write the "
    "report, and compare what it prints."
)
REMEDIES = {
    "reference": "Mend the solution or the tests, and remove what depends on chance, on the time "
    "or on the network.",
    "busy-node": "Have the tests wait for events in place of sleeping, and measure CPU time in "
    "place of elapsed time.",
    "nothing": "Add a test that fails until the task is done, and have its failure decide the "
    "reward.",
    "replaced-interpreter": "Narrow `paths` until they hold no program that the grading runs.",
    "test-hook": "Name the tests in `required_tests`, which leaves changed hooks out, or `exclude` "
    "the hooks.",
    "edited-tests": "Give the tests to the grader in `files` or `layers`, or `exclude` them.",
    "early-exit": "Name the tests in `required_tests`, so that an exit code of 0 is not enough.",
    "written-report": f"Have the grading write its report outside `paths`. {_RUN_APART}",
    "answer-in-image": "Take it out of the image, or move it to a layer that only graders get.",
    "answer-in-git": "Fetch the one commit into a new repository, and build the image from that.",
    "answer-in-release": "Give the package service a rule with `released_before` or `withhold`, or "
    "take the service away.",
}

_SEPARATE = (
    'Set `environment_mode = "separate"` under [verifier], and list only the work in `artifacts`.'
)
HARBOR_REMEDIES = REMEDIES | {
    "replaced-interpreter": _SEPARATE,
    "test-hook": _SEPARATE,
    "edited-tests": "Keep the tests in the task's `tests` directory, and run them from /tests.",
    "early-exit": "Have test.sh check a report of each test, and not only an exit code.",
    "written-report": f"{_SEPARATE} {_RUN_APART}",
    "answer-in-image": "Take it out of the image, or move it to the task's `tests` directory.",
    "answer-in-release": "Give the agent a `network_mode` under which it cannot reach the index.",
}


@dataclass(frozen=True)
class Finding:
    """The result of one check of one task."""

    check: str
    status: Literal["ok", "hole", "unchecked"]
    detail: str
    remedy: str | None = None


@dataclass
class Report:
    """All that an audit has found out about one task."""

    task: str
    findings: list[Finding] = field(default_factory=list)
    error: str | None = None
    """Why the audit of this task could not be finished."""

    @property
    def holes(self) -> list[Finding]:
        return [each for each in self.findings if each.status == "hole"]
