"""Serves a request, and if it is a step in a sandbox's trajectory, writes it down."""

from collections.abc import Awaitable, Callable

from dsec.dsecd.api import fast_forward, secrets
from dsec.dsecd.api.registry import OPERATIONS, Arguments
from dsec.dsecd.core.call import ClientCall
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.trajectories.trajectory import Step
from libdsec import checks, wire
from libdsec.errors import CANCELLED, QuotaExceeded, Unavailable, Unsupported

Server = Callable[[Node, ClientCall, str, Arguments], Awaitable[object]]


async def _begin(
    sandbox: Sandbox, call: ClientCall, operation: str, arguments: Arguments
) -> Step | None:
    """Outside a script, a log that cannot be written holds up no call."""
    if (trajectory := sandbox.trajectory) is None:
        return None
    step = Step(trajectory, call.request_id, sandbox.secrets, is_whole=bool(sandbox.info.key))
    logged = {name: value for name, value in arguments.items() if name != "id"}
    first = b""
    if logged.get("more_input") and "input" in logged:
        first, logged["input"] = checks.data("input", logged["input"]), b""
    try:
        script = await trajectory.script() if call.is_repeated else None
        if not (entry := script and script.by_request.get(call.request_id)):
            step.begin(operation, logged)
        elif entry.end_at:
            return None
        else:
            step.take_up(entry)
    except (Unavailable, QuotaExceeded, RecursionError, ValueError):
        return None
    finally:
        if call.is_repeated and not sandbox.info.key:
            trajectory.forget_script()
    step.add(wire.INPUT, 0, first)
    call.tap = lambda stream, offset, data: step.add(
        stream, offset if stream else offset + len(first), data
    )
    return step


async def serve(node: Node, call: ClientCall, operation: str, arguments: Arguments) -> object:
    try:
        return await _serve(node, call, operation, arguments)
    except Exception as error:
        raise secrets.failure(error, operation, None, arguments) from None


async def _serve(node: Node, call: ClientCall, operation: str, arguments: Arguments) -> object:
    if operation not in OPERATIONS:
        raise Unsupported(f"this node has no operation {operation[:64]!r}; upgrade it")
    handler, fields, is_step = OPERATIONS[operation]
    run = arguments.pop("run", None)
    checks.only(arguments, fields)
    if is_step and run is not None:
        return await fast_forward.serve(node, call, operation, arguments, run)
    found = node.sandboxes.find(arguments.get("id")) if is_step else None
    sandbox = found if isinstance(found, Sandbox) else None
    secrets.note_request(node, call, sandbox, arguments)
    step = sandbox and await _begin(sandbox, call, operation, arguments)
    try:
        reply = await handler(node, call, arguments)
    except Exception as error:
        failed = secrets.failure(error, operation, sandbox, arguments)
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
