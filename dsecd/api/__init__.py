"""The handlers of the operations that clients can ask for, one module for each capability.

Importing this package registers them all. `libdsec.protocol.operations` is the table that they
implement.
"""

from dsec.dsecd.api import (
    commands,
    density,
    diffs,
    files,
    fncalls,
    graders,
    images,
    init_processes,
    lifecycle,
    network,
    outcomes,
    ports,
    processes,
    rollouts,
    saved_vms,
    sessions,
    snapshots,
    trajectories,
    vms,
)

__all__ = [
    "commands",
    "density",
    "diffs",
    "files",
    "fncalls",
    "graders",
    "images",
    "init_processes",
    "lifecycle",
    "network",
    "outcomes",
    "ports",
    "processes",
    "rollouts",
    "saved_vms",
    "sessions",
    "snapshots",
    "trajectories",
    "vms",
]
