"""A deployment and a runtime for SWE-ReX. Tested with swe-rex 1.4.0."""

import functools
import io
import logging
import posixpath
import shlex
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar

import anyio
from pydantic import BaseModel, ConfigDict
from swerex.deployment.abstract import AbstractDeployment
from swerex.deployment.hooks.abstract import CombinedDeploymentHook, DeploymentHook
from swerex.exceptions import (
    DeploymentNotStartedError,
    SessionDoesNotExistError,
    SessionExistsError,
)
from swerex.runtime import abstract as rex

from libdsec.adapters._defaults import OPEN_NETWORK, Backend, run_args
from libdsec.adapters._faults import FirstFault, check_sandbox
from libdsec.adapters._swerex_session import PROMPT, BashSession, check_exit, text_of, timeout_error
from libdsec.client import DSecClient
from libdsec.errors import DSecError
from libdsec.sandbox import Sandbox

_LEAST_STARTUP_S = 60  # SWE-ReX's default of 1 s is too short for conda on a busy node

P = ParamSpec("P")
T = TypeVar("T")


def _guarded(
    method: Callable[Concatenate["DSecRuntime", P], Awaitable[T]],
) -> Callable[Concatenate["DSecRuntime", P], Coroutine[Any, Any, T]]:
    """Make a method of the runtime keep a fault of the platform, and raise one that is kept."""

    @functools.wraps(method)
    async def guarded(runtime: "DSecRuntime", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with runtime._fault.guard():
            return await method(runtime, *args, **kwargs)

    return guarded


class DSecRuntime(rex.AbstractRuntime):
    """SWE-ReX's calls on a sandbox. After a fault of the platform, every one of them raises it."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self._fault = FirstFault()
        self._sessions: dict[str, BashSession] = {}
        self._starting: set[str] = set()

    @_guarded
    async def check(self) -> None:
        """Raise a retryable error if a fault of the platform has touched the episode."""
        check_sandbox(await self.sandbox.info(), "the sandbox")

    async def is_alive(self, *, timeout: float | None = None) -> rex.IsAliveResponse:
        try:
            with anyio.fail_after(timeout):
                info = await self.sandbox.info()
        except (DSecError, TimeoutError) as error:
            return rex.IsAliveResponse(is_alive=False, message=str(error) or "no answer in time")
        return rex.IsAliveResponse(is_alive=info.reason is None, message=info.reason or "")

    @_guarded
    async def create_session(
        self, request: rex.CreateBashSessionRequest
    ) -> rex.CreateBashSessionResponse:
        if request.session in self._sessions or request.session in self._starting:
            raise SessionExistsError(f"session {request.session} already exists")
        lines = [f"PS1={PROMPT}", "[ ! -r ~/.bashrc ] || . ~/.bashrc"]
        for path in request.startup_source:
            home = "~/" if path.startswith("~/") else ""  # left unquoted, for bash to expand
            lines.append(f". {home}{shlex.quote(path.removeprefix('~/'))}")
        seconds = max(request.startup_timeout, _LEAST_STARTUP_S)
        self._starting.add(request.session)
        try:
            shell = await self.sandbox.session()
            result = await shell.run_shell("\n".join(lines), timeout=seconds, merge_stderr=True)
        finally:
            self._starting.remove(request.session)
        if result.outcome == "timed_out":
            await shell.close()
            raise timeout_error(lines[1:], seconds)
        self._sessions[request.session] = BashSession(self.sandbox, shell)
        return rex.CreateBashSessionResponse(output=text_of(result.stdout_bytes))

    def _session(self, name: str) -> BashSession:
        if name not in self._sessions:
            raise SessionDoesNotExistError(f"session {name!r} does not exist")
        return self._sessions[name]

    @_guarded
    async def run_in_session(
        self, action: rex.BashAction | rex.BashInterruptAction
    ) -> rex.BashObservation:
        if isinstance(action, rex.BashInterruptAction):
            return await self._session(action.session).interrupt(action)
        return await self._session(action.session).run(action)

    async def close_session(
        self, request: rex.CloseBashSessionRequest
    ) -> rex.CloseBashSessionResponse:
        await self._session(request.session).close()
        self._sessions.pop(request.session, None)
        return rex.CloseBashSessionResponse()

    @_guarded
    async def execute(self, command: rex.Command) -> rex.CommandResponse:
        words = [command.command] if isinstance(command.command, str) else command.command
        if command.shell:
            words = ["/bin/sh", "-c", *words]
        result = await self.sandbox.exec(
            words,
            cwd=command.cwd,
            env=command.env,
            timeout=command.timeout,
            merge_stderr=command.merge_output_streams,
        )
        if result.outcome == "timed_out":
            raise timeout_error(command.command, command.timeout)
        if command.check:
            check_exit(command.command, result, command.error_msg)
        stdout = text_of(result.stdout_bytes)
        stderr = text_of(result.stderr_bytes)
        return rex.CommandResponse(stdout=stdout, stderr=stderr, exit_code=result.exit_code)

    @_guarded
    async def read_file(self, request: rex.ReadFileRequest) -> rex.ReadFileResponse:
        data = io.BytesIO(await self.sandbox.read_file(request.path))
        with io.TextIOWrapper(data, request.encoding or "utf-8", request.errors) as file:
            return rex.ReadFileResponse(content=file.read())

    @_guarded
    async def write_file(self, request: rex.WriteFileRequest) -> rex.WriteFileResponse:
        await self.sandbox.write_file(request.path, request.content)
        return rex.WriteFileResponse()

    @_guarded
    async def upload(self, request: rex.UploadRequest) -> rex.UploadResponse:
        source = Path(request.source_path)
        target = request.target_path
        try:
            await self.sandbox.upload(source, target)
        except IsADirectoryError:
            if source.is_dir():
                raise
            await self.sandbox.upload(source, posixpath.join(target, source.name))
        return rex.UploadResponse()

    async def close(self) -> rex.CloseResponse:
        while self._sessions:
            await self._sessions.popitem()[1].close()
        await self.check()
        return rex.CloseResponse()


class DSecDeploymentConfig(BaseModel):
    """The settings of a `DSecDeployment`."""

    model_config = ConfigDict(extra="forbid")

    image: str = "python:3.11"
    backend: Backend = "container"
    run_args: dict[str, Any] = {}
    startup_timeout: float | None = None
    type: Literal["dsec"] = "dsec"

    def get_deployment(self) -> "DSecDeployment":
        return DSecDeployment.from_config(self)


class DSecDeployment(AbstractDeployment):
    """A SWE-ReX deployment, which starts one sandbox and gives a `DSecRuntime` on it."""

    _runtime: DSecRuntime | None = None

    def __init__(self, *, logger: logging.Logger | None = None, **kwargs: Any) -> None:
        self.logger = logger or logging.getLogger(__name__)
        self._config = DSecDeploymentConfig(**kwargs)
        self._hooks = CombinedDeploymentHook()
        self._client = DSecClient()

    @classmethod
    def from_config(cls, config: DSecDeploymentConfig) -> Self:
        return cls(**config.model_dump())

    def add_hook(self, hook: DeploymentHook) -> None:
        self._hooks.add_hook(hook)

    async def is_alive(self, *, timeout: float | None = None) -> rex.IsAliveResponse:
        return await self.runtime.is_alive(timeout=timeout)

    async def start(self) -> None:
        if self._runtime:
            return
        config = self._config
        like_docker = {"network_rules": OPEN_NETWORK, "labels": {"framework": "swe-rex"}}
        args = run_args(config.backend, config.image, like_docker, config.run_args)
        self._hooks.on_custom_step("Starting sandbox")
        await self._client.open()
        try:
            [created] = await self._client.create_many([args], config.startup_timeout)
            if isinstance(created, DSecError):
                raise created
        except BaseException:
            await self._client.close()
            raise
        self._runtime = DSecRuntime(created)

    async def stop(self) -> None:
        """Stop the sandbox. It raises as `DSecRuntime.check` does, so call it before scoring."""
        if runtime := self._runtime:
            await runtime.sandbox.stop()
            self._runtime = None
            try:
                await runtime.check()
            finally:
                await self._client.close()

    @property
    def runtime(self) -> DSecRuntime:
        if self._runtime is None:
            raise DeploymentNotStartedError()
        return self._runtime

    def __del__(self) -> None:
        if self._runtime:
            super().__del__()
