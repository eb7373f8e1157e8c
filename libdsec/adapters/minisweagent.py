"""An environment class for mini-swe-agent. Tested with mini-swe-agent 2.4.6."""

import contextlib
import os
import platform
import weakref
from typing import Any

from minisweagent.exceptions import Submitted
from minisweagent.utils.serialize import recursive_merge
from pydantic import BaseModel

from libdsec.adapters._defaults import OPEN_NETWORK, Backend, run_args
from libdsec.adapters._faults import FirstFault, check_sandbox
from libdsec.errors import DSecError, InvalidArgument, Unsupported
from libdsec.sync import DSecClient, Sandbox

_SUBMITTING = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class DSecEnvironmentConfig(BaseModel):
    """The settings of mini-swe-agent's Docker environment, and three more."""

    image: str | None = None
    cwd: str = "/"
    env: dict[str, str] = {}
    forward_env: list[str] = []
    timeout: int = 30
    interpreter: list[str] = ["bash", "-lc"]
    run_args: dict[str, Any] | list[str] = {}
    """A map of DSec's run arguments. A list of Docker's flags is refused, except for `--rm`."""
    backend: Backend = "container"
    sandbox_id: str | None = None
    """A sandbox to use and leave running. In a rollout's worker, by default the agent's."""
    start_timeout: float | None = None


def _release(client: DSecClient, owned: Sandbox | None, pid: int) -> None:
    """Close the client, and stop the sandbox if we own it and are not a forked child."""
    with contextlib.suppress(DSecError):  # if this fails, its idle limits will end it
        if owned and pid == os.getpid():
            owned.stop()
    client.close()


class DSecEnvironment:
    """Runs an agent's commands in a sandbox. After a platform fault, every call raises it."""

    def __init__(self, *, config_class: type = DSecEnvironmentConfig, **kwargs: Any) -> None:
        self.config = config = config_class(**kwargs)
        self._fault = FirstFault()
        id = config.sandbox_id or (None if config.image else os.environ.get("DSEC_SANDBOX_ID"))
        client = DSecClient().open()
        try:
            self.sandbox = client.attach(id) if id else self._create(client)
        except BaseException:
            client.close()
            raise
        owned = None if id else self.sandbox
        self._release = weakref.finalize(self, _release, client, owned, os.getpid())

    def _create(self, client: DSecClient) -> Sandbox:
        config = self.config
        given = self.config.run_args
        if not config.image:
            raise InvalidArgument(
                "the environment needs an `image`. For SWE-bench's, run "
                "`python -m libdsec.adapters.minisweagent_swebench`"
            )
        if isinstance(given, list) and {*given} - {"--rm"}:
            raise Unsupported(f"run_args must be a map of DSec's, and not Docker's {given}")
        like_docker = {
            "workdir": config.cwd,
            "entrypoint": True,
            "command": ["sleep", "infinity"],
            "network_rules": OPEN_NETWORK,
            "labels": {"framework": "mini-swe-agent"},
        }
        given = given if isinstance(given, dict) else {}
        args = run_args(config.backend, config.image, like_docker, given)
        [created] = client.create_many([args], config.start_timeout)
        if isinstance(created, DSecError):
            raise created
        return created

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None
    ) -> dict[str, Any]:
        """Run the action's command, and return its output and exit code.

        A fault of the platform is raised, so that the model never takes it for its own failure.
        """

        def failure(output: str, kind: str, why: str) -> dict[str, Any]:
            info = f"An error occurred while executing the command: {why}"
            extra = {"exception_type": kind, "exception": why}
            return {"output": output, "returncode": -1, "exception_info": info, "extra": extra}

        config = self.config
        timeout = timeout or self.config.timeout
        forwarded = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        try:
            with self._fault.guard():
                result = self.sandbox.exec(
                    [*config.interpreter, action.get("command", "")],
                    cwd=cwd or config.cwd,
                    env=forwarded | config.env,
                    timeout=timeout or None,
                    merge_stderr=True,
                )
        except InvalidArgument as error:  # the command is too long, or has a NUL
            return failure("", type(error).__name__, str(error))
        if result.outcome == "timed_out":
            return failure(result.stdout, "TimeoutExpired", f"timed out after {timeout} seconds")
        first, _, submission = result.stdout.lstrip().partition("\n")
        if first.strip() == _SUBMITTING and result.exit_code == 0:
            self.check()
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        return {"output": result.stdout, "returncode": result.exit_code, "exception_info": ""}

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        return recursive_merge(self._shown_config(), platform.uname()._asdict(), kwargs)

    def serialize(self) -> dict[str, Any]:
        kind = f"{type(self).__module__}.{type(self).__name__}"
        config = {"environment": self._shown_config(), "environment_type": kind}
        return {"info": {"config": config, "sandbox_id": self.sandbox.id}}

    def _shown_config(self) -> dict[str, Any]:
        """Return the settings for templates and trajectories, without the secrets."""
        return self.config.model_dump(mode="json", exclude={"run_args": {"secrets"}})

    def check(self) -> None:
        """Raise a retryable error if a fault of the platform has touched the episode."""
        with self._fault.guard():
            check_sandbox(self.sandbox.info(), "the sandbox")

    def cleanup(self) -> None:
        """Stop the sandbox, if this environment made it.

        It raises as `check` does, so call it before scoring.
        """
        if self._release.alive:
            try:
                self.check()
            finally:
                self._release()
