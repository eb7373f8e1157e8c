"""Moves a paused VM to another node that uses the same store.

A coordinator asks for three steps: `move_out` on the old node, `move_in` on the new one, and
`forget` on the old one. In between, the VM is an image in the store. Each step can be repeated.
"""

import contextlib
import weakref

import trio

from dsec.dsecd.backends.vm import saved
from dsec.dsecd.cluster.scope import info_of
from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.core.call import OwnCall
from dsec.dsecd.core.usage import Caller
from dsec.dsecd.handling.context import Arguments
from dsec.dsecd.lifecycle import copies
from dsec.dsecd.node import Node
from dsec.dsecd.replay import detached
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.trajectories.keys import JobKey, KeyHolder
from dsec.lazyfs.store.catalog import Image
from libdsec.errors import NotFound, Unavailable
from libdsec.results import SandboxInfo

_PROJECT = "_moving"  # No token can be of a project with such a name.
_LOCKS = weakref.WeakValueDictionary[str, trio.Lock]()
"""A lock for each sandbox that is moving, by its id."""


def _image_name(sandbox_id: str, node_id: str) -> str:
    return f"{node_id}/{sandbox_id}"


async def movable(node: Node) -> list[str]:
    """Return the ids of the VMs that can move, and of those whose move was cut short."""
    images = await node.host.images.layers.catalog.own_images(_PROJECT)
    ids = set[str]().union(*await node.on_each_shard(lambda shard: shard.movable()))
    for image in images:
        node_id, _, sandbox_id = image.name.partition("/")
        if node_id == node.host.node_id:
            ids.add(sandbox_id)
    return [*ids]


def _key_of(info: SandboxInfo) -> JobKey:
    return JobKey("sandbox", info.job, info.key or "", info.project)


async def move_out(node: Node, request_id: bytes, sandbox_id: str) -> dict[str, object] | None:
    """Save a VM and end it here for good. Return what the coordinator needs to place it.

    Return None if the VM has run meanwhile, and so stays.
    """
    async with _LOCKS.setdefault(sandbox_id, trio.Lock()):
        sandbox = node.sandboxes.by_id.get(sandbox_id)
        if sandbox and node.manager.can_move(sandbox):
            changes = sandbox.changes_of_state
            name = _image_name(sandbox_id, node.host.node_id)
            call = OwnCall(request_id)
            await node.judge.update(sandbox)  # Only this node knows of its outages.
            backend = node.manager.backend_of(sandbox)
            await saved.save(
                node.host, backend, sandbox, call, name=name, project=_PROJECT, with_log=True
            )
            if sandbox.changes_of_state == changes:
                sandbox.end("moved", "platform")
                await sandbox.gone.wait()
    info = info_of(node, sandbox_id)
    if not info or info.reason != "moved":
        return None
    async with node.trajectories.keys.lock(_key_of(info)) as holder:
        return {
            "project": info.project,
            "backend": info.backend,
            "job": info.job,
            "key": info.key,
            "holder": holder,
        }


async def _restore(node: Node, call: OwnCall, image: Image) -> Sandbox:
    """Start a VM that has moved here. It keeps its id and its log, and its commands stay still."""
    async with saved.opened(node.host, image, call) as vm:
        if vm.log:
            try:
                await run_blocking(node.trajectories.import_log, vm.info, vm.log)
            except OSError as error:
                raise Unavailable(f"cannot read {image.name}: {error.strerror}") from None
        return await node.manager.create(copies.for_move(vm, call), None, call.report)


async def move_in(node: Node, request_id: bytes, arguments: Arguments) -> None:
    """Restore a VM that another node has saved, leave it paused, and take over its key."""
    sandbox_id = arguments["id"]
    async with _LOCKS.setdefault(sandbox_id, trio.Lock()):
        info = info_of(node, sandbox_id)
        if not info or info.reason == "moved":
            name = _image_name(sandbox_id, arguments["from"])
            call = OwnCall(request_id)
            [image] = await node.host.images.layers.catalog.get_all([name], _PROJECT)
            call.caller = Caller(may_refuse=True)
            sandbox = await _restore(node, call, image)
            await node.manager.pauser.pause([sandbox])
            await detached.resume_steps_of(node, sandbox)
            info = sandbox.info
        if arguments["holder"]:
            node.trajectories.keys.put(_key_of(info), KeyHolder(*arguments["holder"]))


async def forget(node: Node, sandbox_id: str) -> None:
    """Remove the image of a VM that has moved. Its new node holds the layer while it needs it."""
    name = _image_name(sandbox_id, node.host.node_id)
    with contextlib.suppress(NotFound):
        await node.host.images.layers.catalog.remove(name, _PROJECT)
