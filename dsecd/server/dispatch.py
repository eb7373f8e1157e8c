"""The way from a request on any connection to its handler.

It looks the operation up, and writes the request down if it is a step in a sandbox's trajectory.
A call of a replay session goes to the log first, which may already have its answer.
"""

from collections.abc import Awaitable, Callable

import dsec.dsecd.api  # noqa: F401 (It registers the handlers.)
from dsec.dsecd.core.call import ClientCall
from dsec.dsecd.handling import secrets
from dsec.dsecd.handling.context import Arguments, Context
from dsec.dsecd.handling.registry import HANDLERS
from dsec.dsecd.node import Node
from dsec.dsecd.replay import serving
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.trajectories.trajectory import StepWriter
from libdsec import checks, wire
from libdsec.errors import CANCELLED, QuotaExceeded, Unavailable, Unsupported
from libdsec.protocol.operations import NODE_OPERATIONS

Server = Callable[[Node, ClientCall, str, Arguments], Awaitable[object]]

_COMMANDS = frozenset(name for name, each in NODE_OPERATIONS.items() if each.gives_result)


async def serve(
    node: Node,
    call: ClientCall,
    operation: str,
    arguments: Arguments,
    context: Context | None = None,
) -> object:
    """Return a request's reply, or raise its error as `Failed`, with no secret in the message.

    A caller that has already looked the sandbox up, to check access, passes its `context`.
    """
    try:
        return await _serve(context or Context(node, call), call, operation, arguments)
    except Exception as error:
        raise secrets.failure(error, operation, None, arguments) from None


async def _serve(context: Context, call: ClientCall, name: str, arguments: Arguments) -> object:
    operation = NODE_OPERATIONS.get(name)
    if operation is None:
        raise Unsupported(f"this node has no operation {name[:64]!r}; upgrade it")
    replay_session = arguments.pop("run", None)
    checks.only(arguments, operation.arguments)
    if operation.logged and replay_session is not None:
        return await serving.serve(context.node, call, name, arguments, replay_session)
    found = context.find(arguments.get("id")) if operation.logged else None
    sandbox = found if isinstance(found, Sandbox) else None
    secrets.note_request(context.node, call, sandbox, arguments)
    step = await _begin_step(sandbox, call, name, arguments) if sandbox else None
    try:
        reply = await HANDLERS[name](context, arguments)
    except Exception as error:
        failed = secrets.failure(error, name, sandbox, arguments)
        if step:
            step.end(None, failed.body)
        raise failed from None
    except BaseException:
        if step:
            step.end(None, CANCELLED)
        raise
    if step:
        step.end(reply, None)
    return reply


async def _begin_step(
    sandbox: Sandbox, call: ClientCall, operation: str, arguments: Arguments
) -> StepWriter | None:
    """Log a step's beginning, and have the call's streams copied to the log.

    Outside a replay session, a log that cannot be written holds up no call.
    """
    trajectory = sandbox.trajectory
    if trajectory is None:
        return None
    step = StepWriter(
        trajectory,
        call.request_id,
        sandbox.secrets,
        is_whole=bool(sandbox.info.key),
        keeps_tails=operation in _COMMANDS,
    )
    logged = {name: value for name, value in arguments.items() if name != "id"}
    first_input = b""
    if logged.get("more_input") and "input" in logged:
        first_input = checks.data("input", logged["input"])
        logged["input"] = b""
    try:
        entry = None
        if call.is_repeated:
            entry = (await trajectory.replay_index()).by_request.get(call.request_id)
        if entry is None:
            step.begin(operation, logged)
        elif entry.end_at:
            return None
        else:
            step.resume(entry)
    except (Unavailable, QuotaExceeded, RecursionError, ValueError):
        return None
    finally:
        if call.is_repeated and not sandbox.info.key:
            trajectory.drop_replay_index()

    def copy_to_log(stream: int, offset: int, data: wire.Buffer) -> None:
        step.add(stream, offset + len(first_input) if stream == wire.INPUT else offset, data)

    if first_input:
        step.add(wire.INPUT, 0, first_input)
    call.tap = copy_to_log
    return step
