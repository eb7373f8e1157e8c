"""The arguments that sandboxes, function calls and rollouts are made from. The node checks them."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Required, TypedDict

from libdsec._inputs import Content
from libdsec.errors import InvalidArgument


class PackageRule(TypedDict, total=False):
    """A network rule for a package service, in place of True, that lets only some packages by."""

    withhold: Sequence[str]
    released_before: str | datetime.date
    """This is in UTC, unless it says otherwise. A date stands for its first moment."""


NetworkRules = Mapping[str, bool | PackageRule]


class Mount(TypedDict, total=False):
    """A tmpfs or a shared volume in a container. `docs/sdk.md` describes each key."""

    type: Required[Literal["tmpfs", "volume", "own"]]
    target: Required[str]
    read_only: bool
    name: str
    size_mb: int
    mode: int
    uid: int
    gid: int
    noexec: bool


@dataclass
class _FromImage:
    container_image: str


@dataclass
class _FromDisk:
    disk_image: str


@dataclass
class _Settings:
    """What every sandbox has. `docs/sdk.md` describes each field; None always means the default."""

    memory_limit_mb: int | None = None
    cpu_cores_limit: float | None = None
    pids_limit: int | None = 4096
    shm_size_mb: int | None = None
    ttl_running_stop: float | None = 1800
    init_user: str | None = None
    env: Mapping[str, str] | None = None
    workdir: str | None = None
    hostname: str | None = None
    job: str | None = None
    labels: Mapping[str, str] | None = None
    disk_limit_mb: int | None = None
    shell_init: str | None = None
    command: str | Sequence[str] | None = None
    entrypoint: bool | str | Sequence[str] | None = None
    healthcheck: bool | str | Sequence[str] | None = None
    layers: Sequence[str] | None = None
    on_idle: Literal["stop", "pause"] | None = None
    ttl_paused_stop: float | None = 86400
    qos: Literal["best_effort", "latency_sensitive"] | None = "best_effort"

    # A node that cannot honour one of these raises Unsupported.
    ksm: bool = False
    ksm_fixed_layout: bool = False
    network_rules: NetworkRules | None = None
    group: str | None = None
    aliases: Sequence[str] | None = None
    protected_paths: Sequence[str] | None = None
    hidden_paths: Sequence[str] | None = None
    key: str | None = None
    replay: bool = False
    secrets: Sequence[str] | None = field(default=None, repr=False)
    gpus: int = 0
    gpu_mode: Literal["exclusive", "shared"] = "exclusive"
    node_labels: Mapping[str, str] | None = None

    memory_up_to_mb: int | None = field(default=None, kw_only=True)
    mounts: Sequence[Mount] | None = field(default=None, kw_only=True)
    keep_disk: Literal["never", "failed", "always"] | None = field(default="never", kw_only=True)


@dataclass
class DSecContainerRunArgs(_Settings, _FromImage):
    """The arguments of a container. `docs/sdk.md` describes each field."""


@dataclass
class DSecMicroVMRunArgs(_Settings, _FromImage):
    """The arguments of a microVM, which runs a container's image under a kernel of its own.

    `docs/vms.md` describes the fields that a container lacks.
    """

    layer_device: Literal["pmem", "blk"] = "pmem"
    data_disk_mb: int | None = None
    data_disk_path: str = "/var/lib/docker"


@dataclass
class DSecVMRunArgs(_Settings, _FromDisk):
    """The arguments of a full VM, which boots a whole system from its own disk.

    `docs/vms.md` describes the fields that a container lacks.
    """

    firmware: Literal["bios", "uefi"] = "bios"
    aether: bool = True
    plain_devices: bool = False


RunArgs = DSecContainerRunArgs | DSecMicroVMRunArgs | DSecVMRunArgs
BACKENDS: dict[str, type[RunArgs]] = {
    "container": DSecContainerRunArgs,
    "microvm": DSecMicroVMRunArgs,
    "vm": DSecVMRunArgs,
}
IMAGE_ARGUMENTS = {backend: fields(kind)[0].name for backend, kind in BACKENDS.items()}
"""For each backend, the run argument that names what a sandbox starts from. It is the first."""


@dataclass
class DSecFnCallArgs:
    """A program to run once, with its limits. `docs/fncall.md` describes each field."""

    container_image: str
    code: str | bytes
    language: str = "python"
    stdin: Content | None = None
    files: Mapping[str, Content] | None = None
    preload: Sequence[str] | None = None
    timeout: float = 30
    queue_timeout: float | None = None
    fetch_files: Sequence[str] | None = None
    cpu_timeout: float | None = None
    compile_timeout: float = 60
    memory_limit_mb: int | None = None
    max_output_bytes: int = 16 << 20
    layers: Sequence[str] | None = None
    env: Mapping[str, str] | None = None
    qos: Literal["best_effort", "latency_sensitive"] = "best_effort"
    gpus: int = 0
    gpu_mode: Literal["exclusive", "shared"] = "exclusive"
    job: str | None = None


@dataclass
class DSecRolloutArgs:
    """An agent loop that runs on the node. `docs/rollouts.md` describes each field."""

    worker: DSecContainerRunArgs
    command: str | Sequence[str]
    sandbox: RunArgs | None = None
    files: Mapping[str, Content] | None = None
    timeout: float | None = None
    images: Sequence[str] | None = None
    max_sandboxes: int = 8
    job: str | None = None
    key: str | None = None
    replay: bool = False


def rules_to_wire(rules: object) -> Any:
    def plain(rule: object) -> object:
        date = rule.get("released_before") if isinstance(rule, dict) else None
        if isinstance(rule, dict) and isinstance(date, datetime.date):
            return rule | {"released_before": date.isoformat()}
        return rule

    return (
        {key: plain(rule) for key, rule in rules.items()} if isinstance(rules, Mapping) else rules
    )


def to_wire(args: object, wanted: str | None = None) -> dict[str, Any]:
    """Return run arguments as the map that a create sends. A VM's includes its `backend`."""
    kinds = {wanted: BACKENDS[wanted]} if wanted else BACKENDS
    for backend, kind in kinds.items():
        if isinstance(args, kind):
            given = vars(args) | {"network_rules": rules_to_wire(args.network_rules)}
            given["backend"] = None if backend == "container" else backend
            if args.keep_disk == "never":  # An older node does not know the argument.
                del given["keep_disk"]
            return {name: value for name, value in given.items() if value is not None}
    expected = " or ".join(kind.__name__ for kind in kinds.values())
    raise InvalidArgument(f"expected {expected}, not {type(args).__name__}")
