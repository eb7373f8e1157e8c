"""Serves a request that a coordinator has passed on, as if the node had only its project."""

from dsec.dsecd.core.call import ClientCall, Failed
from dsec.dsecd.handling.context import Arguments, Context
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.sandbox import ended_error
from dsec.dsecd.server import dispatch
from libdsec import checks
from libdsec.errors import DSecError, NotFound, again
from libdsec.projects import ROOT
from libdsec.protocol import operations
from libdsec.protocol.entry import AnyOperation, Destination
from libdsec.results import SandboxInfo

_ID_DIGITS = 32


def info_of(node: Node, sandbox_id: str) -> SandboxInfo | None:
    """Return what the node knows of a sandbox, or None if it has no record of it."""
    try:
        return node.sandboxes.info(sandbox_id)
    except DSecError:
        return None


def _owner_without_record(node: Node, sandbox_id: str) -> str | None:
    """Return the project of a rollout, or of a sandbox that is being made or has only its log."""
    if journal := node.rollouts.by_id.get(sandbox_id):
        return journal.plan.project
    if log := node.trajectories.find(sandbox_id):
        return str(log.file.read(0).get("project", ROOT))
    return node.host.usage.project_of(sandbox_id)


def _check_sandbox(context: Context, sandbox_id: str) -> SandboxInfo | None:
    """Refuse an id that is another project's. Return the sandbox's record, if there is one."""
    if len(sandbox_id) == _ID_DIGITS:
        try:
            info = context.info(sandbox_id)
        except DSecError:
            info = None
        owner = info.project if info else _owner_without_record(context.node, sandbox_id)
        if owner in (None, context.call.caller.project):
            return info
    raise NotFound(f"there is no sandbox {sandbox_id[:64]!r}")


def _check_rollout(context: Context, rollout_id: str) -> None:
    journal = context.node.rollouts.by_id.get(rollout_id)
    is_anothers = journal is not None and journal.plan.project != context.call.caller.project
    if len(rollout_id) != _ID_DIGITS or is_anothers:
        raise NotFound(f"there is no rollout {rollout_id[:64]!r}, or it has been collected")


def _check(context: Context, operation: AnyOperation, arguments: Arguments) -> None:
    id_for = context.node.sandboxes.id_for
    if "id" in operation.arguments:
        if operation is operations.GIVE_UP and arguments.get("id") is None:  # It names a create.
            sandbox_id = id_for(checks.data("request", arguments.get("request")))
        else:
            sandbox_id = checks.text("id", arguments.get("id"))
        info = _check_sandbox(context, sandbox_id)
        if info and info.reason == "moved":
            raise ended_error(info)
    elif operation.route is Destination.PLACEMENT:
        _check_sandbox(context, id_for(context.call.request_id))
    if "rollout" in operation.arguments:
        _check_rollout(context, checks.text("rollout", arguments.get("rollout")))


async def serve_within_project(
    node: Node, call: ClientCall, operation: str, arguments: Arguments
) -> object:
    """Serve a request within its project. The coordinator has already made each id whole."""
    call.sees_all_projects = False
    context = Context(node, call)
    try:
        if entry := operations.NODE_OPERATIONS.get(operation):
            _check(context, entry, arguments)
        return await dispatch.serve(node, call, operation, arguments, context)
    except (DSecError, Failed) as error:
        body = Failed.of(error, operation).body
        if body.get("reason") == "moved":  # The client then asks again, and reaches the new node.
            raise Failed(again(body["message"])) from None
        raise
