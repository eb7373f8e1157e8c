"""Turns a Docker Compose document into the services that it asks for.

A key that DSec cannot honour is refused, so that no task runs in a different setting unnoticed.
"""

import graphlib
import ipaddress
import itertools
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from libdsec.adapters._compose_files import (
    as_map,
    hosts_of,
    is_on,
    listed,
    read_variables,
    refuse_unknown_keys,
)
from libdsec.adapters._compose_includes import Resolver
from libdsec.adapters._compose_volumes import (
    Volume,
    refuse_nesting,
    volumes_of,
    with_sharing,
)
from libdsec.docker_options import megabytes
from libdsec.errors import DSecError, InvalidArgument, Unsupported

MAX_SERVICES = 64
# The conditions in `depends_on` under which a service waits for more than another's start.
HEALTHY = "service_healthy"
COMPLETED = "service_completed_successfully"

# The keys of a service that DSec acts on.
_HONOURED = {
    "build", "command", "container_name", "cpus", "depends_on", "deploy", "entrypoint", "env_file",
    "environment", "healthcheck", "hostname", "image", "links", "mem_limit", "network_mode",
    "networks", "pids_limit", "profiles", "restart", "shm_size", "user", "volumes", "working_dir",
    "cap_add", "dns", "extra_hosts", "gpus", "privileged", "runtime", "security_opt", "tmpfs",
}  # fmt: skip
# The keys of a service that are accepted and ignored.
_WITHOUT_EFFECT = {
    "expose", "init", "labels", "logging", "mem_reservation", "memswap_limit", "platform", "ports",
    "pull_policy", "stdin_open", "stop_grace_period", "stop_signal", "tty",
}  # fmt: skip
_BUILD_KEYS = {"context", "dockerfile", "args", "target", "network", "no_cache", "pull", "tags"}
_NETWORK_KEYS = {
    "attachable",
    "driver",
    "enable_ipv4",
    "enable_ipv6",
    "internal",
    "ipam",
    "labels",
    "name",
}
_NOWHERE = "192.0.2.0"
"""An address that is set aside for documentation, so that nothing answers there."""
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}


@dataclass
class Service:
    """One service of a compose file, in the terms in which DSec will run it."""

    name: str
    image: str | None
    build: dict[str, Any] | None
    """The arguments of `build_image`."""
    run_args: dict[str, Any]
    aliases: list[str]
    has_network: bool
    """False under `network_mode: none`, where it cannot reach even the other services."""
    reaches_out: bool
    """Whether it may reach anything besides the other services."""
    healthcheck: dict[str, Any]
    """Overrides of the image's health check, with the names and units of an image's config."""
    needs: dict[str, str | None]
    """The services that must start before it, each with its condition from `depends_on`."""
    networks: set[str] = field(default_factory=set)
    is_default: bool = False
    restarts: bool = False
    entrypoint: list[str] | None = None
    command: list[str] | None = None
    volumes: list[Volume] = field(default_factory=list)
    hosts: list[tuple[str, str]] = field(default_factory=list)
    """The addresses and names that are added to its /etc/hosts."""
    name_servers: list[str] = field(default_factory=list)
    needs_own_kernel: bool = False
    """Whether it asks for privileges that only a microVM can give."""


def _seconds(time: object) -> float:
    parts = re.findall(r"([\d.]+)(ns|us|ms|s|m|h)", str(time))
    if "".join(map("".join, parts)) != str(time) and str(time) != "0":
        raise ValueError(f"{time!r} is not a duration, such as 1m30s")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def _words(command: Any) -> list[str] | None:
    """Return a command as a list of words. Text is split as a shell would split it."""
    if command is None:
        return None
    words = shlex.split(command) if isinstance(command, str) else [*map(str, command)]
    return [] if words == [""] else words


def _variables(given: Any, variables: Mapping[str, str]) -> dict[str, str]:
    """Read a map or list of variables. A name with no value takes the one in `variables`."""
    pairs = ((k, variables.get(k) if v is None else v) for k, v in as_map(given).items())
    return {name: str(value) for name, value in pairs if value is not None}


def _build(given: Any, directory: Path, variables: Mapping[str, str]) -> dict[str, Any]:
    """Translate a service's `build` into the arguments of `build_image`."""
    given = {"context": given} if isinstance(given, str) else given
    refuse_unknown_keys("`build`", given, _BUILD_KEYS)
    context = directory / (given.get("context") or ".")
    return {
        "context": context,
        "dockerfile": context / (given.get("dockerfile") or "Dockerfile"),
        "build_args": _variables(given.get("args"), variables),
        "target": given.get("target"),
        "network": None if given.get("network") == "default" else given.get("network"),
        "force": is_on(given.get("no_cache")) or is_on(given.get("pull")),
    }


def _healthcheck(given: Mapping[str, Any]) -> dict[str, Any]:
    """Translate a service's `healthcheck` into the form that an image's config has."""
    test = ["NONE"] if is_on(given.get("disable")) else given.get("test")
    check = {"Test": ["CMD-SHELL", test] if isinstance(test, str) else test}
    check["Retries"] = given.get("retries") and int(given["retries"])
    for key in ("interval", "timeout", "start_period"):
        check[key.title().replace("_", "")] = given.get(key) and _seconds(given[key]) * 1e9
    return {name: value for name, value in check.items() if value}


def _gpus(devices: list[Any]) -> int:
    """Return how many GPUs some requests for devices come to."""
    for each in devices:
        if each == "all" or each.get("count") in (None, "all", "-1", -1) or each.get("device_ids"):
            raise Unsupported("DSec gives GPUs only by their number; set `count`")
        refuse_unknown_keys("a device", each, ("driver", "count", "capabilities"))
        if (
            "gpu" not in each.get("capabilities", ["gpu"])
            or each.get("driver", "nvidia") != "nvidia"
        ):
            raise Unsupported("DSec cannot give a service any device but an NVIDIA GPU")
    return sum(int(each["count"]) for each in devices)


def _hosts(given: Any, *, reaches_out: bool) -> list[tuple[str, str]]:
    """Return the addresses and the names in a service's `extra_hosts`."""
    found = []
    for name, address in ((k, each) for k, many in hosts_of(given).items() for each in many):
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError(f"{name!r} is not a host's name")
        if address == "host-gateway":
            if reaches_out:
                raise Unsupported(f"DSec cannot let {name!r} lead to the host")
            address = _NOWHERE  # Docker, too, gives an internal network no way to that address.
        found.append((str(ipaddress.ip_address(address.strip("[]"))), name))
    return found


def _needs_own_kernel(given: Mapping[str, Any]) -> bool:
    options = listed(given.get("security_opt"))
    for option in options:
        if not re.fullmatch(r"(seccomp|apparmor|systempaths)[=:]unconfined", option):
            raise Unsupported(f"DSec cannot honour `security_opt: {option}`")
    return bool(is_on(given.get("privileged")) or given.get("cap_add") or options)


def _run_args(
    given: Mapping[str, Any], directory: Path, variables: Mapping[str, str]
) -> dict[str, Any]:
    """Translate a service's limits, variables and user into run arguments."""
    deploy = given.get("deploy") or {}
    refuse_unknown_keys("`deploy`", deploy, ("resources", "restart_policy", "labels"))
    resources = deploy.get("resources") or {}
    reservations = resources.get("reservations") or {}
    refuse_unknown_keys("`reservations`", reservations, ("cpus", "memory", "devices"))
    gpus = _gpus([*listed(reservations.get("devices")), *listed(given.get("gpus"))])
    limits = resources.get("limits") or {}
    memory = limits.get("memory") or given.get("mem_limit")
    cores = limits.get("cpus") or given.get("cpus")
    pids = int(limits.get("pids") or given.get("pids_limit") or 0)
    env: dict[str, str] = {}
    for each in listed(given.get("env_file")):
        each = each if isinstance(each, dict) else {"path": each}
        if is_on(each.get("required", True)) or (directory / each["path"]).exists():
            env |= read_variables(directory / each["path"], variables)
    return {
        "env": env | _variables(given.get("environment"), variables),
        "init_user": given.get("user") or None,
        "workdir": given.get("working_dir") or None,
        "hostname": given.get("hostname") or None,
        "memory_limit_mb": (memory and megabytes(memory)) or None,
        "cpu_cores_limit": (cores and float(cores)) or None,
        "shm_size_mb": (given.get("shm_size") and megabytes(given["shm_size"])) or None,
        "pids_limit": 1 << 22 if pids < 0 else pids or None,
    } | ({"gpus": gpus} if gpus else {})


def _service(
    name: str, given: Any, networks: Any, directory: Path, variables: Mapping[str, str]
) -> Service:
    refuse_unknown_keys("a service", given, _HONOURED | _WITHOUT_EFFECT)
    if (mode := given.get("network_mode")) not in (None, "none", "bridge", "default"):
        raise Unsupported(f"DSec cannot honour `network_mode: {mode}`")
    if given.get("build") is None and not given.get("image"):
        raise InvalidArgument("it needs `image` or `build`")
    if (runtime := given.get("runtime")) not in (None, "runc", "crun"):
        raise Unsupported(f"DSec cannot honour `runtime: {runtime}`")
    joined = as_map(given.get("networks") or ["default"])
    for network in joined:
        definition = networks.get(network) or {}
        refuse_unknown_keys(f"the network {network!r}", definition, _NETWORK_KEYS)
        if definition.get("driver") not in (None, "bridge", "overlay"):
            raise Unsupported(f"DSec cannot honour the driver of the network {network!r}")
    aliases = [name]
    if given.get("container_name"):
        aliases.append(given["container_name"])
    aliases += [alias for each in joined.values() for alias in (each or {}).get("aliases") or ()]
    for each in joined.values():
        refuse_unknown_keys("a service's `networks`", each or {}, ("aliases",))
    needs = {link.partition(":")[0]: None for link in given.get("links") or ()}
    needs |= {k: (v or {}).get("condition") for k, v in as_map(given.get("depends_on")).items()}
    is_internal = all(is_on((networks.get(each) or {}).get("internal")) for each in joined)
    reaches_out = mode != "none" and not is_internal
    return Service(
        name=name,
        image=given.get("image"),
        build=None if given.get("build") is None else _build(given["build"], directory, variables),
        run_args=_run_args(given, directory, variables),
        aliases=aliases,
        has_network=mode != "none",
        reaches_out=reaches_out,
        healthcheck=_healthcheck(given.get("healthcheck") or {}),
        needs={**needs},
        networks={*joined},
        is_default=is_on(given.get("x-default")),
        restarts=str(given.get("restart") or "no").lower() not in ("no", "false"),
        entrypoint=_words(given.get("entrypoint")),
        command=_words(given.get("command")),
        hosts=_hosts(given.get("extra_hosts"), reaches_out=reaches_out),
        name_servers=[str(ipaddress.ip_address(each)) for each in listed(given.get("dns"))],
        needs_own_kernel=_needs_own_kernel(given),
    )


def _check_together(services: dict[str, Service]) -> None:
    """Check what involves several services: their number, dependencies and networks."""
    if not 0 < len(services) <= MAX_SERVICES:
        raise InvalidArgument(f"a compose file needs 1 to {MAX_SERVICES} services")
    for each in services.values():
        if unknown := each.needs.keys() - services.keys():
            raise InvalidArgument(f"{each.name} depends on {min(unknown)!r}, which is no service")
        if each.name_servers and len(services) > 1:
            raise Unsupported(f"with its own `dns`, {each.name} could not find the other services")
        refuse_nesting(each.volumes)
        has_mounts = any(volume.is_read_only or volume.is_mounted for volume in each.volumes)
        if each.needs_own_kernel and (has_mounts or each.run_args.get("gpus")):
            raise Unsupported(
                f"{each.name} needs a microVM, which has no GPU, no tmpfs, and no shared or "
                "read-only volume"
            )
        if not each.has_network and any(volume.is_shared for volume in each.volumes):
            raise Unsupported(f"DSec cannot let {each.name} share a volume and have no network")
    for one, other in itertools.combinations((x for x in services.values() if x.has_network), 2):
        if not one.networks & other.networks:
            raise Unsupported(f"DSec cannot keep {one.name} and {other.name} on separate networks")
    try:
        graphlib.TopologicalSorter({name: x.needs for name, x in services.items()}).prepare()
    except graphlib.CycleError as error:
        raise InvalidArgument(f"these depend on each other: {', '.join(error.args[1])}") from None


def services_of(
    document: Mapping[str, Any],
    directory: Path,
    variables: Mapping[str, str],
    spared_mounts: Collection[str] = (),
    resolver: Resolver | None = None,
) -> dict[str, Service]:
    """Return a compose document's services by name, except for those that have a profile.

    Relative paths start from `directory`. Mounts at `spared_mounts` are left to the caller.
    Give the `resolver` that has read parts of the document, if one has.
    """
    resolver = resolver or Resolver(directory)
    document = resolver.resolve(document, variables)
    refuse_unknown_keys(
        "a compose file", document, ("services", "networks", "volumes", "version", "name")
    )
    all_given = document["services"]
    services: dict[str, Service] = {}
    for name, given in all_given.items():
        try:
            if not given.get("profiles"):
                networks = document.get("networks") or {}
                services[name] = _service(name, given, networks, directory, variables)
                services[name].volumes = volumes_of(
                    given,
                    document.get("volumes") or {},
                    resolver.directories,
                    spared_mounts,
                )
        except DSecError as error:
            raise type(error)(f"the service {name!r}: {error}") from None
        except (ValueError, TypeError, AttributeError, KeyError, OSError, RuntimeError) as error:
            raise InvalidArgument(f"the service {name!r} is malformed: {error}") from None
    for name, volumes in with_sharing({k: v.volumes for k, v in services.items()}).items():
        services[name].volumes = volumes
    _check_together(services)
    for name in services:
        for link in all_given[name].get("links") or ():
            target, _, alias = link.partition(":")
            if alias:
                services[target].aliases.append(alias)
    return services


def use_built(services: Mapping[str, Service], builder: Service, image: str) -> None:
    """Record that `builder` has been built as `image`, also for services that name its image."""
    for each in services.values():
        if each is not builder and not each.build and each.image == builder.image:
            each.image = image
    builder.image = image
    builder.build = None
