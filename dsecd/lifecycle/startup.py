"""A new sandbox's main process, and the health check that its create waits for."""

import os
import time

import trio

from dsec.dsecd._native import lib
from dsec.dsecd.common.tasks import in_background
from dsec.dsecd.faults import evidence
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.sandboxes import commands
from dsec.dsecd.sandboxes.sandbox import Sandbox, ended_error
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Op
from dsec.isolation.cgroup_host import UNIFIED
from libdsec.errors import SandboxEnded, Unavailable
from libdsec.protocol.fields import DEFAULT_OUTPUT_BYTES

DEFAULT_TIMEOUT_S = 120
_CHECK_TIMEOUT_MS = 30_000


def _request(
    sandbox: Sandbox, op_id: bytes, command: str | list[str], settings: frames.Settings
) -> bytes:
    if isinstance(command, str):
        settings = settings._replace(flags=settings.flags | lib.OP_SHELL)
        argv = commands.shell_arguments(command.encode())
    else:
        argv = [word.encode() for word in command]
    return frames.run(op_id, settings, commands.program(sandbox, argv), b"")


async def _describe(op: Op, done: frames.Done) -> str:
    commands.check(done)
    code, outcome = commands.ending(done)
    said = await commands.output_tail(op, done)
    how = f"exit code {code}" if outcome == "exited" else outcome.replace("_", " ")
    return f"{how}: {said}" if said else how


def _unhealthy(sandbox: Sandbox, why: str) -> SandboxEnded:
    sandbox.end("unhealthy", "caller", why)
    return ended_error(sandbox.info)


async def _watch_main(sandbox: Sandbox) -> None:
    """Raise if the main process fails. One that exits with 0 may have left a service running."""
    if sandbox.setup.main:
        async with await sandbox.aether.join(os.urandom(16), commands.MAIN_PROCESS) as op:
            done = await op.collect(trio.CancelScope())
            if done and commands.ending(done)[0]:
                how = await _describe(op, done)
                raise _unhealthy(sandbox, f"the main process ended first, with {how}")


async def _output_of_main(sandbox: Sandbox) -> str:
    said = b""
    if sandbox.setup.main:
        async with await sandbox.aether.join(os.urandom(16), commands.MAIN_PROCESS) as op:
            for index in range(2):
                if total := (await op.read(index, 1 << 62, 1)).offset:
                    start = max(0, total - commands.SHOWN_BYTES)
                    said += (await op.read(index, start, commands.SHOWN_BYTES)).content
    return said.decode(errors="replace").strip()


async def _wait_until_healthy(
    sandbox: Sandbox, check: str | list[str], deadline: float, judge: Judge
) -> None:
    settings = frames.Settings(lib.OP_MERGE_STDERR, _CHECK_TIMEOUT_MS, 0, commands.SHOWN_BYTES)
    last = "its first try had not ended"
    started = time.monotonic()
    with trio.move_on_at(deadline):
        while True:
            op_id = os.urandom(16)
            request = _request(sandbox, op_id, check, settings)
            async with await sandbox.aether.start(op_id, request) as op:
                done = await op.result()
                if commands.ending(done)[0] == 0:
                    return
                last = f"its last try gave {await _describe(op, done)}"
            await trio.sleep(min(0.01 + (time.monotonic() - started) / 10, 1))
    out_of_time = evidence.of_start_out_of_time(started, sandbox.instance.cgroup(UNIFIED))
    if cause := await judge.cause_of_fault(sandbox, out_of_time):
        raise Unavailable(cause)
    if said := await _output_of_main(sandbox):
        last += f"; the main process said: {said}"
    raise _unhealthy(sandbox, f"the health check did not pass in time; {last}")


async def start(sandbox: Sandbox, deadline: float | None, judge: Judge) -> None:
    """Start the main process, and wait for the health check. If either fails, end the sandbox."""
    setup = sandbox.setup
    sandbox.is_starting = True
    with sandbox:
        if setup.main:
            half = DEFAULT_OUTPUT_BYTES // 2
            settings = frames.Settings(lib.OP_RETAIN, 0, half, half)
            request = _request(sandbox, commands.MAIN_PROCESS, setup.main, settings)
            async with await sandbox.aether.start(commands.MAIN_PROCESS, request) as op:
                if not await commands.start_retained(op):
                    how = await _describe(op, await op.result())
                    raise _unhealthy(sandbox, f"the main process did not start: {how}")
        if setup.healthcheck:
            deadline = deadline or trio.current_time() + DEFAULT_TIMEOUT_S
            async with in_background(_watch_main, sandbox):
                await _wait_until_healthy(sandbox, setup.healthcheck, deadline, judge)
    sandbox.is_starting = False
