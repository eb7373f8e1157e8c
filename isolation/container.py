"""Starts containers and executors through the launchers, and adopts an earlier daemon's."""

import contextlib
import fcntl
import itertools
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import trio

from dsec.dsecd._native import AETHER, EXECUTOR, FORKS, lib
from dsec.dsecd.common.blocking import run_blocking, run_cleanup
from dsec.dsecd.common.stream import Stream
from dsec.dsecd.common.tasks import task_group
from dsec.isolation import aether_frames as frames
from dsec.isolation import executor_plan, plan, seccomp
from dsec.isolation.aether import Aether
from dsec.isolation.backend import PrepareHost, Spec, Survivor
from dsec.isolation.cgroups import CgroupTree
from dsec.isolation.container_instance import Container
from dsec.isolation.container_plan import (
    AETHER_SOCKET,
    MAX_LOWER_LAYERS,
    ContainerPlanner,
    mount_template_plan,
)
from dsec.isolation.disks import Disks
from dsec.isolation.executor import Executor
from dsec.isolation.id_ranges import IdRange, IdRanges
from dsec.isolation.launcher import Launcher
from dsec.isolation.plan import Action
from dsec.isolation.plan_cache import PlanCache
from dsec.isolation.process_tree import ProcessTree
from dsec.isolation.start_errors import launch_error, setup_error
from libdsec import sockets
from libdsec.errors import Unavailable, Unsupported
from libdsec.versions import check_version
from libdsec.wire import Buffer

_MAX_LAUNCHERS = 8
_MAX_LAUNCH_ATTEMPTS = 8
"""How often a create is tried, each time with the next launcher, if the launcher dies."""
_LAUNCH_TIMEOUT_S = 120.0
_GREETING_TIMEOUT_S = 30.0
_STRAYS_TIMEOUT_S = 10.0
_MFD_EXEC = 0x10


def _sealed(program: Path, mode: int = 0o111) -> int:
    """Return a descriptor of a copy of a program that nothing can change.

    By default no sandbox may read the copy. The kernel then counts the memory of a process that
    runs it as the host's, which shuts that process's /proc entries too.
    """
    flags = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
    try:
        fd = os.memfd_create(program.name, flags | _MFD_EXEC)
    except OSError:
        fd = os.memfd_create(program.name, flags)  # Before Linux 6.3, all are executable.
    with open(fd, "wb") as copy:
        copy.write(program.read_bytes())
        copy.flush()
        os.fchmod(fd, mode)
        seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
        return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)


def _await_old_launchers(path: Path) -> int:
    """Wait for the launchers' lock, take it, and return its descriptor. This blocks.

    Launchers hold the lock, and so do their children until they have become aether. The launchers
    of a daemon that was killed thus finish their plans first, and no sandbox can appear after this
    daemon has removed the strays.
    """
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    deadline = time.monotonic() + _LAUNCH_TIMEOUT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return fd
        time.sleep(0.01)
    os.close(fd)
    raise Unavailable("an earlier daemon's dsec-launcher is stuck; kill it")


class _LauncherDied(Exception):
    """A launcher has gone before it started the container, so the create can be tried again."""


class ContainerRuntime:
    """Owns a node's launchers and cgroup tree, and starts every container and executor on it.

    With `tied`, its containers end with the daemon. `discard` is to remove a directory in the
    background.
    """

    def __init__(
        self,
        directory: Path,
        make_cgroups: Callable[[], CgroupTree],
        ids: IdRanges,
        discard: Callable[[Path], None],
        nursery: trio.Nursery,
        *,
        tied: bool,
    ) -> None:
        self._sandboxes = directory / "sandboxes"
        self._ids = ids
        self._discard = discard
        self._nursery = nursery
        self._key = os.urandom(seccomp.KEY_SIZE)

        mount_template = directory / "stage"
        for each in (directory, mount_template, self._sandboxes):
            each.mkdir(mode=0o700, exist_ok=True)
        self._disks = Disks(self._sandboxes, ids.first_id)
        with contextlib.ExitStack() as stack:
            self._aether = _sealed(AETHER)
            stack.callback(os.close, self._aether)
            self._lock = _await_old_launchers(directory)
            stack.callback(os.close, self._lock)
            self._watch = seccomp.compile_watch(self._key)
            stack.callback(os.close, self._watch)
            self.cgroups = stack.enter_context(contextlib.closing(make_cgroups()))
            has_quotas = self._disks.has_quotas
            self._planner = ContainerPlanner(self.cgroups, has_quotas=has_quotas, tied=tied)
            self._plans = PlanCache(self._planner.plan)
            self._first_plan = mount_template_plan(mount_template, self._sandboxes, self.cgroups)
            self._launchers: dict[seccomp.Variant, Iterator[Launcher]] = {}
            self._launcher_resources = stack.enter_context(contextlib.ExitStack())
            self._launcher(seccomp.Variant())
            self.close = stack.pop_all().close

    def _launcher(self, variant: seccomp.Variant) -> Launcher:
        """Return the next launcher for a variant of the seccomp filter, starting them if need be.

        A launcher passes its filter on, so each variant has launchers of its own. The plain variant
        has several, and each of the rarer ones has one.
        """
        if variant not in self._launchers:
            rules = seccomp.compile_filter(self._key, variant)
            self._launcher_resources.callback(os.close, rules)
            fds = [self._aether, rules, self._lock, self._watch]
            count = 1 if any(variant) else min(len(os.sched_getaffinity(0)), _MAX_LAUNCHERS)
            launchers = [
                self._launcher_resources.enter_context(
                    contextlib.closing(Launcher(self._first_plan, fds))
                )
                for _ in range(count)
            ]
            self._launchers[variant] = itertools.cycle(launchers)
        return next(self._launchers[variant])

    def _container(self, channel: socket.socket, sandbox_id: str, qos: str) -> Container:
        aether = Aether(Stream(channel, self._nursery))
        directory = f"{self._sandboxes}/{sandbox_id}"
        return Container(aether, directory, self.cgroups, f"{qos}/{sandbox_id}", self._disks)

    async def adopt(self, classes: Mapping[str, str]) -> dict[str, Survivor]:
        """Return the recorded containers that still run, and remove all others.

        `classes` maps the id of each recorded sandbox to its QoS class.
        """
        survivors: dict[str, Survivor] = {}
        async with task_group() as nursery:
            for sandbox_id, qos in classes.items():
                nursery.start_soon(self._adopt, sandbox_id, qos, survivors)
        strays = self.cgroups.sandboxes() - {f"{classes[each]}/{each}" for each in survivors}
        await self._remove_strays(strays)
        for directory in self._sandboxes.iterdir():
            if directory.name not in survivors:
                self._disks.lift_quota(str(directory))
                self._discard(directory)
        return survivors

    async def _remove_strays(self, names: set[str]) -> None:
        """Kill the sandboxes that no record has. One that cannot be killed is removed later."""
        for name in names:
            self.cgroups.kill_sandbox(name)
        deadline = time.monotonic() + _STRAYS_TIMEOUT_S
        for name in names:
            stray = ProcessTree(f"{self._sandboxes}/{Path(name).name}", self.cgroups, name)
            await stray.wait(max(0, deadline - time.monotonic()))
            if not self.cgroups.is_running(name):
                self.cgroups.remove_sandbox(name)

    async def _adopt(self, sandbox_id: str, qos: str, survivors: dict[str, Survivor]) -> None:
        channel = socket.socket(socket.AF_UNIX)
        container = self._container(channel, sandbox_id, qos)
        was_frozen = False
        with contextlib.suppress(OSError):  # It may be gone by now.
            was_frozen = container.is_frozen()
        container.freeze(False)
        # An aether that is slow to greet is adopted all the same, as if it had sent this.
        hello = frames.Hello(lib.AETHER_VERSION, is_ready=True, idle_s=0)
        socket_path = f"{self._sandboxes}/{sandbox_id}/{AETHER_SOCKET}"
        try:
            with sockets.short_socket_path(socket_path) as path:
                channel.connect(path)
            with trio.move_on_after(_GREETING_TIMEOUT_S):
                received: list[tuple[int, bytes, Buffer]] | None = []
                while received == []:
                    received = await container.aether.receive()
                hello = frames.parse_hello(received[0][2] if received else b"")
        except (FileNotFoundError, ConnectionRefusedError, BlockingIOError, frames.BadFrame):
            hello = hello._replace(is_ready=False)
        check_version(
            "a sandbox that runs here",
            found=hello.version,
            supported=lib.AETHER_VERSION,
            remedy="go back to it",
        )
        if hello.is_ready:
            container.aether.is_paused = hello.is_paused
            survivors[sandbox_id] = Survivor(container, hello.idle_s, was_frozen)
        else:
            container.aether.close(lambda: Unavailable("the sandbox was not adopted"))

    async def create(self, spec: Spec, prepare_host: PrepareHost) -> Container:
        """Start a container, and return once its aether is ready. On failure, nothing is left."""
        if len(spec.layers) > MAX_LOWER_LAYERS:
            raise Unsupported(f"a container can have at most {MAX_LOWER_LAYERS} layers")
        for _ in range(_MAX_LAUNCH_ATTEMPTS):
            with contextlib.suppress(_LauncherDied):
                return await self._try_create(spec, prepare_host)
        raise Unavailable("the launchers keep dying")

    async def _try_create(self, spec: Spec, prepare_host: PrepareHost) -> Container:
        ours, theirs = socket.socketpair()
        sockets.widen(theirs)
        container = self._container(ours, spec.id, spec.qos)
        # Shielded, since until the launcher has reported we would not know what to undo.
        with trio.CancelScope(shield=True):
            try:
                with trio.move_on_after(_LAUNCH_TIMEOUT_S):
                    try:
                        with theirs:
                            ids = await self._launch(spec, container.aether, theirs)
                        await self._await_ready(container, spec, ids)
                    finally:
                        if spec.limits.disk_bytes:
                            self._disks.hand_over(self._sandboxes / spec.id)
                    prepare_host(container)
                    return container
                raise Unavailable(f"the sandbox did not start in {_LAUNCH_TIMEOUT_S:.0f} s")
            except BaseException:
                await container.destroy()
                raise
        raise AssertionError("a shielded scope was cancelled")

    async def _launch(self, spec: Spec, aether: Aether, channel: socket.socket) -> IdRange:
        """Submit a container's plan to a launcher, and return the ids that it has been given."""
        ids = self._ids.claim()
        try:
            if size := spec.limits.disk_bytes:
                directory = self._sandboxes / spec.id
                await run_blocking(self._disks.make, directory, size, ids.root)
            message = self._plans.encoded(spec, ids)
            aether.send(frames.setup(self._key, spec.user.encode(), spec.workdir.encode()))
            variant = seccomp.Variant(
                has_gpu=spec.accelerator is not None, runs_qemu=spec.qemu is not None
            )
            await self._launcher(variant).submit(message, [channel.fileno(), ids.lock_fd])
        finally:
            os.close(ids.lock_fd)
        return ids

    async def create_executor(self, spec: Spec) -> Executor:
        """Start an executor, and return once its PID 1 runs. On failure, nothing is left."""
        ours, theirs = socket.socketpair()
        our_reports, their_reports = socket.socketpair()
        sockets.widen(theirs)
        executor = Executor(
            stream=Stream(ours, self._nursery),
            directory=f"{self._sandboxes}/{spec.id}",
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
                await _await_executor(executor, reports, actions)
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
            program = _sealed(EXECUTOR)
            stack.callback(os.close, program)
            library = _sealed(FORKS, 0o555)
            stack.callback(os.close, library)
            actions = executor_plan.plan_executor(self._planner, self.cgroups, spec, ids)
            fds = [reports.fileno(), ids.lock_fd, channel.fileno(), self._watch, program, library]
            variant = seccomp.Variant(is_executor=True, has_gpu=spec.accelerator is not None)
            await self._launcher(variant).submit(plan.encode(actions), fds)
        return actions

    async def _await_ready(self, container: Container, spec: Spec, ids: IdRange) -> None:
        """Wait until a new container's aether is ready, or raise the reason why it is not.

        The launcher reports the pid, and its child reports the outcome, in either order.
        """
        ready = False
        failure: Exception | None = None
        while not (ready or (failure and container.pid)):
            received = await container.aether.receive()
            if received is None:
                break
            for kind, _, payload in received:
                if kind == lib.FRAME_LAUNCHED:
                    container.pid = frames.parse_pair(payload)[0]
                elif kind == lib.FRAME_ACTION_FAILED:  # A second one is caused by the first.
                    failure = failure or launch_error(self._planner.plan(spec, ids), payload)
                elif kind == lib.FRAME_REFUSED:
                    failure = setup_error(spec, *frames.parse_pair(payload))
                elif kind == lib.FRAME_HELLO:
                    if not container.pid:
                        container.pid = self.cgroups.aether_pid(f"{spec.qos}/{spec.id}")
                    if frames.parse_hello(payload).version != lib.AETHER_VERSION:
                        failure = Unsupported("aether is from another release; reinstall DSec")
                elif kind == lib.FRAME_READY:
                    ready = True
        if not (failure or container.pid):
            raise _LauncherDied
        if failure or not ready:
            container.kill()
            raise failure or Unavailable(f"aether did not start: {await container.wait()}")


async def _await_executor(executor: Executor, reports: Stream, actions: list[Action]) -> None:
    """Read the launcher's reports to their end, and set the executor's pid or raise its failure."""
    reader = frames.FrameReader()
    failure = None
    with trio.move_on_after(_LAUNCH_TIMEOUT_S):
        while data := await reports.receive():
            for kind, _, payload in reader.feed(data):
                if kind == lib.FRAME_LAUNCHED:
                    executor.pid = frames.parse_pair(payload)[0]
                else:
                    failure = launch_error(actions, payload)
    if failure:
        raise failure
    if not executor.pid:
        raise Unavailable("the launcher died, or is stuck")
