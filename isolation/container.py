"""Starts containers, blanks and executors through the launchers."""

import contextlib
import os
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import trio

from dsec.dsecd._native import EXECUTOR, FORKS, lib
from dsec.dsecd.common.blocking import run_blocking, run_cleanup
from dsec.dsecd.common.role import Role
from dsec.dsecd.common.stream import Stream
from dsec.isolation import aether_frames as frames
from dsec.isolation import executor_plan, plan, seccomp
from dsec.isolation.aether import Aether
from dsec.isolation.backend import PrepareHost, Spec
from dsec.isolation.cgroups import CgroupTree
from dsec.isolation.container_instance import Container
from dsec.isolation.container_plan import ContainerPlanner, Start
from dsec.isolation.disks import Disks
from dsec.isolation.executor import Executor
from dsec.isolation.id_ranges import IdRange, IdRanges
from dsec.isolation.launcher import LauncherDied
from dsec.isolation.launchers import LAUNCH_TIMEOUT_S, Launchers, sealed
from dsec.isolation.mount_template import mount_template_plan
from dsec.isolation.network.reuse import NamespacePool
from dsec.isolation.plan import Action
from dsec.isolation.plan_cache import PlanCache
from dsec.isolation.plan_parts import MAX_LOWER_LAYERS
from dsec.isolation.process_tree import child_in_cgroup
from dsec.isolation.start_errors import launch_error, setup_error
from libdsec import sockets
from libdsec.errors import Unavailable, Unsupported

T = TypeVar("T")

CGROUP_LINK = "cgroup"
"""A link in the directory of a container that was made ahead, whose text names its cgroups."""

_MAX_LAUNCH_ATTEMPTS = 8
"""How often a create is tried, each time with the next launcher, if the launcher dies."""


class Blank(NamedTuple):
    """A container whose PID 1 waits for the part of its plan that depends on a create."""

    name: str
    container: Container
    ids: IdRange


class ContainerRuntime:
    """Owns a shard's launchers, and starts each of its containers and executors.

    With `tied`, its containers end with the daemon. The launchers inherit `lock_fd`.
    """

    def __init__(
        self,
        *,
        directory: Path,
        role: Role,
        cgroups: CgroupTree,
        ids: IdRanges,
        namespaces: NamespacePool,
        lock_fd: int,
        nursery: trio.Nursery,
        tied: bool,
    ) -> None:
        self.directory = directory / "sandboxes"
        """This holds a directory for each container."""
        self.role = role
        self.cgroups = cgroups
        self.namespaces = namespaces
        self._ids = ids
        self._nursery = nursery
        mount_template = directory / "stage"
        for each in (mount_template, self.directory):
            each.mkdir(mode=0o700, exist_ok=True)
        self.disks = Disks(self.directory, ids.first_id)
        self._planner = ContainerPlanner(cgroups, has_quotas=self.disks.has_quotas, tied=tied)
        self._plans = PlanCache(self._planner.plan)
        self._blank_plans = PlanCache(self._planner.plan_blank)
        first_plan = mount_template_plan(mount_template, self.directory, cgroups)
        self._launchers = Launchers(first_plan, lock_fd, role.cores)
        self.close = self._launchers.close

    def start_launchers(self) -> None:
        """Start the usual launchers now, so that a host on which they cannot work is found out."""
        try:
            self._launchers.next(seccomp.Variant())
        except LauncherDied:
            raise Unavailable("a launcher was killed while it started") from None

    def container(self, channel: socket.socket, name: str, cgroup: str) -> Container:
        aether = Aether(Stream(channel, self._nursery))
        return Container(aether, f"{self.directory}/{name}", self.cgroups, cgroup, self.disks)

    async def create(self, spec: Spec, prepare_host: PrepareHost) -> Container:
        """Start a container, and return once its aether is ready. On failure, nothing is left."""
        _check_layers(spec)
        container, _ = await _with_retries(lambda: self._launch(spec, prepare_host, is_blank=False))
        return container

    async def create_blank(self, spec: Spec) -> Blank:
        """Start a blank, whose name is the spec's id. On failure, nothing is left."""
        try:
            return Blank(spec.id, *await self._launch(spec, lambda new: None, is_blank=True))
        except LauncherDied:
            raise Unavailable("a launcher has died") from None

    async def complete(self, blank: Blank, spec: Spec) -> Container:
        """Make a container of a blank, whose name is the spec's id. On failure, nothing is left."""
        container = blank.container
        async with _destroyed_on_failure(container):
            _check_layers(spec)
            message = self._plans.encoded(spec, blank.ids, Start.BLANK)
            container.aether.send(struct.pack("I", len(message)) + message + self._setup(spec))
            await self._await_ready(
                container, spec, lambda: self._planner.plan(spec, blank.ids, Start.BLANK)
            )
        return container

    def _setup(self, spec: Spec) -> bytes:
        return frames.setup(self._launchers.key, spec.user.encode(), spec.workdir.encode())

    async def _launch(
        self, spec: Spec, prepare_host: PrepareHost, *, is_blank: bool
    ) -> tuple[Container, IdRange]:
        ours, theirs = socket.socketpair()
        sockets.widen(theirs)
        container = self.container(ours, spec.id, f"{spec.qos}/{spec.id}")
        may_reuse_network = spec.qemu is None  # A jail's has the guest's device in it.
        if may_reuse_network:
            container.network_namespace = self.namespaces.take(spec.link_chain)
        start = Start.NETWORK if container.network_namespace else Start.NOTHING
        make_plan = self._planner.plan_blank if is_blank else self._planner.plan
        async with _destroyed_on_failure(container):
            try:
                with theirs:
                    ids = await self._submit(container, spec, theirs, start, is_blank=is_blank)
                await self._await_ready(container, spec, lambda: make_plan(spec, ids, start))
            finally:
                if spec.limits.disk_bytes:
                    self.disks.hand_over(self.directory / spec.id)
            if may_reuse_network and not container.network_namespace:
                container.network_namespace = self.namespaces.hold(container.pid)
            if spec.is_made_ahead:
                os.symlink(spec.id, self.directory / spec.id / CGROUP_LINK)
            prepare_host(container)
        return container, ids

    async def _submit(
        self,
        container: Container,
        spec: Spec,
        channel: socket.socket,
        start: Start,
        *,
        is_blank: bool,
    ) -> IdRange:
        """Send a container's plan to a launcher, and return the ids that it has been given."""
        ids = self._ids.claim()
        try:
            if size := spec.limits.disk_bytes:
                await run_blocking(self.disks.make, self.directory / spec.id, size, ids.root)
            message = (self._blank_plans if is_blank else self._plans).encoded(spec, ids, start)
            if not is_blank:
                container.aether.send(self._setup(spec))
            fds = [channel.fileno(), ids.lock_fd]
            if container.network_namespace:
                fds.append(container.network_namespace.fd)
            variant = seccomp.Variant(
                has_gpu=spec.accelerator is not None, runs_qemu=spec.qemu is not None
            )
            await self._launchers.next(variant).submit(message, fds)
        finally:
            os.close(ids.lock_fd)
        return ids

    async def create_executor(self, spec: Spec) -> Executor:
        """Start an executor, and return once its PID 1 runs. On failure, nothing is left."""
        return await _with_retries(lambda: self._create_executor_once(spec))

    async def _create_executor_once(self, spec: Spec) -> Executor:
        ours, theirs = socket.socketpair()
        our_reports, their_reports = socket.socketpair()
        sockets.widen(theirs)
        executor = Executor(
            stream=Stream(ours, self._nursery),
            directory=f"{self.directory}/{spec.id}",
            cgroups=self.cgroups,
            cgroup=f"{spec.qos}/{spec.id}",
            limits=spec.limits,
        )
        with (
            trio.CancelScope(shield=True),
            contextlib.closing(Stream(our_reports, self._nursery)) as reports,
        ):
            try:
                with theirs, their_reports:
                    actions = await self._launch_executor(spec, theirs, their_reports)
                await _await_executor(executor, spec.id, reports, actions)
            except BaseException:
                executor.kill()
                await executor.wait()
                await run_cleanup(executor.remove)
                raise
        return executor

    async def _launch_executor(
        self, spec: Spec, channel: socket.socket, reports: socket.socket
    ) -> list[Action]:
        """Submit an executor's plan to a launcher, and return the plan."""
        with contextlib.ExitStack() as stack:
            ids = self._ids.claim()
            stack.callback(os.close, ids.lock_fd)
            program = sealed(EXECUTOR)
            stack.callback(os.close, program)
            library = sealed(FORKS, 0o555)
            stack.callback(os.close, library)
            actions = executor_plan.plan_executor(self._planner, self.cgroups, spec, ids)
            fds = [
                reports.fileno(),
                ids.lock_fd,
                channel.fileno(),
                self._launchers.watch_filter,
                program,
                library,
            ]
            variant = seccomp.Variant(is_executor=True, has_gpu=spec.accelerator is not None)
            await self._launchers.next(variant).submit(plan.encode(actions), fds)
        return actions

    async def _await_ready(
        self, container: Container, spec: Spec, its_plan: Callable[[], list[Action]]
    ) -> None:
        """Wait until a new container or a blank is ready, or raise the reason why it is not.

        The launcher reports the pid, and its child reports the outcome, in either order.
        """
        ready = has_started = False
        failure: Exception | None = None
        while not (ready or (failure and container.pid)):
            received = await container.aether.receive()
            if received is None:
                break
            for kind, _, payload in received:
                if kind == lib.FRAME_LAUNCHED:
                    container.pid = frames.parse_pair(payload)[0]
                elif kind == lib.FRAME_ACTION_FAILED:  # A second one is caused by the first.
                    failure = failure or launch_error(its_plan(), payload)
                elif kind == lib.FRAME_REFUSED:
                    failure = setup_error(spec, *frames.parse_pair(payload))
                elif kind == lib.FRAME_HELLO:
                    has_started = True
                    if frames.parse_hello(payload).version != lib.AETHER_VERSION:
                        failure = Unsupported("aether is from another release; reinstall DSec")
                elif kind == lib.FRAME_READY:
                    ready = has_started = True
            if has_started and not container.pid:
                container.pid = self.cgroups.aether_pid(f"{spec.qos}/{spec.id}")
        if not container.pid:
            # The launcher may have made a child that died unreported, which has to be reaped.
            container.pid = child_in_cgroup(spec.id)
            raise failure or LauncherDied
        if failure or not ready:
            container.kill()
            raise failure or Unavailable(f"aether did not start: {await container.wait()}")


async def _with_retries(start: Callable[[], Awaitable[T]]) -> T:
    """Return the result of `start`, which is called again if its launcher dies."""
    for _ in range(_MAX_LAUNCH_ATTEMPTS):
        with contextlib.suppress(LauncherDied):
            return await start()
    raise Unavailable("the launchers keep dying")


def _check_layers(spec: Spec) -> None:
    if len(spec.layers) > MAX_LOWER_LAYERS:
        raise Unsupported(f"a container can have at most {MAX_LOWER_LAYERS} layers")


@contextlib.asynccontextmanager
async def _destroyed_on_failure(container: Container) -> AsyncIterator[None]:
    """Run a block that starts a container, within a time limit.

    It is shielded, since until the launcher has reported we would not know what to undo.
    """
    try:
        with trio.move_on_after(LAUNCH_TIMEOUT_S, shield=True) as scope:
            yield
        if scope.cancelled_caught:
            raise Unavailable(f"the sandbox did not start in {LAUNCH_TIMEOUT_S:.0f} s")
    except BaseException:
        with trio.CancelScope(shield=True):
            await container.destroy()
        raise


async def _await_executor(
    executor: Executor, name: str, reports: Stream, actions: list[Action]
) -> None:
    """Read the launcher's reports to their end, and set the executor's pid or raise its failure."""
    reader = frames.FrameReader()
    failure = None
    with trio.move_on_after(LAUNCH_TIMEOUT_S) as timeout:
        while data := await reports.receive():
            for kind, _, payload in reader.feed(data):
                if kind == lib.FRAME_LAUNCHED:
                    executor.pid = frames.parse_pair(payload)[0]
                else:
                    failure = launch_error(actions, payload)
    if not executor.pid:
        # The launcher may have made a child that it has not reported, which has to be reaped.
        executor.pid = child_in_cgroup(name)
        if timeout.cancelled_caught:
            raise failure or Unavailable("a launcher is stuck")
        raise failure or LauncherDied
    if failure:
        raise failure
