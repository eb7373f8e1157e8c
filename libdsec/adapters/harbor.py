"""A Harbor environment that runs each trial in DSec sandboxes. Tested with harbor 0.26.0.

Use it with `harbor run --env libdsec.adapters.harbor:DSecEnvironment`.
"""

import contextlib
import functools
import os
import posixpath
import shlex
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.docker.compose_env import legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import HealthcheckConfig, NetworkPolicy
from harbor.models.trial.config import ResourceMode

from libdsec.adapters._compose import Service
from libdsec.adapters._defaults import OPEN_NETWORK, Backend
from libdsec.adapters._group import Group
from libdsec.adapters._harbor_commands import MAX_OUTPUT_BYTES, result_of
from libdsec.adapters._harbor_errors import Faults, RuntimeRequestError, faults_of
from libdsec.adapters._harbor_services import MAIN, policy_rules, task_services
from libdsec.args import NetworkRules
from libdsec.errors import InvalidArgument, NotFound, Unavailable, Unsupported
from libdsec.sandbox import Sandbox


class DSecOptions(EnvironmentOptions):
    """The settings that `harbor run --ek NAME=VALUE` can give."""

    backend: Backend = "container"
    public_rules: dict[str, Any] = dict(OPEN_NETWORK)
    """The network rules that a task's `public` stands for."""
    limit_storage: bool = False
    run_args: dict[str, Any] = {}


class DSecEnvironment(BaseEnvironment):
    """One environment of a Harbor trial: a group of sandboxes, of which `main` is the agent's."""

    options_model = DSecOptions
    options: DSecOptions
    _group: Group | None = None
    _is_awaiting_health = False

    @functools.cached_property
    def _faults(self) -> Faults:
        return faults_of(self.context_id)

    @staticmethod
    def type() -> str:
        return "dsec"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_cidrs=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    @property
    def _compose_files(self) -> list[Path]:
        own = self.environment_dir / "docker-compose.yaml"
        extra = list(self.extra_docker_compose_paths)
        return [own, *extra] if own.exists() else extra

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files)

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )
        if self._host_mounts:
            raise Unsupported("DSec cannot mount the host's directories; leave out --mounts")
        if "network_rules" in self.options.run_args:
            raise InvalidArgument("a task decides its network; set public_rules, not network_rules")

    def _services(self, force_build: bool) -> dict[str, Service]:
        directory = self.environment_dir.absolute()
        image = self.task_env_config.docker_image
        is_prebuilt = should_use_prebuilt_docker_image(
            directory, docker_image=image, force_build=force_build
        )
        services = task_services(
            directory,
            prebuilt_image=image if is_prebuilt else None,
            cpus=self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT),
            memory_mb=self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT),
            env=self._startup_env(),
            compose_files=self._compose_files,
            log_variables=legacy_log_mount_env_vars(self._mounts, host_value="source"),
            log_directories=self._mount_targets(),
        )
        if self.options.limit_storage:
            services[MAIN].run_args["disk_limit_mb"] = self._effective_storage_mb
        return services

    def _rules(self, policy: NetworkPolicy) -> NetworkRules:
        mode = policy.network_mode.value
        return policy_rules(mode, policy.allowed_hosts, self.options.public_rules)

    async def start(self, force_build: bool) -> None:
        group = Group(self._services(force_build), self.options.backend)
        settings = dict(self.options.run_args)
        labels = {"framework": "harbor", "trial": self.session_id, "task": self.environment_name}
        settings.setdefault("job", self.trial_paths.trial_dir.absolute().parent.name or None)
        settings["labels"] = labels | settings.get("labels", {})
        with self._faults.renamed():
            await group.build(self.options.public_rules)
            await group.start(self._rules(self.network_policy), settings)
        self._group = group
        self.unrewarded_sandbox_id: str | None = group.sandboxes[MAIN].id
        await self._upload_environment_dir_after_start()
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    async def stop(self, delete: bool) -> None:
        """Stop the sandboxes, and raise any fault that has touched them.

        Images stay in the store even with `delete`, since other trials may be using them.
        """
        group = self._group
        self._group = None
        if group:
            try:
                with self._faults.renamed():
                    await group.stop(check=True)
            finally:
                self._faults.node_away_s += group.node_away_s
            await self._check()

    async def _check(self) -> None:
        """Raise `RuntimeRequestError` if a fault of the platform has touched the trial."""
        with self._faults.renamed():
            if self._group:
                await self._group.check()
        if self._faults.first:
            raise RuntimeRequestError(self._faults.first)

    async def run_healthcheck(self, healthcheck: HealthcheckConfig | None = None) -> None:
        """Run a health check.

        Until the task's own check has passed, a fault costs only one try, as in a compose file's
        check.
        """
        self._is_awaiting_health = healthcheck is None
        try:
            await super().run_healthcheck(healthcheck)
        finally:
            self._is_awaiting_health = False

    def _sandbox(self, service: str | None = None) -> Sandbox:
        if not (self._group and (found := self._group.sandboxes.get(service or MAIN))):
            raise NotFound(f"the service {service or MAIN!r} is not running")
        return found

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        with self._faults.renamed():
            if self._group:
                await self._group.set_network_rules(self._rules(network_policy))

    async def stop_service(self, service: str) -> None:
        with self._faults.renamed():
            if self._group:
                await self._group.stop_service(service)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        return await self.service_exec(
            command, cwd=cwd, env=env, timeout_sec=timeout_sec, user=user
        )

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        sandbox = self._sandbox(service)
        shell = "sh"
        if self.is_main_service(service):
            cwd = cwd or self.task_env_config.workdir
            shell = "bash"
            env = self._merge_env(env)
            user = self._resolve_user(user)
        on_output = self._output_callback()
        options: dict[str, Any] = {
            "cwd": cwd,
            "env": env,
            "user": user,
            "merge_stderr": True,
            "stdin": "",
            "lossless": bool(on_output),
            "max_output_bytes": MAX_OUTPUT_BYTES,
        }
        with self._faults.renamed():
            try:
                async with await sandbox.spawn([shell, "-c", command], **options) as process:
                    timeout_s = timeout_sec or None
                    return await result_of(sandbox, process, timeout_s, on_output, self._faults)
            except Unavailable as error:
                if not (self._is_awaiting_health and self._group):
                    raise
                await self._group.startups[MAIN].excuse_failed_try()
                return ExecResult(stdout=str(error), return_code=1)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        target = posixpath.join("/", target_path)
        with self._faults.hiding_the_agents_errors(), contextlib.suppress(FileNotFoundError):
            if target.endswith("/") or (await self._sandbox().stat(target, user=0)).is_dir:
                target = posixpath.join(target, Path(source_path).name)
        await self.upload_dir(source_path, target)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        with self._faults.hiding_the_agents_errors():
            await self._sandbox().upload(source_dir, posixpath.join("/", target_dir), user=0)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        if Path(target_path).is_dir():
            target_path = Path(target_path, posixpath.basename(source_path))
        await self.service_download_dir(source_path, target_path, service=service)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        with self._faults.renamed():
            source = posixpath.join("/", source_dir)
            await self._sandbox(service).download(source, target_dir, user=0)
        await self._check()  # so that no reward is read after a fault

    async def attach(self) -> None:
        """Replace this process with a shell in `main`, and stop the sandboxes when it ends."""
        ids = [each.id for each in self._group.sandboxes.values()] if self._group else []
        enter = shlex.join(["dsecctl", "exec", "-it", self._sandbox().id, "--", "bash"])
        os.execvp("sh", ["sh", "-c", f"{enter}; {shlex.join(['dsecctl', 'stop', *ids])}"])
