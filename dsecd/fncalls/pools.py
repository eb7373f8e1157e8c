"""The warm executors. One is started when a call finds none, and ends when it has been idle."""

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
from dsec.dsecd.faults import evidence
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.fncalls import warm_parent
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

_HOSTNAME = "fncall"
# As root, tar would fail on any other owner in an archive, since a call has no capabilities.
_VARIABLES = {"HOME": "/tmp", "TAR_OPTIONS": "--no-same-owner"}
_WARM_UP_S = 300
_LIMITS = Limits(memory_bytes=16 << 30, cpu_cores=None, pids=1024, shm_bytes=0, disk_bytes=None)


class Key(NamedTuple):
    """Calls share executors if all this is equal."""

    stack: Stack
    interpreter: str | None
    preload: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    qos: str
    accelerator: Accelerator | None
    project: str
    parents_cpus: int
    """How many the parent sees. Libraries size their pools of threads when they are imported."""
    parents_stack_bytes: int


@dataclass(eq=False)
class Member:
    key: Key
    executor: Executor
    parents_bytes: int = 0
    is_warm: bool = False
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
    key: Key
    done: trio.Event = field(default_factory=trio.Event)
    outcome: Member | Exception | None = None


class Pools:
    def __init__(
        self,
        backend: ContainerRuntime,
        stacks: Stacks,
        memory: NodeMemory,
        judge: Judge,
        nursery: trio.Nursery,
        most_idle: int,
        idle_s: float,
    ) -> None:
        self.members: set[Member] = set()
        self._backend, self._stacks, self._judge = backend, stacks, judge
        self._memory = memory
        self._nursery, self._most_idle, self._idle_s = nursery, most_idle, idle_s
        self._idle: dict[Key, list[Member]] = {}
        self._by_age: dict[Member, None] = {}
        self._unclaimed: set[_Warming] = set()
        self._starting, self._is_tidying = 0, False

    def take(self, key: Key) -> Member | None:
        """The one that was used last, so that those beyond the demand grow old."""
        if key not in self._idle:
            return None
        self._remove(member := self._idle[key][-1])
        return member

    def _remove(self, member: Member) -> None:
        del self._by_age[member]
        self._idle[member.key].remove(member)
        if not self._idle[member.key]:
            del self._idle[member.key]

    def put_back(self, member: Member) -> None:
        member.idle_since = trio.current_time()
        self._idle.setdefault(member.key, []).append(member)
        self._by_age[member] = None
        if len(self._by_age) > self._most_idle:
            self._end_the_oldest()
        if not self._is_tidying:
            self._is_tidying = True
            self._nursery.start_soon(self._tidy)

    def _end_the_oldest(self) -> None:
        self._remove(oldest := next(iter(self._by_age)))
        self._nursery.start_soon(self.end, oldest)

    async def _tidy(self) -> None:
        while self._by_age:
            if (due := next(iter(self._by_age)).idle_since + self._idle_s) > trio.current_time():
                await trio.sleep_until(due)
            else:
                self._end_the_oldest()
        self._is_tidying = False

    async def end(self, member: Member) -> str:
        """Says how its PID 1 ended."""
        how = "it could not be ended"
        with trio.CancelScope(shield=True):
            try:
                member.executor.kill()
                how = await member.executor.wait()
                await trio.to_thread.run_sync(member.executor.remove)
            except (OSError, RuntimeError) as error:
                log.error("cannot remove an executor", extra={"cause": str(error)})
        self._stacks.release(member.key.stack, has_run=False)
        self._memory.remove_tenant(member.executor)
        self.members.remove(member)
        return how

    async def close(self) -> None:
        """Have calls refused first."""
        while self.members or self._starting:
            while self._by_age:
                self._end_the_oldest()
            for each in self.members:
                each.executor.kill()
            await trio.sleep(0.01)

    async def start(self, key: Key, images: Sequence[Image]) -> Member:
        """The caller holds the stack. If it leaves, the warming goes on, for the next."""
        if (warming := next((each for each in self._unclaimed if each.key == key), None)) is None:
            key.stack.users += 1
            self._nursery.start_soon(self._start_for, warming := _Warming(key), images)
        self._unclaimed.discard(warming)
        try:
            await warming.done.wait()
        except BaseException:
            if not warming.done.is_set():
                self._unclaimed.add(warming)
            elif isinstance(warming.outcome, Member):
                self.put_back(warming.outcome)
            raise
        if isinstance(warming.outcome, Exception):
            raise warming.outcome
        assert warming.outcome
        return warming.outcome

    async def _start_for(self, warming: _Warming, images: Sequence[Image]) -> None:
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
            if isinstance(warming.outcome, Member):
                self.put_back(warming.outcome)

    async def _start(self, key: Key, images: Sequence[Image], interpreter: str | None) -> Member:
        user = images[0].config.get("User") or "root"
        spec = Spec(
            id=f"fn-{os.urandom(8).hex()}",
            layers=key.stack.folders,
            limits=_LIMITS,
            qos=key.qos,
            hostname=_HOSTNAME,
            user=user,
            workdir="/",
            accelerator=key.accelerator,
        )
        self._starting += 1
        try:
            member = Member(
                key, await self._backend.create_executor(spec), is_warm=bool(interpreter)
            )
        finally:
            self._starting -= 1
        key.stack.users += 1
        self.members.add(member)
        self._memory.add_tenant(
            member.executor,
            0,  # each call brings its own limit
            set_held=member.executor.set_held,
            is_busy=lambda: member not in self._by_age,
        )
        try:
            await self._warm(member, spec, images[0], interpreter)
        except BaseException as error:
            how = await self.end(member)
            if isinstance(error, ExecutorEnded | OSError):
                raise Unavailable(f"an executor for function calls did not start: {how}") from None
            raise
        return member

    async def _warm(
        self, member: Member, spec: Spec, image: Image, interpreter: str | None
    ) -> None:
        key, executor, began = member.key, member.executor, time.monotonic()
        if key.qos == "latency_sensitive":
            classes.keep_cores_apart(executor.pid)
        script = Path(warm_parent.__file__).read_text()
        argv = [interpreter, "-c", script, *key.preload] if interpreter else []
        variables = _VARIABLES | common_checks.variables_of(image, _HOSTNAME) | dict(key.env)
        masks = [*map(os.fsencode, masks_for_calls(spec))]
        job = Job(
            [*map(os.fsencode, argv)],
            _WARM_UP_S,
            1e9,
            2000,
            memory_bytes=key.parents_cpus * BYTES_PER_CPU,
            stack_bytes=key.parents_stack_bytes,
            paths=masks,
        )
        report = await executor.start_fork_server(
            job, spec.user, with_driver(variables, key.accelerator)
        )
        warming = evidence.of_work_since(began, has_failed=bool(report.ending))
        await self._judge.check_function_call(
            member, warming._replace(saw_a_kill=bool(report.oom_kills))
        )
        _check_start(report, spec.user, interpreter)
        cgroup = MemoryCgroup(executor.cgroup("memory"), self._backend.cgroups.version)
        member.parents_bytes = cgroup.used() - cgroup.cached()


class _CannotFork(Exception):
    pass


def _check_start(report: Report, user: str, interpreter: str | None) -> None:
    said = report.stderr.decode(errors="replace").strip()
    if report.ending == lib.EXECUTOR_NO_SUCH_USER:
        raise InvalidArgument(f"the image has no user {user!r}")
    if report.exec_error:
        raise Unsupported(f"cannot run the image's {interpreter}: {os.strerror(report.exec_error)}")
    if said == warm_parent.CANNOT_FORK:
        raise _CannotFork
    if report.ending == lib.EXECUTOR_BY_WALL_TIME:
        raise InvalidArgument(f"Python did not start and import its preload in {_WARM_UP_S} s")
    if report.ending and not interpreter:
        raise ExecutorEnded
    if report.ending:
        raise InvalidArgument(f"Python could not start, or import its preload: {said}")
