"""Work that is done once for all who ask at the same time, and that goes on if they leave."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import trio

from libdsec.errors import DSecError, Unavailable
from libdsec.results import Progress

log = logging.getLogger("dsec.images")

Report = Callable[[Progress], None]
K = TypeVar("K")
T = TypeVar("T")


@dataclass
class _Job(Generic[T]):
    done: trio.Event = field(default_factory=trio.Event)
    listeners: dict[object, Report] = field(default_factory=dict)
    outcome: T | DSecError = field(default_factory=lambda: Unavailable("it was interrupted"))

    def report(self, progress: Progress) -> None:
        for listener in self.listeners.values():
            listener(progress)


class SingleFlight(Generic[K, T]):
    """Runs at most one job for each key, in `nursery`, and gives its outcome to all who wait."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._jobs: dict[K, _Job[T]] = {}

    async def join(self, key: K, work: Callable[[Report], Awaitable[T]], report: Report) -> T:
        """Return the result of the job for `key`, and start `work` as that job if there is none.

        `report` gets the job's progress meanwhile. If the job fails, each caller gets a copy of its
        error. Cancelling a caller does not cancel the job.
        """
        if (job := self._jobs.get(key)) is None:
            job = self._jobs[key] = _Job()
            self._nursery.start_soon(self._run, key, job, work)
        token = object()
        job.listeners[token] = report
        try:
            await job.done.wait()
        finally:
            del job.listeners[token]
        if isinstance(job.outcome, DSecError):
            raise type(job.outcome)(*job.outcome.args)
        return job.outcome

    async def _run(self, key: K, job: _Job[T], work: Callable[[Report], Awaitable[T]]) -> None:
        try:
            job.outcome = await work(job.report)
        except DSecError as error:
            job.outcome = error
        except Exception as error:
            log.exception("work on an image crashed")
            job.outcome = Unavailable(f"the node failed: {error!r}")
        finally:
            del self._jobs[key]
            job.done.set()
