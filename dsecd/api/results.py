"""Turns aether's account of a command into the client's Result."""

from dsec.dsecd.api import ops
from dsec.dsecd.core.call import Call
from dsec.dsecd.faults import evidence
from dsec.dsecd.handling.context import Context
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes import commands
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Op
from libdsec.protocol import requests
from libdsec.results import Result


async def _relay(op: Op, call: Call, index: int, output: frames.Output) -> bytes:
    """Stream an output to the client, or return it if all of it came with the result."""
    left = output.kept - len(output.start)
    if left <= 0:
        return output.start
    stream = ops.STREAMS[index]
    await call.write(stream, output.start)
    offset = len(output.start)
    while left > 0:
        data = await op.read(index, offset, min(left, frames.MAX_CHUNK))
        if not data.content:
            raise op.lost("aether lost a command's output")
        await call.write(stream, data.content)
        offset = data.offset + len(data.content)
        left -= len(data.content)
    return b""


def _stalled_s(node: Node, done: frames.Done) -> float:
    """Return how long a command waited through no fault of its own.

    An agent can make itself wait for memory, so that counts only while the node is short of it.
    """
    stalled_ns = done.stalled_ns
    if done.memory_stalled_ns and node.host.memory.short_at >= done.asked_ns / 1e9:
        stalled_ns += done.memory_stalled_ns
    return min(stalled_ns, done.duration_ns) / 1e9


def evidence_of(done: frames.Done) -> evidence.Evidence:
    exit_code, outcome = commands.ending(done)
    return evidence.of_command(done, has_failed=exit_code != 0, timed_out=outcome == "timed_out")


def _note_limits(sandbox: Sandbox, result: Result) -> None:
    """Record an event for each limit that a command has run into."""
    if result.oom_kills:
        sandbox.tally.note("limit", "memory", result.oom_kills)
    if result.outcome == "timed_out":
        sandbox.tally.note("limit", "timeout")
    if sandbox.info.disk_limit_mb and sandbox.instance.is_disk_full():
        sandbox.tally.note("limit", "disk")
    if result.truncated:
        sandbox.tally.note("limit", "output")


def result_of(node: Node, done: frames.Done, outputs: tuple[bytes, bytes] | None = None) -> Result:
    """Return the Result of a command that has ended, with its `outputs` if they are wanted."""
    exit_code, outcome = commands.ending(done)
    stdout, stderr = outputs or (b"", b"")
    return Result(
        exit_code=exit_code,
        outcome=outcome,
        stdout_bytes=stdout,
        stderr_bytes=stderr,
        truncated=outputs is not None and any(each.kept < each.total for each in done.outputs),
        duration_s=done.duration_ns / 1e9,
        cpu_time_s=done.cpu_ns / 1e9,
        stalled_s=_stalled_s(node, done),
        oom_kills=done.oom_kills,
    )


async def deliver(
    context: Context, sandbox: Sandbox, op: Op, done: frames.Done, *, with_output: bool
) -> Result:
    """Return the Result of a command that has ended, unless a platform fault has spoilt it."""
    node, call = context.node, context.call
    outputs = None
    if with_output:
        stdout, stderr = done.outputs
        outputs = (await _relay(op, call, 0, stdout), await _relay(op, call, 1, stderr))
    result = result_of(node, done, outputs)
    await node.judge.check(sandbox, call, evidence_of(done), lambda: result)
    sandbox.waited_s += result.stalled_s
    if result.exit_code or result.oom_kills or result.truncated:
        _note_limits(sandbox, result)
    return result


async def run_to_end(
    context: Context,
    sandbox: Sandbox,
    request: requests.Run | requests.RunInSession,
    frame: bytes,
    *,
    user: str | int | None = None,
) -> Result:
    """Start the command that `frame` describes, and return its Result. `user` is for errors."""
    call = context.call
    async with await ops.start(sandbox, call, frame) as op:
        done = await ops.finish(op, call, request, live_streams=2 if request.live else 0)
        if done.failure:
            await context.node.judge.check(sandbox, call, evidence_of(done))
        commands.check(done, user=user)
        return await deliver(context, sandbox, op, done, with_output=not request.live)
