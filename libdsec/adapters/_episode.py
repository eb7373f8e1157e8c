"""One attempt at a `Task`, from a new sandbox to a reward that no platform fault has touched."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Self

import anyio

from libdsec.adapters._defaults import run_args
from libdsec.adapters._faults import check_sandbox, log
from libdsec.client import DSecClient
from libdsec.errors import DSecError, InvalidArgument, SandboxEnded
from libdsec.results import Result, Verdict
from libdsec.sandbox import Sandbox
from libdsec.tasks import Task

_ENDINGS = {
    "timed_out": "The command ran out of time, and was killed.",
    "out_of_memory": "The command ran out of memory, and was killed.",
}


def describe(result: Result) -> str:
    """Return what a model is shown of a command's result."""
    ending = _ENDINGS.get(result.outcome, f"The exit code was {result.exit_code}.")
    return "\n".join(filter(None, (result.stdout.removesuffix("\n"), ending)))


class Episode:
    """Holds the agent's sandbox for one rollout. Leaving `async with episode:` stops it.

    Trainers show a tool's exception to the model and go on. So the first error that is not the
    agent's doing is kept, and every later call raises it, `grade` included.
    """

    def __init__(
        self,
        task: Task,
        address: str | None,
        *settings: Mapping[str, Any],
        create_timeout_s: float | None = None,
    ) -> None:
        """Prepare an episode. `settings` are run arguments, which override the task's own."""
        self._create_timeout_s = create_timeout_s
        self._task = task
        self._args = run_args(task.backend, task.image, task.run_args, *settings)
        self._client = DSecClient(address)
        self._sandbox: Sandbox | None = None
        self._error: Exception | None = None
        self._lock = anyio.Lock()  # A turn's commands run in the order in which it gives them.
        self.verdict: Verdict | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def sandbox_id(self) -> str | None:
        return self._sandbox.id if self._sandbox else None

    @contextlib.contextmanager
    def _keeping_the_error(self) -> Iterator[None]:
        if self._error:
            raise self._error
        try:
            yield
        except (DSecError, OSError) as error:
            self._error = error
            raise

    async def start(self) -> Sandbox:
        """Return the agent's sandbox. The first call creates it."""
        with self._keeping_the_error():
            if self._sandbox is None:
                await self._client.open()
                [created] = await self._client.create_many([self._args], self._create_timeout_s)
                if isinstance(created, DSecError):
                    raise created
                self._sandbox = created
                for path, content in self._task.files.items():
                    await created.write_file(path, content)
            return self._sandbox

    async def run_shell(self, command: str, timeout: float, max_output_bytes: int) -> str:
        """Run a command that the model has written, and return what the model is to see."""
        async with self._lock:
            sandbox = await self.start()
            with self._keeping_the_error():
                try:
                    result = await sandbox.run_shell(
                        command,
                        timeout=timeout,
                        merge_stderr=True,
                        max_output_bytes=max_output_bytes,
                    )
                except (InvalidArgument, OSError) as error:
                    return f"The command could not be run: {error}"
                except SandboxEnded as error:
                    if error.fault != "agent":
                        raise
                    return f"The sandbox has ended: {error.reason}"
        return describe(result)

    async def grade(self, **overrides: Any) -> float:
        """Grade the agent's work, stop its sandbox, and return the reward.

        `overrides` replace the task's arguments of `verify`.
        """
        async with self._lock:
            sandbox = await self.start()
            with self._keeping_the_error():
                try:
                    self.verdict = await sandbox.verify(**self._task.verify_arguments() | overrides)
                except SandboxEnded as error:
                    if error.fault != "agent":  # Its code can end its sandbox, or the grader.
                        raise
                await sandbox.stop()
                check_sandbox(await sandbox.info(), "the agent's sandbox")
                if self.verdict and self.verdict.grader_id:
                    check_sandbox(await self._client.inspect(self.verdict.grader_id), "the grader")
                reward = float(self.verdict is not None and self.verdict.exit_code == 0)
                await sandbox.record_reward(reward)
                return reward

    async def close(self) -> None:
        """Stop the sandbox, if it still runs, and disconnect."""
        sandbox, self._sandbox = self._sandbox, None
        self._error = self._error or InvalidArgument("the episode is over")
        with anyio.CancelScope(shield=True):
            try:
                if sandbox:
                    await sandbox.stop()
            except DSecError as error:
                log.warning("DSec has not stopped a sandbox, which its TTLs will end: %s", error)
            finally:
                await self._client.close()
