"""A plan: the steps that the launcher runs, in order. The launcher's sources describe each step."""

import functools
import shlex

from dsec.dsecd._native import lib

Step = tuple[str | int, ...]
CWD = "-"


class Slot:
    """The descriptors that steps pass to each other. Plain numbers: this is the create path."""

    # These last as long as the launcher.
    HOST_PROC, STAGE, AETHER, LAUNCH_LOCK, WATCH_FILTER = range(lib.FIRST_SLOT, lib.FIRST_SLOT + 5)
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
    ) = range(lib.FIRST_PLAN_SLOT, lib.FIRST_PLAN_SLOT + 20)
    # PID 1 inherits this too. It is filled once the set-up has finished with the root.
    OOM_SCORE = ROOT
    # And this, which is filled once a GPU's driver has been mounted.
    MEMINFO = DRIVER


@functools.lru_cache(maxsize=1024)  # most steps are the same for every sandbox
def _encode_step(step: Step) -> bytes:
    encoded = ("%s\0" * len(step) % step).encode(errors="surrogateescape")
    if encoded.count(0) != len(step):
        raise ValueError("a step holds a NUL")
    return encoded


def encode(steps: list[Step]) -> bytes:
    return b"".join(map(_encode_step, steps))


def describe(step: Step) -> str:
    return shlex.join(map(str, step))
