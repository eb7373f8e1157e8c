"""Reads what placement and quotas need from the arguments of a request that makes sandboxes.

The node validates the arguments in full. The coordinator checks only those that decide which
nodes are eligible, and passes over any other that is malformed.
"""

from typing import Any

from dsec.cluster.placement import Requirements
from dsec.cluster.quotas import Amounts
from dsec.cluster.route import Request
from libdsec import checks, memory_limits
from libdsec.args import IMAGE_ARGUMENTS
from libdsec.errors import InvalidArgument
from libdsec.image_directory import STEP_LABEL

RunArgs = dict[str, Any]
"""One sandbox's run arguments, as the client sent them."""

MAX_NAME_LENGTH = 1024
_MAX_IMAGE_NAMES = 512


def run_args_of(request: Request) -> list[RunArgs]:
    """Return the run arguments of each sandbox that the request makes.

    A rollout makes up to two sandboxes. A restore has no run arguments, since they are in its
    snapshot, which only a node reads.
    """
    if request.operation == "restore":
        return []
    args = request.arguments.get("args")
    if not isinstance(args, dict):
        raise InvalidArgument("args must be a map")
    if request.operation != "start_rollout":
        return [args]
    return [args[name] for name in ("worker", "sandbox") if isinstance(args.get(name), dict)]


def _backend_of(args: RunArgs) -> str:
    return checks.text("backend", args.get("backend", "container"), 64)


def requirements_of(project: str, sandboxes: list[RunArgs]) -> Requirements:
    """Return what a node must have to run all of these sandboxes."""
    backends = []
    gpus = memory_mb = 0
    labels: dict[str, str] = {}
    for args in sandboxes:
        backends.append(_backend_of(args))
        if args.get("gpus"):
            gpus = max(gpus, checks.integer("gpus", args["gpus"], 0, 1 << 16))
        if args.get("memory_limit_mb") is not None:
            memory_mb = max(memory_mb, memory_limits.checked(args["memory_limit_mb"]))
        if args.get("node_labels"):
            labels |= checks.text_map("node_labels", args["node_labels"], 64, 1024)
    if not backends:  # It is a restore, which needs a node that runs VMs.
        backends.append("microvm")
    return Requirements(project, tuple(backends), gpus, tuple(labels.items()), memory_mb)


def may_overflow(sandboxes: list[RunArgs]) -> bool:
    """Say whether an overflow pool may run these. A build's steps must go into the main store."""
    labels = [args.get("labels") for args in sandboxes]
    return bool(labels) and not any(isinstance(x, dict) and STEP_LABEL in x for x in labels)


def number_or(value: object, default: float) -> float:
    """Return the value if it is a plausible amount, and otherwise the default."""
    return value if isinstance(value, int | float) and 0 <= value < 1e12 else default


def amounts_of(sandboxes: list[RunArgs], default_mb: float) -> Amounts:
    """Return what these sandboxes count against a quota. A restore counts as one of size zero."""
    cores = memory_mb = 0.0
    for args in sandboxes:
        cores += number_or(args.get("cpu_cores_limit"), 0)
        # Under a quota, a node never raises the default limit, but `memory_up_to_mb` can lower it.
        default_mb_or_less = min(default_mb, number_or(args.get("memory_up_to_mb"), default_mb))
        memory_mb += number_or(args.get("memory_limit_mb"), default_mb_or_less)
    count = len(sandboxes) or 1
    return (count, cores, memory_mb, count)


def container_image_of(sandboxes: list[RunArgs]) -> str:
    """Return the image that placement prefers a node for, or "". A rollout's is its sandbox's."""
    image = sandboxes[-1].get("container_image") if sandboxes else None
    return image[:MAX_NAME_LENGTH] if isinstance(image, str) else ""


def group_of(sandboxes: list[RunArgs]) -> str | None:
    """Return the first group that any of the sandboxes names."""
    for args in sandboxes:
        group = args.get("group")
        if isinstance(group, str):
            return group
    return None


def image_names_of(sandboxes: list[RunArgs], requirements: Requirements) -> tuple[str, ...]:
    """Return the names of all the images and layers that a store needs for these sandboxes."""
    names = [args.get(IMAGE_ARGUMENTS.get(_backend_of(args), "")) for args in sandboxes]
    if "microvm" in requirements.backends:
        names.append("dsec-kernel")
    for args in sandboxes:
        if isinstance(args.get("layers"), list):
            names += args["layers"][:_MAX_IMAGE_NAMES]
    return tuple(
        name[:MAX_NAME_LENGTH] if isinstance(name, str) else "" for name in names[:_MAX_IMAGE_NAMES]
    )
