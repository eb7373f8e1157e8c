"""Brings the platform's faults into a Harbor trial's result, and keeps the agent's out of them.

Harbor decides by the name of an error's class whether to grade a trial, and to try it again.
"""

import contextlib
import errno
import weakref
from collections.abc import Iterator
from uuid import UUID

from harbor.trial.trial import Trial

from libdsec.adapters._faults import LEAST_OUTAGE_S
from libdsec.errors import DSecError, SandboxEnded

_TIMEOUTS = ("AgentTimeoutError", "VerifierTimeoutError")


class RuntimeRequestError(DSecError):
    """The platform's fault: not graded, and tried again."""

    retryable = True


class NonZeroAgentExitCodeError(DSecError):
    """The agent has ended its sandbox: not tried again."""


class Faults:
    """What the platform has done to one trial, in its agent's environment and its verifiers'."""

    def __init__(self) -> None:
        self.first: str | None = None
        """The first fault. Agents catch errors and go on, so it is kept to be raised again."""
        self.node_away_s = 0.0
        """How long calls have waited for a node that was away."""

    def note(self, error: DSecError) -> None:
        if error.retryable and self.first is None:
            self.first = f"{type(error).__name__}: {error}"

    @contextlib.contextmanager
    def renamed(self) -> Iterator[None]:
        try:
            yield
        except DSecError as error:
            self.note(error)
            if error.retryable:
                raise RuntimeRequestError(self.first) from error
            if isinstance(error, SandboxEnded) and error.fault == "agent":
                raise NonZeroAgentExitCodeError(str(error)) from error
            raise

    @contextlib.contextmanager
    def only_the_platforms(self) -> Iterator[None]:
        """Any error in a copy earns a retry. The next command, or the missing reward, does not."""
        try:
            with contextlib.suppress(NonZeroAgentExitCodeError), self.renamed():
                yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or error.filename is None:
                raise


_faults_by_trial = weakref.WeakKeyDictionary[UUID, Faults]()


def faults_of(trial_id: UUID | None) -> Faults:
    """Return the record that a trial's environments share, or a new one outside any trial."""
    return Faults() if trial_id is None else _faults_by_trial.setdefault(trial_id, Faults())


def _void_after_a_fault(trial: Trial) -> None:
    """Make a fault of the platform the trial's only error, and take its reward away."""
    if (faults := _faults_by_trial.get(trial.id)) is None:
        return
    result, cause = trial.result, faults.first
    recorded = [each.exception_type for each in result.recorded_exceptions()]
    if cause is None and faults.node_away_s >= LEAST_OUTAGE_S and {*recorded} & {*_TIMEOUTS}:
        cause = "the trial ran out of time after it had waited for a node that was away"
    if cause is None or "CancelledError" in recorded:
        return
    result.verifier_result = None
    for step in result.step_results or ():
        step.exception_info = None  # Harbor retries only if every error allows it
    if recorded[:1] != [RuntimeRequestError.__name__]:
        cause += f" (in place of {', '.join(recorded)})" if recorded else ""
    elif result.exception_info:
        return
    result.exception_info = None
    try:
        raise RuntimeRequestError(cause)
    except RuntimeRequestError as error:  # Harbor takes the traceback from the handler
        trial._record_exception(error)


_stop_agent_environment = Trial._stop_agent_environment


async def _stop_agent_environment_and_check(trial: Trial) -> None:
    await _stop_agent_environment(trial)
    _void_after_a_fault(trial)


# Raising is not enough. Harbor keeps only a trial's first error, so after the agent's timeout it
# drops a fault and counts the reward; and it ignores what a verifier's environment raises when it
# is stopped. It gives an environment no way to its trial, so this wraps the last method that every
# trial calls before its result is written. Trials in other environments are not affected.
Trial._stop_agent_environment = _stop_agent_environment_and_check
