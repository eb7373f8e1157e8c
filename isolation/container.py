"""The container backend."""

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
from dsec.dsecd.common.stream import Stream
from dsec.isolation import aether_frames as frames
from dsec.isolation import executor_plan, seccomp
from dsec.isolation.aether import Aether
from dsec.isolation.backend import PrepareHost, Spec, Survivor
from dsec.isolation.cgroups import CgroupTree
from dsec.isolation.container_instance import Container
from dsec.isolation.container_plan import (
    AETHER_SOCKET,
    MAX_LAYERS,
    ContainerPlanner,
    mount_template_plan,
)
from dsec.isolation.disks import Disks
from dsec.isolation.executor import Executor
from dsec.isolation.id_ranges import IdRanges
from dsec.isolation.launcher import Launcher
from dsec.isolation.plan import Action
from dsec.isolation.process_tree import ProcessTree
from dsec.isolation.start_errors import launch_error, setup_error
from libdsec import sockets
from libdsec.errors import Unavailable, Unsupported
from libdsec.wire import Buffer

_MAX_LAUNCHERS = 8
_LAUNCH_TIMEOUT_S = 120.0
_GREETING_TIMEOUT_S = 30.0
_STRAYS_TIMEOUT_S = 10.0
_MFD_EXEC = 0x10


def _sealed(program: Path, mode: int = 0o111) -> int:
    """A copy that nothing can change, and that by default no sandbox may read.

    The kernel then counts its memory as the host's, which shuts its /proc entries too.
    """
    flags = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
    try:
        fd = os.memfd_create(program.name, flags | _MFD_EXEC)
    except OSError:
        fd = os.memfd_create(program.name, flags)  # before Linux 6.3, all are executable
    with open(fd, "wb") as copy:
        copy.write(program.read_bytes())
        copy.flush()
        os.fchmod(fd, mode)
        seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
        return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)


def _await_old_launchers(path: Path) -> int:
    """Launchers hold this lock, and so do their children until they are aether.

    Those of a daemon that was killed finish their plans first, so nothing appears after the sweep.
    """
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    give_up = time.monotonic() + _LAUNCH_TIMEOUT_S
    while time.monotonic() < give_up:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return fd
        time.sleep(0.01)
    os.close(fd)
    raise Unavailable("an earlier daemon's dsec-launcher is stuck; kill it")


class _LauncherDied(Exception):
    pass


class ContainerRuntime:
    """With `tied`, its containers end with the daemon. `discard` removes a folder, soon."""

    def __init__(
        self,
        folder: Path,
        make_cgroups: Callable[[], CgroupTree],
        ids: IdRanges,
        discard: Callable[[Path], None],
        nursery: trio.Nursery,
        *,
        tied: bool,
    ) -> None:
        self._sandboxes = folder / "sandboxes"
        self._ids = ids
        self._discard = discard
        self._nursery = nursery
        self._key = os.urandom(seccomp.KEY_SIZE)

        stage = folder / "stage"
        for each in (folder, stage, self._sandboxes):
            each.mkdir(mode=0o700, exist_ok=True)
        self._disks = Disks(self._sandboxes, ids.first_id)
        with contextlib.ExitStack() as stack:
            self._aether, self._lock = _sealed(AETHER), _await_old_launchers(folder)
            self._watch = seccomp.compile_watch(self._key)
            for fd in (self._aether, self._lock, self._watch):
                stack.callback(os.close, fd)
            self.cgroups = cgroups = stack.enter_context(contextlib.closing(make_cgroups()))
            self._planner = ContainerPlanner(cgroups, has_quotas=self._disks.has_quotas, tied=tied)
            self._first_plan = mount_template_plan(stage, self._sandboxes, cgroups)
            self._launchers: dict[seccomp.Variant, Iterator[Launcher]] = {}
            self._held = stack.enter_context(contextlib.ExitStack())
            self._launcher(seccomp.Variant())
            self.close = stack.pop_all().close

    def _launcher(self, variant: seccomp.Variant) -> Launcher:
        """A launcher passes its filter on, so each variant has its own. One does for a rare one."""
        if variant not in self._launchers:
            self._held.callback(os.close, rules := seccomp.compile_filter(self._key, variant))
            fds = [self._aether, rules, self._lock, self._watch]
            count = 1 if any(variant) else min(len(os.sched_getaffinity(0)), _MAX_LAUNCHERS)
            started = (contextlib.closing(Launcher(self._first_plan, fds)) for _ in range(count))
            self._launchers[variant] = itertools.cycle([*map(self._held.enter_context, started)])
        return next(self._launchers[variant])

    def _container(self, channel: socket.socket, sandbox_id: str, qos: str) -> Container:
        aether = Aether(Stream(channel, self._nursery))
        folder = f"{self._sandboxes}/{sandbox_id}"
        return Container(aether, folder, self.cgroups, f"{qos}/{sandbox_id}", self._disks)

    async def adopt(self, classes: Mapping[str, str]) -> dict[str, Survivor]:
        survivors: dict[str, Survivor] = {}
        async with trio.open_nursery() as nursery:
            for sandbox_id, qos in classes.items():
                nursery.start_soon(self._adopt, sandbox_id, qos, survivors)
        strays = self.cgroups.sandboxes() - {f"{classes[each]}/{each}" for each in survivors}
        await self._remove_strays(strays)
        for folder in self._sandboxes.iterdir():
            if folder.name not in survivors:
                self._disks.lift_quota(str(folder))
                self._discard(folder)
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
        with contextlib.suppress(OSError):  # it may be gone by now
            was_frozen = container.is_frozen()
        container.freeze(False)
        hello = frames.Hello(lib.AETHER_VERSION, True, 0)  # one that is slow is not given up
        try:
            with sockets.short_socket_path(
                f"{self._sandboxes}/{sandbox_id}/{AETHER_SOCKET}"
            ) as path:
                channel.connect(path)
            with trio.move_on_after(_GREETING_TIMEOUT_S):
                received: list[tuple[int, bytes, Buffer]] | None = []
                while received == []:
                    received = await container.aether.receive()
                hello = frames.parse_hello(received[0][2] if received else b"")
        except (FileNotFoundError, ConnectionRefusedError, BlockingIOError, frames.BadFrame):
            hello = hello._replace(is_ready=False)
        if hello.version > lib.AETHER_VERSION:
            raise Unsupported("a newer release's sandboxes are running here; go back to it")
        if hello.is_ready:
            container.aether.is_paused = hello.is_paused
            survivors[sandbox_id] = Survivor(container, hello.idle_s, was_frozen)
        else:
            container.aether.close(lambda: Unavailable("the sandbox was not adopted"))

    async def create(self, spec: Spec, prepare_host: PrepareHost) -> Container:
        if len(spec.layers) > MAX_LAYERS:
            raise Unsupported(f"a container can have at most {MAX_LAYERS} layers")
        for _ in range(_MAX_LAUNCHERS):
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
                            steps = await self._launch(spec, container.aether, theirs)
                        await self._await_ready(container, spec, steps)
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

    async def _launch(self, spec: Spec, aether: Aether, channel: socket.socket) -> list[Action]:
        ids = self._ids.claim()
        try:
            if size := spec.limits.disk_bytes:
                folder = self._sandboxes / spec.id
                await trio.to_thread.run_sync(self._disks.make, folder, size, ids.root)
            steps = self._planner.plan(spec, ids)
            aether.send(frames.setup(self._key, spec.user.encode(), spec.workdir.encode()))
            launcher = self._launcher(
                seccomp.Variant(False, spec.accelerator is not None, spec.qemu is not None)
            )
            await launcher.submit(steps, [channel.fileno(), ids.lock_fd])
        finally:
            os.close(ids.lock_fd)
        return steps

    async def create_executor(self, spec: Spec) -> Executor:
        """Returns once its PID 1 runs. If it raises, nothing is left."""
        (ours, theirs), (reports, their_reports) = socket.socketpair(), socket.socketpair()
        sockets.widen(theirs)
        place = (f"{self._sandboxes}/{spec.id}", self.cgroups, f"{spec.qos}/{spec.id}")
        executor = Executor(Stream(ours, self._nursery), *place, spec.limits)
        with (
            trio.CancelScope(shield=True),
            contextlib.closing(Stream(reports, self._nursery)) as heard,
        ):
            try:
                with theirs, their_reports, contextlib.ExitStack() as stack:
                    stack.callback(os.close, (ids := self._ids.claim()).lock_fd)
                    stack.callback(os.close, program := _sealed(EXECUTOR))
                    stack.callback(os.close, library := _sealed(FORKS, 0o555))
                    steps = executor_plan.plan_executor(self._planner, self.cgroups, spec, ids)
                    fds = [
                        their_reports.fileno(),
                        ids.lock_fd,
                        theirs.fileno(),
                        self._watch,
                        program,
                        library,
                    ]
                    launcher = self._launcher(seccomp.Variant(True, spec.accelerator is not None))
                    await launcher.submit(steps, fds)
                reader, failure = frames.FrameReader(), None
                with trio.move_on_after(_LAUNCH_TIMEOUT_S):
                    while data := await heard.receive():
                        for kind, _, payload in reader.feed(data):
                            if kind == lib.FRAME_LAUNCHED:
                                executor.pid = frames.parse_pair(payload)[0]
                            else:
                                failure = launch_error(steps, payload)
                if failure or not executor.pid:
                    raise failure or Unavailable("the launcher died, or is stuck")
            except BaseException:
                executor.kill()
                await executor.wait()
                await trio.to_thread.run_sync(executor.remove)
                raise
        return executor

    async def _await_ready(self, container: Container, spec: Spec, steps: list[Action]) -> None:
        """The launcher reports the pid, and its child the outcome, in either order."""
        ready = False
        failure: Exception | None = None
        while not (ready or (failure and container.pid)):
            received = await container.aether.receive()
            if received is None:
                break
            for kind, _, payload in received:
                if kind == lib.FRAME_LAUNCHED:
                    container.pid = frames.parse_pair(payload)[0]
                elif kind == lib.FRAME_ACTION_FAILED:
                    failure = launch_error(steps, payload)
                elif kind == lib.FRAME_REFUSED:
                    failure = setup_error(spec, *frames.parse_pair(payload))
                elif kind == lib.FRAME_HELLO:
                    container.pid = container.pid or self.cgroups.aether_pid(
                        f"{spec.qos}/{spec.id}"
                    )
                    if frames.parse_hello(payload).version != lib.AETHER_VERSION:
                        failure = Unsupported("aether is from another release; reinstall DSec")
                ready |= kind == lib.FRAME_READY
        if not (failure or container.pid):
            raise _LauncherDied
        if failure or not ready:
            container.kill()
            raise failure or Unavailable(f"aether did not start: {await container.wait()}")
