"""Runs function calls: the queue, compiling, and trying again after a platform fault."""

import logging
import os
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

import trio

from dsec.dsecd._native import lib
from dsec.dsecd.common.tasks import for_each
from dsec.dsecd.config.languages import Languages
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.core.budget import UnreadResults, WeightedSemaphore
from dsec.dsecd.faults import evidence
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.fncalls.arguments import MAX_CONTENT_BYTES, Function
from dsec.dsecd.fncalls.pools import Key, Member, Pools
from dsec.dsecd.host import gpus
from dsec.dsecd.host.host import Host
from dsec.isolation.backend import Accelerator
from dsec.isolation.container import ContainerRuntime
from dsec.isolation.executor import ExecutorEnded, File, Job, Report
from dsec.isolation.executor_machine import Machine
from dsec.lazyfs.stacks import Stack
from dsec.lazyfs.store.catalog import Image
from libdsec.errors import DSecError, NoCapacity, Unavailable, Unsupported, error_to_wire
from libdsec.results import Result, from_wire

log = logging.getLogger("dsec.fncalls")

Fields = dict[str, Any]
"""Those of a FnCallResult."""

_KILLED = 128 + signal.SIGKILL
_COMPILERS_MB, _COMPILERS_OUTPUT_BYTES, _LARGEST_STACK = 2048, 64 << 10, 1 << 30
_SHELLS, _NOT_FOUND = ("sh", "bash"), 127
_TRIES = 3
_RETRY_DELAY_S = 1
"""The second try follows at once, and the third after this long."""


def _fields(report: Report) -> Fields:
    status = report.wait_status
    is_signaled = os.WIFSIGNALED(status & 0xFFFF)
    code = 128 + (status & 0x7F) if is_signaled else status >> 8 & 0xFF
    outcome = "signaled" if is_signaled else "exited"
    if report.ending == lib.EXECUTOR_SERVER_DIED or (code == _KILLED and report.oom_kills):
        code, outcome = _KILLED, "out_of_memory"
    if report.ending in (lib.EXECUTOR_BY_WALL_TIME, lib.EXECUTOR_BY_CPU_TIME):
        code, outcome = _KILLED, "timed_out"
    return {
        "exit_code": code,
        "outcome": outcome,
        "stdout_bytes": report.stdout,
        "stderr_bytes": report.stderr,
        "truncated": report.is_truncated,
        "duration_s": report.duration_ns / 1e9,
        "cpu_time_s": report.cpu_ns / 1e9,
        "stalled_s": min(report.stalled_ns, report.duration_ns) / 1e9,
        "oom_kills": report.oom_kills,
        "memory_peak_bytes": report.peak_kib << 10,
        "files": {os.fsdecode(path): content for path, content in report.files.items()},
    }


def _key(function: Function, stack: Stack, accelerator: Accelerator | None) -> Key:
    """Return what an executor must have been started with, to serve the function."""
    has_large_parent = function.is_warm and function.recipe.large_stack
    return Key(
        stack=stack,
        interpreter=function.recipe.run[0] if function.is_warm else None,
        preload=function.preload,
        env=function.env,
        qos=function.qos,
        accelerator=accelerator,
        project=function.project,
        parents_cpus=Machine.for_limit(function.memory_bytes).cpus if function.preload else 1,
        parents_stack_bytes=_LARGEST_STACK if has_large_parent else 0,
    )


class _Work(NamedTuple):
    function: Function
    images: list[Image]
    stack: Stack
    unread: UnreadResults
    returns_errors: bool


class Functions:
    def __init__(
        self,
        config: Config,
        containers: ContainerRuntime,
        host: Host,
        judge: Judge,
        nursery: trio.Nursery,
    ) -> None:
        self.languages = Languages(config.languages)
        self.content = WeightedSemaphore(4 * MAX_CONTENT_BYTES)
        """For what large calls bring, while the daemon holds it."""
        self._slot_count = config.fncall_slots or len(os.sched_getaffinity(0))
        self.slots = WeightedSemaphore(self._slot_count)
        most_idle = max(8, 2 * self._slot_count)
        self.pools = Pools(
            containers,
            host.images.layers.stacks,
            host.memory,
            judge,
            nursery,
            most_idle,
            config.fncall_idle_s,
        )
        self._host = host
        self._judge = judge

    async def _stay_if_closing(self) -> None:
        if self._host.admission.closing:
            await trio.sleep_forever()  # the client will ask the next daemon

    async def run(
        self,
        function: Function,
        files: Mapping[bytes, File],
        inputs: Sequence[bytes],
        deliver: Callable[[int, Fields], Awaitable[None]],
        unread: UnreadResults,
        *,
        return_errors: bool = False,
    ) -> None:
        """`deliver` gets each input's number and result, as they come.

        With `return_errors`, an input that the platform could not run gets `{"error": ...}` in
        place of a result, and the others go on.
        """
        await self._stay_if_closing()
        self._host.admission.check_open()
        function.fit_memory_limit(self._host.memory.budget)
        await self._host.gpus.check(function.gpus)
        deadline = trio.current_time() + function.queue_timeout
        images, stack = await self._host.images.mount_by_name(
            function.image, function.layers, function.project, deadline, lambda progress: None
        )
        try:
            work, compiled = _Work(function, images, stack, unread, return_errors), None
            if function.recipe.compile and inputs:
                compiled = await self._compile(work, files)
                built = compiled.pop("files")
                if compiled["exit_code"] or built.keys() != {*function.recipe.outputs}:
                    failure = {"exit_code": compiled["exit_code"] or 1, "outcome": "compile_error"}
                    for number in range(len(inputs)):
                        await deliver(number, compiled | failure | {"compile_result": compiled})
                    return
                files = {**files, **{os.fsencode(k): File(v, 0o755) for k, v in built.items()}}
            await self._run_each(work, files, inputs, compiled, deliver)
        finally:
            self._host.images.layers.stacks.release(stack, has_run=True)

    async def _compile(self, work: _Work, files: Mapping[bytes, File]) -> Fields:
        function, budget = work.function, self._host.memory.budget
        job = Job(
            [*map(os.fsencode, function.recipe.compile)],
            function.compile_timeout,
            1e9,
            _COMPILERS_OUTPUT_BYTES,
            max(budget.default_limit_mb(_COMPILERS_MB) << 20, function.memory_bytes),
            files=files,
            paths=[*map(os.fsencode, function.recipe.outputs)],
        )
        fields = await self._run_in_turn(work, job, gpus.Request())
        if function.recipe.compile[0] in _SHELLS and fields["exit_code"] == _NOT_FOUND:
            said = fields["stderr_bytes"].decode(errors="replace").strip()
            raise Unsupported(f"the image lacks a program that the compiler needs: {said[-200:]}")
        return fields

    async def _run_each(
        self,
        work: _Work,
        files: Mapping[bytes, File],
        inputs: Sequence[bytes],
        compiled: Fields | None,
        deliver: Callable[[int, Fields], Awaitable[None]],
    ) -> None:
        function = work.function
        argv = [*map(os.fsencode, function.recipe.run)]
        limits = (function.timeout, function.cpu_timeout, function.output_bytes)
        stack_bytes = min(function.memory_bytes, _LARGEST_STACK) * function.recipe.large_stack

        async def run_one(number: int) -> None:
            content = (files, inputs[number], function.fetched, function.gpus.number > 0)
            job = Job._make((argv, *limits, function.memory_bytes, stack_bytes, *content))
            is_next = bool(compiled) and number == 0  # it has waited its turn once already
            try:
                fields = await self._run_in_turn(work, job, function.gpus, is_next=is_next)
            except DSecError as error:
                if not (work.returns_errors and error.retryable):
                    raise
                fields = {"error": error_to_wire(error)}
            await deliver(number, fields | {"compile_result": compiled} if compiled else fields)

        if len(inputs) == 1:
            return await run_one(0)
        await for_each(range(len(inputs)), run_one, self._slot_count + 1)
        return None

    async def _take_slot(self, unread: UnreadResults, deadline: float, is_next: bool) -> None:
        while await self.slots.take(1, deadline, is_next=is_next):
            if not unread.is_full:
                return
            self.slots.give_back(1)
            await unread.wait_until_not_full()
        raise NoCapacity("the queue_timeout passed, with other calls ahead of this one")

    async def _run_in_turn(
        self, work: _Work, job: Job, wanted: gpus.Request, *, is_next: bool = False
    ) -> Fields:
        function, images, stack, unread, _ = work
        deadline = trio.current_time() + function.queue_timeout
        taken = await self._host.gpus.take(wanted, deadline)
        try:
            await self._take_slot(unread, deadline, is_next)
            try:
                key = _key(function, stack, self._host.gpus.accelerator(taken))
                return await self._run(key, images, job)
            except Unavailable:
                await self._stay_if_closing()
                raise
            finally:
                self.slots.give_back(1)
        finally:
            self._host.gpus.give_back(taken, wanted.mode)

    async def _run(self, key: Key, images: list[Image], job: Job) -> Fields:
        """A call has no effects, so after a platform fault it can run again, in a new executor."""
        for number in range(_TRIES - 1):
            try:
                return await self._try(key, images, job, in_new_executor=number > 0)
            except Unavailable as error:
                log.info("a function call is tried again", extra={"cause": str(error)})
            await trio.sleep(number * _RETRY_DELAY_S)
        return await self._try(key, images, job, in_new_executor=True)

    async def _try(
        self, key: Key, images: list[Image], job: Job, *, in_new_executor: bool
    ) -> Fields:
        await self._stay_if_closing()
        member = None if in_new_executor else self.pools.take(key)
        member = member or await self.pools.start(key, images)
        is_sound = False
        try:
            given = job._replace(argv=()) if member.is_warm else job
            limit = job.memory_bytes + member.parents_bytes
            self._host.memory.change_limit(member.executor, limit)
            report = await member.executor.run(given, member.parents_bytes)
            if report.ending != lib.EXECUTOR_SERVER_DIED or report.oom_kills:
                fields = await self._judged(member, report)
                is_sound = report.ending != lib.EXECUTOR_SERVER_DIED
                if report.exec_error and not job.argv[0].startswith(b"./"):
                    raise Unsupported(
                        f"cannot run the image's {os.fsdecode(job.argv[0])}: "
                        + os.strerror(report.exec_error)
                    )
                return fields
        except (ExecutorEnded, OSError):
            pass
        finally:
            if is_sound:
                self.pools.put_back(member)
            else:
                how = await self.pools.end(member)
        raise Unavailable(f"the executors that run function calls keep dying; the last: {how}")

    async def _judged(self, member: Member, report: Report) -> Fields:
        fields = _fields(report)
        account = evidence.of_function_call(
            report,
            has_failed=fields["exit_code"] != 0,
            timed_out=report.ending == lib.EXECUTOR_BY_WALL_TIME,
        )
        await self._judge.check_function_call(member, account, lambda: from_wire(Result, fields))
        return fields
