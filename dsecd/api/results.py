"""From aether's account of a command to the client's Result."""

import os
import signal
import time
from typing import Any

from dsec.dsecd._native import lib
from dsec.dsecd.api import blame, ops
from dsec.dsecd.call import Call
from dsec.dsecd.node import Node
from dsec.dsecd.sandbox import Sandbox
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Op
from libdsec.errors import Unavailable
from libdsec.results import Outcome, Result

SHOWN_BYTES = 1000
_KILLED = 128 + signal.SIGKILL


def ending(done: frames.Done) -> tuple[int, Outcome]:
    if done.failure:  # ops.check has let only this one pass
        return _KILLED, "out_of_memory"  # the sandbox is too full for a command even to start
    if done.ending == lib.ENDED_BY_TIMEOUT:
        return _KILLED, "timed_out"
    signaled = os.WIFSIGNALED(done.wait_status & 0xFFFF)
    code = 128 + (done.wait_status & 0x7F) if signaled else done.wait_status >> 8 & 0xFF
    # A shell whose last child was killed passes that on as its own exit code.
    if code == _KILLED and done.oom_kills:
        return code, "out_of_memory"
    return code, "signaled" if signaled else "exited"


async def last_words(op: Op, done: frames.Done) -> str:
    """The end of its output, for an error's message."""
    said = b""
    for index, output in enumerate(done.outputs):
        if output.total:
            said += (await op.read(index, max(0, output.total - SHOWN_BYTES), SHOWN_BYTES)).content
    return said.decode(errors="replace").strip()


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
    for_memory = node.resources.memory.short_at >= done.asked_ns / 1e9
    return min(done.stalled_ns + done.memory_stalled_ns * for_memory, done.duration_ns) / 1e9


async def _blame_node(node: Node, sandbox: Sandbox, done: frames.Done) -> str | None:
    """For a command that has failed, or has lost a process."""
    exit_code, outcome = ending(done)
    seconds, resources = done.duration_ns / 1e9, node.resources
    if done.oom_kills:
        sandbox.kills_told = resources.memory.of(sandbox.instance).kills()
    if (done.oom_kills or outcome == "out_of_memory") and (
        resources.memory.has_run_out(done.asked_ns / 1e9, done.finished_ns / 1e9)
        or not sandbox.instance.has_met_memory_limit()
    ):
        return "the node ran out of memory during the command"
    if sandbox.instance.is_crowded_out():
        return "the node ran out of process ids during the command"
    stalled_s = _stalled_s(node, done)
    if outcome == "timed_out" and stalled_s > resources.most_stalled_share * seconds:
        return f"it timed out after waiting {stalled_s:.1f} of its {seconds:.1f} s for a busy node"
    if exit_code and await node.disk.was_full(sandbox, time.monotonic() - done.asked_ns / 1e9):
        return "the node ran out of disk space during the command"
    return None


async def deliver(
    node: Node, sandbox: Sandbox, op: Op, call: Call, done: frames.Done, *, with_output: bool
) -> dict[str, Any]:
    stdout, stderr = done.outputs
    exit_code, outcome = ending(done)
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
    if sandbox.stack.server or sandbox.setup.slot:
        await blame.check_op(node, sandbox, done, Result(**result))
    if (exit_code or done.oom_kills) and (cause := await _blame_node(node, sandbox, done)):
        raise Unavailable(cause, Result(**result))
    if blame.has_lost_a_process(node, sandbox):
        raise Unavailable(blame.LOST_A_PROCESS, Result(**result))
    if exit_code or done.oom_kills or result["truncated"]:
        is_full = bool(sandbox.info.disk_limit_mb) and sandbox.instance.is_disk_full()
        hit = {"memory": done.oom_kills, "timeout": outcome == "timed_out", "disk": is_full}
        for limit, times in (hit | {"output": result["truncated"]}).items():
            if times:
                sandbox.tally.note("limit", limit, int(times))
    return result
