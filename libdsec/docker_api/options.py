"""Turns the options of a new container into run arguments.

An option that has a value, and that DSec neither honours nor can safely pass over, is refused.
"""

import itertools
import json
import math
import posixpath
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NoReturn

from libdsec import checks, docker_options
from libdsec.args import Mount
from libdsec.docker_api import ports
from libdsec.docker_api.binds import Bind
from libdsec.http_server import HttpError
from libdsec.image_variables import variables_in

MAX_BINDS = 64
OWN_LABELS = "dsec."
"""The labels that start with this are settings for DSec."""

_CONFIG = {
    "ArgsEscaped", "AttachStderr", "AttachStdin", "AttachStdout", "Cmd", "Entrypoint", "Env",
    "ExposedPorts", "HostConfig", "Hostname", "Image", "Labels", "NetworkDisabled",
    "NetworkingConfig", "OnBuild", "OpenStdin", "Shell", "StdinOnce", "StopSignal", "StopTimeout",
    "Tty", "User", "Volumes", "WorkingDir",
}  # fmt: skip
_HOST_CONFIG = {
    "AutoRemove", "Binds", "CapAdd", "ConsoleSize", "CpuPeriod", "CpuQuota", "DeviceRequests",
    "ExtraHosts", "LogConfig", "Memory", "Mounts", "NanoCpus", "PidsLimit", "PortBindings",
    "PublishAllPorts", "ShmSize", "StorageOpt", "Tmpfs",
}  # fmt: skip
# These only weigh containers against each other, or ask for what always holds.
_WITHOUT_EFFECT = {
    "BlkioWeight", "ContainerIDFile", "CpuShares", "Init", "MemoryReservation", "MemorySwap",
    "MemorySwappiness", "OomScoreAdj", "Ulimits",
}  # fmt: skip
# These are served only with one of the given values.
_ONLY: dict[str, Collection[object]] = {
    "CgroupnsMode": ["private"],
    "Healthcheck": [{"Test": ["NONE"]}],
    "IpcMode": ["private", "shareable"],
    "Isolation": ["default"],
    "NetworkMode": ["default", "bridge", "none"],
    "RestartPolicy": [{"Name": "no"}, {"Name": "no", "MaximumRetryCount": 0}],
    "Runtime": ["runc", "crun"],
}
_CAPABILITIES = {
    "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE", "NET_RAW", "SETFCAP",
    "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT",
}  # fmt: skip
_PROPAGATIONS = {"private", "rprivate", "shared", "rshared", "slave", "rslave"}
_BIND_OPTIONS = {"", "ro", "rw", "z", "Z", "cached", "delegated", "consistent", *_PROPAGATIONS}
_CPU_PERIOD_US = 100_000
_MOST_PIDS = 1 << 22


def refuse(what: str) -> NoReturn:
    raise HttpError(501, f"DSec does not serve {what[:300]}")


def _is_set(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_is_set, value.values()))
    return bool(value)


def refuse_others(given: Mapping[str, Any], served: Collection[str]) -> None:
    """Refuse each option that has a value, unless it is served."""
    for name, value in given.items():
        if _is_set(value) and name not in served and value not in _ONLY.get(name, ()):
            refuse(f"the option {name}" + (f" = {json.dumps(value)}" if name in _ONLY else ""))


def words(name: str, value: object) -> list[str]:
    """Return a command's words. Docker takes a text for one word."""
    given = [value] if isinstance(value, str) else checks.items(name, value or [], 1 << 16)
    return [checks.text(f"a word of {name}", each, checks.MAX_WORD_BYTES) for each in given]


def variables(given: object) -> dict[str, str]:
    """Return the variables in an `Env` that have a value."""
    return variables_in({"Env": [each for each in words("Env", given) if "=" in each]})


def merged_config(given: Mapping[str, Any], image: Mapping[str, Any]) -> dict[str, Any]:
    """Return a container's `Config`, with what it takes over from its image."""
    config: dict[str, Any] = {x: given.get(x) for x in _CONFIG - {"HostConfig", "NetworkingConfig"}}
    for key in ("AttachStderr", "AttachStdin", "AttachStdout", "OpenStdin", "StdinOnce", "Tty"):
        config[key] = bool(config[key])
    for key in ("User", "WorkingDir", "StopSignal"):
        config[key] = checks.text(key, given.get(key) or image.get(key) or "")
    for key in ("Labels", "ExposedPorts", "Volumes"):
        config[key] = {**(image.get(key) or {}), **(given.get(key) or {})}
    # An image must not open its own network, or choose its own job.
    for name in [each for each in config["Labels"] if each.startswith(OWN_LABELS)]:
        if name not in (given.get("Labels") or {}):
            del config["Labels"][name]
    checks.text_map("Labels", config["Labels"], 1024, 64 << 10)
    if config["StopTimeout"] is not None:
        checks.integer("StopTimeout", config["StopTimeout"], -1, checks.MAX_SECONDS)

    own, inherited = words("Env", given.get("Env")), variables_in(image)
    if unset := inherited.keys() & own:
        refuse(f"the removal of the image's variable {min(unset)}")
    names = {each.partition("=")[0] for each in own}
    config["Env"] = own + [f"{k}={v}" for k, v in inherited.items() if k not in names]

    entrypoint, command = (
        words("Entrypoint", given.get("Entrypoint")),
        words("Cmd", given.get("Cmd")),
    )
    if not entrypoint:
        command = command or words("Cmd", image.get("Cmd"))
        if given.get("Entrypoint") is None:
            entrypoint = words("Entrypoint", image.get("Entrypoint"))
    config["Entrypoint"] = None if entrypoint in ([], [""]) else entrypoint
    config["Cmd"] = command or None
    if not argv_of(config):
        raise HttpError(400, "no command specified")
    return config


def argv_of(config: Mapping[str, Any]) -> list[str]:
    return [*(config.get("Entrypoint") or ()), *(config.get("Cmd") or ())]


@dataclass
class Options:
    """What a new container's options come to."""

    run_args: dict[str, Any] = field(default_factory=dict)
    binds: list[Bind] = field(default_factory=list)
    directories: list[str] = field(default_factory=list)
    """The anonymous volumes, each of which is a plain directory."""
    hosts: str = ""
    """The lines to add to /etc/hosts."""
    warnings: list[str] = field(default_factory=list)


def _megabytes(size: object) -> int | None:
    return math.ceil(checks.integer("a size", size or 0, 0, 1 << 60) / (1 << 20)) or None


def _gpus(requests: list[dict[str, Any]]) -> int:
    for each in requests:
        refuse_others(each, ("Count", "Capabilities", "Driver"))
        if each.get("Count", 0) < 1 or each.get("Driver") not in (None, "", "nvidia"):
            refuse("a request for devices, other than for a number of NVIDIA GPUs")
    return sum(each["Count"] for each in requests)


def _limits(host: Mapping[str, Any]) -> dict[str, Any]:
    cores = (host.get("NanoCpus") or 0) / 1e9
    cores = cores or max(host.get("CpuQuota") or 0, 0) / (host.get("CpuPeriod") or _CPU_PERIOD_US)
    pids = host.get("PidsLimit") or 0
    storage = host.get("StorageOpt") or {}
    refuse_others(storage, ("size",))
    return {
        "memory_limit_mb": _megabytes(host.get("Memory")),
        "cpu_cores_limit": cores or None,
        "pids_limit": _MOST_PIDS if pids < 0 else pids or None,
        "shm_size_mb": _megabytes(host.get("ShmSize")),
        "disk_limit_mb": docker_options.megabytes(storage.get("size") or 0) or None,
        "gpus": _gpus(host.get("DeviceRequests") or []),
    }


def _from_labels(labels: Mapping[str, str]) -> dict[str, Any]:
    """Return the run arguments that labels set."""
    found: dict[str, Any] = {}
    for name, value in labels.items():
        match name:
            case "dsec.job":
                found["job"] = value
            case "dsec.network_rules":
                found["network_rules"] = json.loads(value)
                if not isinstance(found["network_rules"], dict):
                    raise HttpError(400, f"the label {name} must hold a JSON object")
            case "dsec.layers":
                found["layers"] = [each.strip() for each in value.split(",") if each.strip()]
            case "dsec.idle_limit":
                found["ttl_running_stop"] = checks.seconds(name, float(value))
            case _ if name.startswith(OWN_LABELS):
                raise HttpError(400, f"DSec knows no label {name[:64]!r}")
    return found


def _absolute(name: str, path: str) -> str:
    if not checks.text(name, path).startswith("/"):
        raise HttpError(400, f"{name} must be an absolute path, not {path!r}")
    return posixpath.normpath("/" + path.lstrip("/"))


def _add_short_bind(options: Options, text: str) -> None:
    source, _, rest = text.partition(":")
    if not rest:
        options.directories.append(_absolute("a volume", source))
        return
    if not source.startswith("/"):
        refuse(f"named volumes, such as {source!r}")
    target, _, flags = rest.partition(":")
    given = set(flags.split(","))
    if unknown := given - _BIND_OPTIONS:
        refuse(f"the option {min(unknown)!r} of a bind mount")
    bind = Bind(
        source=checks.text("a bind's source", source),
        target=_absolute("a bind's target", target),
        is_read_only="ro" in given,
        makes_source=True,
        propagation=min(given & _PROPAGATIONS, default="rprivate"),
    )
    options.binds.append(bind)


def _add_mount(options: Options, mounts: list[Mount], given: Mapping[str, Any]) -> None:
    served = ("Type", "Source", "Target", "ReadOnly", "Consistency", "BindOptions", "TmpfsOptions")
    refuse_others(given, served)
    target = _absolute("a mount's target", given.get("Target") or "")
    is_read_only = bool(given.get("ReadOnly"))
    if given.get("Type") == "bind":
        more = given.get("BindOptions") or {}
        refuse_others(more, ("Propagation", "CreateMountpoint"))
        bind = Bind(
            source=_absolute("a bind's source", given.get("Source") or ""),
            target=target,
            is_read_only=is_read_only,
            makes_source=bool(more.get("CreateMountpoint")),
            propagation=more.get("Propagation") or "rprivate",
        )
        options.binds.append(bind)
    elif given.get("Type") == "tmpfs":
        more = given.get("TmpfsOptions") or {}
        refuse_others(more, ("SizeBytes", "Mode"))
        flags = [f"size={more.get('SizeBytes') or 0}", "ro" if is_read_only else "rw"]
        flags += [f"mode={more['Mode']:o}"] if more.get("Mode") else []
        mounts.append(docker_options.tmpfs(target, ",".join(flags)))
    elif given.get("Type") == "volume" and not (given.get("Source") or is_read_only):
        options.directories.append(target)
    else:
        refuse(f"named volumes, or the mount of the type {given.get('Type')!r} at {target!r}")


def _add_storage(options: Options, config: Mapping[str, Any], host: Mapping[str, Any]) -> None:
    mounts = [docker_options.tmpfs(*each) for each in (host.get("Tmpfs") or {}).items()]
    options.directories += (posixpath.normpath(f"/{x.lstrip('/')}") for x in config["Volumes"])
    for text in words("Binds", host.get("Binds")):
        _add_short_bind(options, text)
    for each in host.get("Mounts") or ():
        _add_mount(options, mounts, each)
    if len(options.binds) > MAX_BINDS:
        raise HttpError(400, f"a container can have {MAX_BINDS} bind mounts")
    targets = [each.target for each in options.binds] + [each["target"] for each in mounts]
    for one, other in itertools.permutations(range(len(targets)), 2):
        has_bind = min(one, other) < len(options.binds)
        if has_bind and PurePosixPath(targets[one]).is_relative_to(targets[other]):
            refuse(f"the mount at {targets[one]!r} within that at {targets[other]!r}")
    options.directories = [
        each
        for each in options.directories
        if not any(PurePosixPath(each).is_relative_to(target) for target in targets)
    ]
    options.run_args["mounts"] = mounts


def _hosts(entries: list[str]) -> str:
    lines = []
    for each in entries:
        name, _, address = each.replace("=", ":", 1).partition(":")
        if address == "host-gateway":
            refuse(f"`host-gateway`, since no sandbox can reach its host, for {name!r}")
        if not address or len(each.split()) != 1:
            raise HttpError(400, f"{each!r} is not NAME:ADDRESS")
        lines.append(f"{address.strip('[]')}\t{name}\n")
    return "".join(lines)


def _warnings(host: Mapping[str, Any]) -> list[str]:
    warnings = []
    added = {each.upper().removeprefix("CAP_") for each in words("CapAdd", host.get("CapAdd"))}
    if beyond := added - _CAPABILITIES - {"SYS_ADMIN"}:
        refuse(f"the capability {min(beyond)}")
    if "SYS_ADMIN" in added:
        warnings.append("DSec does not grant the capability SYS_ADMIN.")
    if host.get("Ulimits"):
        warnings.append("DSec does not set ulimits.")
    return warnings


def options_of(given: Mapping[str, Any], config: Mapping[str, Any]) -> Options:
    """Translate the body of a create, whose merged `Config` is `config`."""
    host = given.get("HostConfig") or {}
    refuse_others(given, _CONFIG)
    refuse_others(host, _HOST_CONFIG | _WITHOUT_EFFECT)
    endpoints = (given.get("NetworkingConfig") or {}).get("EndpointsConfig") or {}
    if _is_set(endpoints) or endpoints.keys() - {*_ONLY["NetworkMode"]}:
        refuse("networks of a container's own, or settings for them")
    if (driver := (host.get("LogConfig") or {}).get("Type")) not in (None, "", "json-file", "none"):
        refuse(f"the log driver {driver!r}")
    ports.bindings_of(config, host)

    options = Options(hosts=_hosts(words("ExtraHosts", host.get("ExtraHosts"))))
    options.warnings = _warnings(host)
    is_closed = host.get("NetworkMode") == "none" or given.get("NetworkDisabled")
    from_labels = _from_labels(config["Labels"])
    if is_closed and from_labels.get("network_rules"):
        raise HttpError(400, "give the network `none` or dsec.network_rules, and not both")
    options.run_args = {
        "env": variables(config["Env"]),
        "init_user": config["User"] or None,
        "workdir": config["WorkingDir"] or None,
        "hostname": config["Hostname"] or None,
        "network_rules": {} if is_closed else {"*": True},
        **_limits(host),
        **from_labels,
    }
    _add_storage(options, config, host)
    return options
