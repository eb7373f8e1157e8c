"""Checks a create's arguments, and settles them against the image's own settings."""

import posixpath
import re
import time
from collections.abc import Sequence
from typing import Any

from dsec.dsecd.core.usage import LOCAL, Caller
from dsec.dsecd.host import gpus
from dsec.dsecd.lifecycle import guards
from dsec.dsecd.sandboxes.common_checks import (
    MAX_WORD_BYTES,
    environment,
    key,
    labels,
    layer_names,
    variables_of,
)
from dsec.dsecd.sandboxes.sandbox import Setup
from dsec.dsecd.trajectories import secrets
from dsec.dsecd.vms import settings as vm_settings
from dsec.dsecd.vms.vms import MAX_MEMORY_MB, VmRequest
from dsec.isolation.cgroups import CLASSES
from dsec.isolation.network.rules import NAME, Rules
from dsec.lazyfs.names import canonical_name
from dsec.lazyfs.store.catalog import Image
from dsec.memory.node_memory import NodeMemory
from libdsec import checks, memory_limits
from libdsec.args import BACKENDS
from libdsec.errors import InvalidArgument
from libdsec.results import SandboxInfo

MAX_INIT_BYTES = 64 << 10
MIN_DISK_MB = 8
_MAX_MB = 1 << 30
_HOSTNAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")

_DEFAULTS_OF = {backend: vm_settings.defaults(backend) for backend in BACKENDS}
_KNOWN_TO = {backend: frozenset(defaults) for backend, defaults in _DEFAULTS_OF.items()}
_DEFAULTS = {name: value for each in _DEFAULTS_OF.values() for name, value in each.items()}
_DEFAULTS["memory_limit_mb"] = memory_limits.SANDBOX_DEFAULT_MB


def _command(name: str, value: object) -> str | list[str] | None:
    """Shell text, or a program and its arguments."""
    if value is None or value is False:
        return None
    if isinstance(value, str):
        return checks.text(name, value, MAX_WORD_BYTES)
    if not isinstance(value, list):
        raise InvalidArgument(f"{name} must be shell text or a list of words")
    return [checks.text(f"a word of {name}", word, MAX_WORD_BYTES) for word in value]


def _words(command: str | list[str] | None) -> list[str]:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else command or []


def _healthcheck_of(image: Image) -> str | list[str]:
    match image.config.get("Healthcheck"):
        case {"Test": ["CMD-SHELL", text]}:
            shell = _command("the image's Shell", image.config.get("Shell")) or ["/bin/sh", "-c"]
            return _words(_command("the image's health check", [*_words(shell), text]))
        case {"Test": ["CMD", *argv]} if argv:
            return _words(_command("the image's health check", argv))
    raise InvalidArgument(f"healthcheck is True, but {image.name} has no health check")


def _group(given: object, aliases: object) -> tuple[str | None, list[str]]:
    names = [checks.text("an alias", each).lower() for each in checks.items("aliases", aliases, 32)]
    for name in names:
        if not NAME.fullmatch(name):
            raise InvalidArgument(f"aliases has {name[:300]!r}, which is not a host's name")
    if given == "" or (given is None and names):
        raise InvalidArgument("group must be a name" if given == "" else "aliases need a group")
    return None if given is None else checks.text("group", given, 256), names


def set_fields(given: object) -> dict[str, Any]:
    """Those of a create's that make it what it is, so that a replay has to repeat them."""
    fields = given.items() if isinstance(given, dict) else ()
    return {
        name: value
        for name, value in fields
        if name != "replay" and value not in (None, _DEFAULTS.get(name))
    }


class RunArgs:
    found_images: Sequence[Image] = ()
    local_layers: Sequence[str] = ()
    local_at: int | None = None
    moved_id: str | None = None

    def __init__(self, given: object, rollout: str | None = None, caller: Caller = LOCAL) -> None:
        if not isinstance(given, dict):
            raise InvalidArgument("args must be a map")
        self.caller = caller
        self.backend = vm_settings.backend_of(given)
        checks.only(given, _KNOWN_TO[self.backend])
        args = _DEFAULTS | {name: value for name, value in given.items() if value is not None}
        machine = vm_settings.checked(self.backend, args)
        root = "disk_image" if self.backend == "vm" else "container_image"
        self.image = canonical_name(checks.text(root, given.get(root)))
        self.layers = layer_names(args["layers"])
        self.rules = Rules({} if args["network_rules"] is None else args["network_rules"])
        self.group, aliases = _group(args["group"], args["aliases"] or [])

        memory = memory_limits.checked(args["memory_limit_mb"])
        self._has_memory_limit = given.get("memory_limit_mb") is not None
        up_to = args["memory_up_to_mb"]
        self._up_to_mb = None if up_to is None else memory_limits.checked(up_to, "memory_up_to_mb")
        cores, shm, job = args["cpu_cores_limit"], args["shm_size_mb"], args["job"]
        self.key, self.replay = key(args["key"]), checks.flag("replay", args["replay"])
        if self.replay and self.key is None:
            raise InvalidArgument("replay needs a key")
        self.origin = set_fields(given)
        self._secrets = secrets.checked(args["secrets"] or [])
        on_idle = args["on_idle"] or ("pause" if self.key or rollout else "stop")
        disk, self.gpus = args["disk_limit_mb"], gpus.Request.of(args)
        self._settings: dict[str, Any] = {
            "cpu_cores_limit": (
                None if cores is None else checks.number("cpu_cores_limit", cores, 0.01, 4096)
            ),
            "pids_limit": checks.integer("pids_limit", args["pids_limit"], 1, 1 << 22),
            "disk_limit_mb": (
                None
                if disk is None
                else checks.integer("disk_limit_mb", disk, MIN_DISK_MB, 1 << 23)
            ),
            "ttl_running_stop": checks.seconds("ttl_running_stop", args["ttl_running_stop"]),
            "ttl_paused_stop": checks.seconds("ttl_paused_stop", args["ttl_paused_stop"]),
            "on_idle": checks.choice("on_idle", on_idle, ("stop", "pause")),
            "qos": checks.choice("qos", args["qos"], CLASSES),
            "ksm": checks.flag("ksm", args["ksm"]),
            "ksm_fixed_layout": checks.flag("ksm_fixed_layout", args["ksm_fixed_layout"]),
            "job": None if job is None else checks.text("job", job, 256),
            "labels": labels(args["labels"] or {}),
            "key": self.key,
            "rollout": rollout,
            "project": caller.project,
            "network_rules": self.rules.given,
            "gpus": self.gpus.number,
            "gpu_mode": self.gpus.mode,
            "group": self.group,
            "aliases": aliases,
            "protected_paths": guards.checked("protected_paths", args["protected_paths"] or []),
            "hidden_paths": guards.checked("hidden_paths", args["hidden_paths"] or []),
        }
        self.job: str | None = self._settings["job"]
        self.cores: float | None = self._settings["cpu_cores_limit"]
        self.memory_mb = memory
        self._shm_mb = None if shm is None else checks.integer("shm_size_mb", shm, 1, _MAX_MB)
        self.node_labels = checks.text_map("node_labels", args["node_labels"] or {}, 64, 1024)
        self.ksm: bool = self._settings["ksm"]
        disk = self._settings["disk_limit_mb"]
        self.vm = VmRequest(machine, memory, self.cores, disk) if machine else None
        if self._settings["ksm_fixed_layout"] and not self.ksm:
            raise InvalidArgument("ksm_fixed_layout needs ksm")
        self._user = (
            "" if args["init_user"] is None else checks.user("init_user", args["init_user"])
        )
        self._env = environment("env", args["env"] or {})
        self._shell_init = checks.text("shell_init", args["shell_init"] or "", MAX_INIT_BYTES)
        self._command = _command("command", args["command"])
        self._entrypoint, self._healthcheck = (
            args[name] is True or _command(name, args[name])
            for name in ("entrypoint", "healthcheck")
        )
        self._workdir = checks.text("workdir", args["workdir"] or "")
        self._hostname = checks.text("hostname", args["hostname"] or "")
        if self._hostname and not _HOSTNAME.fullmatch(self._hostname):
            raise InvalidArgument(
                f"hostname must be up to 64 letters, digits, dots or dashes, not {self._hostname!r}"
            )

    def fit_memory_limit(self, memory: NodeMemory) -> None:
        """Refuse a limit that is too large for this node, or choose a default that fits it."""
        if self._has_memory_limit:
            memory.budget.check_limit(self.memory_mb)
            return
        self.memory_mb = memory.budget.default_limit_mb(memory_limits.SANDBOX_DEFAULT_MB)
        if self._up_to_mb is not None:
            # A quota counts limits, and a few large ones would use it up.
            if not self.caller.has_memory_quota:
                self.memory_mb = max(self.memory_mb, memory.deliverable_limit_mb())
            self.memory_mb = min(self.memory_mb, self._up_to_mb)
        if self.vm:
            self.memory_mb = min(self.memory_mb, MAX_MEMORY_MB)
            self.vm = self.vm._replace(memory_mb=self.memory_mb)

    def _main(self, image: Image) -> str | list[str] | None:
        """As under Docker, the command becomes the entry point's arguments."""
        if self._entrypoint in ("", [""]):
            return self._command
        if isinstance(self._entrypoint, bool):
            of_image = (
                _command(f"the image's {name}", image.config.get(name))
                for name in ("Entrypoint", "Cmd")
            )
            entrypoint, default = map(_words, of_image)
            entrypoint = [] if entrypoint == [""] else entrypoint
            if not (argv := entrypoint + (_words(self._command) or default)):
                raise InvalidArgument(f"entrypoint is True, but {image.name} has nothing to run")
            return argv
        if isinstance(self._entrypoint, str):
            return [self._entrypoint, *_words(self._command)]
        return self._entrypoint + _words(self._command) if self._entrypoint else self._command

    def settle(
        self, sandbox_id: str, images: Sequence[Image], numa_node: int | None = None
    ) -> tuple[SandboxInfo, Setup]:
        """`images` are the image, and then the layers."""
        image = images[0]
        config = image.config
        info = SandboxInfo(
            id=sandbox_id,
            state="running",
            backend=self.backend,
            container_image=self.image,
            image_digest=image.digest,
            created_at=time.time(),
            init_user=self._user or config.get("User") or "root",
            workdir=_workdir(config.get("WorkingDir") or "", self._workdir),
            hostname=self._hostname or sandbox_id[:12],
            numa_node=numa_node,
            layers=self.layers,
            layer_digests=[layer.digest for layer in images[1:]],
            memory_limit_mb=self.memory_mb,
            shm_size_mb=self._shm_mb or self.memory_mb // 2,
            **self._settings,
        )
        variables = {"PYTHONHASHSEED": "0"} if info.ksm_fixed_layout else {}
        variables |= variables_of(image, info.hostname) | self._env
        check = self._healthcheck
        healthcheck = _healthcheck_of(image) if isinstance(check, bool) else check
        main = self._main(image)
        return info, Setup(variables, self._shell_init, main, healthcheck, secrets=self._secrets)


def _workdir(of_image: str, given: str) -> str:
    return posixpath.join("/", of_image, given).rstrip("/") or "/"
