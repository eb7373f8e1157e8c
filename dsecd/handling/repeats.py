"""Keeps a request that is sent again from being done twice, also by the next daemon.

Each operation's entry in the table says how, with one of the values of `Repeat`.
"""

import hashlib

import msgpack

from dsec.dsecd.core.call import Call
from dsec.dsecd.handling.context import Arguments, Context, WireHandler
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.trajectories import records
from libdsec.errors import Unavailable
from libdsec.protocol.entry import AnyOperation, Repeat
from libdsec.protocol.operations import NODE_OPERATIONS


def release_handles(call: Call, operation: str, *, was_sent: bool) -> None:
    """Let go of what a finished call holds in aether. `was_sent` says if its reply went out."""
    entry = NODE_OPERATIONS.get(operation)
    is_refused_later = entry is not None and entry.repeat is Repeat.REFUSED_BY_AETHER
    call.finalize(delivered=was_sent, may_run_again=not is_refused_later)


def name_of(project: str, operation: str, request_id: bytes) -> bytes:
    """Return what a request is known by among the node's saved replies."""
    return hashlib.blake2s(msgpack.packb((project, operation, request_id)), digest_size=16).digest()


async def _refuse_if_done_before_a_move(context: Context, arguments: Arguments) -> None:
    """Look for the request in a VM's log, which moves with it while its saved replies do not."""
    sandbox = context.find(arguments["id"]) if "id" in arguments else None
    if not isinstance(sandbox, Sandbox):
        return
    log = sandbox.trajectory
    if log is None or not context.node.manager.backend_of(sandbox).can_be_saved:
        return
    entry = (await log.replay_index()).by_request.get(context.call.request_id)
    if not sandbox.info.key:
        log.drop_replay_index()
    if entry and entry.end_at:
        outcome = records.End(*log.file.read(entry.end_at, sandbox.secrets.restore)).outcome
        if not outcome or not outcome[1]:
            raise Unavailable("the call was done before its VM moved, and its answer has been lost")


def at_most_once(operation: AnyOperation, handler: WireHandler) -> WireHandler:
    """Wrap a handler so that a repeat gets the saved answer, where the operation has one.

    For a judged operation, an Unavailable is saved too. That may be the only time that a platform
    fault is raised, and so a repeat must not go on as if nothing had happened.
    """
    saves_reply = operation.repeat is Repeat.ANSWERED_FROM_DISK
    if not (saves_reply or operation.judged):
        return handler

    async def serve(context: Context, arguments: Arguments) -> object:
        replies, call = context.node.replies, context.call

        def name() -> bytes:
            return name_of(call.caller.project, operation.name, call.request_id)

        # A first try can come after its repeat too, from a coordinator that had stalled.
        may_be_done = call.may_have_begun or saves_reply
        if may_be_done and not call.is_replay_step:  # The log answers for a replay step.
            if saved := replies.get(name()):
                if saved.error is not None:
                    raise Unavailable(saved.error)
                return saved.reply
            if saves_reply and call.may_have_begun:
                await _refuse_if_done_before_a_move(context, arguments)
        try:
            reply = await handler(context, arguments)
        except Unavailable as error:
            if operation.judged and type(error) is Unavailable:
                replies.add(name(), error=str(error))
            raise
        if saves_reply:
            replies.add(name(), reply=reply)
        return reply

    return serve
