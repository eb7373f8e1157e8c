"""A new sandbox's main process, and the health check that its create waits for."""

import os

import trio

from dsec.dsecd._native import lib
from dsec.dsecd.api import ops, programs, results
from dsec.dsecd.sandboxes.sandbox import Sandbox, ended_error
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Op
from libdsec.errors import SandboxEnded

DEFAULT_TIMEOUT_S = 120
_CHECK_TIMEOUT_MS = 30_000


def _request(
    sandbox: Sandbox, op_id: bytes, command: str | list[str], settings: frames.Settings
) -> bytes:
    if isinstance(command, str):
        settings = settings._replace(flags=settings.flags | lib.OP_SHELL)
        argv = programs.shell_arguments(command.encode())
    else:
        argv = [word.encode() for word in command]
    return frames.run(op_id, settings, programs.program(sandbox, {}, argv), b"")


async def _describe(op: Op, done: frames.Done) -> str:
    ops.check(done, {})
    code, outcome = results.ending(done)
    said = await results.output_tail(op, done)
    how = f"exit code {code}" if outcome == "exited" else outcome.replace("_", " ")
    return f"{how}: {said}" if said else how


def _unhealthy(sandbox: Sandbox, why: str) -> SandboxEnded:
    sandbox.end("unhealthy", "caller", why)
    return ended_error(sandbox.info)


async def _watch_main(sandbox: Sandbox) -> None:
    """One that exits with 0 may have left its service running in the background."""
    if sandbox.setup.main:
        async with await sandbox.aether.join(os.urandom(16), ops.MAIN_PROCESS) as op:
            done = await op.collect(trio.CancelScope())
            if done and results.ending(done)[0]:
                how = await _describe(op, done)
                raise _unhealthy(sandbox, f"the main process ended first, with {how}")


async def _main_has_said(sandbox: Sandbox) -> str:
    said = b""
    if sandbox.setup.main:
        async with await sandbox.aether.join(os.urandom(16), ops.MAIN_PROCESS) as op:
            for index in range(2):
                if total := (await op.read(index, 1 << 62, 1)).offset:
                    start = max(0, total - results.SHOWN_BYTES)
                    said += (await op.read(index, start, results.SHOWN_BYTES)).content
    return said.decode(errors="replace").strip()


async def _await_health(sandbox: Sandbox, check: str | list[str], deadline: float) -> None:
    settings = frames.Settings(lib.OP_MERGE_STDERR, _CHECK_TIMEOUT_MS, 0, results.SHOWN_BYTES)
    last = "its first try had not ended"
    started = trio.current_time()
    with trio.move_on_at(deadline):
        while True:
            op_id = os.urandom(16)
            request = _request(sandbox, op_id, check, settings)
            async with await sandbox.aether.start(op_id, request) as op:
                done = await op.result()
                if results.ending(done)[0] == 0:
                    return
                last = f"its last try gave {await _describe(op, done)}"
            await trio.sleep(min(0.01 + (trio.current_time() - started) / 10, 1))
    if said := await _main_has_said(sandbox):
        last += f"; the main process said: {said}"
    raise _unhealthy(sandbox, f"the health check did not pass in time; {last}")


async def start(sandbox: Sandbox, deadline: float | None) -> None:
    setup = sandbox.setup
    sandbox.is_starting = True
    with sandbox:
        if setup.main:
            settings = programs.settings({}, lib.OP_RETAIN)[0]
            request = _request(sandbox, ops.MAIN_PROCESS, setup.main, settings)
            async with await sandbox.aether.start(ops.MAIN_PROCESS, request) as op:
                if not await ops.start_kept(op, {}):
                    how = await _describe(op, await op.result())
                    raise _unhealthy(sandbox, f"the main process did not start: {how}")
        if setup.healthcheck:
            deadline = deadline or trio.current_time() + DEFAULT_TIMEOUT_S
            async with ops.beside(_watch_main, sandbox):
                await _await_health(sandbox, setup.healthcheck, deadline)
    sandbox.is_starting = False
