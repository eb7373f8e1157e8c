"""Inspect's sandbox provider `dsec`. Tested with inspect-ai 0.3.298."""

import contextlib
import copy
import errno
import math
import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import anyio
from inspect_ai.event import SampleLimitEvent
from inspect_ai.log import transcript
from inspect_ai.log._samples import sample_active
from inspect_ai.scorer import value_to_float
from inspect_ai.solver._task_state import sample_state
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    is_dockerfile,
    sandboxenv,
)
from pydantic import BaseModel, ConfigDict

from libdsec.adapters._compose import Service, services_of, use_built
from libdsec.adapters._compose_files import filled, read_document, read_variables
from libdsec.adapters._defaults import OPEN_NETWORK, Backend
from libdsec.adapters._faults import LEAST_OUTAGE_S, FirstFault
from libdsec.adapters._group import Group
from libdsec.adapters._rewards import note_reward
from libdsec.client import DSecClient
from libdsec.errors import DSecError, InvalidArgument, SandboxEnded, Unavailable
from libdsec.sandbox import Sandbox

DEFAULT_IMAGE = "python:3.12-bookworm"
_COMPOSE_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"]
_LABELS = {"framework": "inspect"}
_METADATA = "SAMPLE_METADATA_"


class DSecConfig(BaseModel):
    """A sandbox's configuration, for a task that needs to choose a backend or run arguments."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    source: str = DEFAULT_IMAGE
    """An image's name, or the path of a Dockerfile or a compose file."""
    backend: Backend = "container"
    run_args: dict[str, Any] = {}
    build_rules: dict[str, Any] | None = None
    """The network rules of its builds' steps, in place of the open network."""

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


def _services(config: object, metadata: Mapping[str, object]) -> dict[str, Service]:
    """Return the services for any kind of configuration that Inspect can pass."""
    variables = {_METADATA + k.replace(" ", "_").upper(): str(v) for k, v in metadata.items()}
    variables = {**os.environ, **variables}
    if isinstance(config, ComposeConfig):
        document = config.model_dump(mode="json", by_alias=True, exclude_none=True)
        return services_of(filled(document, variables), Path.cwd(), variables)
    source = config.source if isinstance(config, DSecConfig) else config or DEFAULT_IMAGE
    if not isinstance(source, str):
        raise InvalidArgument(f"the dsec sandbox cannot be made from a {type(config).__name__}")
    path = Path(source).absolute()
    directory = path.parent
    if path.suffix in (".yaml", ".yml"):
        if (directory / ".env").is_file():
            variables = read_variables(directory / ".env", variables) | variables
        return services_of(read_document(path, variables), directory, variables)
    service: dict[str, Any] = {"command": "tail -f /dev/null", "network_mode": "none"}
    is_file = is_dockerfile(source) or path.name.startswith(("Dockerfile", "Containerfile"))
    service |= {"build": {"dockerfile": path.name}} if is_file else {"image": source}
    return services_of({"services": {"default": service}}, directory, variables)


@contextlib.contextmanager
def _translate_errors(user: str | None) -> Iterator[None]:
    """Raise the block's errors as the types that Inspect expects.

    A fault of the platform stays as it is, so that the sample fails and is not scored.
    """
    try:
        yield
    except SandboxEnded as error:
        if error.fault != "agent":
            raise
        raise SandboxUnavailableError(str(error)) from error
    except InvalidArgument as error:
        if "NUL" in str(error):  # these are the words that Inspect looks for
            raise ValueError(f"embedded null byte: {error}") from error
        if user is None or "user" not in str(error):
            raise
        raise SandboxUserUnsupportedError(str(error)) from error
    except OSError as error:
        if type(error) is not OSError or error.errno == errno.EFBIG:
            raise
        # Inspect tells the model only of a few kinds, and any other would fail the sample.
        raise PermissionError(error.errno, error.strerror, error.filename) from error


def _has_run_out_of_time() -> bool:
    """Say whether the sample has reached one of Inspect's time limits."""
    limits = (each for each in transcript().events if isinstance(each, SampleLimitEvent))
    return any(each.type in ("time", "working") for each in limits)


async def _record_score(sandbox: Sandbox) -> None:
    """Record the current sample's first score as its reward, if that is a single value."""
    state = sample_state()
    values = {name: each.value for name, each in ((state and state.scores) or {}).items()}
    first = next(iter(values.values()), None)
    if isinstance(first, str | int | float) and math.isfinite(value := value_to_float()(first)):
        await note_reward(sandbox.id, value, {"scores": values})


def _unscore(cause: DSecError) -> None:
    """Set the current sample's scores to NaN.

    Inspect's metrics would otherwise count them, even though the sample then fails.
    """
    state = sample_state()
    if not state or not state.scores:
        return
    for score in state.scores.values():
        score.value = math.nan
        score.explanation = f"Not scored, since the platform failed: {cause}"


@sandboxenv(name="dsec")
class DSecSandboxEnvironment(SandboxEnvironment):
    """One sandbox of one of Inspect's samples.

    The class methods start and stop a sample's group.
    """

    _images: ClassVar[dict[str, str]] = {}
    """The images that have been built, by their build arguments.

    A run reuses them, even if its own logs have since changed a build's directory.
    """
    _running: ClassVar[dict[Group, tuple[str, object]]] = {}
    """The groups that have not been cleaned up, each with its task's name and configuration."""

    def __init__(self, sandbox: Sandbox, group: Group, fault: FirstFault) -> None:
        super().__init__()
        self.sandbox = sandbox
        self._group = group
        self._fault = fault

    @classmethod
    def config_files(cls) -> list[str]:
        return [*_COMPOSE_FILES, "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> DSecConfig:
        return DSecConfig(**config)

    @classmethod
    async def _built(cls, config: object, metadata: Mapping[str, object]) -> Group:
        """Return a group whose images have been built, and which has not been started."""
        services = _services(config, metadata)
        rules = config.build_rules if isinstance(config, DSecConfig) else None
        recipes = {name: repr((x.build, rules)) for name, x in services.items() if x.build}
        for name, recipe in recipes.items():
            if recipe in cls._images:
                use_built(services, services[name], cls._images[recipe])
        group = Group(services, config.backend if isinstance(config, DSecConfig) else "container")
        await group.build(rules)
        cls._images.update({text: services[name].image or "" for name, text in recipes.items()})
        return group

    @classmethod
    async def task_init(cls, task_name: str, config: object) -> None:
        """Build the task's images, unless they may depend on a sample's metadata.

        Those are built when the sample starts.
        """
        source = config.source if isinstance(config, DSecConfig) else config
        text = repr(config)
        if isinstance(source, str) and await anyio.Path(source).is_file():
            text = await anyio.Path(source).read_text(errors="replace")
        if _METADATA not in text:
            await cls._built(config, {})

    @classmethod
    async def sample_init(
        cls, task_name: str, config: object, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        group = await cls._built(config, metadata)
        # Inspect takes the first sandbox for the default one.
        names = sorted(
            group.services, key=lambda x: (not group.services[x].is_default, x != "default")
        )
        if names[0] != "default" and not group.services[names[0]].is_default:
            raise InvalidArgument("one service must be named `default`, or have `x-default: true`")
        settings = copy.deepcopy(config.run_args) if isinstance(config, DSecConfig) else {}
        labels = _LABELS | {"task": task_name}
        if active := sample_active():
            labels |= {"sample": str(active.sample.id)[:250], "epoch": str(active.epoch)}
            settings.setdefault("job", f"inspect-{active.run_id or active.eval_id}")
        settings["labels"] = labels | settings.get("labels", {})
        await group.start(OPEN_NETWORK, settings)
        cls._running[group] = (task_name, config)
        fault = FirstFault()
        return {name: cls(group.sandboxes[name], group, fault) for name in names}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: object,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        """Stop a sample's sandboxes, and fail the sample if a fault has touched them.

        Inspect calls this after the scorers, so it is the last chance to do that.
        """
        ours = [each.as_type(cls) for each in environments.values()]
        if ours and not (interrupted or ours[0]._fault.error):
            await _record_score(ours[0].sandbox)
        for group, fault in {each._group: each._fault for each in ours}.items():
            cls._running.pop(group, None)
            if interrupted:
                await group.stop()
                continue
            try:
                await group.stop(check=True)
                if fault.error:
                    raise fault.error
                if group.node_away_s >= LEAST_OUTAGE_S and _has_run_out_of_time():
                    raise Unavailable("the sample ran out of time after waiting for its node")
            except DSecError as error:
                if error.retryable:
                    _unscore(error)
                raise

    @classmethod
    async def task_cleanup(cls, task_name: str, config: object, cleanup: bool) -> None:
        cls._images.clear()
        for group in [each for each, (_, its) in cls._running.items() if its == config]:
            del cls._running[group]
            if cleanup:
                await group.stop()
                continue
            for name, sandbox in group.sandboxes.items():
                print(f"To end {name}: inspect sandbox cleanup dsec {sandbox.id}")
            await group.leave()

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with DSecClient() as client:
            for each in [id] if id else [info.id for info in await client.list(labels=_LABELS)]:
                await (await client.attach(each)).stop()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = min(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE, 1 << 30)
        try:
            with _translate_errors(user), self._fault.guard():
                result = await self.sandbox.exec(
                    cmd,
                    stdin=input,
                    cwd=cwd,
                    env=env,
                    user=user or None,
                    timeout=timeout or None,
                    max_output_bytes=limit,
                )
        except InvalidArgument as error:  # a model's command that is too long must not end the run
            return ExecResult(False, 126, "", f"{error}\n")
        if len(self._group.services) > 1:  # so that the sample fails soon, and not at its end
            with self._fault.guard():
                await self._group.check()
        if result.outcome == "timed_out":
            output = result.stdout + result.stderr or None
            raise SandboxTimeoutError(
                f"Command timed out after {timeout} s", output, reason="command"
            )
        if result.truncated:
            size = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(size, result.stdout + result.stderr)
        if result.exit_code == 126 and result.stderr.rstrip().endswith(
            f"{cmd[0]}: Permission denied"
        ):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, result.stdout, result.stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _translate_errors(user), self._fault.guard():
            await self.sandbox.write_file(file, contents, user=user)

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> Any:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with _translate_errors(user), self._fault.guard():
                content = await self.sandbox.read_file(file, user=user, max_bytes=limit)
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            size = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
            raise OutputLimitExceededError(size, None) from None
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        words = ["dsecctl", "exec", "-it"]
        if user:
            words += ["--user", user]
        command = shlex.join([*words, self.sandbox.id, "--", "bash", "-l"])
        return SandboxConnection(type="dsec", command=command, container=self.sandbox.id)

    def default_polling_interval(self) -> float:
        return 0.2
