"""An outage: an interval in which one part of the platform failed or stalled."""

import enum
from dataclasses import dataclass
from typing import Literal

Part = Literal[
    "store",
    "layer_server",
    "gateway",
    "upstream",
    "resolver",
    "memory",
    "disk",
    "pids",
    "terminals",
    "aio",
    "cpu",
    "aether",
    "daemon",
]


class Effect(enum.Enum):
    """What an outage did to a sandbox, which determines the outcomes that it can have spoilt."""

    FAILED = enum.auto()
    """Something that the sandbox asked for failed, or one of its processes was killed. A program
    may ignore an error, so not even an exit code of 0 can be trusted."""
    STALLED = enum.auto()
    """The part stopped answering, and kept the sandbox waiting. That is harmless only if the
    sandbox is known to have stood still until the answer came."""
    SLOW = enum.auto()
    """The part went on working, but slowly. That explains a failure if it took up most of the
    work's time."""
    EXHAUSTED = enum.auto()
    """Others held all of something, and nothing shows whether the sandbox asked for any. That
    explains a failure, but work that succeeded is trusted."""


@dataclass(frozen=True, slots=True)
class Outage:
    """An interval in which a part of the platform let one sandbox down.

    Times are on the monotonic clock. `end` is no earlier than the moment at which the daemon could
    first know of the outage, and for one that still goes on, it is the present.
    """

    part: Part
    cause: str
    """A clause for an error message, such as "the node ran out of disk space"."""
    start: float
    end: float
    effect: Effect = Effect.FAILED
