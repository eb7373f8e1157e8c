"""The table of operations. `entry.Operation` explains each property.

The SDK, the daemon, its API for workers and the coordinator all look an operation up here, and a
test holds `docs/protocol.md` to it. `CONTRIBUTING.md` shows how to add an entry.
"""

from types import NoneType
from typing import Any

from libdsec.protocol import cluster_requests, replies, requests
from libdsec.protocol.entry import AnyOperation, Destination, Operation, Repeat, Rerun, or_nil
from libdsec.results import (
    Collected,
    Event,
    ImageDetails,
    ImageInfo,
    NodeInfo,
    NodeLoad,
    Paused,
    Project,
    Result,
    RolloutInfo,
    SandboxInfo,
    Snapshot,
    Stats,
    Token,
)
from libdsec.summaries import SandboxSummary

# The node

NODE_INFO = Operation(
    "node_info",
    requests.NoArguments,
    NodeInfo,
    route=Destination.EVERY_NODE,
    permission=None,
    repeat=Repeat.READ_ONLY,
    worker_allowed=True,
)
NODE_LOAD = Operation(
    "node_load",
    requests.NoArguments,
    NodeLoad,
    route=Destination.EVERY_NODE,
    permission=None,
    repeat=Repeat.READ_ONLY,
)
DRAIN = Operation(
    "drain",
    requests.Drain,
    NoneType,
    route=Destination.NODE_ONLY,
    permission="admin",
    repeat=Repeat.ANSWERED_FROM_DISK,
)

# A sandbox's life

CREATE = Operation(
    "create",
    requests.Create,
    str,
    route=Destination.PLACEMENT,
    permission="run",
    repeat=Repeat.SAFE_TO_REPEAT,
    worker_allowed=True,
    undoable=True,
    timed_by_node=True,
    creates_sandboxes=True,
    asks_for_access=True,
    described_by=("container_image", "parent"),
)
RESTORE = Operation(
    "restore",
    requests.Restore,
    str,
    route=Destination.PLACEMENT,
    permission="run",
    repeat=Repeat.SAFE_TO_REPEAT,
    undoable=True,
    timed_by_node=True,
    creates_sandboxes=True,
)
GIVE_UP = Operation(
    "give_up",
    requests.Abandon,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.SAFE_TO_REPEAT,
    worker_allowed=True,
)
LIST = Operation(
    "list",
    requests.ListSandboxes,
    NoneType,
    route=Destination.EVERY_NODE,
    permission=None,
    repeat=Repeat.READ_ONLY,
    worker_allowed=True,
    restartable=True,
)
ATTACH = Operation(
    "attach",
    requests.OnSandbox,
    str,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.READ_ONLY,
    worker_allowed=True,
)
INFO = Operation(
    "info",
    requests.OnSandbox,
    SandboxInfo,
    route=Destination.SANDBOX,
    permission=None,
    repeat=Repeat.READ_ONLY,
    worker_allowed=True,
)
STATS = Operation(
    "stats",
    requests.Stats,
    Stats,
    route=Destination.SANDBOX,
    permission=None,
    repeat=Repeat.READ_ONLY,
    worker_allowed=True,
)
PAUSE = Operation(
    "pause",
    requests.OnSandbox,
    Paused,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.ANSWERED_FROM_DISK,
    worker_allowed=True,
    logged=True,
)
RESUME = Operation(
    "resume",
    requests.OnSandbox,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.ANSWERED_FROM_DISK,
    worker_allowed=True,
    logged=True,
)
STOP = Operation(
    "stop",
    requests.OnSandbox,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.SAFE_TO_REPEAT,
    worker_allowed=True,
)
PAUSE_JOB = Operation(
    "pause_job",
    requests.OnJob,
    Paused,
    route=Destination.EVERY_NODE,
    permission="run",
    repeat=Repeat.ANSWERED_FROM_DISK,
)
RESUME_JOB = Operation(
    "resume_job",
    requests.OnJob,
    int,
    route=Destination.EVERY_NODE,
    permission="run",
    repeat=Repeat.ANSWERED_FROM_DISK,
)
STOP_JOB = Operation(
    "stop_job",
    requests.OnJob,
    int,
    route=Destination.EVERY_NODE,
    permission="run",
    repeat=Repeat.ANSWERED_FROM_DISK,
)
SET_NETWORK_RULES = Operation(
    "set_network_rules",
    requests.SetNetworkRules,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.ANSWERED_FROM_DISK,
    worker_allowed=True,
    logged=True,
    asks_for_access=True,
)
EVENTS = Operation(
    "events",
    requests.OnSandbox,
    list[Event],
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.READ_ONLY,
    worker_allowed=True,
    logged=True,
    rerun=Rerun.SKIP,
)
TRAJECTORY = Operation(
    "trajectory",
    requests.ReadTrajectory,
    replies.TrajectoryPage,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.READ_ONLY,
    worker_allowed=True,
    restartable=True,
)

# Outcomes

RECORD_REWARD = Operation(
    "record_reward",
    requests.RecordReward,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.ANSWERED_FROM_DISK,
    described_by=("value",),
    rerun=Rerun.SKIP,
)
SUMMARY = Operation(
    "summary",
    requests.OnSandbox,
    SandboxSummary,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.READ_ONLY,
)
SUMMARIES = Operation(
    "summaries",
    requests.Summaries,
    NoneType,
    route=Destination.EVERY_NODE,
    permission="run",
    repeat=Repeat.READ_ONLY,
    restartable=True,
)
JOB_CATEGORIES = Operation(
    "job_categories",
    requests.JobCategories,
    NoneType,
    route=Destination.EVERY_NODE,
    permission="run",
    repeat=Repeat.READ_ONLY,
    restartable=True,
)
DIFF = Operation(
    "diff",
    requests.Diff,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.READ_ONLY,
    restartable=True,
)

# Commands and sessions

RUN = Operation(
    "run",
    requests.Run,
    Result,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.REFUSED_BY_AETHER,
    worker_allowed=True,
    logged=True,
    judged=True,
    described_by=("argv", "script"),
)
OPEN_SESSION = Operation(
    "open_session",
    requests.OpenSession,
    str,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.REFUSED_BY_AETHER,
    worker_allowed=True,
    logged=True,
    judged=True,
    undoable=True,
)
RUN_IN_SESSION = Operation(
    "run_in_session",
    requests.RunInSession,
    Result,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.REFUSED_BY_AETHER,
    worker_allowed=True,
    logged=True,
    judged=True,
    described_by=("script",),
)
INTERRUPT = Operation(
    "interrupt",
    requests.OnSession,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.REFUSED_BY_AETHER,
    worker_allowed=True,
    logged=True,
)

# Processes and connections

SPAWN = Operation(
    "spawn",
    requests.Spawn,
    replies.Spawned,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.REFUSED_BY_AETHER,
    worker_allowed=True,
    logged=True,
    judged=True,
    undoable=True,
    described_by=("argv", "script"),
)
PROCESSES = Operation(
    "processes",
    requests.OnSandbox,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.READ_ONLY,
    worker_allowed=True,
    logged=True,
    judged=True,
    restartable=True,
    rerun=Rerun.IGNORE_OUTPUT,
)
READ = Operation(
    "read",
    requests.Read,
    or_nil(replies.Chunk),
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.READ_ONLY,
    worker_allowed=True,
    logged=True,
    judged=True,
    timed_by_node=True,
)
READ_BOTH = Operation(
    "read_both",
    requests.ReadBoth,
    replies.BothOutputs,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.READ_ONLY,
    judged=True,
)
INIT_STATUS = Operation(
    "init_status",
    requests.InitStatus,
    replies.InitStatus,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.READ_ONLY,
)
SET_NOTE = Operation(
    "set_note",
    requests.SetNote,
    SandboxInfo,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.SAFE_TO_REPEAT,
)
WRITE = Operation(
    "write",
    requests.Write,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.REFUSED_BY_AETHER,
    worker_allowed=True,
    logged=True,
)
WAIT = Operation(
    "wait",
    requests.Wait,
    or_nil(Result),
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.READ_ONLY,
    worker_allowed=True,
    logged=True,
    timed_by_node=True,
)
SIGNAL = Operation(
    "signal",
    requests.Signal,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.REFUSED_BY_AETHER,
    worker_allowed=True,
    logged=True,
)
RESIZE = Operation(
    "resize",
    requests.Resize,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.REFUSED_BY_AETHER,
    worker_allowed=True,
    logged=True,
)
HANG_UP = Operation(
    "hang_up",
    requests.OnTarget,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.REFUSED_BY_AETHER,
    worker_allowed=True,
    logged=True,
)
CLOSE = Operation(
    "close",
    requests.OnTarget,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.SAFE_TO_REPEAT,
    worker_allowed=True,
    logged=True,
)
CONNECT = Operation(
    "connect",
    requests.Connect,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.REFUSED_BY_AETHER,
    worker_allowed=True,
    logged=True,
    described_by=("port",),
    rerun=Rerun.IGNORE_OUTPUT,
)
HTTP = Operation(
    "http",
    requests.Http,
    replies.HttpHead,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.REFUSED_BY_AETHER,
    worker_allowed=True,
    logged=True,
    judged=True,
    timed_by_node=True,
    described_by=("method", "port", "path"),
)

# Files

READ_FILE = Operation(
    "read_file",
    requests.ReadFile,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.READ_ONLY,
    worker_allowed=True,
    logged=True,
    judged=True,
    described_by=("path",),
)
WRITE_FILE = Operation(
    "write_file",
    requests.WriteFile,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.REFUSED_BY_AETHER,
    worker_allowed=True,
    logged=True,
    judged=True,
    described_by=("path",),
)
STAT = Operation(
    "stat",
    requests.Stat,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.READ_ONLY,
    worker_allowed=True,
    logged=True,
    judged=True,
    described_by=("path",),
    rerun=Rerun.COMPARE_ENTRIES,
)
LIST_DIR = Operation(
    "list_dir",
    requests.ListDir,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.READ_ONLY,
    worker_allowed=True,
    logged=True,
    judged=True,
    described_by=("path",),
    rerun=Rerun.COMPARE_ENTRIES,
)
REMOVE = Operation(
    "remove",
    requests.Remove,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.REFUSED_BY_AETHER,
    worker_allowed=True,
    logged=True,
    judged=True,
    described_by=("path",),
)
DOWNLOAD = Operation(
    "download",
    requests.Download,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.READ_ONLY,
    worker_allowed=True,
    logged=True,
    judged=True,
    described_by=("path",),
    rerun=Rerun.IGNORE_OUTPUT,
)
UPLOAD = Operation(
    "upload",
    requests.Upload,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.REFUSED_BY_AETHER,
    worker_allowed=True,
    logged=True,
    judged=True,
    described_by=("path",),
)

# Copies of a sandbox

FORK = Operation(
    "fork",
    requests.Fork,
    list[str],
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.SAFE_TO_REPEAT,
    worker_allowed=True,
    logged=True,
    judged=True,
    undoable=True,
    timed_by_node=True,
    creates_sandboxes=True,
    described_by=("count",),
    rerun=Rerun.SKIP,
)
VERIFY = Operation(
    "verify",
    requests.Verify,
    replies.Grader,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.SAFE_TO_REPEAT,
    worker_allowed=True,
    logged=True,
    judged=True,
    undoable=True,
    creates_sandboxes=True,
    asks_for_access=True,
    described_by=("script",),
    rerun=Rerun.SKIP,
)
RECORD_VERDICT = Operation(
    "record_verdict",
    requests.RecordVerdict,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.SAFE_TO_REPEAT,
    worker_allowed=True,
)
PACK_DIFF = Operation(
    "pack_diff",
    requests.PackDiff,
    Snapshot,
    route=Destination.SANDBOX,
    permission="images",
    repeat=Repeat.ANSWERED_FROM_DISK,
    logged=True,
    judged=True,
    described_by=("name",),
    rerun=Rerun.SKIP,
)
SAVE = Operation(
    "save",
    requests.Save,
    Snapshot,
    route=Destination.SANDBOX,
    permission="images",
    repeat=Repeat.ANSWERED_FROM_DISK,
    logged=True,
    judged=True,
    described_by=("name",),
    rerun=Rerun.SKIP,
)

# A VM's screen, console, keyboard and pointer

SCREENSHOT = Operation(
    "screenshot",
    requests.OnSandbox,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.READ_ONLY,
    worker_allowed=True,
    logged=True,
    restartable=True,
)
READ_CONSOLE = Operation(
    "read_console",
    requests.OnSandbox,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.READ_ONLY,
    worker_allowed=True,
    logged=True,
    restartable=True,
)
WRITE_CONSOLE = Operation(
    "write_console",
    requests.WriteConsole,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.ANSWERED_FROM_DISK,
    worker_allowed=True,
    logged=True,
)
KEYBOARD = Operation(
    "keyboard",
    requests.Keyboard,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.ANSWERED_FROM_DISK,
    worker_allowed=True,
    logged=True,
)
POINTER = Operation(
    "pointer",
    requests.Pointer,
    NoneType,
    route=Destination.SANDBOX,
    permission="run",
    repeat=Repeat.ANSWERED_FROM_DISK,
    worker_allowed=True,
    logged=True,
)

# Function calls

FNCALL = Operation(
    "fncall",
    requests.FunctionCall,
    or_nil(list[Any]),
    route=Destination.ANY_NODE,
    permission="fncall",
    repeat=Repeat.READ_ONLY,
    restartable=True,
    asks_for_access=True,
)

# Rollouts

START_ROLLOUT = Operation(
    "start_rollout",
    requests.StartRollout,
    RolloutInfo,
    route=Destination.PLACEMENT,
    permission="run",
    repeat=Repeat.SAFE_TO_REPEAT,
    undoable=True,
    timed_by_node=True,
    creates_sandboxes=True,
    asks_for_access=True,
)
LIST_ROLLOUTS = Operation(
    "list_rollouts",
    requests.ListRollouts,
    NoneType,
    route=Destination.EVERY_NODE,
    permission=None,
    repeat=Repeat.READ_ONLY,
    restartable=True,
)
ATTACH_ROLLOUT = Operation(
    "attach_rollout",
    requests.OnRollout,
    RolloutInfo,
    route=Destination.ROLLOUT,
    permission="run",
    repeat=Repeat.ANSWERED_FROM_DISK,
)
ROLLOUT_INFO = Operation(
    "rollout_info",
    requests.OnRollout,
    RolloutInfo,
    route=Destination.ROLLOUT,
    permission=None,
    repeat=Repeat.READ_ONLY,
)
NEXT_MODEL_CALL = Operation(
    "next_model_call",
    requests.NextModelCall,
    replies.RolloutState,
    route=Destination.ROLLOUT,
    permission="run",
    repeat=Repeat.READ_ONLY,
    restartable=True,
    timed_by_node=True,
)
ANSWER_MODEL_CALL = Operation(
    "answer_model_call",
    requests.AnswerModelCall,
    NoneType,
    route=Destination.ROLLOUT,
    permission="run",
    repeat=Repeat.SAFE_TO_REPEAT,
)
MODEL_CALLS = Operation(
    "model_calls",
    requests.OnRollout,
    NoneType,
    route=Destination.ROLLOUT,
    permission="run",
    repeat=Repeat.READ_ONLY,
    restartable=True,
)
WAIT_ROLLOUT = Operation(
    "wait_rollout",
    requests.WaitRollout,
    NoneType,
    route=Destination.ROLLOUT,
    permission="run",
    repeat=Repeat.READ_ONLY,
    restartable=True,
    timed_by_node=True,
)
STOP_ROLLOUT = Operation(
    "stop_rollout",
    requests.OnRollout,
    NoneType,
    route=Destination.ROLLOUT,
    permission="run",
    repeat=Repeat.SAFE_TO_REPEAT,
)
REMOVE_ROLLOUT = Operation(
    "remove_rollout",
    requests.OnRollout,
    NoneType,
    route=Destination.ROLLOUT,
    permission="run",
    repeat=Repeat.SAFE_TO_REPEAT,
)

# Images and layers

PULL_IMAGE = Operation(
    "pull_image",
    requests.PullImage,
    ImageInfo,
    route=Destination.CLAIMED_NODE,
    permission="images",
    repeat=Repeat.ANSWERED_FROM_DISK,
)
STORED_ARCHIVES = Operation(
    "stored_archives",
    requests.StoredArchives,
    int,
    route=Destination.ANY_NODE,
    permission="images",
    repeat=Repeat.READ_ONLY,
)
UPLOAD_IMAGE = Operation(
    "upload_image",
    requests.UploadImage,
    ImageInfo,
    route=Destination.CLAIMED_NODE,
    permission="images",
    repeat=Repeat.ANSWERED_FROM_DISK,
)
UPLOAD_LAYER = Operation(
    "upload_layer",
    requests.UploadLayer,
    ImageInfo,
    route=Destination.CLAIMED_NODE,
    permission="images",
    repeat=Repeat.ANSWERED_FROM_DISK,
)
EXTEND_IMAGE = Operation(
    "extend_image",
    requests.ExtendImage,
    ImageInfo,
    route=Destination.CLAIMED_NODE,
    permission="images",
    repeat=Repeat.ANSWERED_FROM_DISK,
)
LOCATE_IN_IMAGE = Operation(
    "locate_in_image",
    requests.LocateInImage,
    replies.Place,
    route=Destination.ANY_NODE,
    permission="run",
    repeat=Repeat.READ_ONLY,
)
READ_IMAGE = Operation(
    "read_image",
    requests.ReadImage,
    NoneType,
    route=Destination.ANY_NODE,
    permission="run",
    repeat=Repeat.READ_ONLY,
)
ARCHITECTURE = Operation(
    "architecture",
    requests.NoArguments,
    str,
    route=Destination.ANY_NODE,
    permission=None,
    repeat=Repeat.READ_ONLY,
)
REMOVE_IMAGE = Operation(
    "remove_image",
    requests.OnImage,
    NoneType,
    route=Destination.CLAIMED_NODE,
    permission="images",
    repeat=Repeat.ANSWERED_FROM_DISK,
)
LIST_IMAGES = Operation(
    "list_images",
    requests.ListImages,
    NoneType,
    route=Destination.ANY_NODE,
    permission=None,
    repeat=Repeat.READ_ONLY,
    restartable=True,
)
INSPECT_IMAGE = Operation(
    "inspect_image",
    requests.InspectImage,
    ImageDetails,
    route=Destination.ANY_NODE,
    permission=None,
    repeat=Repeat.READ_ONLY,
)
FETCH_IMAGE = Operation(
    "fetch_image",
    requests.OnStack,
    NoneType,
    route=Destination.EVERY_NODE,
    permission="images",
    repeat=Repeat.READ_ONLY,
)
FORGET_PREFETCH = Operation(
    "forget_prefetch",
    requests.OnStack,
    NoneType,
    route=Destination.ANY_NODE,
    permission="images",
    repeat=Repeat.ANSWERED_FROM_DISK,
)
GC_IMAGES = Operation(
    "gc_images",
    requests.CollectGarbage,
    Collected,
    route=Destination.ANY_NODE,
    permission="admin",
    repeat=Repeat.ANSWERED_FROM_DISK,
)

# A cluster's nodes, projects and tokens

LIST_NODES = Operation(
    "list_nodes",
    requests.NoArguments,
    NoneType,
    route=Destination.COORDINATOR,
    permission="admin",
    repeat=Repeat.READ_ONLY,
    restartable=True,
)
DRAIN_NODE = Operation(
    "drain_node",
    cluster_requests.DrainNode,
    int,
    route=Destination.COORDINATOR,
    permission="admin",
    repeat=Repeat.BY_COORDINATOR,
)
RESERVE_NODE = Operation(
    "reserve_node",
    cluster_requests.ReserveNode,
    NoneType,
    route=Destination.COORDINATOR,
    permission="admin",
    repeat=Repeat.BY_COORDINATOR,
)
FORGET_NODE = Operation(
    "forget_node",
    cluster_requests.OnNode,
    NoneType,
    route=Destination.COORDINATOR,
    permission="admin",
    repeat=Repeat.BY_COORDINATOR,
)
LIST_PROJECTS = Operation(
    "list_projects",
    requests.NoArguments,
    NoneType,
    route=Destination.COORDINATOR,
    permission=None,
    repeat=Repeat.READ_ONLY,
    restartable=True,
)
CREATE_PROJECT = Operation(
    "create_project",
    cluster_requests.DefineProject,
    Project,
    route=Destination.COORDINATOR,
    permission="delegate",
    repeat=Repeat.BY_COORDINATOR,
)
UPDATE_PROJECT = Operation(
    "update_project",
    cluster_requests.DefineProject,
    Project,
    route=Destination.COORDINATOR,
    permission="delegate",
    repeat=Repeat.BY_COORDINATOR,
)
REMOVE_PROJECT = Operation(
    "remove_project",
    cluster_requests.OnProject,
    NoneType,
    route=Destination.COORDINATOR,
    permission="delegate",
    repeat=Repeat.BY_COORDINATOR,
)
LIST_TOKENS = Operation(
    "list_tokens",
    requests.NoArguments,
    NoneType,
    route=Destination.COORDINATOR,
    permission=None,
    repeat=Repeat.READ_ONLY,
    restartable=True,
)
ISSUE_TOKEN = Operation(
    "issue_token",
    cluster_requests.IssueToken,
    Token,
    route=Destination.COORDINATOR,
    permission="delegate",
    repeat=Repeat.BY_COORDINATOR,
)
REVOKE_TOKEN = Operation(
    "revoke_token",
    cluster_requests.RevokeToken,
    NoneType,
    route=Destination.COORDINATOR,
    permission=None,
    repeat=Repeat.BY_COORDINATOR,
)

OPERATIONS: dict[str, AnyOperation] = {
    each.name: each for each in list(globals().values()) if isinstance(each, Operation)
}
"""All the entries above, by their names on the wire."""

NODE_OPERATIONS = {
    name: each for name, each in OPERATIONS.items() if each.route is not Destination.COORDINATOR
}
"""The entries that a node serves."""
