"""Serves a request that a coordinator has passed on, as if the node had only its project."""

import contextlib

from dsec.dsecd.api import OPERATIONS, steps
from dsec.dsecd.api.registry import Arguments
from dsec.dsecd.core.call import ClientCall
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.sandbox import Sandbox, ended_error
from libdsec import checks
from libdsec.errors import DSecError, NotFound
from libdsec.projects import ROOT
from libdsec.results import SandboxInfo


def info_of(node: Node, sandbox_id: str) -> SandboxInfo | None:
    with contextlib.suppress(DSecError):
        found = node.sandboxes.find(sandbox_id)
        return found.info if isinstance(found, Sandbox) else found
    return None


def _owner(node: Node, sandbox_id: str) -> str | None:
    """By its record, or by its log, which lasts longer."""
    if info := info_of(node, sandbox_id):
        return info.project
    if journal := node.rollouts.by_id.get(sandbox_id):
        return journal.plan.project
    log = node.trajectories.find(sandbox_id)
    return (
        str(log.file.read(0).get("project", ROOT))
        if log
        else node.host.usage.project_of(sandbox_id)
    )


def _check(node: Node, call: ClientCall, operation: str, arguments: Arguments) -> None:
    fields, project = OPERATIONS[operation].fields, call.caller.project
    is_of_a_create = operation == "give_up" and arguments.get("id") is None
    if "id" in fields or operation in ("create", "restore", "start_rollout"):
        if is_of_a_create:
            sandbox_id = node.sandboxes.id_for(checks.data("request", arguments.get("request")))
        elif "id" in fields:
            sandbox_id = checks.text("id", arguments.get("id"))
        else:
            sandbox_id = node.sandboxes.id_for(call.request_id)
        if len(sandbox_id) != 32 or _owner(node, sandbox_id) not in (None, project):
            raise NotFound(f"there is no sandbox {sandbox_id[:64]!r}")
        if "id" in fields and (info := info_of(node, sandbox_id)) and info.reason == "moved":
            raise ended_error(info)  # on which its client asks again
    if "rollout" in fields:
        rollout_id = checks.text("rollout", arguments.get("rollout"))
        journal = node.rollouts.by_id.get(rollout_id)
        if len(rollout_id) != 32 or (journal and journal.plan.project != project):
            raise NotFound(f"there is no rollout {rollout_id[:64]!r}, or it has been collected")


async def serve(node: Node, call: ClientCall, operation: str, arguments: Arguments) -> object:
    """Ids are whole by now."""
    if operation in OPERATIONS:
        _check(node, call, operation, arguments)
    return await steps.serve(node, call, operation, arguments)
