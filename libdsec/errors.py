"""Errors, divided by what the caller should do about them, and their form on the wire."""

import errno
import os
from typing import Any

from libdsec.results import Fault, Result, from_wire


class DSecError(Exception):
    """The base of all errors that DSec raises, apart from the OSErrors of files and ports."""

    retryable = False
    """True if the platform failed, so that the work should be tried again and not scored."""


class InvalidArgument(DSecError):
    """The request is wrong, and would be wrong anywhere."""


class NotFound(DSecError):
    """There is no such sandbox, image or process."""


class AlreadyExists(DSecError):
    """The name or key is taken."""


class Unauthorized(DSecError):
    """The caller may not do this."""


class Unsupported(DSecError):
    """This host or release cannot do this. The message gives the remedy, if there is one."""


class QuotaExceeded(DSecError):
    """The project is at its quota."""

    retryable = True


class NoCapacity(DSecError):
    """The node had no capacity for the request in the time allowed."""

    retryable = True


class Unavailable(DSecError):
    """The platform failed during the call. A command may have run; it is not run again."""

    retryable = True

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


class OutputTruncated(DSecError):
    """The output passed its cap under `on_truncate="raise"`. `result` has the head and tail."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


class CommandFailed(DSecError):
    """A command under `check=True` has given an exit code other than 0. It has its `result`."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


class OutputGap(DSecError):
    """A reader fell so far behind that `missed` bytes were dropped. It can read on."""

    def __init__(self, message: str, missed: int = 0) -> None:
        super().__init__(message)
        self.missed = missed


class SessionEnded(DSecError):
    """The session's shell is gone. A session never restarts by itself."""


class SandboxEnded(DSecError):
    """The sandbox is gone. `reason` says why, and `fault` whose doing that was."""

    def __init__(self, message: str, reason: str = "stopped", fault: Fault = "caller") -> None:
        super().__init__(message)
        self.reason = reason
        self.fault = fault


class SandboxLost(SandboxEnded):
    """The platform lost the sandbox."""

    retryable = True

    def __init__(self, message: str, reason: str = "lost", fault: Fault = "platform") -> None:
        super().__init__(message, reason, fault)


class TrajectoryDiverged(DSecError):
    """A replay has asked for something other than `step`, which comes next in the log."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


class TrajectoryIncomplete(DSecError):
    """A replay needs a result that the log did not keep. The operation is not run again."""


class FileError(Exception):
    """On a node, an OSError that is the answer to a file call and no fault of the node's."""

    def __init__(self, number: int, path: bytes | None = None, message: str | None = None) -> None:
        super().__init__(message or os.strerror(number))
        self.number = number
        self.path = path


_BY_NAME = {kind.__name__: kind for kind in DSecError.__subclasses__()}


def error_to_wire(error: DSecError | FileError) -> dict[str, Any]:
    if isinstance(error, FileError):
        # By name, since the numbers differ between systems.
        name = errno.errorcode.get(error.number, "EIO")
        return {"type": "OSError", "message": str(error), "errno": name, "path": error.path}
    message = str(error).encode(errors="backslashreplace").decode()
    body = {"type": type(error).__name__, "message": message, "retryable": error.retryable}
    if isinstance(error, SandboxEnded):
        body |= {"reason": error.reason, "fault": error.fault}
    if isinstance(error, TrajectoryDiverged):
        body["step"] = error.step
    if isinstance(error, Unavailable) and error.result:
        body["result"] = vars(error.result)
    return body


CANCELLED = error_to_wire(DSecError("the call was cancelled"))
NODE_IS_FULL = "the node is full"
"""The message of the one refusal by a node that a coordinator can mend by waiting."""


def again(message: str) -> dict[str, Any]:
    """Return the body of an error on which the SDK sends the request again, under the same id."""
    return error_to_wire(Unavailable(message)) | {"again": True}


def error_from_wire(body: dict[str, Any]) -> DSecError | OSError:
    name, message = body["type"], body["message"]
    if name == "OSError":
        paths = [] if body["path"] is None else [body["path"].decode(errors="surrogateescape")]
        return OSError(getattr(errno, body["errno"], errno.EIO), message, *paths)
    if "fault" in body:
        kind = SandboxLost if body["fault"] == "platform" else SandboxEnded
        return kind(message, body["reason"], body["fault"])
    if "step" in body:
        return TrajectoryDiverged(message, body["step"])
    if "result" in body:
        return Unavailable(message, from_wire(Result, body["result"]))
    error = _BY_NAME.get(name, DSecError)(message)
    error.retryable = body["retryable"]
    return error
