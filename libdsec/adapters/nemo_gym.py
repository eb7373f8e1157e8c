"""A sandbox provider for NeMo Gym, under the name `dsec`. Tested with nemo-gym 0.7.0."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_gym.sandbox.providers.base import (
    SandboxCreateError,
    SandboxExecResult,
    SandboxHandle,
    SandboxSpec,
    SandboxStatus,
)

from libdsec.adapters._defaults import OPEN_NETWORK, Backend, run_args
from libdsec.adapters._faults import FirstFault, check_sandbox
from libdsec.args import RunArgs
from libdsec.client import DSecClient
from libdsec.errors import DSecError, InvalidArgument, NotFound, SandboxEnded, Unsupported
from libdsec.sandbox import Sandbox

__all__ = ["DSecProvider"]

_NOT_AN_EXIT_CODE = 125
"""What NeMo Gym's own providers give as the return code when a command has not ended by itself."""
_KILLED = 137
_STATUSES = {
    "running": SandboxStatus.RUNNING,
    "paused": SandboxStatus.PAUSED,
    "ended": SandboxStatus.STOPPED,
}


@dataclass
class _Held:
    """What a handle holds: a sandbox, its own connection, and any fault that it has met."""

    client: DSecClient
    sandbox: Sandbox
    fault: FirstFault = field(default_factory=FirstFault)


class DSecProvider:
    """Runs NeMo Gym's sandboxes on a DSec node or cluster.

    A platform fault is never a command's result. It is raised by the call that meets it, by every
    later call on that sandbox, and by `close`.
    """

    name = "dsec"

    def __init__(
        self,
        *,
        address: str | None = None,
        backend: Backend = "container",
        run_args: Mapping[str, Any] | None = None,
        default_timeout_s: float | None = 180,
    ) -> None:
        self._address = address
        self._backend = backend
        self._run_args = run_args or {}
        self._default_timeout_s = default_timeout_s
        self._open: dict[int, _Held] = {}

    def _args(self, spec: SandboxSpec) -> RunArgs:
        if not spec.image:
            raise InvalidArgument("the sandbox's spec has no image")
        if spec.ports or spec.resources.gpu_type:
            raise Unsupported("this provider serves no ports, and cannot choose a type of GPU")
        resources = spec.resources
        asked = {
            "workdir": spec.workdir,
            "env": spec.env,
            "labels": {"framework": "nemo-gym", **spec.metadata},
            "entrypoint": spec.entrypoint,
            "cpu_cores_limit": resources.cpu,
            "memory_limit_mb": resources.memory_mib,
            "disk_limit_mb": resources.disk_gib and resources.disk_gib << 10,
            "gpus": resources.gpu,
        }
        own = {name: value for name, value in asked.items() if value}
        if spec.ttl_s:
            own |= {"ttl_running_stop": spec.ttl_s, "on_idle": "stop"}
        like_docker = {"network_rules": OPEN_NETWORK}
        image = spec.image.removeprefix("docker://")
        return run_args(
            self._backend, image, like_docker, own, self._run_args, spec.provider_options
        )

    def _handle(self, client: DSecClient, sandbox: Sandbox) -> SandboxHandle:
        held = _Held(client, sandbox)
        self._open[id(held)] = held
        return SandboxHandle(sandbox.id, self.name, held)

    async def create(self, spec: SandboxSpec) -> SandboxHandle:
        try:
            args = self._args(spec)
            async with contextlib.AsyncExitStack() as on_failure:
                client = await on_failure.enter_async_context(DSecClient(self._address))
                [created] = await client.create_many([args], spec.ready_timeout_s)
                if isinstance(created, DSecError):
                    raise created
                on_failure.pop_all()
        except DSecError as error:
            raise SandboxCreateError(str(error)) from error
        return self._handle(client, created)

    async def exec(
        self,
        handle: SandboxHandle,
        command: str,
        *,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_s: float | None = None,
        user: str | int | None = None,
    ) -> SandboxExecResult:
        held: _Held = handle.raw
        timeout = self._default_timeout_s if timeout_s is None else timeout_s
        try:
            with held.fault.guard():
                result = await held.sandbox.run_shell(
                    command, cwd=cwd, env=env, user=user, timeout=timeout
                )
        except SandboxEnded as error:
            if error.fault != "agent":
                raise
            return SandboxExecResult("", str(error), _KILLED)  # This failure has to be scored.
        if result.outcome == "timed_out":
            return SandboxExecResult(result.stdout, result.stderr, _NOT_AN_EXIT_CODE, "timeout")
        return SandboxExecResult(result.stdout, result.stderr, result.exit_code)

    async def upload_file(self, handle: SandboxHandle, source_path: Path, target_path: str) -> None:
        held: _Held = handle.raw
        with held.fault.guard():
            await held.sandbox.upload(source_path, target_path, user=0)

    async def download_file(
        self, handle: SandboxHandle, source_path: str, target_path: Path
    ) -> None:
        """Copy a file out. That is how rewards are read, so it first looks for faults."""
        held: _Held = handle.raw
        with held.fault.guard():
            check_sandbox(await held.sandbox.info(), "the sandbox")
            content = await held.sandbox.read_file(source_path, user=0)
        target_path.parent.mkdir(parents=True, exist_ok=True)
        target_path.write_bytes(content)

    async def status(self, handle: SandboxHandle) -> SandboxStatus:
        held: _Held = handle.raw
        if held.fault.error:
            return SandboxStatus.ERROR
        if id(held) not in self._open:
            return SandboxStatus.STOPPED
        try:
            info = await held.sandbox.info()
        except NotFound:
            return SandboxStatus.STOPPED
        is_touched = info.platform_faults or info.fault == "platform"
        return SandboxStatus.ERROR if is_touched else _STATUSES[info.state]

    async def pause(self, handle: SandboxHandle) -> None:
        with handle.raw.fault.guard():
            await handle.raw.sandbox.pause()

    async def resume(self, handle: SandboxHandle) -> None:
        with handle.raw.fault.guard():
            await handle.raw.sandbox.resume()

    async def serialize_handle(
        self, handle: SandboxHandle, *, scope: str | None = None
    ) -> dict[str, Any]:
        return {"sandbox_id": handle.sandbox_id}

    async def connect(self, descriptor: Mapping[str, Any]) -> SandboxHandle:
        async with contextlib.AsyncExitStack() as on_failure:
            client = await on_failure.enter_async_context(DSecClient(self._address))
            sandbox = await client.attach(descriptor["sandbox_id"])
            on_failure.pop_all()
        return self._handle(client, sandbox)

    async def close(self, handle: SandboxHandle) -> None:
        """Stop the sandbox, and raise any fault that has touched it."""
        held: _Held = handle.raw
        if id(held) not in self._open:
            return
        await held.sandbox.stop()
        del self._open[id(held)]
        async with held.client:
            with held.fault.guard():
                check_sandbox(await held.sandbox.info(), "the sandbox")

    async def aclose(self) -> None:
        """Disconnect. Sandboxes that have not been closed live on, for whoever else holds them."""
        while self._open:
            await self._open.popitem()[1].client.close()
