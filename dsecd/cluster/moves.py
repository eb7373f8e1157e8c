"""Moving a paused VM to another node of the same store. Each step can be done again."""

import contextlib
import weakref

import trio

from dsec.dsecd.api import kept_steps
from dsec.dsecd.api.registry import Arguments
from dsec.dsecd.backends.vm import saved
from dsec.dsecd.cluster.scope import info_of
from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.core.call import OwnCall
from dsec.dsecd.core.usage import Caller
from dsec.dsecd.lifecycle import copies
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.trajectories.keys import Holder, Key
from dsec.lazyfs.store.catalog import Image
from libdsec.errors import NotFound, Unavailable
from libdsec.results import SandboxInfo

_PROJECT = "_moving"  # no token can be of such a project
_TURNS = weakref.WeakValueDictionary[str, trio.Lock]()


def _name(sandbox_id: str, node_id: str) -> str:
    return f"{node_id}/{sandbox_id}"


def _can_move(node: Node, sandbox: Sandbox) -> bool:
    """Say whether it is a paused VM that shares nothing with sandboxes that stay."""
    info = sandbox.info
    is_alone = not (info.group or info.rollout or info.graded)
    return node.manager.backend_of(sandbox).can_be_saved and info.state == "paused" and is_alone


async def movable(node: Node) -> list[str]:
    """With those whose move was cut short."""
    images = (
        each
        for each in await node.host.images.layers.catalog.images(_PROJECT)
        if each.project == _PROJECT
    )
    begun = (each.name.partition("/") for each in images)
    paused = (key for key, each in node.sandboxes.by_id.items() if _can_move(node, each))
    return [*{*paused, *(name for owner, _, name in begun if owner == node.host.node_id)}]


def _key_of(info: SandboxInfo) -> Key:
    return Key("sandbox", info.job, info.key or "", info.project)


async def move_out(node: Node, request_id: bytes, sandbox_id: str) -> dict[str, object] | None:
    """Saves it, and ends it here for good. None if it has run meanwhile, and so stays."""
    async with _TURNS.setdefault(sandbox_id, trio.Lock()):
        sandbox = node.sandboxes.by_id.get(sandbox_id)
        if sandbox and _can_move(node, sandbox):
            changes, name = sandbox.changes_of_state, _name(sandbox_id, node.host.node_id)
            call = OwnCall(request_id)
            await node.judge.update(sandbox)  # Only this node knows of its outages.
            backend = node.manager.backend_of(sandbox)
            await saved.save(
                node.host, backend, sandbox, call, name=name, project=_PROJECT, with_log=True
            )
            if sandbox.changes_of_state == changes:
                sandbox.end("moved", "platform")
                await sandbox.gone.wait()
    if not (info := info_of(node, sandbox_id)) or info.reason != "moved":
        return None
    async with node.trajectories.keys.turn(_key_of(info)) as holder:
        names = ("project", "backend", "job", "key")
        return {name: getattr(info, name) for name in names} | {"holder": holder}


async def _restore(node: Node, call: OwnCall, image: Image) -> Sandbox:
    """Start a VM that has moved here. It keeps its id and its log, and its commands stay still."""
    async with saved.opened(node.host, image, call) as vm:
        if vm.log:
            try:
                await run_blocking(node.trajectories.take_in, vm.info, vm.log)
            except OSError as error:
                raise Unavailable(f"cannot read {image.name}: {error.strerror}") from None
        return await node.manager.create(copies.for_move(vm, call), None, call.report)


async def move_in(node: Node, request_id: bytes, arguments: Arguments) -> None:
    async with _TURNS.setdefault(sandbox_id := arguments["id"], trio.Lock()):
        if not (info := info_of(node, sandbox_id)) or info.reason == "moved":
            name, call = _name(sandbox_id, arguments["from"]), OwnCall(request_id)
            [image] = await node.host.images.layers.catalog.get_all([name], _PROJECT)
            call.caller = Caller(may_refuse=True)
            sandbox = await _restore(node, call, image)
            await node.manager.pauser.pause([sandbox])
            await kept_steps.take_up_all_of(node, sandbox)
            info = sandbox.info
        if arguments["holder"]:
            node.trajectories.keys.put(_key_of(info), Holder(*arguments["holder"]))


async def forget(node: Node, sandbox_id: str) -> None:
    """Its new node holds the layer for as long as it needs it."""
    with contextlib.suppress(NotFound):
        await node.host.images.layers.catalog.remove(_name(sandbox_id, node.host.node_id), _PROJECT)
