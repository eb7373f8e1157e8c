"""The records of a trajectory's file. A step's have the id of its request."""

from typing import Any, NamedTuple

from libdsec.results import Fault

FORMAT = 2
"""Format 2 added the marks of secrets that were not listed. Format 1 is read as it is."""
HEAD, BEGIN, DATA, END, CLAIM, ENDED, EVENT = range(1, 8)

CLIPPED, QUOTA, NODE = "clipped", "quota", "node"
"""Why content is missing: its sandbox has no key; its quota; the node's disk, or a restart."""


class Begin(NamedTuple):
    time: float
    operation: str
    arguments: dict[str, Any] | None
    run: bytes | None
    """Of the script that asked for it, if one did."""
    fingerprint: bytes | None


class Data(NamedTuple):
    stream: int
    offset: int
    end: int
    content: bytes


class End(NamedTuple):
    time: float
    outcome: tuple[Any, dict[str, Any] | None] | None
    """The reply and the error."""
    sizes: list[int]
    lost: str | None
    has_all_input: bool = True


class Claim(NamedTuple):
    """A later run has been given a step's result, for the request that the record names."""

    run: bytes
    step: bytes


class Ended(NamedTuple):
    time: float
    reason: str
    fault: Fault
    detail: str | None
