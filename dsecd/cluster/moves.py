"""Moving a paused VM to another node of the same store. Each step can be done again."""

import contextlib

from dsec.dsecd.api import kept_steps, saved_vms
from dsec.dsecd.call import OwnCall
from dsec.dsecd.node import Node
from dsec.dsecd.sandbox import Sandbox
from libdsec.errors import DSecError, NotFound

_PROJECT = "_moving"  # no token can be of such a project


def _name(sandbox_id: str, node_id: str) -> str:
    return f"{node_id}/{sandbox_id}"


def _can_move(sandbox: Sandbox) -> bool:
    """The others share something with sandboxes that stay."""
    info = sandbox.info
    is_alone = not (info.group or info.rollout or info.graded)
    return bool(sandbox.machine) and info.state == "paused" and is_alone


async def movable(node: Node) -> list[str]:
    """With those whose move was cut short."""
    saved = (
        each for each in await node.layers.catalog.images(_PROJECT) if each.project == _PROJECT
    )
    begun = (each.name.partition("/") for each in saved)
    paused = (key for key, each in node.sandboxes.items() if _can_move(each))
    return [*{*paused, *(name for owner, _, name in begun if owner == node.id)}]


async def move_out(node: Node, request_id: bytes, sandbox_id: str) -> dict[str, str] | None:
    """Saves it, and ends it here for good. None if it has run meanwhile, and so stays."""
    sandbox = node.sandboxes.get(sandbox_id)
    if sandbox and _can_move(sandbox):
        changes, name = sandbox.changes_of_state, _name(sandbox_id, node.id)
        call = OwnCall(request_id)
        await saved_vms.save_as(node, call, sandbox, name, _PROJECT, with_log=True)
        if sandbox.changes_of_state == changes:
            sandbox.end("moved", "platform")
            node.write_records()
            await sandbox.gone.wait()
    found = node.find(sandbox_id)
    info = found.info if isinstance(found, Sandbox) else found
    return {"project": info.project, "backend": info.backend} if info.reason == "moved" else None


async def move_in(node: Node, request_id: bytes, sandbox_id: str, source: str) -> None:
    if not has(node, sandbox_id):
        [saved] = await node.layers.catalog.get_all([_name(sandbox_id, source)], _PROJECT)
        sandbox = await saved_vms.restore_from(
            node, OwnCall(request_id), saved, None, has_moved=True
        )
        await node.resources.pauser.pause([sandbox])
        await kept_steps.take_up_all_of(node, sandbox)


async def forget(node: Node, sandbox_id: str) -> None:
    """Its new node holds the layer for as long as it needs it."""
    with contextlib.suppress(NotFound):
        await node.layers.catalog.remove(_name(sandbox_id, node.id), _PROJECT)


def has(node: Node, sandbox_id: str) -> bool:
    """Running, or on record."""
    with contextlib.suppress(DSecError):
        found = node.find(sandbox_id)
        info = found.info if isinstance(found, Sandbox) else found
        return info.reason != "moved"
    return False
