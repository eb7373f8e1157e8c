"""Keeps a request that is sent again from being done twice, also by the next daemon.

That a reply has been sent does not prove that it has arrived: a coordinator, or whatever else
stands between the node and the client, may lose it. So each operation that changes something is
in one of the three sets here.
"""

import hashlib
from typing import TYPE_CHECKING

import msgpack

from dsec.dsecd.core.call import Call
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.trajectories import records
from libdsec.errors import Unavailable

if TYPE_CHECKING:
    from dsec.dsecd.api.registry import Arguments, Handler

REFUSED_BY_AETHER = frozenset(
    {"run", "spawn", "open_session", "run_in_session", "interrupt"}
    | {"write", "signal", "resize", "hang_up", "connect", "http"}
    | {"write_file", "upload", "remove"}
)
"""These change something inside a sandbox. Once aether has let go of one, it refuses its id."""

ANSWERED_FROM_DISK = frozenset(
    {"pause", "resume", "pause_job", "resume_job", "stop_job", "drain", "set_network_rules"}
    | {"pack_diff", "save", "write_console", "keyboard", "pointer", "attach_rollout"}
    | {"pull_image", "upload_image", "upload_layer", "remove_image", "forget_prefetch", "gc_images"}
)
"""The node saves the reply to each of these before it sends it, and gives a repeat the same."""

SAFE_TO_REPEAT = frozenset(
    {"create", "restore", "fork", "verify", "start_rollout", "answer_model_call"}
    | {"stop", "close", "give_up", "stop_rollout", "remove_rollout"}
)
"""These find what they have made by the request's id, or end something that cannot come back."""


def release_handles(call: Call, operation: str, *, was_sent: bool) -> None:
    """Let go of what a finished call holds in aether. `was_sent` says if its reply went out."""
    call.settle(delivered=was_sent, may_run_again=operation not in REFUSED_BY_AETHER)


def name_of(project: str, operation: str, request_id: bytes) -> bytes:
    """What a request is known by among the node's saved replies."""
    return hashlib.blake2s(msgpack.packb((project, operation, request_id)), digest_size=16).digest()


async def _refuse_if_done_before_a_move(node: Node, call: Call, arguments: "Arguments") -> None:
    """A VM's saved replies stay on its old node, but its log comes with it."""
    sandbox = node.sandboxes.find(arguments["id"]) if "id" in arguments else None
    if not isinstance(sandbox, Sandbox) or not node.manager.backend_of(sandbox).can_be_saved:
        return
    log = sandbox.trajectory
    if log is None:
        return
    entry = (await log.script()).by_request.get(call.request_id)
    if not sandbox.info.key:
        log.forget_script()
    if entry and entry.end_at:
        outcome = records.End(*log.file.read(entry.end_at, sandbox.secrets.restore)).outcome
        if not outcome or not outcome[1]:
            raise Unavailable("the call was done before its VM moved, and its answer has been lost")


def at_most_once(operation: str, handler: "Handler", *, is_judged: bool) -> "Handler":
    """Wrap an operation's handler.

    If it `is_judged`, an Unavailable is saved too. That may be the only time that a platform fault
    is raised, and so a repeat must not go on as if nothing had happened.
    """
    saves_reply = operation in ANSWERED_FROM_DISK
    if not (saves_reply or is_judged):
        return handler

    async def serve(node: Node, call: Call, arguments: "Arguments") -> object:
        def name() -> bytes:
            return name_of(call.caller.project, operation, call.request_id)

        # A first try can come after its repeat too, from a coordinator that had stalled.
        may_be_done = call.may_have_begun or saves_reply
        if may_be_done and not call.is_kept:  # The log answers for a script's step.
            if saved := node.replies.get(name()):
                if saved.error is not None:
                    raise Unavailable(saved.error)
                return saved.reply
            if saves_reply and call.may_have_begun:
                await _refuse_if_done_before_a_move(node, call, arguments)
        try:
            reply = await handler(node, call, arguments)
        except Unavailable as error:
            if is_judged and type(error) is Unavailable:
                node.replies.add(name(), error=str(error))
            raise
        if saves_reply:
            node.replies.add(name(), reply=reply)
        return reply

    return serve
