"""A job worker's own side: the loop that reads jobs, and the messages that it sends.

The daemon writes each job, a dataclass, as a pickle to the worker's standard input. The worker
reads hostile data, so its messages are not pickles: each is a line of JSON, `[kind, body]`.

This module does not import trio, which would double the time that a worker takes to start.
"""

import enum
import json
import os
import pickle
import resource
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from libdsec.errors import DSecError, error_to_wire

_MEMORY_LIMIT = 8 << 30
_PROGRESS_INTERVAL_S = 0.2


class Kind(enum.StrEnum):
    """The kinds of message that a worker sends."""

    READY = "ready"
    """The worker has started."""
    PROGRESS = "progress"
    """The body is the name of a stage, and the number of bytes that are done."""
    INPUT_READ = "input_read"
    """The job has read its input, which may change from now on."""
    SPENT = "spent"
    """The worker takes no job after this one, whose RESULT or ERROR comes next."""
    RESULT = "result"
    ERROR = "error"
    """The body is a DSecError, as the client protocol encodes it."""


def send(kind: Kind, body: object = None) -> None:
    """Send a message, or exit if the daemon has gone or has given the job up."""
    try:
        print(json.dumps([kind, body]), flush=True)
    except BrokenPipeError:
        os._exit(1)


class ProgressReporter:
    """Sends a job's progress, at most a few times a second."""

    def __init__(self) -> None:
        self._next_at = 0.0

    def report(self, stage: str, done: int) -> None:
        if time.monotonic() > self._next_at:
            self._next_at = time.monotonic() + _PROGRESS_INTERVAL_S
            send(Kind.PROGRESS, [stage, done])


def serve_jobs(run: Callable[[Any], object], is_spent: Callable[[], bool]) -> NoReturn:
    """Run jobs until the daemon goes, or until `is_spent` says after a job that it was the last.

    `run` returns a value that JSON can hold, or raises a DSecError. Any other error is a bug, and
    ends the worker.
    """
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    send(Kind.READY)
    is_last = False
    while not is_last:
        try:
            job = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):  # the daemon has gone
            break
        try:
            ending = (Kind.RESULT, run(job))
        except DSecError as error:
            ending = (Kind.ERROR, error_to_wire(error))
        is_last = is_spent()
        if is_last:
            send(Kind.SPENT)
        send(*ending)
    os._exit(0)  # without the time that freeing a large tree would take
