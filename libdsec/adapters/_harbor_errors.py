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
from libdsec.adapters._harbor_rewards import record_reward
from libdsec.errors import DSecError, SandboxEnded

_TIMEOUTS = ("AgentTimeoutError", "VerifierTimeoutError")


class RuntimeRequestError(DSecError):
    """A fault of the platform. Under this name, Harbor retries the trial and does not grade it."""

    retryable = True


class NonZeroAgentExitCodeError(DSecError):
    """The agent has ended its own sandbox. Under this name, Harbor does not retry the trial."""


class Faults:
    """What the platform has done to one trial, in its agent's environment and its verifiers'."""

    def __init__(self) -> None:
        self.first: str | None = None
        """The first fault. Agents catch errors and go on, so it is kept to be raised again."""
        self.node_away_s = 0.0
        """How long calls have waited for a node that was away."""

    def note(self, error: DSecError) -> None:
        """Keep an error if it is the trial's first fault of the platform."""
        if error.retryable and self.first is None:
            self.first = f"{type(error).__name__}: {error}"

    @contextlib.contextmanager
    def renamed(self) -> Iterator[None]:
        """Raise the block's DSec errors under the names by which Harbor sorts them."""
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
    def hiding_the_agents_errors(self) -> Iterator[None]:
        """Do as `renamed` does, but swallow a full disk and a sandbox that the agent has ended.

        This is for uploads, since Harbor retries a trial after any error in one. The agent's
        failure still shows in the next command or in the missing reward, and neither earns a retry.
        """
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
    result = trial.result
    cause = faults.first
    recorded = [each.exception_type for each in result.recorded_exceptions()]
    has_timed_out = any(name in _TIMEOUTS for name in recorded)
    if cause is None and faults.node_away_s >= LEAST_OUTAGE_S and has_timed_out:
        cause = "the trial ran out of time after it had waited for a node that was away"
    if cause is None or "CancelledError" in recorded:
        return
    result.verifier_result = None
    for step in result.step_results or ():
        step.exception_info = None  # Harbor retries only if every error allows it
    if recorded[:1] != [RuntimeRequestError.__name__]:
        if recorded:
            cause += f" (in place of {', '.join(recorded)})"
    elif result.exception_info:
        return
    result.exception_info = None
    try:
        raise RuntimeRequestError(cause)
    except RuntimeRequestError as error:  # Harbor takes the traceback from the handler
        trial._record_exception(error)


_stop_agent_environment = Trial._stop_agent_environment


async def _stop_agent_environment_and_check(trial: Trial) -> None:
    if (faults := _faults_by_trial.get(trial.id)) and faults.first is None:
        await record_reward(trial)
    await _stop_agent_environment(trial)
    _void_after_a_fault(trial)


# Raising is not enough. Harbor keeps only a trial's first error, so after the agent's timeout it
# drops a fault and counts the reward; and it ignores what a verifier's environment raises when it
# is stopped. It gives an environment no way to its trial, so this wraps the last method that every
# trial calls before its result is written. Trials in other environments are not affected.
Trial._stop_agent_environment = _stop_agent_environment_and_check
