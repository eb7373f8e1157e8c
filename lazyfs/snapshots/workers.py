"""Runs jobs in snapshot workers. Starting one takes longer than most jobs, so they are reused."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from typing import Any

import trio

from dsec.dsecd.common.oom_score import without_oom_protection
from dsec.dsecd.common.single_flight import Report
from libdsec.errors import InvalidArgument, NoCapacity, Unavailable
from libdsec.results import Progress

_IDLE_LIFE_S = 300
_ERRORS = {"invalid": InvalidArgument, "full": NoCapacity, "failed": Unavailable}


class Worker:
    def __init__(self, process: trio.Process) -> None:
        self.process = process
        self.is_reusable = True
        self.life = trio.CancelScope()
        self._heard = b""

    async def start(self, job: dict[str, Any]) -> None:
        assert self.process.stdin
        self.is_reusable = False
        with contextlib.suppress(trio.BrokenResourceError):  # `hear` will find that out
            await self.process.stdin.send_all(json.dumps(job).encode() + b"\n")

    async def hear(self, wanted: str, report: Report = lambda progress: None) -> Any:
        assert self.process.stdout
        while True:
            while b"\n" not in self._heard:
                if not (data := await self.process.stdout.receive_some()):
                    raise Unavailable(
                        f"the snapshot's helper exited with {await self.process.wait()}"
                    )
                self._heard += data
            line, _, self._heard = self._heard.partition(b"\n")
            message = json.loads(line)
            if "is_spent" in message:
                self.is_reusable = not message["is_spent"]
            if wanted in message:
                return message[wanted]
            for name in _ERRORS.keys() & message.keys():
                raise _ERRORS[name](f"cannot take the changes: {message[name]['cause']}")
            report(Progress(message["stage"], message["done"]))


class Workers:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._idle: list[Worker] = []

    async def _keep(self, task_status: trio.TaskStatus[Worker]) -> None:
        process = await trio.lowlevel.open_process(
            without_oom_protection(
                [sys.executable, "-P", "-X", "utf8", "-m", "dsec.lazyfs.snapshots.worker"]
            ),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={name: value for name, value in os.environ.items() if not name.startswith("AWS_")},
        )
        assert process.stdin and process.stdout
        worker = Worker(process)
        try:
            await worker.hear("ready")
            task_status.started(worker)
            with worker.life:
                await process.wait()
                if worker not in self._idle:
                    await trio.sleep_forever()  # its user has still to read its last words
        finally:
            if worker in self._idle:
                self._idle.remove(worker)
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
                await process.stdin.aclose()
                await process.stdout.aclose()

    @contextlib.asynccontextmanager
    async def borrow(self) -> AsyncIterator[Worker]:
        worker = self._idle.pop() if self._idle else None
        if worker is None or worker.life.cancel_called or worker.process.poll() is not None:
            if worker:
                worker.life.cancel()
            try:
                worker = await self._nursery.start(self._keep)
            except OSError as error:
                raise Unavailable(f"cannot start the snapshot's helper: {error}") from None
        assert isinstance(worker, Worker)
        worker.life.deadline = float("inf")
        try:
            yield worker
        finally:
            if worker.is_reusable:
                worker.life.deadline = trio.current_time() + _IDLE_LIFE_S
                self._idle.append(worker)
            else:
                worker.life.cancel()
                with trio.move_on_after(5, shield=True):  # so that it writes no more
                    await worker.process.wait()
