"""Takes over the containers that an earlier process has left, and removes all others."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import trio

from dsec.dsecd._native import lib
from dsec.dsecd.common.tasks import task_group
from dsec.isolation import aether_frames as frames
from dsec.isolation import id_ranges
from dsec.isolation.backend import Survivor
from dsec.isolation.cgroups import CLASSES, CgroupTree
from dsec.isolation.container import CGROUP_LINK, ContainerRuntime
from dsec.isolation.container_plan import AETHER_SOCKET
from dsec.isolation.process_tree import ProcessTree
from libdsec import sockets
from libdsec.errors import Unavailable
from libdsec.versions import check_version
from libdsec.wire import Buffer

_GREETING_TIMEOUT_S = 30.0
_STRAYS_TIMEOUT_S = 10.0


def _cgroup_name(directory: Path) -> str:
    """Return the NAME in the cgroups of the container that has this directory."""
    try:
        return os.readlink(directory / CGROUP_LINK)
    except OSError:
        return directory.name


async def _remove_cgroups(cgroups: CgroupTree, directory: Path, names: Collection[str]) -> None:
    """Kill what is in those cgroups, and remove them. What cannot be killed is removed later."""
    for name in names:
        cgroups.find_layout(name)
        cgroups.kill_sandbox(name)
    deadline = time.monotonic() + _STRAYS_TIMEOUT_S
    for name in names:
        stray = ProcessTree(f"{directory}/{Path(name).name}", cgroups, name)
        await stray.wait(max(0, deadline - time.monotonic()))
        if not cgroups.is_running(name):
            cgroups.remove_sandbox(name)


async def remove_orphans(runtime: ContainerRuntime) -> None:
    """Remove the cgroups that have no container's directory. Call this before any shard starts."""
    known = {*map(_cgroup_name, runtime.directory.iterdir())}
    orphans = [name for name in runtime.cgroups.sandboxes() if Path(name).name not in known]
    await _remove_cgroups(runtime.cgroups, runtime.directory, orphans)


async def adopt(
    runtime: ContainerRuntime,
    classes: Mapping[str, str],
    volumes: Collection[str],
    discard: Callable[[Path], None],
) -> dict[str, Survivor]:
    """Return the recorded containers that still run, and remove this shard's other containers.

    `classes` maps the id of each recorded sandbox to its QoS class. `volumes` names the other
    directories that are to stay. `discard` is to remove a directory in the background.

    Other shards may be running meanwhile. A container's directory is made before its cgroups and
    removed after them, and its name says which shard owns it, so theirs are never touched.
    """
    survivors: dict[str, Survivor] = {}

    async def adopt_one(sandbox_id: str, qos: str) -> None:
        if survivor := await _connect(runtime, sandbox_id, qos):
            survivors[sandbox_id] = survivor

    async with task_group() as nursery:
        for sandbox_id, qos in classes.items():
            nursery.start_soon(adopt_one, sandbox_id, qos)
    strays = [
        each
        for each in runtime.directory.iterdir()
        if runtime.role.owns(each.name) and each.name not in survivors and each.name not in volumes
    ]
    names = [f"{qos}/{_cgroup_name(each)}" for each in strays for qos in CLASSES]
    await _remove_cgroups(runtime.cgroups, runtime.directory, names)
    for each in strays:
        runtime.disks.release(str(each))
        discard(each)
    return survivors


async def _connect(runtime: ContainerRuntime, sandbox_id: str, qos: str) -> Survivor | None:
    """Connect to a container's aether, or return None if that is not there or not ready."""
    directory = runtime.directory / sandbox_id
    cgroup = f"{qos}/{_cgroup_name(directory)}"
    runtime.cgroups.find_layout(cgroup)
    channel = socket.socket(socket.AF_UNIX)
    container = runtime.container(channel, sandbox_id, cgroup)
    was_frozen = False
    with contextlib.suppress(OSError):  # It may be gone by now.
        was_frozen = container.is_frozen()
    container.freeze(False)
    # An aether that is slow to greet is adopted all the same, as if it had sent this.
    hello = frames.Hello(lib.AETHER_VERSION, is_ready=True, idle_s=0)
    try:
        with sockets.short_socket_path(f"{directory}/{AETHER_SOCKET}") as path:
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
    if not hello.is_ready:
        container.aether.close(lambda: Unavailable("the sandbox was not adopted"))
        return None
    with contextlib.suppress(OSError):  # It may be gone by now.
        id_ranges.keep_taken(runtime.cgroups.aether_pid(cgroup))
    container.aether.is_paused = hello.is_paused
    return Survivor(container, hello.idle_s, was_frozen)
