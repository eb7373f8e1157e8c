"""Keeps a fault in the node's layers, network or memory from passing for another's."""

import functools
import math
import time

from dsec.dsecd.api import ops
from dsec.dsecd.api.registry import Arguments, Handler
from dsec.dsecd.call import Call
from dsec.dsecd.node import Node
from dsec.dsecd.sandbox import Sandbox
from dsec.isolation.aether_frames import Done
from libdsec.errors import FileError, InvalidArgument, SessionEnded, Unavailable
from libdsec.results import Result

LOST_A_PROCESS = "the node ran out of memory, and one of the sandbox's processes was killed for it"


def has_lost_a_process(node: Node, sandbox: Sandbox) -> bool:
    """Such as a server in the background. It says so once."""
    memory = node.resources.memory
    if memory.last_ran_out_at < sandbox.kills_checked_at:
        return False
    told, sandbox.kills_told = sandbox.kills_told, memory.of(sandbox.instance).kills()
    sandbox.kills_checked_at = time.monotonic() - 1  # the kill comes after the event
    return sandbox.kills_told > told


async def check_node(node: Node, sandbox: Sandbox, start: float) -> None:
    """For work that has failed since that time, and has no result to go by."""
    await check_layers(node, sandbox, start, time.monotonic(), timed_out=True)
    if has_lost_a_process(node, sandbox):
        raise Unavailable(LOST_A_PROCESS)


async def check_layers(
    node: Node,
    sandbox: Sandbox,
    start: float,
    end: float,
    *,
    timed_out: bool = False,
    result: Result | None = None,
) -> None:
    limit_s = (result.duration_s if result else end - start) / 2 if timed_out else math.inf
    if cause := await node.layers.stacks.blame(sandbox.stack, start, end, limit_s):
        if sandbox.info.fault == "platform":
            sandbox.aether.check()
        raise Unavailable(cause, result)
    if result and sandbox.setup.slot and (cause := await node.network.blame(sandbox, start, end)):
        raise Unavailable(cause, result)


async def check_op(node: Node, sandbox: Sandbox, done: Done, result: Result | None = None) -> None:
    timed_out = result is not None and result.outcome == "timed_out"
    span = (done.asked_ns / 1e9, done.finished_ns / 1e9)
    await check_layers(node, sandbox, *span, timed_out=timed_out, result=result)


async def check_ran(node: Node, sandbox: Sandbox, done: Done, arguments: Arguments) -> None:
    """As `ops.check`."""
    if done.failure:
        await check_op(node, sandbox, done)
    ops.check(done, arguments)


def on_refusal(handler: Handler) -> Handler:
    """For an operation that a failed or stalled read can make look wrong, or slow."""

    @functools.wraps(handler)
    async def checked(node: Node, call: Call, arguments: Arguments) -> object:
        start = time.monotonic()
        try:
            return await handler(node, call, arguments)
        except (InvalidArgument, SessionEnded, FileError):
            if isinstance(sandbox := node.find(arguments.get("id")), Sandbox):
                await check_node(node, sandbox, start)
            raise

    return checked
