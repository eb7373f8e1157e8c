"""The DSec SDK. `libdsec.sync` has the same client without `await`."""

from libdsec.args import DSecContainerRunArgs, DSecRolloutArgs
from libdsec.client import DSecClient
from libdsec.errors import (
    AlreadyExists,
    DSecError,
    InvalidArgument,
    NoCapacity,
    NotFound,
    OutputGap,
    OutputTruncated,
    QuotaExceeded,
    SandboxEnded,
    SandboxLost,
    SessionEnded,
    TrajectoryDiverged,
    TrajectoryIncomplete,
    Unauthorized,
    Unavailable,
    Unsupported,
)
from libdsec.forwarder import Forwarder
from libdsec.model_calls import Answer, ModelCall
from libdsec.ports import PortConnection
from libdsec.process import Process
from libdsec.results import (
    Collected,
    FileInfo,
    HttpResponse,
    ImageDetails,
    ImageInfo,
    LayerInfo,
    NodeInfo,
    NodeLoad,
    Paused,
    ProcessInfo,
    Progress,
    Result,
    RolloutInfo,
    SandboxInfo,
    Snapshot,
    Stats,
    Transfer,
)
from libdsec.rollout import Rollout, RolloutLost, RolloutResult
from libdsec.sandbox import Sandbox
from libdsec.session import Session
from libdsec.streams import OutputStream
from libdsec.trajectory import Step

__all__ = [
    "AlreadyExists",
    "Answer",
    "Collected",
    "DSecClient",
    "DSecContainerRunArgs",
    "DSecError",
    "DSecRolloutArgs",
    "FileInfo",
    "Forwarder",
    "HttpResponse",
    "ImageDetails",
    "ImageInfo",
    "InvalidArgument",
    "LayerInfo",
    "ModelCall",
    "NoCapacity",
    "NodeInfo",
    "NodeLoad",
    "NotFound",
    "OutputGap",
    "OutputStream",
    "OutputTruncated",
    "Paused",
    "PortConnection",
    "Process",
    "ProcessInfo",
    "Progress",
    "QuotaExceeded",
    "Result",
    "Rollout",
    "RolloutInfo",
    "RolloutLost",
    "RolloutResult",
    "Sandbox",
    "SandboxEnded",
    "SandboxInfo",
    "SandboxLost",
    "Session",
    "SessionEnded",
    "Snapshot",
    "Stats",
    "Step",
    "TrajectoryDiverged",
    "TrajectoryIncomplete",
    "Transfer",
    "Unauthorized",
    "Unavailable",
    "Unsupported",
]
