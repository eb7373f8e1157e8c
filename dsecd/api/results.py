"""From aether's account of a command to the client's Result."""

from typing import Any

from dsec.dsecd.api import ops
from dsec.dsecd.api.registry import Arguments
from dsec.dsecd.core.call import Call
from dsec.dsecd.faults import evidence
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes import commands
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Op
from libdsec.results import Result


async def _relay(op: Op, call: Call, index: int, output: frames.Output) -> bytes:
    """Streams the output to the client. Returns it instead if it all came with the result."""
    left = output.kept - len(output.start)
    if left <= 0:
        return output.start
    stream = ops.STREAMS[index]
    await call.write(stream, output.start)
    offset = len(output.start)
    while left > 0:
        _, _, offset, data = await op.read(index, offset, min(left, frames.MAX_CHUNK))
        if not data:
            raise op.lost("aether lost a command's output")
        await call.write(stream, data)
        offset, left = offset + len(data), left - len(data)
    return b""


def _stalled_s(node: Node, done: frames.Done) -> float:
    """An agent can make itself wait for memory, so that counts only while the node is short."""
    for_memory = node.host.memory.short_at >= done.asked_ns / 1e9
    return min(done.stalled_ns + done.memory_stalled_ns * for_memory, done.duration_ns) / 1e9


def evidence_of(done: frames.Done) -> evidence.Evidence:
    exit_code, outcome = commands.ending(done)
    return evidence.of_command(done, has_failed=exit_code != 0, timed_out=outcome == "timed_out")


async def deliver(
    node: Node, sandbox: Sandbox, op: Op, call: Call, done: frames.Done, *, with_output: bool
) -> dict[str, Any]:
    stdout, stderr = done.outputs
    exit_code, outcome = commands.ending(done)
    result: dict[str, Any] = {
        "exit_code": exit_code,
        "outcome": outcome,
        "stdout_bytes": await _relay(op, call, 0, stdout) if with_output else b"",
        "stderr_bytes": await _relay(op, call, 1, stderr) if with_output else b"",
        "truncated": with_output and (stdout.kept < stdout.total or stderr.kept < stderr.total),
        "duration_s": done.duration_ns / 1e9,
        "cpu_time_s": done.cpu_ns / 1e9,
        "stalled_s": _stalled_s(node, done),
        "oom_kills": done.oom_kills,
    }
    await node.judge.check(sandbox, call, evidence_of(done), lambda: Result(**result))
    if exit_code or done.oom_kills or result["truncated"]:
        is_full = bool(sandbox.info.disk_limit_mb) and sandbox.instance.is_disk_full()
        hit = {"memory": done.oom_kills, "timeout": outcome == "timed_out", "disk": is_full}
        for limit, times in (hit | {"output": result["truncated"]}).items():
            if times:
                sandbox.tally.note("limit", limit, int(times))
    return result


async def run_to_end(
    node: Node, sandbox: Sandbox, call: Call, arguments: Arguments, request: bytes
) -> object:
    live = bool(arguments.get("live"))
    async with await ops.start(sandbox, call, request) as op:
        done = await ops.finish(op, call, arguments, live_streams=2 if live else 0)
        if done.failure:
            await node.judge.check(sandbox, call, evidence_of(done))
        commands.check(done, user=arguments.get("user"))
        return await deliver(node, sandbox, op, call, done, with_output=not live)
