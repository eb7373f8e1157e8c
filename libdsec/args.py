"""What a sandbox is made from. The node checks the values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from libdsec.errors import InvalidArgument


@dataclass
class DSecContainerRunArgs:
    """A container. `docs/sdk.md` describes each field; None always means the default."""

    container_image: str
    memory_limit_mb: int | None = 4096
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
    network_rules: Mapping[str, bool] | None = None
    group: str | None = None
    aliases: Sequence[str] | None = None
    protected_paths: Sequence[str] | None = None
    hidden_paths: Sequence[str] | None = None
    key: str | None = None
    replay: bool = False
    secrets: Sequence[str] | None = field(default=None, repr=False)


@dataclass
class DSecRolloutArgs:
    """An agent loop that runs on the node. `docs/rollouts.md` describes each field."""

    worker: DSecContainerRunArgs
    command: str | Sequence[str]
    sandbox: DSecContainerRunArgs | None = None
    files: Mapping[str, bytes | str] | None = None
    timeout: float | None = None
    images: Sequence[str] | None = None
    max_sandboxes: int = 8
    job: str | None = None
    key: str | None = None
    replay: bool = False


def to_wire(args: object) -> dict[str, Any]:
    if not isinstance(args, DSecContainerRunArgs):
        raise InvalidArgument(f"expected DSecContainerRunArgs, not {type(args).__name__}")
    return {name: value for name, value in vars(args).items() if value is not None}
