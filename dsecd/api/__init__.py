"""The operations that clients can ask for, one module for each capability."""

from dsec.dsecd.api import (
    commands,
    density,
    files,
    fncalls,
    graders,
    images,
    lifecycle,
    network,
    ports,
    processes,
    rollouts,
    saved_vms,
    sessions,
    snapshots,
    trajectories,
    vms,
)
from dsec.dsecd.api.registry import OPERATIONS

__all__ = [
    "OPERATIONS",
    "commands",
    "density",
    "files",
    "fncalls",
    "graders",
    "images",
    "lifecycle",
    "network",
    "ports",
    "processes",
    "rollouts",
    "saved_vms",
    "sessions",
    "snapshots",
    "trajectories",
    "vms",
]
