"""The daemon's side of job workers: helper processes for work that is large or reads hostile data.

The daemon then has no tree of files to walk or hold, and a worker that runs out of memory fails
only its own job. `job_main` describes the messages.
"""

import contextlib
import json
import math
import pickle
import subprocess
from collections.abc import AsyncIterator
from typing import Any, Generic, TypeVar

import trio

from dsec.dsecd.common.helper_process import helper_command, helper_environment
from dsec.dsecd.common.job_main import Kind
from dsec.dsecd.common.oom_score import without_oom_protection
from dsec.dsecd.common.single_flight import Report
from dsec.dsecd.common.tasks import task_group
from libdsec.errors import Unavailable, error_from_wire
from libdsec.results import Progress

_IDLE_LIFE_S = 300
_EXIT_TIMEOUT_S = 5

J = TypeVar("J")


def ignore_progress(progress: Progress) -> None:
    pass


class Worker(Generic[J]):
    """One worker process, which runs jobs of the type J, one at a time."""

    def __init__(self, name: str, process: trio.Process) -> None:
        self.process = process
        self.life = trio.CancelScope()
        """The pool kills the process when this is cancelled."""
        self._name = name
        self._is_busy = False
        self._is_spent = False
        self._unread = b""

    @property
    def is_reusable(self) -> bool:
        return not (self._is_busy or self._is_spent)

    async def submit(self, job: J) -> None:
        assert self.process.stdin
        self._is_busy = True
        with contextlib.suppress(trio.BrokenResourceError):  # the next read says how it ended
            await self.process.stdin.send_all(pickle.dumps(job))

    async def result(self, report: Report = ignore_progress) -> Any:
        """Return the job's result, or raise its error."""
        return await self.wait_for(Kind.RESULT, report)

    async def wait_for(self, wanted: Kind, report: Report = ignore_progress) -> Any:
        """Return the body of the next message of that kind, unless the job fails before it."""
        while True:
            kind, body = await self._receive()
            if kind in (Kind.RESULT, Kind.ERROR):
                self._is_busy = False
            if kind == wanted:
                return body
            if kind == Kind.ERROR:
                raise error_from_wire(body)
            if kind == Kind.SPENT:
                self._is_spent = True
            elif kind == Kind.PROGRESS:
                stage, done = body
                report(Progress(stage, done))

    async def _receive(self) -> Any:
        assert self.process.stdout
        while b"\n" not in self._unread:
            data = await self.process.stdout.receive_some()
            if not data:
                raise Unavailable(f"{self._name} exited with {await self.process.wait()}")
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)


class JobPool(Generic[J]):
    """Lends out workers that run `module`. Error messages call each of them `name`.

    Starting a worker takes longer than most jobs do, so idle ones are kept for a few minutes.
    """

    def __init__(self, name: str, module: str, nursery: trio.Nursery) -> None:
        self._name = name
        self._module = module
        self._nursery = nursery
        self._idle: list[Worker[J]] = []

    @contextlib.asynccontextmanager
    async def borrow(self) -> AsyncIterator[Worker[J]]:
        """Yield a worker that is ready. If the block leaves a job unfinished, it is killed."""
        worker = self._take_idle() or await self._start()
        worker.life.deadline = math.inf
        try:
            yield worker
        finally:
            if worker.is_reusable:
                worker.life.deadline = trio.current_time() + _IDLE_LIFE_S
                self._idle.append(worker)
            else:
                worker.life.cancel()
                with trio.move_on_after(_EXIT_TIMEOUT_S, shield=True):  # so that it writes no more
                    await worker.process.wait()

    def _take_idle(self) -> Worker[J] | None:
        while self._idle:
            worker = self._idle.pop()
            if not worker.life.cancel_called and worker.process.poll() is None:
                return worker
            worker.life.cancel()
        return None

    async def _start(self) -> Worker[J]:
        try:
            worker = await self._nursery.start(self._own_worker)
        except OSError as error:
            raise Unavailable(f"cannot start {self._name}: {error}") from None
        assert isinstance(worker, Worker)
        return worker

    async def _own_worker(self, task_status: trio.TaskStatus[Worker[J]]) -> None:
        """Start a worker, and clear up after it when its life ends."""
        process = await trio.lowlevel.open_process(
            without_oom_protection(helper_command(self._module, "-X", "utf8")),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=helper_environment(),
        )
        assert process.stdin and process.stdout
        worker = Worker[J](self._name, process)
        try:
            await worker.wait_for(Kind.READY)
            task_status.started(worker)
            with worker.life:
                await process.wait()
                if worker not in self._idle:
                    await trio.sleep_forever()  # its borrower has still to read its last messages
        finally:
            if worker in self._idle:
                self._idle.remove(worker)
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
                await process.stdin.aclose()
                await process.stdout.aclose()


async def run_job(name: str, module: str, job: object, report: Report) -> Any:
    """Run one job in a worker of its own, and return its result."""
    async with task_group() as nursery:
        async with JobPool[object](name, module, nursery).borrow() as worker:
            await worker.submit(job)
            result = await worker.result(report)
        nursery.cancel_scope.cancel()
    return result
