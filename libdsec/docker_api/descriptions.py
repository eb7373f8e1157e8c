"""Describes containers in the documents that Docker's clients read, and selects among them."""

import datetime
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from libdsec.docker_api import options
from libdsec.docker_api.container import Container
from libdsec.http_server import HttpError

FILTERS = ("ancestor", "exited", "id", "label", "name", "status")
_NEVER = "0001-01-01T00:00:00Z"
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
_MAX_PATTERN_LENGTH = 512


def timestamp(time_ns: float) -> str:
    """Return a time as RFC 3339 has it, with nanoseconds."""
    seconds, nanoseconds = divmod(int(time_ns), 10**9)
    moment = datetime.datetime.fromtimestamp(seconds, datetime.UTC)
    return f"{moment:%Y-%m-%dT%H:%M:%S}.{nanoseconds:09}Z"


def _age(since: float) -> str:
    seconds = time.time() - since
    for name, size in _UNITS:
        if seconds >= 2 * size:
            return f"{int(seconds // size)} {name}"
    return "Less than 2 seconds"


def state_of(container: Container) -> str:
    status = container.last
    if status.is_running:
        return "paused" if status.is_paused else "running"
    if not status.result:
        return "created"
    return "dead" if container.fault else "exited"


def _finished_at(container: Container) -> float:
    status = container.last
    return status.runs[-1].started_at + status.result.duration_s if status.result else 0


def _status_text(container: Container) -> str:
    status = container.last
    if status.is_running:
        return f"Up {_age(status.runs[-1].started_at)}" + (" (Paused)" if status.is_paused else "")
    if status.result and not container.fault:
        return f"Exited ({status.result.exit_code}) {_age(_finished_at(container))} ago"
    return state_of(container).title()


def _mounts(container: Container) -> list[dict[str, Any]]:
    return [
        {
            "Type": "bind",
            "Source": each.source,
            "Destination": each.target,
            "Mode": "ro" if each.is_read_only else "",
            "RW": not each.is_read_only,
            "Propagation": each.propagation,
        }
        for each in (container.record.binds if container.record else ())
    ]


def _networks(container: Container) -> dict[str, Any]:
    """Name its network. It has no address there, since nothing outside could reach one."""
    name = "bridge" if container.last.info.network_rules else "none"
    return {name: {"IPAddress": "", "Gateway": "", "MacAddress": "", "Aliases": None}}


def _ports(container: Container) -> dict[str, list[dict[str, str]] | None]:
    if not container.last.is_running:
        return {}
    found: dict[str, Any] = dict.fromkeys(container.config.get("ExposedPorts") or ())
    for each in container.record.ports if container.record else ():
        place = {"HostIp": each.host, "HostPort": str(each.host_port)}
        found[f"{each.port}/tcp"] = [*(found.get(f"{each.port}/tcp") or ()), place]
    return found


def _state(container: Container) -> dict[str, Any]:
    status = container.last
    result = status.result
    return {
        "Status": state_of(container),
        "Running": status.is_running,
        "Paused": status.is_paused,
        "Restarting": False,
        "OOMKilled": bool(result and result.oom_kills),
        "Dead": False,
        "Pid": 0,  # Some harnesses kill this process on their own machine.
        "ExitCode": container.exit_code(status) if result else 0,
        "Error": container.fault or "",
        "StartedAt": timestamp(status.runs[-1].started_at * 1e9) if status.runs else _NEVER,
        "FinishedAt": timestamp(_finished_at(container) * 1e9) if result else _NEVER,
    }


def inspection(container: Container) -> dict[str, Any]:
    info = container.last.info
    program, *arguments = options.argv_of(container.config) or [""]
    given_log = container.host_config.get("LogConfig") or {}
    log = {"Type": given_log.get("Type") or "json-file", "Config": given_log.get("Config") or {}}
    host_defaults = {"NetworkMode": "bridge", "AutoRemove": False, "Privileged": False}
    host_defaults["Runtime"] = "runc"  # Some clients read it, and know only this one.
    return {
        "Id": container.id,
        "Name": f"/{container.name}",
        "Created": timestamp(info.created_at * 1e9),
        "Path": program,
        "Args": arguments,
        "State": _state(container),
        "Image": info.image_digest,
        "RestartCount": 0,
        "Driver": "dsec",
        "Platform": "linux",
        "Mounts": _mounts(container),
        "Config": container.config | {"Hostname": info.hostname},
        "HostConfig": host_defaults | container.host_config | {"LogConfig": log},
        "NetworkSettings": {
            "IPAddress": "",
            "Ports": _ports(container),
            "Networks": _networks(container),
        },
    }


def summary(container: Container) -> dict[str, Any]:
    info = container.last.info
    published = container.record.ports if container.record and container.last.is_running else []
    return {
        "Id": container.id,
        "Names": [f"/{container.name}"],
        "Image": container.config.get("Image") or info.container_image,
        "ImageID": info.image_digest,
        "Command": " ".join(options.argv_of(container.config)),
        "Created": int(info.created_at),
        "Ports": [
            {"IP": each.host, "PrivatePort": each.port, "PublicPort": each.host_port, "Type": "tcp"}
            for each in published
        ],
        "Labels": container.config.get("Labels") or {},
        "State": state_of(container),
        "Status": _status_text(container),
        "HostConfig": {"NetworkMode": container.host_config.get("NetworkMode") or "bridge"},
        "NetworkSettings": {"Networks": _networks(container)},
        "Mounts": _mounts(container),
    }


def has_labels(labels: Mapping[str, str] | None, wanted: Sequence[str]) -> bool:
    """Say whether there is each of the labels that are given as NAME or as NAME=VALUE."""
    labels = labels or {}
    pairs = (each.partition("=") for each in wanted)
    return all(k in labels and (not equals or labels[k] == v) for k, equals, v in pairs)


def _matches_name(pattern: str, name: str) -> bool:
    """Match a name as Docker does, for patterns whose cost cannot explode."""
    if len(pattern) > _MAX_PATTERN_LENGTH or sum(map(pattern.count, "*+{?")) > 3 or ")" in pattern:
        options.refuse("a name filter that has groups, or over three repetitions")
    try:
        return any(re.search(pattern, each) for each in (name, f"/{name}"))
    except re.error as error:
        raise HttpError(400, f"the name filter is malformed: {error}") from None


def _passes(container: Container, kind: str, value: str) -> bool:
    info, result = container.last.info, container.last.result
    match kind:
        case "id":
            return container.id.startswith(value)
        case "name":
            return _matches_name(value, container.name)
        case "status":
            return state_of(container) == value
        case "exited":
            return result is not None and not container.fault and str(result.exit_code) == value
    return value == info.image_digest


def is_selected(container: Container, filters: Mapping[str, Sequence[str]]) -> bool:
    """Apply the filters of a listing. Each `ancestor` must be an image's id."""
    others = ((kind, values) for kind, values in filters.items() if kind != "label")
    return has_labels(container.config.get("Labels"), filters.get("label", ())) and all(
        any(_passes(container, kind, each) for each in values) for kind, values in others
    )
