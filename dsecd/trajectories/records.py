"""Defines the records of a trajectory's file.

A step is one `Begin`, any number of `Data`, and one `End`. Each carries the id of its request.
"""

from typing import Any, NamedTuple

from libdsec.results import Fault

FORMAT = 3
"""Format 2 added the marks of unlisted secrets, and format 3 tails and verdicts."""
HEAD, BEGIN, DATA, END, CLAIM, ENDED, EVENT, TAIL, VERDICT = range(1, 10)

CLIPPED, QUOTA, NODE = "clipped", "quota", "node"
"""The reasons why a step's content can be missing.

CLIPPED: the sandbox has no key, so long streams are cut. QUOTA: the log has reached its quota.
NODE: the node's disk was short, or the daemon restarted.
"""


class Begin(NamedTuple):
    """The start of a step. `arguments` is None if they did not fit in the log."""

    time: float
    operation: str
    arguments: dict[str, Any] | None
    run: bytes | None
    """The id of the run that asked for the step, if the step can be replayed."""
    fingerprint: bytes | None


class Data(NamedTuple):
    """A piece of a step's input or output.

    `offset` and `end` count the stream's own bytes. `content` may differ in length, since its
    secrets are hidden.
    """

    stream: int
    offset: int
    end: int
    content: bytes


class Tail(NamedTuple):
    """The end of a command's output, which comes `skipped` bytes after the last `Data`."""

    stream: int
    skipped: int
    content: bytes


class Verdict(NamedTuple):
    """The result of a grader's command. The record has the id of the `verify` that made it."""

    time: float
    result: dict[str, Any]


class End(NamedTuple):
    """The end of a step."""

    time: float
    outcome: tuple[Any, dict[str, Any] | None] | None
    """The reply and the error, or None if they were not kept."""
    sizes: list[int]
    """The full length of each stream, whatever the log holds of it."""
    lost: str | None
    """Why some content is missing, if any is."""
    has_all_input: bool = True


class Claim(NamedTuple):
    """Says that a later run was given a step's result, for the request whose id the record has."""

    run: bytes
    step: bytes


class Ended(NamedTuple):
    """The end of the sandbox."""

    time: float
    reason: str
    fault: Fault
    detail: str | None
    had_secrets: bool = True
    """An older log does not say, and so may have had some."""
