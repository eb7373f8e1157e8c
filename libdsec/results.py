"""The values that calls return."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

Outcome = Literal[
    "exited",
    "signaled",
    "timed_out",
    "out_of_memory",
    "compile_error",
    "ungradable",
    "tests_failed",
]
Fault = Literal["agent", "caller", "platform"]
State = Literal["running", "paused", "ended"]
T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    """How a command ended. However badly the program did, it gives one of these."""

    exit_code: int
    """This is 128 + N after signal N, and never 0 after a timeout."""
    outcome: Outcome
    stdout_bytes: bytes
    stderr_bytes: bytes
    truncated: bool
    """Whether a stream passed `max_output_bytes`, so that only its head and tail are here."""
    duration_s: float
    cpu_time_s: float
    stalled_s: float
    """How long it waited for a CPU or for memory, by causes outside the sandbox's limits."""
    oom_kills: int
    """How many of the command's processes, children included, were killed for memory."""

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


def ungradable(reason: str) -> Result:
    """Return the result of a grading for which the agent's work could not be copied."""
    return Result(
        exit_code=125,
        outcome="ungradable",
        stdout_bytes=b"",
        stderr_bytes=reason.encode(),
        truncated=False,
        duration_s=0,
        cpu_time_s=0,
        stalled_s=0,
        oom_kills=0,
    )


@dataclass(frozen=True)
class Verdict(Result):
    """How a grader's command ended. If the work could not be copied, it is `ungradable`."""

    files: dict[str, bytes] = field(default_factory=dict)
    """The content of each of `fetch_files` that the command left."""
    grader_id: str = ""
    failed_tests: dict[str, str] = field(default_factory=dict)
    """Each of `required_tests` that has not passed: "failed", "error", "skipped" or "missing"."""
    changed_hooks: list[str] = field(default_factory=list)
    """The files that a test runner loads by itself, and that the agent has changed."""
    left_out_hooks: list[str] = field(default_factory=list)
    """Those of them that the grader had as they were before the agent's work."""


@dataclass(frozen=True)
class FnCallResult(Result):
    """How a function call ended. After a `compile_error`, the rest is the compiler's."""

    memory_peak_bytes: int = 0
    """The most that any one of its processes had resident."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The content of each of `fetch_files` that the program left."""
    compile_result: Result | None = None


@dataclass(frozen=True)
class PlatformFault:
    """A failure of the platform that touched a sandbox, so that its reward cannot be trusted."""

    cause: str
    """What went wrong, for people to read."""
    first_at: float
    last_at: float
    """When it began and when it was last seen, in seconds since the epoch."""
    part: str = ""
    """The part of the platform that failed, such as "store" or "disk"."""


@dataclass(frozen=True)
class SandboxInfo:
    """A sandbox's state, and the settings in force. Times are seconds since the epoch."""

    id: str
    state: State
    backend: str
    container_image: str
    image_digest: str
    created_at: float
    memory_limit_mb: int
    cpu_cores_limit: float | None
    pids_limit: int
    disk_limit_mb: int | None
    shm_size_mb: int
    ttl_running_stop: float
    init_user: str
    workdir: str
    hostname: str
    qos: str
    job: str | None
    labels: dict[str, str]
    ended_at: float | None = None
    reason: str | None = None
    fault: Fault | None = None
    detail: str | None = None
    """More on why it ended, for people to read."""
    layers: list[str] = field(default_factory=list)
    layer_digests: list[str] = field(default_factory=list)
    """What each of `layers` stood for when it was made."""
    on_idle: Literal["stop", "pause"] = "stop"
    ttl_paused_stop: float = 86400
    ksm: bool = False
    ksm_fixed_layout: bool = False
    numa_node: int | None = None
    """The NUMA node that it is confined to, on a host that has several."""
    key: str | None = None
    parent: str | None = None
    """The sandbox that it was forked from."""
    rollout: str | None = None
    """The rollout that it belongs to."""
    network_rules: dict[str, Any] = field(default_factory=dict)
    address: str | None = None
    """Its IPv4 address, once it has a network interface. Only its group can reach that."""
    group: str | None = None
    aliases: list[str] = field(default_factory=list)
    protected_paths: list[str] = field(default_factory=list)
    hidden_paths: list[str] = field(default_factory=list)
    graded: str | None = None
    """If it is a grader, the sandbox whose work it has."""
    gpus: int = 0
    gpu_mode: str = "exclusive"
    gpu_names: list[str] = field(default_factory=list)
    is_emulated: bool = False
    """Whether it is a VM on a host with no hardware virtualisation, and so many times slower."""
    project: str = "default"
    node: str = ""
    """The id of the node that has it."""
    platform_faults: list[PlatformFault] = field(default_factory=list)
    """Every platform fault that has touched it, during a call or between calls, oldest first."""
    mounts: list[dict[str, Any]] = field(default_factory=list)
    keep_disk: str = "never"

    def __post_init__(self) -> None:
        # The faults arrive as plain maps from the wire and from the node's records.
        if faults := self.platform_faults:
            decoded = [from_wire(PlatformFault, x) if isinstance(x, dict) else x for x in faults]
            object.__setattr__(self, "platform_faults", decoded)


@dataclass(frozen=True)
class Event:
    """What a sandbox has tried or run into. `docs/reward-integrity.md` lists the kinds."""

    kind: str
    subject: str
    count: int
    first_at: float
    last_at: float


@dataclass(frozen=True)
class Stats:
    """What a sandbox has used."""

    cpu_time_s: float
    memory_bytes: int
    """Its memory as its limit counts it, which includes the files that it has cached."""
    memory_peak_bytes: int
    disk_bytes: int | None
    """What its changes take, without its image."""
    processes: int
    threads: int
    """Its threads, which is what `pids_limit` counts."""
    swapped_bytes: int = 0


@dataclass(frozen=True)
class Paused:
    """What a pause has done, summed over its sandboxes."""

    sandboxes: int
    freed_bytes: int
    resident_bytes: int
    """What is still in memory."""
    swapped_bytes: int
    note: str | None
    """Why little was freed, if the node knows."""


@dataclass(frozen=True)
class ProcessInfo:
    """A process that `spawn` started, or the main one."""

    id: str
    pid: int
    argv: list[str]
    """The first 2 KiB of its arguments."""
    pty: bool
    started_at: float
    running: bool


@dataclass(frozen=True)
class FileInfo:
    """What `stat` and `list_dir` say about a file."""

    name: str
    """Bytes that are not UTF-8 come as surrogate escapes, so it can be passed back."""
    type: Literal["file", "directory", "symlink", "fifo", "socket", "device"]
    size: int
    mode: int
    """The permission bits."""
    uid: int
    gid: int
    mtime_ns: int
    link_target: str | None

    @property
    def is_dir(self) -> bool:
        return self.type == "directory"

    @property
    def mtime(self) -> float:
        return self.mtime_ns / 1e9


@dataclass
class Transfer:
    """What an upload or a download has copied."""

    entries: int = 0
    bytes: int = 0
    skipped: list[str] = field(default_factory=list)
    """The FIFOs, sockets and devices in a tree, by their paths from its top."""


@dataclass(frozen=True)
class HttpResponse:
    """The response to `Sandbox.http`."""

    status: int
    headers: dict[str, str]
    """Names are in lower case, and the values of a repeated one are joined with commas."""
    raw_headers: list[tuple[str, str]]
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass(frozen=True)
class ImageInfo:
    """An image or a layer in the store."""

    name: str
    digest: str
    size_bytes: int
    created_at: float
    source: str
    config: dict[str, Any] = field(default_factory=dict)
    """The `config` object of the OCI image: `Env`, `User`, `WorkingDir` and so on."""
    kind: Literal["image", "layer"] = "image"


@dataclass(frozen=True)
class LayerInfo:
    """One of the file systems that a root is made of, and what the node has of it."""

    digest: str
    size_bytes: int
    stored_bytes: int
    """Its compressed size, with the chunks that it shares with other layers."""
    cached_bytes: int
    mounted: Literal["lazy", "whole"] | None
    prefetch_chunks: int | None
    """The length of its prefetch list, or None until a run has been recorded."""


@dataclass(frozen=True)
class ImageDetails:
    """An image, with the layers that it is made of."""

    image: ImageInfo
    layers: list[LayerInfo]
    """The lowest layer comes first."""


@dataclass(frozen=True)
class Collected:
    """What `gc_images` has removed from the store."""

    layers: int
    packs: int
    bytes: int


@dataclass(frozen=True)
class Snapshot:
    """What `pack_diff` has stored."""

    name: str
    digest: str
    size_bytes: int
    """The size of the layers with the changes."""
    stored_bytes: int
    """What the store did not have yet, compressed."""
    dropped: dict[str, str]
    """The first 10,000 paths that were left out, each with the reason."""
    dropped_count: int


@dataclass(frozen=True)
class RolloutInfo:
    """The state of a rollout that has not been collected."""

    id: str
    job: str | None
    key: str | None
    worker_id: str
    sandbox_id: str | None
    created_at: float
    has_ended: bool
    model_calls: int
    waiting: int
    """How many of its model calls wait for an answer."""


@dataclass(frozen=True)
class NodeInfo:
    """Which daemon a client has reached, and how many sandboxes that has."""

    node_id: str
    version: str
    pid: int
    cgroup_version: int
    sandboxes: int
    cleaning: int
    """Sandboxes that have ended, and whose cgroups and files are still being removed."""
    draining: bool
    preparing: int = 0
    """Parts of future sandboxes that the node is about to make, or is making."""
    shard_pids: Sequence[int] = ()
    """The processes that own its sandboxes. On a node with one shard, that is `pid` itself."""


@dataclass(frozen=True)
class NodeLoad:
    """How busy a node is, and how its memory is used."""

    paused: int
    waiting: int
    """How many creates are queued for capacity."""
    memory_bytes: int
    """The memory for all its sandboxes together."""
    available_bytes: int
    swapped_bytes: int
    merged_bytes: int
    """What KSM saves, on the whole host."""
    memory_pressure: float
    """The share of the last ten seconds in which some sandbox waited for memory."""


@dataclass(frozen=True)
class ClusterNode:
    """A node, as its cluster's coordinator sees it."""

    id: str
    name: str
    address: str
    state: Literal["up", "draining", "down"]
    sandboxes: int
    load: float
    """This runs from 0, and 1 means full."""
    backends: list[str]
    gpus: int
    labels: dict[str, str]
    reserved_for: str | None


@dataclass(frozen=True)
class Project:
    """A part of a cluster that has its own sandboxes, permissions and quotas."""

    name: str
    permissions: list[str]
    """The permissions in force, which its parents may have narrowed."""
    quotas: dict[str, float]
    used: dict[str, float]
    """What it uses of each quota, together with its subprojects."""


@dataclass(frozen=True)
class Token:
    """A credential that lets its holder act as a project."""

    id: str
    project: str
    permissions: list[str]
    expires_at: float
    issuer: str | None
    """The id of the token that made it. It ends with that one."""
    note: str
    secret: str | None = field(default=None, repr=False)
    """The value for DSEC_TOKEN. It is given once, when the token is made."""


@dataclass(frozen=True)
class Progress:
    """One stage of long work. `done` and `total` count bytes; `total` is None if unknown."""

    stage: str
    done: int = 0
    total: int | None = None


def from_wire(kind: type[T], fields: dict[str, Any]) -> T:
    """Build a dataclass from a map, less any field that only a newer node knows."""
    known = vars(kind)["__dataclass_fields__"]
    if not fields.keys() <= known.keys():
        fields = {name: value for name, value in fields.items() if name in known}
    return kind(**fields)
