"""Pools the executors. One is started when a call finds none, and ended when it has been idle."""

import contextlib
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import trio

from dsec.cpusched import classes
from dsec.dsecd._native import lib
from dsec.dsecd.common.blocking import run_cleanup
from dsec.dsecd.faults import evidence
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.fncalls import fork_server
from dsec.dsecd.sandboxes import common_checks
from dsec.dsecd.sandboxes.fault_record import Readings
from dsec.isolation.backend import Accelerator, Limits, Spec
from dsec.isolation.container import ContainerRuntime
from dsec.isolation.executor import Executor, ExecutorEnded, Job, Report
from dsec.isolation.executor_plan import masks_for_calls
from dsec.isolation.gpus import with_driver
from dsec.isolation.machine_view import BYTES_PER_CPU
from dsec.lazyfs.stacks import Stack, Stacks
from dsec.lazyfs.store.catalog import Image
from dsec.memory.cgroup import MemoryCgroup
from dsec.memory.node_memory import NodeMemory
from libdsec.errors import InvalidArgument, Unavailable, Unsupported

log = logging.getLogger("dsec.fncalls")

NO_CPU_LIMIT_S = 1e9
"""The `cpu_s` of a job that only its wall time limits."""
_HOSTNAME = "fncall"
# As root, tar would fail on any other owner in an archive, since a call has no capabilities.
_VARIABLES = {"HOME": "/tmp", "TAR_OPTIONS": "--no-same-owner"}
_WARM_UP_S = 300
_WARM_UP_OUTPUT_BYTES = 2000
_LIMITS = Limits(memory_bytes=16 << 30, cpu_cores=None, pids=1024, shm_bytes=0, disk_bytes=None)


class PoolKey(NamedTuple):
    """What an executor was started with. Calls share executors if all of this is equal."""

    stack: Stack
    interpreter: str | None
    """The Python that is to be the fork server, or None if each call starts its own program."""
    preload: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    qos: str
    accelerator: Accelerator | None
    project: str
    server_cpus: int
    """How many CPUs the fork server sees. Libraries size their thread pools when imported."""
    server_stack_bytes: int


@dataclass(eq=False)
class PooledExecutor:
    """An executor, with what its pool knows of it.

    The properties let the `Judge` look at it as it does at a sandbox.
    """

    key: PoolKey
    executor: Executor
    server_bytes: int = 0
    """The memory that its fork server takes, which is added to each call's limit."""
    is_warm: bool = False
    """Whether its fork server is a Python, so that calls need not start one."""
    idle_since: float = 0
    readings: Readings = field(default_factory=Readings)

    @property
    def stack(self) -> Stack:
        return self.key.stack

    @property
    def qos(self) -> str:
        return self.key.qos

    @property
    def instance(self) -> Executor:
        return self.executor


@dataclass(eq=False)
class _Warming:
    """An executor that is being started, which a call may be waiting for."""

    key: PoolKey
    done: trio.Event = field(default_factory=trio.Event)
    outcome: PooledExecutor | Exception | None = None


class Pools:
    """Starts, lends out and ends the node's executors, in one pool for each `PoolKey`.

    At most `most_idle` of them are kept idle, each for at most `idle_s` seconds.
    """

    def __init__(
        self,
        *,
        containers: ContainerRuntime,
        stacks: Stacks,
        memory: NodeMemory,
        judge: Judge,
        nursery: trio.Nursery,
        most_idle: int,
        idle_s: float,
    ) -> None:
        self.executors: set[PooledExecutor] = set()
        """All executors, whether idle or in use."""
        self._containers = containers
        self._stacks = stacks
        self._memory = memory
        self._judge = judge
        self._nursery = nursery
        self._most_idle = most_idle
        self._idle_s = idle_s
        self._idle: dict[PoolKey, list[PooledExecutor]] = {}
        self._by_age: dict[PooledExecutor, None] = {}
        """The idle executors of all pools, the longest idle first."""
        self._unclaimed: set[_Warming] = set()
        """The starts whose caller has left."""
        self._starting = 0
        self._is_timer_running = False

    def take(self, key: PoolKey) -> PooledExecutor | None:
        """Lend out an idle executor, if there is one.

        It is the one that was used last, so that those beyond the demand grow old and are ended.
        """
        if key not in self._idle:
            return None
        pooled = self._idle[key][-1]
        self._remove_from_idle(pooled)
        return pooled

    def _remove_from_idle(self, pooled: PooledExecutor) -> None:
        del self._by_age[pooled]
        self._idle[pooled.key].remove(pooled)
        if not self._idle[pooled.key]:
            del self._idle[pooled.key]

    def put_back(self, pooled: PooledExecutor) -> None:
        pooled.idle_since = trio.current_time()
        self._idle.setdefault(pooled.key, []).append(pooled)
        self._by_age[pooled] = None
        if len(self._by_age) > self._most_idle:
            self._end_the_oldest()
        if not self._is_timer_running:
            self._is_timer_running = True
            self._nursery.start_soon(self._end_idle_ones)

    def _end_the_oldest(self) -> None:
        oldest = next(iter(self._by_age))
        self._remove_from_idle(oldest)
        self._nursery.start_soon(self.end, oldest)

    async def _end_idle_ones(self) -> None:
        while self._by_age:
            due = next(iter(self._by_age)).idle_since + self._idle_s
            if due > trio.current_time():
                await trio.sleep_until(due)
            else:
                self._end_the_oldest()
        self._is_timer_running = False

    async def end(self, pooled: PooledExecutor) -> str:
        """Remove an executor that is not listed as idle, and return how its PID 1 ended."""
        how = "it could not be ended"
        with trio.CancelScope(shield=True):
            try:
                pooled.executor.kill()
                how = await pooled.executor.wait()
                await run_cleanup(pooled.executor.remove)
            except OSError as error:
                log.error("cannot remove an executor", extra={"cause": str(error)})
        self._stacks.release(pooled.key.stack, has_run=False)
        self._memory.remove_tenant(pooled.executor)
        self.executors.remove(pooled)
        return how

    async def close(self) -> None:
        """End all executors, and wait until they have gone. New calls must be refused first."""
        while self.executors or self._starting:
            while self._by_age:
                self._end_the_oldest()
            for each in self.executors:
                each.executor.kill()
            await trio.sleep(0.01)

    async def start(self, key: PoolKey, images: Sequence[Image]) -> PooledExecutor:
        """Start an executor and lend it out. The caller must hold the key's stack.

        If the caller is cancelled, the start goes on, and the next call with that key can claim it.
        """
        warming = next((each for each in self._unclaimed if each.key == key), None)
        if warming is None:
            warming = _Warming(key)
            key.stack.users += 1
            self._nursery.start_soon(self._start_for, warming, images)
        self._unclaimed.discard(warming)
        try:
            await warming.done.wait()
        except BaseException:
            if not warming.done.is_set():
                self._unclaimed.add(warming)
            elif isinstance(warming.outcome, PooledExecutor):
                self.put_back(warming.outcome)
            raise
        if isinstance(warming.outcome, Exception):
            raise warming.outcome
        assert warming.outcome
        return warming.outcome

    async def _start_for(self, warming: _Warming, images: Sequence[Image]) -> None:
        """Start an executor, or a cold one if the image's Python cannot be a fork server."""
        key = warming.key
        try:
            with contextlib.suppress(_CannotFork):
                warming.outcome = await self._start(key, images, key.interpreter)
            warming.outcome = warming.outcome or await self._start(key, images, None)
        except Exception as error:
            warming.outcome = error
        self._stacks.release(key.stack, has_run=False)
        warming.done.set()
        if warming in self._unclaimed:
            self._unclaimed.remove(warming)
            if isinstance(warming.outcome, PooledExecutor):
                self.put_back(warming.outcome)

    async def _start(
        self, key: PoolKey, images: Sequence[Image], interpreter: str | None
    ) -> PooledExecutor:
        user = images[0].config.get("User") or "root"
        spec = Spec(
            id=self._containers.role.new_name("fn"),
            layers=tuple(key.stack.directories),
            limits=_LIMITS,
            qos=key.qos,
            hostname=_HOSTNAME,
            user=user,
            workdir="/",
            accelerator=key.accelerator,
        )
        self._starting += 1
        try:
            executor = await self._containers.create_executor(spec)
        finally:
            self._starting -= 1
        pooled = PooledExecutor(key, executor, is_warm=bool(interpreter))
        key.stack.users += 1
        self.executors.add(pooled)
        self._memory.add_tenant(
            pooled.executor,
            0,  # each call brings its own limit
            set_held=pooled.executor.set_held,
            is_busy=lambda: pooled not in self._by_age,
        )
        try:
            await self._warm(pooled, spec, images[0], interpreter)
        except BaseException as error:
            how = await self.end(pooled)
            if isinstance(error, ExecutorEnded | OSError):
                raise Unavailable(f"an executor for function calls did not start: {how}") from None
            raise
        return pooled

    async def _warm(
        self, pooled: PooledExecutor, spec: Spec, image: Image, interpreter: str | None
    ) -> None:
        """Start a new executor's fork server, and measure the memory that it takes."""
        key = pooled.key
        executor = pooled.executor
        began = time.monotonic()
        if key.qos == "latency_sensitive":
            classes.keep_cores_apart(executor.pid)
        source = Path(fork_server.__file__).read_text()
        argv = [interpreter, "-c", source, *key.preload] if interpreter else []
        variables = _VARIABLES | common_checks.variables_of(image, _HOSTNAME) | dict(key.env)
        masks = [*map(os.fsencode, masks_for_calls(spec))]
        job = Job(
            argv=[*map(os.fsencode, argv)],
            wall_s=_WARM_UP_S,
            cpu_s=NO_CPU_LIMIT_S,
            max_output_bytes=_WARM_UP_OUTPUT_BYTES,
            memory_bytes=key.server_cpus * BYTES_PER_CPU,
            stack_bytes=key.server_stack_bytes,
            paths=masks,
        )
        report = await executor.start_fork_server(
            job, spec.user, with_driver(variables, key.accelerator)
        )
        warming = evidence.of_work_since(began, has_failed=bool(report.ending))
        await self._judge.check_function_call(
            pooled, warming._replace(saw_a_kill=bool(report.oom_kills))
        )
        _check_start(report, spec.user, interpreter)
        cgroup = MemoryCgroup(executor.cgroup("memory"), self._containers.cgroups.version)
        pooled.server_bytes = cgroup.used() - cgroup.cached()


class _CannotFork(Exception):
    """The image's Python cannot be a fork server, so each call has to start one of its own."""


def _check_start(report: Report, user: str, interpreter: str | None) -> None:
    """Raise the fitting error if a fork server did not start."""
    said = report.stderr.decode(errors="replace").strip()
    if report.ending == lib.EXECUTOR_NO_SUCH_USER:
        raise InvalidArgument(f"the image has no user {user!r}")
    if report.exec_error:
        raise Unsupported(f"cannot run the image's {interpreter}: {os.strerror(report.exec_error)}")
    if said == fork_server.CANNOT_FORK:
        raise _CannotFork
    if report.ending == lib.EXECUTOR_BY_WALL_TIME:
        raise InvalidArgument(f"Python did not start and import its preload in {_WARM_UP_S} s")
    if report.ending and not interpreter:
        raise ExecutorEnded
    if report.ending:
        raise InvalidArgument(f"Python could not start, or import its preload: {said}")
