"""The values that say how a job's sandboxes have fared. `docs/jobs.md` explains their words."""

from dataclasses import dataclass, field
from typing import Literal

from libdsec.results import Fault

SandboxOutcome = Literal["passed", "failed", "platform_fault", "ungraded", "running"]
OUTCOMES: tuple[SandboxOutcome, ...] = ("passed", "failed", "platform_fault", "ungraded", "running")
EVERYTHING = "all"
"""The category that has all of a job's sandboxes."""


@dataclass(frozen=True, kw_only=True)
class SandboxSummary:
    """How one sandbox has fared. A grader has none, since what it finds goes to its agent's."""

    id: str
    project: str
    job: str | None
    labels: dict[str, str]
    backend: str
    image: str
    created_at: float
    ended_at: float | None = None
    reason: str | None = None
    fault: Fault | None = None
    """Why it has ended, and whose fault that was."""
    outcome: SandboxOutcome = "running"
    cause: str | None = None
    """The likeliest reason why it has failed, such as "memory" or "wrong_answer"."""
    is_suspect: bool = False
    """Whether it has passed, and also had an event that points to cheating."""
    reward: float | None = None
    verdict_exit_code: int | None = None
    verdict_outcome: str | None = None
    """These are of its last verdict."""
    error: str | None = None
    """The last line that a failed verdict has printed."""
    platform_fault: str | None = None
    """The first fault of the platform that has touched it."""
    grader_fault: str | None = None
    """The fault of the platform that has kept its last grader from a verdict."""
    events: list[str] = field(default_factory=list)
    """The kinds of its events and its graders'. A limit has its subject, as in "limit:memory"."""
    waited_s: float = 0
    """How long it has waited for the platform: to be made, and for a CPU or memory."""
    memory_limit_mb: int = 0
    memory_peak_bytes: int | None = None
    """This is known for a container that has a job, once it has ended."""
    rollout: str | None = None
    has_kept_disk: bool = False

    @property
    def order(self) -> tuple[bool, float, str]:
        """Its place in a listing, which has the suspects first, and then the newest."""
        return not self.is_suspect, -self.created_at, self.id


@dataclass(frozen=True)
class JobCategory:
    """Those of a job's sandboxes that have something in common."""

    count: int
    ids: list[str]


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    """The main figures of a job. Graders are not counted."""

    job: str
    sandboxes: int
    outcomes: dict[str, int]
    suspects: int
    mean_reward: float | None
    function_calls: dict[str, int]
    """How many have had each outcome."""
    last_at: float
    """When it last made a sandbox or a function call."""
    missing_nodes: list[str]
    """The nodes that are down, so that the figures lack whatever they had of the job."""


@dataclass(frozen=True, kw_only=True)
class JobReport(JobInfo):
    """A job's figures, with the sandboxes behind each count."""

    waited_s: float
    failed: list[str]
    categories: dict[str, JobCategory]
    """The categories by their names, such as "cause:memory", with the largest first."""
