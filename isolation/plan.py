"""Plans: the lists of actions by which the launcher builds a sandbox.

An action is a tuple of its name and its arguments. The sources in `_native/launcher/` describe each
one.
"""

import shlex

from dsec.dsecd._native import lib

Action = tuple[str | int, ...]
CWD = "-"
"""In place of a directory's descriptor, this stands for the working directory."""


class Fd:
    """The fixed numbers of the descriptors that actions pass to each other.

    They are plain integers and not an enum, since this is the path of every create.
    """

    # These last as long as the launcher.
    HOST_PROC, HOST_MOUNTS, MOUNT_TEMPLATE, AETHER, LAUNCH_LOCK, WATCH_FILTER = range(
        lib.FIRST_FIXED_FD, lib.FIRST_FIXED_FD + 6
    )
    (
        # The descriptors that come with a plan.
        CHANNEL,
        SECOND,
        THIRD,
        FOURTH,
        FIFTH,
        SIXTH,
        # aether inherits most of these.
        LISTENER,
        BIRTH_CGROUP,
        COMMANDS_CGROUP,
        MEMORY_CGROUP,
        MEMORY_TASKS,
        PIDS_TASKS,
        CPU_TASKS,
        # These serve the set-up alone.
        USER_NAMESPACE,
        OWN_MOUNTS,
        ROOT,
        DIRECTORY,
        SCRATCH,
        DRIVER,
        FIRST_LAYER,
    ) = range(lib.FIRST_PLAN_FD, lib.FIRST_PLAN_FD + 20)
    # PID 1 inherits these too. Each reuses a number that the set-up has finished with.
    OOM_SCORE = ROOT
    MEMINFO = DRIVER


def _encode_action(action: Action) -> bytes:
    encoded = ("%s\0" * len(action) % action).encode(errors="surrogateescape")
    if encoded.count(0) != len(action):
        raise ValueError("an action holds a NUL")
    return encoded


def encode(actions: list[Action]) -> bytes:
    """Return a plan as the launcher reads it, with a NUL after each name and argument."""
    return b"".join(map(_encode_action, actions))


def describe(action: Action) -> str:
    """Return an action as text for a message."""
    return shlex.join(map(str, action))
