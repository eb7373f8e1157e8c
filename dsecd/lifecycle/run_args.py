"""Checks a create's run arguments, and turns them into a sandbox's specification."""

import dataclasses
import re
from typing import Any

from dsec.dsecd.backends.table import BACKENDS
from dsec.dsecd.core.usage import LOCAL, Caller
from dsec.dsecd.host import gpus
from dsec.dsecd.lifecycle import guards, mounts
from dsec.dsecd.lifecycle.image_settings import Command, Overrides, checked_command
from dsec.dsecd.lifecycle.spec import MemoryLimit, SandboxSpec
from dsec.dsecd.sandboxes import common_checks
from dsec.dsecd.sandboxes.sandbox import Setup
from dsec.dsecd.trajectories import secrets
from dsec.isolation.cgroups import CLASSES
from dsec.isolation.network.rules import NAME, Rules, parse_rules
from dsec.lazyfs.names import canonical_name
from libdsec import args as sdk_args
from libdsec import checks, memory_limits
from libdsec.errors import InvalidArgument, Unsupported
from libdsec.results import SandboxInfo

MAX_INIT_BYTES = 64 << 10
MIN_DISK_MB = 8
_HOSTNAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")

_FIELDS_OF = {name: dataclasses.fields(kind) for name, kind in sdk_args.BACKENDS.items()}
_KNOWN_TO = {
    name: frozenset(["backend", *(field.name for field in fields)])
    for name, fields in _FIELDS_OF.items()
}
_DEFAULTS: dict[str, Any] = {
    **{field.name: field.default for fields in _FIELDS_OF.values() for field in fields},
    "backend": "container",
    "memory_limit_mb": memory_limits.SANDBOX_DEFAULT_MB,
}


def set_fields(given: object) -> dict[str, Any]:
    """Return the arguments that make a create what it is, and that a replay has to repeat."""
    fields = given.items() if isinstance(given, dict) else ()
    return {
        name: value
        for name, value in fields
        if name != "replay" and value not in (None, _DEFAULTS.get(name))
    }


def _optional_integer(args: dict[str, Any], name: str, least: int, most: int) -> int | None:
    return None if args[name] is None else checks.integer(name, args[name], least, most)


def _group(given: object, aliases: object) -> tuple[str | None, list[str]]:
    names = [checks.text("an alias", each).lower() for each in checks.items("aliases", aliases, 32)]
    for name in names:
        if not NAME.fullmatch(name):
            raise InvalidArgument(f"aliases has {name[:300]!r}, which is not a host's name")
    if given == "":
        raise InvalidArgument("group must be a name")
    if given is None and names:
        raise InvalidArgument("aliases need a group")
    return None if given is None else checks.text("group", given, 256), names


def default_hostname(sandbox_id: str) -> str:
    """Return the start of the id, with a letter added if it has none.

    The C library takes a name that has only digits for an address, and never looks it up.
    """
    start = sandbox_id[:12]
    return f"{start}x" if start.isdigit() else start


def _hostname(given: object) -> str:
    hostname = checks.text("hostname", given or "")
    if hostname and not _HOSTNAME.fullmatch(hostname):
        raise InvalidArgument(
            f"hostname must be up to 64 letters, digits, dots or dashes, not {hostname!r}"
        )
    return hostname


def _workdir(given: object) -> str:
    workdir = checks.text("workdir", given or "")
    if workdir == "~" or workdir.startswith("~/"):
        raise InvalidArgument(f"workdir is {workdir!r}; write the home directory out")
    return workdir


def _command_or_true(name: str, value: object) -> Command | bool | None:
    return True if value is True else checked_command(name, value)


def _overrides(args: dict[str, Any]) -> Overrides:
    user = args["init_user"]
    return Overrides(
        user="" if user is None else checks.user("init_user", user),
        env=checks.environment("env", args["env"] or {}),
        command=checked_command("command", args["command"]),
        entrypoint=_command_or_true("entrypoint", args["entrypoint"]),
        healthcheck=_command_or_true("healthcheck", args["healthcheck"]),
        workdir=_workdir(args["workdir"]),
    )


def _draft_info(
    args: dict[str, Any],
    sandbox_id: str,
    rules: Rules,
    wanted_gpus: gpus.Request,
    project: str,
    rollout: str | None,
) -> SandboxInfo:
    key = common_checks.key(args["key"])
    if checks.flag("replay", args["replay"]) and key is None:
        raise InvalidArgument("replay needs a key")
    checks.choice("on_idle", args["on_idle"] or "stop", ("stop", "pause"))
    if checks.flag("ksm_fixed_layout", args["ksm_fixed_layout"]) and not args["ksm"]:
        raise InvalidArgument("ksm_fixed_layout needs ksm")
    image_argument = sdk_args.IMAGE_ARGUMENTS[args["backend"]]
    image = None if args[image_argument] is dataclasses.MISSING else args[image_argument]
    group, aliases = _group(args["group"], args["aliases"] or [])
    keep_disk = checks.choice("keep_disk", args["keep_disk"], ("never", "failed", "always"))
    if keep_disk != "never" and args["backend"] != "container":
        raise Unsupported("keep_disk is only for containers; a VM can be saved")
    cores = args["cpu_cores_limit"]
    if cores is not None:
        cores = checks.number("cpu_cores_limit", cores, 0.01, 4096)
    return SandboxInfo(
        id=sandbox_id,
        state="running",
        backend=args["backend"],
        container_image=canonical_name(checks.text(image_argument, image)),
        layers=common_checks.layer_names(args["layers"]),
        hostname=_hostname(args["hostname"]) or default_hostname(sandbox_id),
        memory_limit_mb=memory_limits.checked(args["memory_limit_mb"]),
        cpu_cores_limit=cores,
        pids_limit=checks.integer("pids_limit", args["pids_limit"], 1, 1 << 22),
        disk_limit_mb=_optional_integer(args, "disk_limit_mb", MIN_DISK_MB, 1 << 23),
        shm_size_mb=_optional_integer(args, "shm_size_mb", 1, 1 << 30) or 0,
        ttl_running_stop=checks.seconds("ttl_running_stop", args["ttl_running_stop"]),
        ttl_paused_stop=checks.seconds("ttl_paused_stop", args["ttl_paused_stop"]),
        on_idle=args["on_idle"] or ("pause" if key or rollout else "stop"),
        qos=checks.choice("qos", args["qos"], CLASSES),
        ksm=checks.flag("ksm", args["ksm"]),
        ksm_fixed_layout=args["ksm_fixed_layout"],
        job=None if args["job"] is None else checks.text("job", args["job"], 256),
        labels=checks.labels("labels", args["labels"] or {}),
        key=key,
        rollout=rollout,
        project=project,
        network_rules=rules.given,
        gpus=wanted_gpus.number,
        gpu_mode=wanted_gpus.mode,
        group=group,
        aliases=aliases,
        protected_paths=guards.checked("protected_paths", args["protected_paths"] or []),
        hidden_paths=guards.checked("hidden_paths", args["hidden_paths"] or []),
        mounts=mounts.checked(args["mounts"] or [], group),
        keep_disk=keep_disk,
        # The launch fills these in, and `shm_size_mb` too if that is 0.
        image_digest="",
        created_at=0,
        init_user="",
        workdir="",
    )


def to_spec(
    given: object,
    *,
    request_id: bytes = b"",
    sandbox_id: str = "",
    caller: Caller = LOCAL,
    rollout: str | None = None,
) -> SandboxSpec:
    """Check run arguments, and specify a new sandbox.

    Without the ids, the result serves only to look at what the arguments ask for.
    """
    if not isinstance(given, dict):
        raise InvalidArgument("args must be a map")
    backend = checks.choice("backend", given.get("backend", "container"), BACKENDS)
    checks.only(given, _KNOWN_TO[backend])
    args = _DEFAULTS | {name: value for name, value in given.items() if value is not None}
    settings = BACKENDS[backend].check_arguments(args)
    rules = parse_rules({} if args["network_rules"] is None else args["network_rules"])
    wanted_gpus = gpus.Request.of(args)
    has_limit = given.get("memory_limit_mb") is not None
    up_to_mb = args["memory_up_to_mb"]
    if up_to_mb is not None:
        up_to_mb = memory_limits.checked(up_to_mb, "memory_up_to_mb")
    return SandboxSpec(
        request_id=request_id,
        origin=set_fields(given),
        caller=caller,
        info=_draft_info(args, sandbox_id, rules, wanted_gpus, caller.project, rollout),
        setup=Setup(
            environment={},
            shell_init=checks.text("shell_init", args["shell_init"] or "", MAX_INIT_BYTES),
            main=None,
            healthcheck=None,
            secrets=secrets.checked(args["secrets"] or []),
            machine=settings,
        ),
        rules=rules,
        gpus=wanted_gpus,
        node_labels=checks.text_map("node_labels", args["node_labels"] or {}, 64, 1024),
        memory_limit=MemoryLimit.GIVEN if has_limit else MemoryLimit.DEFAULT,
        memory_up_to_mb=up_to_mb,
        overrides=_overrides(args),
    )
