"""Runs function calls: queues them, compiles their code, and retries after a platform fault."""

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
from dsec.dsecd.fncalls.arguments import Function
from dsec.dsecd.fncalls.pools import NO_CPU_LIMIT_S, PooledExecutor, PoolKey, Pools
from dsec.dsecd.fncalls.slots import Slots
from dsec.dsecd.host import gpus
from dsec.dsecd.host.host import Host
from dsec.dsecd.sandboxes.commands import decode_wait_status
from dsec.isolation.backend import Accelerator
from dsec.isolation.container import ContainerRuntime
from dsec.isolation.executor import ExecutorEnded, File, Job, Report
from dsec.isolation.executor_machine import Machine
from dsec.lazyfs.stacks import Stack
from dsec.lazyfs.store.catalog import Image
from libdsec.errors import DSecError, NoCapacity, Unavailable, Unsupported, error_to_wire
from libdsec.protocol.fields import MAX_FUNCTION_CALL_BYTES
from libdsec.results import Result, from_wire

log = logging.getLogger("dsec.fncalls")

Fields = dict[str, Any]
"""The fields of a `FnCallResult`, as they go on the wire."""

_KILLED = 128 + signal.SIGKILL
_COMPILER_MB = 2048
_COMPILER_OUTPUT_BYTES = 64 << 10
_LARGEST_STACK = 1 << 30
_SHELLS = ("sh", "bash")
_NOT_FOUND = 127
"""A shell exits with this when it cannot find a program."""
_TRIES = 3
_RETRY_DELAY_S = 1
"""The second try follows at once, and the third after this long."""


def _fields(report: Report) -> Fields:
    """Turn an executor's report into a call's result."""
    code, outcome = decode_wait_status(report.wait_status, report.oom_kills)
    if report.ending == lib.EXECUTOR_SERVER_DIED:  # `_try` passes on only a death by OOM kill
        code, outcome = _KILLED, "out_of_memory"
    elif report.ending in (lib.EXECUTOR_BY_WALL_TIME, lib.EXECUTOR_BY_CPU_TIME):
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


def _key(function: Function, stack: Stack, accelerator: Accelerator | None) -> PoolKey:
    """Return what an executor must have been started with, to serve the function."""
    has_large_stack = function.is_warm and function.language.large_stack
    return PoolKey(
        stack=stack,
        interpreter=function.language.run[0] if function.is_warm else None,
        preload=function.preload,
        env=function.env,
        qos=function.qos,
        accelerator=accelerator,
        project=function.project,
        server_cpus=Machine.for_limit(function.memory_bytes).cpus if function.preload else 1,
        server_stack_bytes=_LARGEST_STACK if has_large_stack else 0,
    )


class _Work(NamedTuple):
    """What the compilation and all the runs of one request have in common."""

    function: Function
    images: list[Image]
    stack: Stack
    unread: UnreadResults
    returns_errors: bool


class Functions:
    """Carries out the node's function calls. The request handlers call `run`.

    Each running call or compilation takes one of `slots`, and an executor from `pools`.
    """

    def __init__(
        self,
        config: Config,
        containers: ContainerRuntime,
        host: Host,
        judge: Judge,
        nursery: trio.Nursery,
    ) -> None:
        self.languages = Languages(config.languages)
        self.content = WeightedSemaphore(4 * MAX_FUNCTION_CALL_BYTES)
        """This limits the bytes of code, files and inputs that the daemon holds for large calls."""
        self.slots = Slots(host.board, config.fncall_slots or len(os.sched_getaffinity(0)))
        self.pools = Pools(
            containers=containers,
            stacks=host.images.layers.stacks,
            memory=host.memory,
            judge=judge,
            nursery=nursery,
            most_idle=max(8, 2 * self.slots.count // host.role.shard_count),
            idle_s=config.fncall_idle_s,
        )
        self._host = host
        self._judge = judge

    async def _hang_if_closing(self) -> None:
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
        """Compile the function if its language needs that, and run it once for each input.

        `deliver` gets each input's number and result, as they come. No new run starts while
        `unread` says that the client has too many results left to read.

        With `return_errors`, an input that the platform could not run gets `{"error": ...}` in
        place of a result, and the others go on.
        """
        await self._hang_if_closing()
        self._host.admission.check_open()
        function.fit_memory_limit(self._host.memory.budget)
        await self._host.gpus.check(function.gpus)
        deadline = trio.current_time() + function.queue_timeout
        images, stack = await self._host.images.mount_by_name(
            function.image, function.layers, function.project, deadline, lambda progress: None
        )
        try:
            work = _Work(function, images, stack, unread, return_errors)
            compiled = None
            if function.language.compile and inputs:
                compiled = await self._compile(work, files)
                built = compiled.pop("files")
                if compiled["exit_code"] or built.keys() != {*function.language.outputs}:
                    failure = {"exit_code": compiled["exit_code"] or 1, "outcome": "compile_error"}
                    for number in range(len(inputs)):
                        await deliver(number, compiled | failure | {"compile_result": compiled})
                    return
                programs = {os.fsencode(name): File(data, 0o755) for name, data in built.items()}
                files = {**files, **programs}
            await self._run_each(work, files, inputs, compiled, deliver)
        finally:
            self._host.images.layers.stacks.release(stack, has_run=True)

    async def _compile(self, work: _Work, files: Mapping[bytes, File]) -> Fields:
        """Run the compiler, and return its result. The `files` in that are what it has built."""
        function = work.function
        default_mb = self._host.memory.budget.default_limit_mb(_COMPILER_MB)
        job = Job(
            argv=[*map(os.fsencode, function.language.compile)],
            wall_s=function.compile_timeout,
            cpu_s=NO_CPU_LIMIT_S,
            max_output_bytes=_COMPILER_OUTPUT_BYTES,
            memory_bytes=max(default_mb << 20, function.memory_bytes),
            files=files,
            paths=[*map(os.fsencode, function.language.outputs)],
        )
        fields = await self._run_when_admitted(work, job, gpus.Request())
        if function.language.compile[0] in _SHELLS and fields["exit_code"] == _NOT_FOUND:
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
        argv = [*map(os.fsencode, function.language.run)]
        stack_bytes = 0
        if function.language.large_stack:
            stack_bytes = min(function.memory_bytes, _LARGEST_STACK)

        async def run_one(number: int) -> None:
            job = Job(
                argv=argv,
                wall_s=function.timeout,
                cpu_s=function.cpu_timeout,
                max_output_bytes=function.output_bytes,
                memory_bytes=function.memory_bytes,
                stack_bytes=stack_bytes,
                files=files,
                stdin=inputs[number],
                paths=function.fetched,
                awaits_empty=function.gpus.number > 0,
            )
            is_next = bool(compiled) and number == 0  # it has queued once already, to compile
            try:
                fields = await self._run_when_admitted(work, job, function.gpus, is_next=is_next)
            except DSecError as error:
                if not (work.returns_errors and error.retryable):
                    raise
                fields = {"error": error_to_wire(error)}
            if compiled:
                fields["compile_result"] = compiled
            await deliver(number, fields)

        if len(inputs) == 1:
            await run_one(0)
        else:
            await for_each(range(len(inputs)), run_one, self.slots.count + 1)

    async def _take_slot(self, unread: UnreadResults, deadline: float, is_next: bool) -> None:
        """Wait for a slot, but hold none while the client is behind with reading its results."""
        while await self.slots.take(deadline, is_next=is_next):
            if not unread.is_full:
                return
            self.slots.give_back()
            await unread.wait_until_not_full()
        raise NoCapacity("the queue_timeout passed, with other calls ahead of this one")

    async def _run_when_admitted(
        self, work: _Work, job: Job, wanted: gpus.Request, *, is_next: bool = False
    ) -> Fields:
        """Wait for GPUs and a slot, and run the job. `is_next` skips the queue for slots."""
        deadline = trio.current_time() + work.function.queue_timeout
        taken = await self._host.gpus.take(wanted, deadline)
        try:
            await self._take_slot(work.unread, deadline, is_next)
            try:
                key = _key(work.function, work.stack, taken.accelerator)
                return await self._run_with_retries(key, work.images, job)
            except Unavailable:
                await self._hang_if_closing()
                raise
            finally:
                self.slots.give_back()
        finally:
            self._host.gpus.give_back(taken)

    async def _run_with_retries(self, key: PoolKey, images: list[Image], job: Job) -> Fields:
        """Run a job. It has no effects, so a platform fault retries it in a new executor."""
        for number in range(_TRIES - 1):
            try:
                return await self._try(key, images, job, in_new_executor=number > 0)
            except Unavailable as error:
                log.info("a function call is tried again", extra={"cause": str(error)})
            await trio.sleep(number * _RETRY_DELAY_S)
        return await self._try(key, images, job, in_new_executor=True)

    async def _try(
        self, key: PoolKey, images: list[Image], job: Job, *, in_new_executor: bool
    ) -> Fields:
        """Run a job once. Raise Unavailable if the platform was at fault."""
        await self._hang_if_closing()
        pooled = None if in_new_executor else self.pools.take(key)
        pooled = pooled or await self.pools.start(key, images)
        is_reusable = False
        try:
            given = job._replace(argv=()) if pooled.is_warm else job
            limit = job.memory_bytes + pooled.server_bytes
            self._host.memory.change_limit(pooled.executor, limit)
            report = await pooled.executor.run(given, pooled.server_bytes)
            if report.ending != lib.EXECUTOR_SERVER_DIED or report.oom_kills:
                fields = await self._judged(pooled, report)
                is_reusable = report.ending != lib.EXECUTOR_SERVER_DIED
                if report.exec_error and not job.argv[0].startswith(b"./"):
                    raise Unsupported(
                        f"cannot run the image's {os.fsdecode(job.argv[0])}: "
                        + os.strerror(report.exec_error)
                    )
                return fields
        except (ExecutorEnded, OSError):
            pass
        finally:
            if is_reusable:
                self.pools.put_back(pooled)
            else:
                how = await self.pools.end(pooled)
        raise Unavailable(f"the executors that run function calls keep dying; the last: {how}")

    async def _judged(self, pooled: PooledExecutor, report: Report) -> Fields:
        """Return a call's result, or raise if a platform fault may have changed it."""
        fields = _fields(report)
        account = evidence.of_function_call(
            report,
            has_failed=fields["exit_code"] != 0,
            timed_out=report.ending == lib.EXECUTOR_BY_WALL_TIME,
        )
        await self._judge.check_function_call(pooled, account, lambda: from_wire(Result, fields))
        return fields
