"""The DSec SDK. `libdsec.sync` has the same client without `await`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from libdsec.args import (
        DSecContainerRunArgs,
        DSecFnCallArgs,
        DSecMicroVMRunArgs,
        DSecRolloutArgs,
        DSecVMRunArgs,
        Mount,
        PackageRule,
    )
    from libdsec.client import DSecClient
    from libdsec.diffs import Change
    from libdsec.errors import (
        AlreadyExists,
        CommandFailed,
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
        ClusterNode,
        Collected,
        Event,
        FileInfo,
        FnCallResult,
        HttpResponse,
        ImageDetails,
        ImageInfo,
        LayerInfo,
        NodeInfo,
        NodeLoad,
        Paused,
        PlatformFault,
        ProcessInfo,
        Progress,
        Project,
        Result,
        RolloutInfo,
        SandboxInfo,
        Snapshot,
        Stats,
        Token,
        Transfer,
        Verdict,
    )
    from libdsec.rollout import Rollout, RolloutLost, RolloutResult
    from libdsec.sandbox import Sandbox
    from libdsec.session import Session
    from libdsec.streams import OutputStream
    from libdsec.summaries import JobCategory, JobInfo, JobReport, SandboxSummary
    from libdsec.tasks import Task
    from libdsec.trajectory import Step

__all__ = [
    "AlreadyExists",
    "Answer",
    "Change",
    "ClusterNode",
    "Collected",
    "CommandFailed",
    "DSecClient",
    "DSecContainerRunArgs",
    "DSecError",
    "DSecFnCallArgs",
    "DSecMicroVMRunArgs",
    "DSecRolloutArgs",
    "DSecVMRunArgs",
    "Event",
    "FileInfo",
    "FnCallResult",
    "Forwarder",
    "HttpResponse",
    "ImageDetails",
    "ImageInfo",
    "InvalidArgument",
    "JobCategory",
    "JobInfo",
    "JobReport",
    "LayerInfo",
    "ModelCall",
    "Mount",
    "NoCapacity",
    "NodeInfo",
    "NodeLoad",
    "NotFound",
    "OutputGap",
    "OutputStream",
    "OutputTruncated",
    "PackageRule",
    "Paused",
    "PlatformFault",
    "PortConnection",
    "Process",
    "ProcessInfo",
    "Progress",
    "Project",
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
    "SandboxSummary",
    "Session",
    "SessionEnded",
    "Snapshot",
    "Stats",
    "Step",
    "Task",
    "Token",
    "TrajectoryDiverged",
    "TrajectoryIncomplete",
    "Transfer",
    "Unauthorized",
    "Unavailable",
    "Unsupported",
    "Verdict",
]

_MODULES = (
    "errors",
    "results",
    "args",
    "client",
    "rollout",
    "sandbox",
    "model_calls",
    "forwarder",
    "ports",
    "process",
    "session",
    "streams",
    "trajectory",
    "summaries",
    "diffs",
    "tasks",
)
"""The modules that define those names. Each is imported only if the earlier ones lack a name."""

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"libdsec.{name}")
        for module in map(__getattr__, _MODULES) if name in __all__ else ():
            if hasattr(module, name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'libdsec' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
