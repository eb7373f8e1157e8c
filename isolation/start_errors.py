"""Decides whose fault it is that a sandbox did not start, and makes the error for it."""

import errno
import os
from pathlib import Path

from dsec.dsecd._native import lib
from dsec.isolation import aether_frames as frames
from dsec.isolation.backend import Spec
from dsec.isolation.launcher import action_failure
from dsec.isolation.plan import Action
from libdsec.errors import DSecError, InvalidArgument, Unavailable, Unsupported
from libdsec.wire import Buffer

# What an image's own files can cause, as against trouble on the node.
_IMAGE_FAULTS = (
    *(errno.ENOENT, errno.ENOTDIR, errno.ENOTEMPTY, errno.ELOOP, errno.EXDEV),
    *(errno.EACCES, errno.EROFS, errno.ENAMETOOLONG),
)
_PRIVILEGED_ACTIONS = ("clone", "unshare", "setns", "userns", "idmap", "pivot")
_USER_NAMESPACES = Path("/proc/sys/user/max_user_namespaces")


def image_error(action: Action, number: int, message: str) -> DSecError | None:
    """Return the error for a failed action if the image's own files caused it, or else None."""
    if action[0] in ("ensure", "open-inside") and number in _IMAGE_FAULTS:
        return InvalidArgument(f"the image's /etc or /etc/hosts is not usable: {message}")
    if action[0] in ("graft", "subtree") and number in (*_IMAGE_FAULTS, errno.EINVAL):
        return InvalidArgument(f"nothing can be mounted at {action[3]!r}: {os.strerror(number)}")
    return None


def launch_error(actions: list[Action], payload: Buffer) -> DSecError:
    """Return the error for an ACTION_FAILED frame about this plan."""
    index, number = frames.parse_pair(payload)
    message = action_failure(actions, payload)
    action = actions[index] if index < len(actions) else ("?",)
    if action[0] == "watch-calls" and number == errno.EBUSY:
        return Unsupported(
            "dsecd runs under another program's seccomp listener, and the kernel allows only one; "
            "on WSL2, set networkingMode=nat"
        )
    if action[0] == "idmap" and number == errno.EINVAL:
        return Unsupported(
            f"this kernel cannot id-map a layer; use Linux 5.19 or later ({message})"
        )
    if action[:2] == ("mount", "overlay") and number in (errno.EINVAL, errno.ENODEV):
        return Unsupported(
            "this host cannot mount a container's overlay. Run `modprobe overlay`, and put "
            "state_dir on ext4, XFS or Btrfs; in a container, that takes a volume. "
            f"Here, {message}"
        )
    if action[0] in _PRIVILEGED_ACTIONS and number in (errno.EPERM, errno.EACCES):
        return Unsupported(
            f"{message}. Run dsecd unconfined by any security module; in a container, privileged"
        )
    if (action[0], number) == ("userns", errno.ENOSPC) and _USER_NAMESPACES.read_text() == "0\n":
        return Unsupported("user namespaces are turned off; raise user.max_user_namespaces")
    return image_error(action, number, message) or Unavailable(message)


def setup_error(spec: Spec, failure: int, number: int) -> DSecError:
    """Return the error for aether's refusal of the sandbox's user or working directory."""
    if failure == lib.FAILURE_USER:
        return InvalidArgument(f"the image has no user {spec.user!r} (ids go up to 2147483647)")
    is_callers_fault = number in (*_IMAGE_FAULTS, errno.EPERM)
    message = f"cannot use the workdir {spec.workdir!r}: {os.strerror(number & 0xFFF)}"
    return InvalidArgument(message) if is_callers_fault else Unavailable(message)
