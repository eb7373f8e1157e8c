"""Reads a Harbor task's directory, as harbor 0.26 understands it."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from libdsec import InvalidArgument, Unsupported
from libdsec.adapters._compose import Service
from libdsec.adapters._harbor_services import MAIN, policy_rules, task_services
from libdsec.args import NetworkRules
from libdsec.docker_options import megabytes

Table = Mapping[str, Any]

LOG_DIRECTORIES = {
    "VERIFIER_LOGS": "/logs/verifier",
    "AGENT_LOGS": "/logs/agent",
    "ARTIFACTS": "/logs/artifacts",
}
_COMPOSE_FILE = "docker-compose.yaml"
_TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


def _variables(table: Table) -> dict[str, str]:
    """Return a table's `env`. A value such as `${NAME:-default}` is taken from the caller's own."""
    variables = {}
    for name, value in table.get("env", {}).items():
        if template := _TEMPLATE.fullmatch(value):
            value = os.environ.get(template[1], template[2])
            if value is None:
                raise InvalidArgument(f"the task needs the variable {template[1]}")
        variables[name] = value
    return variables


def _rules(table: Table, otherwise: NetworkRules, public_rules: NetworkRules) -> NetworkRules:
    if "network_mode" in table:
        return policy_rules(table["network_mode"], table.get("allowed_hosts", ()), public_rules)
    return {} if table.get("allow_internet") is False else otherwise


def _with_a_command(name: str, table: Table) -> Table:
    if not isinstance(table, Mapping) or not isinstance(table.get("command"), str):
        raise ValueError(f"{name} must be a table with a command")
    return table


def _defines_an_image(directory: Path) -> bool:
    return (directory / "Dockerfile").is_file() or (directory / _COMPOSE_FILE).is_file()


@dataclass(frozen=True)
class Environment:
    """The services in which an agent works, or those of a separate verifier."""

    services: dict[str, Service]
    rules: NetworkRules
    workdir: str | None
    healthcheck: Table | None
    files: Path | None
    """A directory to copy to the workdir, since no image is built from it."""


def _environment(directory: Path, table: Table, public_rules: NetworkRules) -> Environment:
    image = table.get("docker_image")
    if not image and not _defines_an_image(directory):
        raise InvalidArgument(f"{directory} has no Dockerfile, and the task no docker_image")
    if table.get("gpus") or table.get("os", "linux") != "linux":
        raise Unsupported("a task with GPUs or Windows cannot be audited")
    compose_file = directory / _COMPOSE_FILE
    services = task_services(
        directory,
        prebuilt_image=image,
        cpus=table.get("cpus"),
        memory_mb=megabytes(table["memory"]) if "memory" in table else table.get("memory_mb"),
        env=_variables(table),
        compose_files=[compose_file] if compose_file.is_file() else [],
        log_variables={
            f"{side}_{name}_PATH": path
            for name, path in LOG_DIRECTORIES.items()
            for side in ("ENV", "HOST")
        },
        log_directories=LOG_DIRECTORIES.values(),
    )
    return Environment(
        services=services,
        rules=_rules(table, public_rules, public_rules),
        workdir=table.get("workdir"),
        healthcheck=table.get("healthcheck")
        and _with_a_command("healthcheck", table["healthcheck"]),
        files=directory if directory.is_dir() and not _defines_an_image(directory) else None,
    )


@dataclass(frozen=True)
class Phase:
    """The settings of the agent's commands, or of the verifier's."""

    environment: Environment
    rules: NetworkRules
    user: str | int | None
    env: dict[str, str]
    timeout_s: float | None


@dataclass(frozen=True)
class Artifact:
    """A file or a directory that is copied to a separate verifier."""

    source: str
    service: str
    exclude: list[str]


class Definition:
    """A Harbor task, in the terms in which the audit runs it."""

    def __init__(self, directory: Path, public_rules: NetworkRules) -> None:
        self.directory = directory
        self._public_rules = public_rules
        try:
            self._read(tomllib.loads((directory / "task.toml").read_text("utf-8-sig")))
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
            raise InvalidArgument(f"task.toml cannot be read: {error}") from None

    def _read(self, document: Table) -> None:
        if document.get("steps"):
            raise Unsupported("a task of several steps cannot be audited")
        agent = document.get("agent", {})
        verifier = document.get("verifier", {})
        table = document.get("environment", {})
        environment = _environment(self.directory / "environment", table, self._public_rules)
        self.agent = self._phase(environment, agent, _variables(document.get("solution", {})), None)

        implied_mode = "separate" if "environment" in verifier else "shared"
        mode = verifier.get("environment_mode", implied_mode)
        if mode not in ("separate", "shared"):
            raise ValueError(f"environment_mode must be separate or shared, not {mode!r}")
        self.has_separate_verifier = mode == "separate"
        self.has_tests_in_image = False
        if self.has_separate_verifier:
            environment = self._verifiers_environment(verifier.get("environment"), table)
        self.verifier = self._phase(environment, verifier, _variables(verifier), 600)
        self.collect = [_with_a_command("each of collect", x) for x in verifier.get("collect", ())]
        self.artifacts = []
        for each in [LOG_DIRECTORIES["ARTIFACTS"], *document.get("artifacts", ())]:
            fields: Table = {"source": each} if isinstance(each, str) else each
            service = fields.get("service", MAIN)
            self.artifacts.append(Artifact(fields["source"], service, fields.get("exclude", [])))

    def _phase(
        self, environment: Environment, table: Table, env: dict[str, str], timeout_s: float | None
    ) -> Phase:
        rules = _rules(table, environment.rules, self._public_rules)
        return Phase(
            environment, rules, table.get("user"), env, table.get("timeout_sec", timeout_s)
        )

    def _verifiers_environment(self, own: Table | None, agents: Table) -> Environment:
        table = dict(agents if own is None else own)
        table.pop("healthcheck", None)  # Harbor runs only the agent's.
        image = (own or {}).get("docker_image")
        self.has_tests_in_image = bool(image) or _defines_an_image(self.directory / "tests")
        if self.has_tests_in_image:
            table["docker_image"] = image
            return _environment(self.directory / "tests", table, self._public_rules)
        table["docker_image"] = agents.get("docker_image")
        return _environment(self.directory / "environment", table, self._public_rules)
