"""Rewards and an environment for TRL's trainers. Tested with trl 1.20.0.

`CodeReward` scores a completion's code with function calls. `SandboxEnvironment` gives each rollout
a sandbox and a shell, and `sandbox_rewards` grades what the model has done there.
"""

import asyncio
import contextlib
import inspect
import time
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from libdsec import checks, sync
from libdsec._inputs import plain
from libdsec.adapters._code_reward import CodeReward
from libdsec.adapters._episode import Episode
from libdsec.adapters._faults import log
from libdsec.errors import DSecError, InvalidArgument
from libdsec.tasks import Task

__all__ = ["CodeReward", "SandboxEnvironment", "sandbox_rewards"]

RewardFunction = Callable[..., Awaitable[list[float | None]]]


def _stop_if_running(episode: Episode, address: str | None) -> None:
    """Stop the sandbox of a rollout that was never graded, as when the trainer is interrupted."""
    if id := episode.sandbox_id:
        with contextlib.suppress(DSecError), sync.DSecClient(address) as client:
            client.attach(id).stop()


class SandboxEnvironment:
    """A TRL trainer's `environment_factory`. Each rollout gets a sandbox, and the tool `bash`.

    The dataset's column `task` has each row's `Task`. Use it with `sandbox_rewards`. TRL offers
    every public method to the model as a tool, so a subclass can add tools that call `bash`.
    """

    def __init__(
        self,
        *,
        column: str = "task",
        run_args: Mapping[str, Any] | None = None,
        timeout: float = 120,
        max_output_bytes: int = 8192,
        address: str | None = None,
        max_wait_s: float = 600,
    ) -> None:
        """Set up an environment. `timeout` and `max_output_bytes` hold for each command.

        A rollout waits up to `max_wait_s` for its sandbox. If faults leave every rollout unscored
        for that long, grading raises the last of them.
        """
        self._max_wait_s = checks.seconds("max_wait_s", plain(max_wait_s))
        self._fault: DSecError | None = None
        self._outage_began: float | None = None
        self._column = column
        self._settings = ({"labels": {"framework": "trl"}}, run_args or {})
        self._timeout = checks.seconds("timeout", plain(timeout))
        self._max_output_bytes = checks.integer("max_output_bytes", max_output_bytes, 1, 1 << 24)
        self._address = address
        self._episode: Episode | None = None
        self._grading: asyncio.Task[float | None] | None = None
        self._clean_up: Callable[[], object] = lambda: None

    def reset(self, /, **row: Any) -> None:
        """Begin a rollout. TRL resets one environment after another, so nothing is started yet."""
        self._clean_up()
        if self._column not in row:
            raise InvalidArgument(f"the dataset has no column {self._column!r}")
        self._episode = Episode(
            Task.parse(row[self._column]),
            self._address,
            *self._settings,
            create_timeout_s=self._max_wait_s,
        )
        self._grading = None
        self._clean_up = weakref.finalize(self, _stop_if_running, self._episode, self._address)

    async def bash(self, command: str) -> str:
        """Run a shell command. Files last from one command to the next, and variables do not.

        Args:
            command: The command to run.

        Returns:
            What it has printed, and its exit code.
        """
        return await self._current().run_shell(command, self._timeout, self._max_output_bytes)

    def _current(self) -> Episode:
        if self._episode is None:
            raise InvalidArgument("the environment has no task until it is reset")
        return self._episode

    async def _grade(self) -> float | None:
        async with self._current() as episode:
            try:
                return await episode.grade()
            except DSecError as error:
                if not error.retryable:
                    raise
                log.warning("A rollout is left unscored, since DSec has failed it: %s", error)
                self._fault = error
                return None

    def _note_step(self, has_a_reward: bool) -> None:
        """Raise this rollout's fault if no step has had any reward for `max_wait_s`."""
        if has_a_reward:
            self._outage_began = None
        elif self._outage_began is None:
            self._outage_began = time.monotonic()
        elif self._fault and time.monotonic() - self._outage_began > self._max_wait_s:
            raise self._fault

    def _reward(self) -> Awaitable[float | None]:
        """Return the rollout's reward, or None if it is void. It is graded only once."""
        if self._grading is None:
            self._grading = asyncio.ensure_future(self._grade())
        return self._grading


async def sandbox_reward(environments: Sequence[object] = (), **unused: Any) -> list[float | None]:
    """Grade all the rollouts at once. One in another kind of environment gets None."""
    if not environments:
        raise InvalidArgument("sandbox_rewards needs SandboxEnvironment as environment_factory")
    own = [each for each in environments if isinstance(each, SandboxEnvironment)]
    if own:  # So an error leaves no other rollout's sandbox behind.
        await asyncio.wait([asyncio.ensure_future(each._reward()) for each in own])
    rewards = [
        await each._reward() if isinstance(each, SandboxEnvironment) else None
        for each in environments
    ]
    for each in own:
        each._note_step(has_a_reward=any(reward is not None for reward in rewards))
    return rewards


def _unless_void(function: Callable[..., Any]) -> RewardFunction:
    """Return a reward function that gives None for a void rollout, and otherwise the same."""

    async def reward(**arguments: Any) -> list[float | None]:
        graded = await sandbox_reward(**arguments)
        values = await asyncio.to_thread(function, **arguments)
        if inspect.isawaitable(values):
            values = await values
        rows = zip(arguments["environments"], graded, values, strict=True)
        return [
            None if isinstance(environment, SandboxEnvironment) and own is None else value
            for environment, own, value in rows
        ]

    reward.__name__ = getattr(function, "__name__", type(function).__name__)  # TRL logs this.
    return reward


def sandbox_rewards(*others: Callable[..., Any]) -> list[RewardFunction]:
    """Return all the `reward_funcs` of a trainer: the task's reward, and then `others`.

    TRL leaves a rollout unscored only if every function gives None for it. So after a platform
    fault, these all do. Otherwise the rest would add up to the score of a rollout that has failed.
    """
    for each in others:
        if not callable(each) or hasattr(each, "forward"):
            raise InvalidArgument("sandbox_rewards takes functions; wrap a reward model in one")
    return [sandbox_reward, *map(_unless_void, others)]
