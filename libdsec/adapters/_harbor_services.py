"""Reads a Harbor task's environment as services and rules. It does not need Harbor's package."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from libdsec.adapters._compose import Service, services_of
from libdsec.adapters._compose_files import merged, read_document, read_variables
from libdsec.adapters._compose_includes import Resolver
from libdsec.args import NetworkRules

MAIN = "main"
_BUILT_IMAGE = "harbor-main"


def task_services(
    directory: Path,
    *,
    prebuilt_image: str | None,
    cpus: float | None,
    memory_mb: float | None,
    env: Mapping[str, str],
    compose_files: Sequence[Path],
    log_variables: Mapping[str, str],
    log_directories: Collection[str],
) -> dict[str, Service]:
    """Return a task's services: `main` as Harbor defines it, under any compose files.

    Those may mount the `log_directories` by the `log_variables`. Such mounts are left out.
    """
    memory = memory_mb and f"{memory_mb}M"
    main: dict[str, object] = {"command": ["sh", "-c", "sleep infinity"]}
    main |= {"cpus": cpus, "mem_limit": memory}
    provided = {"CONTEXT_DIR": directory, "MAIN_IMAGE_NAME": _BUILT_IMAGE, "CPUS": cpus}
    provided["MEMORY"] = memory
    if prebuilt_image:
        main["image"] = provided["PREBUILT_IMAGE_NAME"] = prebuilt_image
    else:
        main |= {"build": {"context": str(directory)}, "image": _BUILT_IMAGE}
    variables = {**os.environ, **env}
    variables |= {name: str(value) for name, value in provided.items() if value is not None}
    variables |= log_variables
    if compose_files and (directory / ".env").is_file():
        variables = read_variables(directory / ".env", variables) | variables
    document = {"services": {MAIN: main}}
    resolver = Resolver(directory)
    for path in compose_files:
        document = merged(document, resolver.resolve(read_document(path, variables), variables))
    services = services_of(document, directory, variables, log_directories, resolver)
    services[MAIN].run_args["env"] |= env
    build = services[MAIN].build
    if build and services[MAIN].image != _BUILT_IMAGE and not build["dockerfile"].exists():
        services[MAIN].build = None  # The compose file names the image.
    return services


def policy_rules(mode: str, hosts: Iterable[str], public_rules: NetworkRules) -> NetworkRules:
    """Translate one of Harbor's network policies into network rules."""
    if mode == "public":
        return public_rules
    if mode != "allowlist":
        return {}
    # A single word would name a package service, so it gets a final dot.
    return {(host if "." in host or ":" in host else f"{host}."): True for host in hosts}
