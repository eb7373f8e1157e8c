"""A plan is the list of actions that the launcher runs. Its sources describe each action."""

import functools
import shlex

from dsec.dsecd._native import lib

Action = tuple[str | int, ...]
CWD = "-"


class Fd:
    """The descriptors that actions pass to each other. Plain numbers: this is the create path."""

    # These last as long as the launcher.
    HOST_PROC, MOUNT_TEMPLATE, AETHER, LAUNCH_LOCK, WATCH_FILTER = range(
        lib.FIRST_FIXED_FD, lib.FIRST_FIXED_FD + 5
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
        # For the set-up alone.
        USER_NAMESPACE,
        NETWORK,
        ROOT,
        FOLDER,
        SCRATCH,
        DRIVER,
        FIRST_LAYER,
    ) = range(lib.FIRST_PLAN_FD, lib.FIRST_PLAN_FD + 20)
    # PID 1 inherits this too. It is filled once the set-up has finished with the root.
    OOM_SCORE = ROOT
    # And this, which is filled once a GPU's driver has been mounted.
    MEMINFO = DRIVER


@functools.lru_cache(maxsize=1024)  # most actions are the same for every sandbox
def _encode_action(action: Action) -> bytes:
    encoded = ("%s\0" * len(action) % action).encode(errors="surrogateescape")
    if encoded.count(0) != len(action):
        raise ValueError("an action holds a NUL")
    return encoded


def encode(actions: list[Action]) -> bytes:
    return b"".join(map(_encode_action, actions))


def describe(action: Action) -> str:
    return shlex.join(map(str, action))
